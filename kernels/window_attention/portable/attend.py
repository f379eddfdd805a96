"""The fused portable kernel, which computes a tile's scores and its output from prepared rows.

A request's B·H query rows share their keys, so a program processes a tile of those rows. It loops
over the head dimension twice, in chunks: to accumulate the scores, and to compute the output.
"""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import RowPointers, get_row_pointers, load_tile
from dspark.kernels.common.softmax import compute_score_bias
from dspark.kernels.runtime.interpreter import as_loop_bound, dot
from dspark.kernels.runtime.launch import wait_for_previous_grid
from dspark.kernels.window_attention.kv_cache import (
    DraftBlock,
    KVCache,
    get_window_rows,
    load_request_info,
)
from dspark.kernels.window_attention.output import OUTPUT_GROUP_SIZE, OutputArgs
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
)


@triton.jit
def _get_window(
    cache: KVCache, block: DraftBlock, scratch: Scratch, request: tl.tensor
) -> RowPointers:
    """Return the window's rows: an FP8 window's in `scratch`, and any other's in `cache`."""
    column = tl.arange(0, scratch.BLOCK_N)
    if cache.KIND == "fp8":
        window = get_key_rows(scratch, request, scratch.NUM_BLOCK_KEYS + column)
    else:
        request_info = load_request_info(cache, block, request, scratch.B)
        window, _ = get_window_rows(cache, request, request_info, column)
        if cache.KIND == "paged":
            # A reduction keeps Triton 3.6 from rematerializing the mask in the loops, which fails.
            mask = tl.max(window.mask.to(tl.int32)[:, None], 1) != 0
            window = RowPointers(window.pointers, window.stride_d, mask)
    return window


@triton.jit
def window_attention_portable(
    cache: KVCache,
    block: DraftBlock,
    scratch: Scratch,
    output: OutputArgs,
    num_splits: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_DV: tl.constexpr,
    SCORE_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    H: tl.constexpr = scratch.H
    D: tl.constexpr = scratch.D
    NUM_TILES: tl.constexpr = (scratch.B * H + BLOCK_M - 1) // BLOCK_M
    NOPE_DIM: tl.constexpr = D - scratch.R
    num_splits = num_splits.to(tl.int32)
    split, tile = tl.program_id(0) % num_splits, tl.program_id(0) // num_splits
    request = tile // NUM_TILES
    row = tile % NUM_TILES * BLOCK_M + tl.arange(0, BLOCK_M)
    q_rows = get_row_pointers(block.q, (request, row // H, row % H), row // H < scratch.B)
    block_keys = get_key_rows(scratch, request, tl.arange(0, scratch.NUM_BLOCK_KEYS))

    wait_for_previous_grid(USE_PDL)
    window = _get_window(cache, block, scratch, request)
    window_scores, block_scores = compute_scores(
        q_rows, scratch, request, row, (window, block_keys), BLOCK_D, SCORE_STAGES
    )

    opaque_zero = tl.program_id(1)  # recomputing the addresses from here on prevents spills
    request, row = request + opaque_zero, row + opaque_zero
    if cache.KIND == "fp8":
        window_bias = load_window_bias(scratch, request)
    else:
        window_bias = compute_score_bias(window.mask, False)
    softmax_params = load_softmax_params(scratch, request, row)
    window_probs, block_probs, inv_row_sum = compute_probs(
        scratch, softmax_params, window_scores, window_bias, block_scores
    )

    # Each iteration stores STORE_WIDTH channels. Those from TAIL_START on include the RoPE
    # channels, and are assigned to the last splits.
    STORE_WIDTH: tl.constexpr = OUTPUT_GROUP_SIZE if output.IS_FP8 else BLOCK_DV
    TAIL_START: tl.constexpr = NOPE_DIM // STORE_WIDTH * STORE_WIDTH if output.IS_FP8 else NOPE_DIM
    for IS_TAIL in tl.static_range(2):
        for store_index in tl.range(
            as_loop_bound(num_splits - 1 - split if IS_TAIL else split),
            ((D - TAIL_START if IS_TAIL else TAIL_START) + STORE_WIDTH - 1) // STORE_WIDTH,
            as_loop_bound(num_splits),
            num_stages=1 if IS_TAIL else None,
            disable_licm=IS_TAIL == 1,
        ):
            start_dv = store_index * STORE_WIDTH + TAIL_START * IS_TAIL
            accs: tl.tuple = ()
            for OFFSET in tl.static_range(0, STORE_WIDTH, BLOCK_DV):
                channels = tl.arange(0, BLOCK_DV) + (start_dv + OFFSET)
                # With this dot second, the kernel spills on sm_120.
                acc = dot(block_probs, load_tile(block_keys, channels, D))
                acc = dot(window_probs, load_tile(window, channels, D), acc)
                if output.INVERSE_ROPE and TAIL_START * IS_TAIL + OFFSET >= NOPE_DIM:
                    cos_sin = load_output_cos_sin(scratch, request, row, channels)
                    acc = apply_inverse_rope(scratch, acc, cos_sin, channels)
                accs = accs + (acc,)
            store_output(
                output, scratch, request, row, accs, inv_row_sum, start_dv,
                D if IS_TAIL else TAIL_START,
            )  # fmt: skip
