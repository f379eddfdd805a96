"""The first portable kernel, which prepares the rows that the dots then load directly.

Triton pipelines a loop well only if its loads feed its dots. Each of a request's programs has one
short task, so that all of them wait for their indices and rows at the same time.
"""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents

from dspark.kernels.common import page_layout
from dspark.kernels.common.addressing import (
    get_pointer,
    get_row_pointers,
    load_tile,
    next_power_of_2,
    store_tile,
)
from dspark.kernels.common.fp8 import round_key
from dspark.kernels.common.norm_rope import apply_rope, compute_inverse_rms
from dspark.kernels.common.reduction import MMA_VECTOR_SIZE, sum_in_fixed_order
from dspark.kernels.common.softmax import compute_score_bias
from dspark.kernels.runtime.interpreter import INTERPRETED
from dspark.kernels.runtime.launch import TensorArg, wait_for_previous_grid
from dspark.kernels.window_attention.kv_cache import (
    NUM_PARTIAL_SQUARES,
    DraftBlock,
    KVCache,
    compute_block_inverse_rms,
    compute_residual,
    get_block_positions,
    get_window_rows,
    load_block_cos_sin,
    load_norm_weight,
    load_request_info,
    normalize_keys,
    sum_block_squares,
)
from dspark.kernels.window_attention.portable.scratch import (
    ROPE_BLOCK_D,
    Scratch,
    get_key_rows,
    get_q_rope_rows,
    get_q_scratch_start,
    get_scratch_rows,
)


@triton.jit
def _store_key_pairs(
    block: DraftBlock,
    scratch: Scratch,
    request: tl.tensor,
    token: tl.tensor,
    keys: tl.tensor,
    offs_d: tl.tensor,
    NOPE_DIM: tl.constexpr,
    END_D: tl.constexpr,
) -> None:
    dtype: tl.constexpr = scratch.keys.pointer.dtype.element_ty
    keys = round_key(keys, offs_d < NOPE_DIM, dtype, block.ROUNDING)
    residual = compute_residual(keys, dtype)
    store_tile(get_key_rows(scratch, request, 2 * token), offs_d, END_D, keys)
    store_tile(get_key_rows(scratch, request, 2 * token + 1), offs_d, END_D, residual)


@triton.jit
def _prepare_block(
    cache: KVCache, block: DraftBlock, scratch: Scratch, request: tl.tensor, token: tl.tensor
) -> None:
    """Write the key pair and the cos_sin of each `token`. They are zeros unless it is visible."""
    B: tl.constexpr = scratch.B
    D: tl.constexpr = scratch.D
    R: tl.constexpr = scratch.R
    START_D: tl.constexpr = get_q_scratch_start(D, R)
    offs_head = tl.arange(0, next_power_of_2(D))
    rows = get_row_pointers(block.block_kv, (request, token), token < B)
    kv, norm_weight = load_tile(rows, offs_head, D), load_norm_weight(block, offs_head, D)
    request_info = load_request_info(cache, block, request, B)
    is_visible = tl.where(request_info.is_active, token, B) < B
    position = get_block_positions(block, request, request_info.first_position, token, B)
    cos_sin_rows = get_scratch_rows(scratch.cos_sin, request, token, token >= 0, R)
    for start_d in tl.static_range(START_D, D, ROPE_BLOCK_D):
        offs_d = start_d + tl.arange(0, ROPE_BLOCK_D)
        chunk, chunk_weight = load_tile(rows, offs_d, D), load_norm_weight(block, offs_d, D)
        offs_rope = offs_d - (D - R)
        cos_sin = load_block_cos_sin(block, request, position, is_visible, offs_rope, R)
        if start_d == START_D:
            # After the loads above: the compiler moves no load across a reduction or a store.
            inverse_rms = compute_block_inverse_rms(block, sum_block_squares(kv), token < B, D)
            keys = normalize_keys(block, kv, inverse_rms, norm_weight)
            keys = tl.where(is_visible[:, None], keys, 0.0)
            _store_key_pairs(block, scratch, request, token, keys, offs_head, D, START_D)
        chunk = normalize_keys(block, chunk, inverse_rms, chunk_weight)
        if block.APPLY_ROPE:
            chunk = tl.where((offs_rope >= 0)[None, :], apply_rope(chunk, cos_sin), chunk)
        chunk = tl.where(is_visible[:, None], chunk, 0.0)
        _store_key_pairs(block, scratch, request, token, chunk, offs_d, D - R, D)
        store_tile(cos_sin_rows, offs_rope, R, cos_sin)


