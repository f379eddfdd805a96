"""The portable kernels for a small batch on FP8 pages, which spread a request over many SMs.

A fused program loads all of a request's keys before its softmax. Here one kernel splits the keys
and the next the output channels, so that a program loads a quarter as much.
"""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_row_pointers, load_tile, store_tile
from dspark.kernels.runtime.interpreter import dot
from dspark.kernels.runtime.launch import TensorArg, wait_for_previous_grid
from dspark.kernels.window_attention.output import OutputArgs
from dspark.kernels.window_attention.portable.common import (
    apply_inverse_rope,
    compute_probs,
    compute_scores,
    load_output_cos_sin,
    load_softmax_params,
    load_window_bias,
    store_output,
)
from dspark.kernels.window_attention.portable.scratch import (
    Scratch,
    get_key_rows,
    get_scratch_rows,
)


@triton.jit
def _get_tile(
    scratch: Scratch, BLOCK_M: tl.constexpr, NUM_COLUMNS: tl.constexpr, WIDTH: tl.constexpr
) -> tl.tuple:
    """Return this program's request, its rows, and the first of its WIDTH columns."""
    NUM_TILES: tl.constexpr = (scratch.B * scratch.H + BLOCK_M - 1) // BLOCK_M
    NUM_SPLITS: tl.constexpr = (NUM_COLUMNS + WIDTH - 1) // WIDTH
    tile, split = tl.program_id(0) // NUM_SPLITS, tl.program_id(0) % NUM_SPLITS
    return tile // NUM_TILES, tile % NUM_TILES * BLOCK_M + tl.arange(0, BLOCK_M), split * WIDTH


@triton.jit
def window_attention_scores(
    q: TensorArg,
    scratch: Scratch,
    scores: TensorArg,
    BLOCK_M: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    NUM_KEYS: tl.constexpr = scratch.NUM_BLOCK_KEYS + scratch.BLOCK_N
    request, row, first_key = _get_tile(scratch, BLOCK_M, NUM_KEYS, BLOCK_KEYS)
    key, token = first_key + tl.arange(0, BLOCK_KEYS), row // scratch.H
    q_rows = get_row_pointers(q, (request, token, row % scratch.H), token < scratch.B)
    key_rows = get_scratch_rows(scratch.keys, request, key, key < NUM_KEYS, scratch.D)
    wait_for_previous_grid(USE_PDL)
    (acc,) = compute_scores(q_rows, scratch, request, row, (key_rows,), BLOCK_D, NUM_STAGES)
    store_tile(get_scratch_rows(scores, request, row, q_rows.mask, NUM_KEYS), key, NUM_KEYS, acc)


@triton.jit
def window_attention_output(
    scratch: Scratch,
    scores: TensorArg,
    output: OutputArgs,
    BLOCK_M: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    NUM_KEYS: tl.constexpr = scratch.NUM_BLOCK_KEYS + scratch.BLOCK_N
    request, row, start_dv = _get_tile(scratch, BLOCK_M, scratch.D, BLOCK_DV)
    channels, block_key = start_dv + tl.arange(0, BLOCK_DV), tl.arange(0, scratch.NUM_BLOCK_KEYS)
    window_key = scratch.NUM_BLOCK_KEYS + tl.arange(0, scratch.BLOCK_N)
    rows = get_scratch_rows(scores, request, row, row < scratch.B * scratch.H, NUM_KEYS)
    wait_for_previous_grid(USE_PDL)
    softmax_params = load_softmax_params(scratch, request, row)
    window_bias = load_window_bias(scratch, request)
    window_scores = load_tile(rows, window_key, NUM_KEYS)
    if output.INVERSE_ROPE:
        cos_sin = load_output_cos_sin(scratch, request, row, channels)
    window = load_tile(get_key_rows(scratch, request, window_key), channels, scratch.D)
    block_keys = load_tile(get_key_rows(scratch, request, block_key), channels, scratch.D)
    block_scores = load_tile(rows, block_key, NUM_KEYS)
    tl.debug_barrier()  # or ptxas spreads these loads over three round trips to L2
    window_probs, block_probs, inv_row_sum = compute_probs(
        scratch, softmax_params, window_scores, window_bias, block_scores
    )
    acc = dot(window_probs, window, dot(block_probs, block_keys))
    if output.INVERSE_ROPE:
        acc = apply_inverse_rope(scratch, acc, cos_sin, channels)
    store_output(output, scratch, request, row, (acc,), inv_row_sum, start_dv, scratch.D)
