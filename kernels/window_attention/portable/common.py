"""The scores, the softmax and the epilogue that the fused and the split portable kernels share."""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import (
    RowPointers,
    get_pointer,
    get_tile_pointers,
    load_tile,
    store_tile,
)
from dspark.kernels.common.norm_rope import apply_rope
from dspark.kernels.common.reduction import MMA_VECTOR_SIZE, sum_in_fixed_order
from dspark.kernels.common.softmax import compute_inv_row_sum, exponentiate_scores, mask_scores
from dspark.kernels.runtime.interpreter import as_loop_bound, dot, round_to
from dspark.kernels.window_attention.kv_cache import sum_key_pairs
from dspark.kernels.window_attention.output import (
    OutputArgs,
    get_output_rows,
    get_scale_rows,
    quantize_output,
)
from dspark.kernels.window_attention.portable.scratch import (
    Scratch,
    get_q_rope_rows,
    get_q_scratch_start,
    get_scratch_rows,
)


@triton.jit
def compute_scores(
    q_rows: RowPointers,
    scratch: Scratch,
    request: tl.tensor,
    row: tl.tensor,
    key_tiles: tl.tuple,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> tl.tuple:
    """Return the products of the queries with each of `key_tiles`, which are `RowPointers`."""
    D: tl.constexpr = scratch.D
    Q_SCRATCH_START: tl.constexpr = get_q_scratch_start(D, scratch.R)
    # With several tiles, an unrolled loop would spill.
    opaque_zero = tl.program_id(1) * (len(key_tiles) > 1)
    rope_pointers = get_q_rope_rows(scratch, request, row).pointers - Q_SCRATCH_START
    scores: tl.tuple = ()
    for i in tl.static_range(len(key_tiles)):
        scores = scores + (tl.zeros((row.shape[0], key_tiles[i].mask.shape[0]), tl.float32),)
    for offset in tl.range(0, as_loop_bound(opaque_zero + D), BLOCK_D, num_stages=NUM_STAGES):
        offs_d = offset + tl.arange(0, BLOCK_D)
        is_unrotated = opaque_zero + offset < Q_SCRATCH_START
        # `tl.where` would lose the pointers' alignment.
        pointers = q_rows.pointers if is_unrotated else rope_pointers
        stride = tl.where(is_unrotated, q_rows.stride_d, 1)
        q = load_tile(RowPointers(pointers, stride, q_rows.mask), offs_d, D)
        sums: tl.tuple = ()
        for i in tl.static_range(len(key_tiles)):
            acc = scores[i]
            if scratch.HEADROOM != 1:
                acc *= tl.where(opaque_zero + offset == Q_SCRATCH_START, 1 / scratch.HEADROOM, 1.0)
            sums = sums + (dot(q, tl.trans(load_tile(key_tiles[i], offs_d, D)), acc),)
        scores = sums
    return scores


@triton.jit
def load_softmax_params(scratch: Scratch, request: tl.tensor, row: tl.tensor) -> tl.tuple:
    """Load each `row`'s scale, its sink, and the bias of the block's keys, NaN if it is invalid."""
    NUM_ROWS: tl.constexpr = scratch.B * scratch.H
    pointers = get_pointer(scratch.softmax_params, (request,)) + tl.minimum(row, NUM_ROWS - 1)
    return tl.load(pointers), tl.load(pointers + NUM_ROWS), tl.load(pointers + 2 * NUM_ROWS)


@triton.jit
def load_window_bias(scratch: Scratch, request: tl.tensor) -> tl.tensor:
    return tl.load(get_pointer(scratch.window_bias, (request,)) + tl.arange(0, scratch.BLOCK_N))


@triton.jit
def _apply_bias(scores: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Select instead of adding, since the queries of a padding request may be NaN."""
    return tl.where(bias == 0, scores, bias)


@triton.jit
def compute_probs(
    scratch: Scratch,
    softmax_params: tl.tuple,
    window_scores: tl.tensor,
    window_bias: tl.tensor,
    block_scores: tl.tensor,
) -> tl.tuple:
    """Return the rounded probabilities of the window and of the block, and `inv_row_sum`."""
    dtype: tl.constexpr = scratch.keys.pointer.dtype.element_ty
    scale, sink, block_bias = softmax_params
    key = tl.arange(0, scratch.NUM_BLOCK_KEYS)
    block_scores = _apply_bias(sum_key_pairs(block_scores), block_bias[:, None])
    window_probs, block_probs, shift = exponentiate_scores(
        _apply_bias(window_scores, window_bias[None, :]),
        mask_scores(block_scores, (key < 2 * scratch.B) & (key % 2 == 0)),
        scale,
    )
    row_sum = sum_in_fixed_order(window_probs, MMA_VECTOR_SIZE)
    row_sum += sum_in_fixed_order(block_probs, MMA_VECTOR_SIZE)
    inv_row_sum = compute_inv_row_sum(row_sum, sink, shift)
    return round_to(window_probs, dtype), round_to(sum_key_pairs(block_probs), dtype), inv_row_sum


@triton.jit
def load_output_cos_sin(
    scratch: Scratch, request: tl.tensor, row: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    token = row // scratch.H
    rows = get_scratch_rows(scratch.cos_sin, request, token, token < scratch.B, scratch.R)
    return load_tile(rows, channels - (scratch.D - scratch.R), scratch.R)


@triton.jit
def apply_inverse_rope(
    scratch: Scratch, acc: tl.tensor, cos_sin: tl.tensor, channels: tl.tensor
) -> tl.tensor:
    is_rope = (channels >= scratch.D - scratch.R)[None, :]
    return tl.where(is_rope, apply_rope(acc, cos_sin, INVERSE=True), acc)


@triton.jit
def store_output(
    output: OutputArgs,
    scratch: Scratch,
    request: tl.tensor,
    row: tl.tensor,
    chunks: tl.tuple,
    inv_row_sum: tl.tensor,
    start_dv: tl.tensor,
    END_D: tl.constexpr,
) -> None:
    """Store adjacent `chunks` from channel `start_dv`. In FP8 they are one group of a scale."""
    BLOCK_DV: tl.constexpr = chunks[0].shape[1]
    rows = get_output_rows(output, request, row, scratch.B, scratch.H, scratch.D)
    if output.IS_FP8:
        scales = get_scale_rows(output, request, row, scratch.B, scratch.H, scratch.D)
        chunks = quantize_output(chunks, inv_row_sum, scales, start_dv, output.NATIVE_FP8)
    for i in tl.static_range(len(chunks)):
        channels = tl.arange(0, BLOCK_DV) + (start_dv + i * BLOCK_DV)
        if output.IS_FP8:
            pointers, mask = get_tile_pointers(rows, channels, END_D)
            tl.store(pointers, chunks[i], mask)
        else:
            store_tile(rows, channels, END_D, chunks[i] * inv_row_sum[:, None])
