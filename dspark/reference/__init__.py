"""Plain PyTorch references of the ops, with the same names and arguments, for tests.

They share no arithmetic with the kernels, and compute in float32, or in float64 on float64 inputs.
"""

from dspark.reference.attention import (
    fused_dsv4_dspark_attention,
    fused_dsv4_dspark_attention_paged,
    sparse_attn,
    window_attention,
)
from dspark.reference.common import apply_rms_norm, apply_rope, compute_attention, make_keys
from dspark.reference.kv_write import (
    cute_dsl_dspark_backfill,
    cute_dsl_dspark_rmsnorm_rope,
    cute_dsl_dspark_rmsnorm_rope_cache_write,
    cute_dsl_dspark_rmsnorm_rope_draft_block,
    write_windows,
)
from dspark.reference.markov import markov_checked_scores, markov_draft, markov_scores
from dspark.reference.pages import (
    paged_window_attention,
    paged_window_attention_fp8,
    read_pages,
    write_pages,
)
from dspark.reference.scheduling import verify_lens
from dspark.reference.slots import advance_slots, reset_slots, topk_idxs, window_mask

__all__ = [
    "advance_slots",
    "apply_rms_norm",
    "apply_rope",
    "compute_attention",
    "cute_dsl_dspark_backfill",
    "cute_dsl_dspark_rmsnorm_rope",
    "cute_dsl_dspark_rmsnorm_rope_cache_write",
    "cute_dsl_dspark_rmsnorm_rope_draft_block",
    "fused_dsv4_dspark_attention",
    "fused_dsv4_dspark_attention_paged",
    "make_keys",
    "markov_checked_scores",
    "markov_draft",
    "markov_scores",
    "paged_window_attention",
    "paged_window_attention_fp8",
    "read_pages",
    "reset_slots",
    "sparse_attn",
    "topk_idxs",
    "verify_lens",
    "window_attention",
    "window_mask",
    "write_pages",
    "write_windows",
]
