"""The attention ops. Each has a softmax with a sink, and uses each row as both key and value."""

from torch import Tensor

from dspark.kernels.runtime.errors import ArgumentValueError, UnsupportedValueError
from dspark.kernels.sparse_attn.plan import plan_sparse_attn
from dspark.kernels.window_attention.plan import (
    plan_rotated_paged_attention,
    plan_rotated_ring_attention,
    plan_window_attention,
)
from dspark.ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    ArgumentChecker,
    allocate_contiguous_like,
    check_finite,
    check_rounding,
)
from dspark.ops.registry import define_op
from dspark.reference import attention as reference

PAGE_SIZES = (16, 32, 64, 128, 256)


@define_op(plan_window_attention, reference.window_attention)
def window_attention(
    q: Tensor,
    block_kv: Tensor,
    kv_window: Tensor,
    slots: Tensor,
    start_pos: Tensor,
    valid_len: Tensor | None,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor,
    softmax_scale: float,
    eps: float,
    q_norm: bool = True,
    kv_rounding: str | None = None,
) -> Tensor:
    """Attend from `q` [G, B, H, D] to the visible window rows and the block's own rows.

    `q` and `block_kv` [G, B, D] are projection outputs, before RMSNorm and RoPE. Request g attends
    to the columns of `kv_window[slots[g]]` [W, D] that `window_mask` selects, and to all of
    `block_kv[g]`. Block row i has position `start_pos + 1 + i`, for the RoPE of its query and key
    and the inverse RoPE of its output. A negative slot gives zeros. A slot past the end of
    `kv_window`, or a position outside `freqs`, gives NaN. `kv_rounding` rounds the block's keys as
    `write_windows` rounds the window's.
    """
    checker = ArgumentChecker()
    checker.check_tensor("q", q, "G B H D", FLOAT_DTYPES)
    checker.check_tensor("block_kv", block_kv, "G B D", [q.dtype])
    checker.check_tensor("kv_window", kv_window, "N W D", [q.dtype])
    checker.check_tensor("slots", slots, "G", INDEX_DTYPES)
    checker.check_tensor("start_pos", start_pos, "G", INDEX_DTYPES)
    checker.check_optional("valid_len", valid_len, "G", INDEX_DTYPES)
    checker.check_softmax(attn_sink, softmax_scale)
    checker.check_cos_sin("freqs", freqs)
    checker.check_tensor("kv_norm_weight", kv_norm_weight, "D", FLOAT_DTYPES)
    check_finite("eps", eps)
    check_rounding(kv_rounding)
    return allocate_contiguous_like(q)


@define_op(plan_sparse_attn, reference.sparse_attn)
def sparse_attn(
    q: Tensor, kv: Tensor, attn_sink: Tensor, topk_idxs: Tensor, softmax_scale: float
) -> Tensor:
    """Attend from `q` [G, M, H, D] to the rows of `kv` [G, n, D] at `topk_idxs` [G, M, k].

    A negative index is masked. A query with no key gives zeros, and one with an index of n or more
    gives NaN.
    """
    checker = ArgumentChecker()
    checker.check_tensor("q", q, "G M H D", FLOAT_DTYPES)
    checker.check_tensor("kv", kv, "G n D", [q.dtype])
    checker.check_softmax(attn_sink, softmax_scale)
    checker.check_tensor("topk_idxs", topk_idxs, "G M k", INDEX_DTYPES)
    return allocate_contiguous_like(q)


@define_op(plan_rotated_ring_attention, reference.fused_dsv4_dspark_attention)
def fused_dsv4_dspark_attention(
    q: Tensor,
    draft_block: Tensor,
    kv_cache: Tensor,
    slots_i32: Tensor,
    cache_seqs: Tensor,
    valid_len: Tensor,
    attn_sink: Tensor,
    inverse_rope_freqs: Tensor,
    softmax_scale: float,
) -> Tensor:
    """Compute TensorRT-LLM's `window_attention`, on normalized and rotated `q` and `draft_block`.

    Only the first B rows of `draft_block` are read. `cache_seqs` is each ring buffer's newest
    position. `inverse_rope_freqs` [G, B, R/2, 2] holds the forward cos and sin, and the output gets
    their inverse RoPE.
    """
    checker = _check_rotated_inputs(q, draft_block, attn_sink, inverse_rope_freqs, softmax_scale)
    checker.check_tensor("kv_cache", kv_cache, "N W D", [q.dtype])
    checker.check_tensor("slots_i32", slots_i32, "G", INDEX_DTYPES)
    checker.check_tensor("cache_seqs", cache_seqs, "G", INDEX_DTYPES)
    checker.check_tensor("valid_len", valid_len, "G", INDEX_DTYPES)
    return allocate_contiguous_like(q)


@define_op(
    plan_rotated_paged_attention,
    reference.fused_dsv4_dspark_attention_paged,
    name="fused_dsv4_dspark_attention.paged",
)
def fused_dsv4_dspark_attention_paged(
    q: Tensor,
    draft_block: Tensor,
    kv_pages: Tensor,
    block_tables: Tensor,
    positions: Tensor,
    valid_lengths: Tensor,
    capacities: Tensor,
    attn_sink: Tensor,
    inverse_rope_freqs: Tensor,
    softmax_scale: float,
) -> Tensor:
    """Compute `fused_dsv4_dspark_attention` over a paged cache.

    The window is the last `min(valid_lengths, 128)` tokens before `positions`. Token t is row
    `t mod P` of page `block_tables[g, t // P]` in `kv_pages` [pages, P, D]. A token past the
    capacity, past the block table or in a page outside `kv_pages` is masked.
    """
    checker = _check_rotated_inputs(q, draft_block, attn_sink, inverse_rope_freqs, softmax_scale)
    checker.check_tensor("kv_pages", kv_pages, "pages P D", [q.dtype])
    if checker["P"] not in PAGE_SIZES:
        raise UnsupportedValueError(
            f"kv_pages: expected a page size P in {PAGE_SIZES}, got {checker['P']}"
        )
    checker.check_tensor("block_tables", block_tables, "G entries", INDEX_DTYPES)
    checker.check_tensor("positions", positions, "G", INDEX_DTYPES)
    checker.check_tensor("valid_lengths", valid_lengths, "G", INDEX_DTYPES)
    checker.check_tensor("capacities", capacities, "G", INDEX_DTYPES)
    return allocate_contiguous_like(q)


def _check_rotated_inputs(
    q: Tensor, draft_block: Tensor, attn_sink: Tensor, cos_sin: Tensor, softmax_scale: float
) -> ArgumentChecker:
    checker = ArgumentChecker()
    checker.check_tensor("q", q, "G B H D", FLOAT_DTYPES)
    checker.check_tensor("draft_block", draft_block, "G rows D", [q.dtype])
    if checker["rows"] < checker["B"]:
        raise ArgumentValueError(
            f"draft_block: expected at least B = {checker['B']} rows as in q, got {checker['rows']}"
        )
    checker.check_softmax(attn_sink, softmax_scale)
    checker.check_cos_sin("inverse_rope_freqs", cos_sin, "G B")
    return checker