@triton.jit
def _prepare_queries(
    cache: KVCache,
    block: DraftBlock,
    attn_sink: TensorArg,
    scratch: Scratch,
    softmax_scale: tl.tensor,
    request: tl.tensor,
    row: tl.tensor,
) -> None:
    """Write the rotated channels and the softmax parameters of each `row`."""
    B: tl.constexpr = scratch.B
    H: tl.constexpr = scratch.H
    D: tl.constexpr = scratch.D
    R: tl.constexpr = scratch.R
    START_D: tl.constexpr = get_q_scratch_start(D, R)
    token = row // H
    request_info = load_request_info(cache, block, request, B)
    is_active = request_info.is_active
    position = get_block_positions(block, request, request_info.first_position, token, B)
    sink = tl.load(get_pointer(attn_sink, (row % H,)))
    rows = get_row_pointers(block.q, (request, token, row % H), token < B)
    scale = tl.zeros(row.shape, tl.float32) + softmax_scale * scratch.HEADROOM
    if block.Q_NORM:
        squares = tl.zeros((row.shape[0], NUM_PARTIAL_SQUARES), tl.float32)
        for first in tl.static_range(0, D, NUM_PARTIAL_SQUARES):
            values = load_tile(rows, first + tl.arange(0, NUM_PARTIAL_SQUARES), D).to(tl.float32)
            squares = tl.fma(values, values, squares)
    for start_d in tl.static_range(START_D, D, ROPE_BLOCK_D):
        offs_d = start_d + tl.arange(0, ROPE_BLOCK_D)
        chunk, offs_rope = load_tile(rows, offs_d, D).to(tl.float32), offs_d - (D - R)
        if block.APPLY_ROPE:
            row_mask = is_active & (token < B)
            cos_sin = load_block_cos_sin(block, request, position, row_mask, offs_rope, R)
            chunk = tl.where((offs_rope >= 0)[None, :], apply_rope(chunk, cos_sin), chunk)
        chunk *= 1 / scratch.HEADROOM
        store_tile(get_q_rope_rows(scratch, request, row), offs_d - START_D, D - START_D, chunk)
    if block.Q_NORM:
        scale *= compute_inverse_rms(sum_in_fixed_order(squares, MMA_VECTOR_SIZE), block.eps, D)
    pointers = get_pointer(scratch.softmax_params, (request,)) + row
    tl.store(pointers, tl.where(is_active, scale, 1.0), token < B)
    tl.store(pointers + B * H, tl.where(is_active, sink, 0.0), token < B)
    tl.store(
        pointers + 2 * B * H, compute_score_bias(is_active, request_info.is_invalid), token < B
    )


@triton.jit
def _dequantize_window(
    cache: KVCache, block: DraftBlock, scratch: Scratch, request: tl.tensor, column: tl.tensor
) -> None:
    """Write the key and the bias of each `column` of an FP8 window. A masked key is zero."""
    request_info = load_request_info(cache, block, request, scratch.B)
    window, out_of_bounds = get_window_rows(cache, request, request_info, column)
    offs_d, offs_rope = tl.arange(0, page_layout.HEAD_DIM), tl.arange(0, page_layout.ROPE_DIM)
    rope_values = load_tile(page_layout.get_rope_rows(window), offs_rope, page_layout.ROPE_DIM)
    values = page_layout.load_dequantized_rows(window, cache.NATIVE_FP8)
    rows = get_key_rows(scratch, request, scratch.NUM_BLOCK_KEYS + column)
    store_tile(rows, offs_d, page_layout.NOPE_DIM, values)
    store_tile(rows, offs_rope + page_layout.NOPE_DIM, scratch.D, rope_values.to(tl.float32))
    bias = compute_score_bias(window.mask, out_of_bounds)
    tl.store(get_pointer(scratch.window_bias, (request, column)), bias)


@triton.jit
def window_attention_prepare(
    cache: KVCache,
    block: DraftBlock,
    attn_sink: TensorArg,
    scratch: Scratch,
    softmax_scale: tl.tensor,
    PROGRAMS_PER_REQUEST: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_QUERIES: tl.constexpr,
    BLOCK_COLUMNS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    FIRST_Q_TASK: tl.constexpr = triton.cdiv(scratch.NUM_BLOCK_KEYS // 2, BLOCK_TOKENS)
    NUM_Q_TASKS: tl.constexpr = triton.cdiv(scratch.B * scratch.H, BLOCK_QUERIES)
    request = tl.program_id(0) // PROGRAMS_PER_REQUEST
    task = tl.program_id(0) % PROGRAMS_PER_REQUEST
    if USE_PDL and not INTERPRETED:
        gdc_launch_dependents()  # the next kernel starts sooner, and still waits for this one
    wait_for_previous_grid(USE_PDL)
    if task < FIRST_Q_TASK:
        token = task * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
        _prepare_block(cache, block, scratch, request, token)
    elif task < FIRST_Q_TASK + NUM_Q_TASKS:
        row = (task - FIRST_Q_TASK) * BLOCK_QUERIES + tl.arange(0, BLOCK_QUERIES)
        _prepare_queries(cache, block, attn_sink, scratch, softmax_scale, request, row)
    elif cache.KIND == "fp8":
        column = (task - FIRST_Q_TASK - NUM_Q_TASKS) * BLOCK_COLUMNS + tl.arange(0, BLOCK_COLUMNS)
        _dequantize_window(cache, block, scratch, request, column)
