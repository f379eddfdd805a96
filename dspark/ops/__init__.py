"""Every op of `torch.ops.dspark`, as a typed function whose docstring specifies it.

Importing this package registers them. An op's kernel is in `dspark.kernels`, and its PyTorch
reference in `dspark.reference`.
"""

from dspark.ops import worker as worker
from dspark.ops import worker_dispatch as worker_dispatch
from dspark.ops.attention import (
    fused_dsv4_dspark_attention,
    fused_dsv4_dspark_attention_paged,
    sparse_attn,
    window_attention,
)
from dspark.ops.kv_write import (
    cute_dsl_dspark_backfill,
    cute_dsl_dspark_rmsnorm_rope,
    cute_dsl_dspark_rmsnorm_rope_cache_write,
    cute_dsl_dspark_rmsnorm_rope_draft_block,
    write_windows,
)
from dspark.ops.markov import markov_checked_scores, markov_draft, markov_scores
from dspark.ops.pages import paged_window_attention, paged_window_attention_fp8, write_pages
from dspark.ops.scheduling import verify_lens, verify_lens_device
from dspark.ops.slots import advance_slots, reset_slots, topk_idxs, window_mask

__all__ = [
    "advance_slots",
    "cute_dsl_dspark_backfill",
    "cute_dsl_dspark_rmsnorm_rope",
    "cute_dsl_dspark_rmsnorm_rope_cache_write",
    "cute_dsl_dspark_rmsnorm_rope_draft_block",
    "fused_dsv4_dspark_attention",
    "fused_dsv4_dspark_attention_paged",
    "markov_checked_scores",
    "markov_draft",
    "markov_scores",
    "paged_window_attention",
    "paged_window_attention_fp8",
    "reset_slots",
    "sparse_attn",
    "topk_idxs",
    "verify_lens",
    "verify_lens_device",
    "window_attention",
    "window_mask",
    "write_pages",
    "write_windows",
]
