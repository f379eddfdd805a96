"""The consumer warpgroup: it computes a tile's scores and softmax, and runs the epilogue."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dspark.kernels.common.addressing import RowPointers, get_pointer, is_in_range
from dspark.kernels.common.fp8 import FP8_NAN
from dspark.kernels.common.hopper import (
    BLOCK_D,
    BLOCK_M,
    NUM_CHUNKS,
    STORE_LAYOUT,
    D,
    MainTail,
    exit_warpgroup,
    get_mma_layout,
    start_chunk_copy,
    start_pv_mma,
    store_chunk,
    to_mma_operand,
)
from dspark.kernels.common.norm_rope import apply_rope, compute_inverse_rms
from dspark.kernels.common.reduction import MMA_VECTOR_SIZE, sum_in_fixed_order
from dspark.kernels.common.softmax import compute_inv_row_sum, exponentiate_scores, mask_scores
from dspark.kernels.runtime.launch import TensorArg
from dspark.kernels.runtime.triton_compat import barrier
from dspark.kernels.window_attention.hopper.smem import (
    LINEAR_LAYOUT,
    NUM_BLOCK_KEYS,
    ROPE_CHUNK,
    STATUS_INVALID,
    Barriers,
    SharedStorage,
    W,
    get_q_rows,
    get_tile_rows,
    make_opaque_bound,
)
from dspark.kernels.window_attention.kv_cache import (
    NUM_PARTIAL_SQUARES,
    DraftBlock,
    get_block_positions,
    get_rope_headroom,
    load_block_cos_sin,
    sum_key_pairs,
)
from dspark.kernels.window_attention.output import (
    OutputArgs,
    get_output_rows,
    get_scale_rows,
    quantize_output,
    store_scales,
)
from dspark.kernels.window_attention.tile_scheduler import (
    CHUNKS_PER_PAIR,
    WorkRange,
    WorkTile,
    get_work_tile,
    specialize_work_range,
)

SCORE_LAYOUT = gl.constexpr(get_mma_layout(NUM_BLOCK_KEYS))
OUTPUT_LAYOUT = gl.constexpr(get_mma_layout(BLOCK_D))


class EpilogueArgs(NamedTuple):
    """The inputs of a tile's epilogue."""

    probs: MainTail
    inv_row_sum: tl.tensor
    cos_sin: tl.tensor
    rows: RowPointers
    scales: RowPointers  # used only with an FP8 output
    is_last_tile: tl.tensor  # if true, the epilogue releases the key buffers


@gluon.jit
def _load_tile_cos_sin(
    block: DraftBlock, work_tile: WorkTile, status: tl.tensor, B: gl.constexpr, H: gl.constexpr
) -> tl.tensor:
    """Load the tile's cos_sin, once per group of rows that always belongs to a single token."""
    ROWS_PER_GROUP: gl.constexpr = 16 if H % 16 == 0 else 1
    grouped = gl.reshape(
        gl.zeros((BLOCK_M, BLOCK_D), gl.float32, SCORE_LAYOUT),
        (BLOCK_M // ROWS_PER_GROUP, ROWS_PER_GROUP, BLOCK_D),
    )
    GROUP_LAYOUT: gl.constexpr = gl.SliceLayout(1, grouped.type.layout)
    token = get_tile_rows(work_tile.tile, B, H, GROUP_LAYOUT, ROWS_PER_GROUP) // H
    rope_position = get_block_positions(block, work_tile.request, status, token, B)
    row_mask = (token < B) & (status >= 0)
    if block.positions is not None:
        row_mask &= is_in_range(rope_position, block.num_positions)
    offs_d = gl.arange(0, BLOCK_D, gl.SliceLayout(0, GROUP_LAYOUT))
    cos_sin = load_block_cos_sin(block, work_tile.request, rope_position, row_mask, offs_d, BLOCK_D)
    cos_sin = gl.reshape(cos_sin[:, None, :].broadcast_to(grouped.shape), (BLOCK_M, BLOCK_D))
    return gl.convert_layout(cos_sin, SCORE_LAYOUT, assert_trivial=True)


@gluon.jit
def _wait_for_chunks(
    barriers: Barriers, start_chunk: tl.tensor, step: tl.tensor, CHUNK_COUNT: gl.constexpr
) -> None:
    for i in gl.static_range(CHUNK_COUNT):
        mbarrier.wait(barriers.chunk_full.index(start_chunk + i), step & 1)
    fence_async_shared()  # the MMAs read the producer's writes through the async proxy


@gluon.jit
def _accumulate_scores(
    smem: SharedStorage, chunk: tl.tensor, q: tl.tensor, main: tl.tensor, tail: tl.tensor
) -> tl.tuple:
    """Start the two Q·K MMAs of `chunk`, and wait for the previous chunk's to free registers."""
    window, block = _get_key_buffers(smem, chunk)
    tail = warpgroup_mma(
        to_mma_operand(q, SCORE_LAYOUT), block.permute((1, 0)), tail, is_async=True
    )
    q = to_mma_operand(q, get_mma_layout(W))
    main = warpgroup_mma(q, window.permute((1, 0)), main, is_async=True)
    return warpgroup_mma_wait(2, deps=(main, tail))


@gluon.jit
def _accumulate_squares(sums: tl.tensor, x: tl.tensor) -> tl.tensor:
    """Add the squares of `x` [rows, 64] to `sums` [rows, 16], within each thread."""
    halves = gl.split(gl.permute(gl.reshape(x.to(gl.float32), (BLOCK_M, 2, 32)), (0, 2, 1)))
    for half in gl.static_range(2):
        quarters = gl.split(gl.permute(gl.reshape(halves[half], (BLOCK_M, 2, 16)), (0, 2, 1)))
        for quarter in gl.static_range(2):
            values = gl.convert_layout(quarters[quarter], SCORE_LAYOUT, assert_trivial=True)
            sums = gl.fma(values, values, sums)
    return sums


@gluon.jit
def _sum_rows(x: tl.tensor) -> tl.tensor:
    sums = sum_in_fixed_order(x, MMA_VECTOR_SIZE)
    return gl.convert_layout(sums, gl.SliceLayout(1, SCORE_LAYOUT), assert_trivial=True)


@gluon.jit
def run_consumer(
    block: DraftBlock,
    attn_sink: TensorArg,
    output: OutputArgs,
    softmax_scale: tl.tensor,
    work_range: WorkRange,
    smem: SharedStorage,
    barriers: Barriers,
    B: gl.constexpr,
    H: gl.constexpr,
    SINGLE_TILE: gl.constexpr,
) -> None:
    IS_FP8_CACHE: gl.constexpr = block.positions is not None
    # Two chunks share a fence, except with an FP8 cache, whose dequantized chunks arrive slowly.
    CHUNKS_PER_FENCE: gl.constexpr = 1 if IS_FP8_CACHE else CHUNKS_PER_PAIR
    UNROLL_EPILOGUE: gl.constexpr = not (SINGLE_TILE and IS_FP8_CACHE)  # it takes 20 KB of code
    HEADROOM: gl.constexpr = get_rope_headroom(smem.q.dtype == gl.float16, block.APPLY_ROPE)
    work_range = specialize_work_range(work_range, SINGLE_TILE)
    key = gl.arange(0, NUM_BLOCK_KEYS, gl.SliceLayout(0, SCORE_LAYOUT))
    num_loop_chunks = make_opaque_bound(NUM_CHUNKS - 2)  # if unrolled, the descriptors spill
    gdc_wait()
    gdc_launch_dependents()
    # Copy q's first chunk here: the producer starts later, after it has loaded the slot.
    start_chunk_copy(smem.q.index(0), get_q_rows(block.q, work_range.first_tile, B, H), 0)
    async_copy.commit_group()
    num_started_requests = 0
    for step in tl.range(work_range.num_tiles, disable_licm=True):
        work_tile = get_work_tile(work_range, step, B, H)
        tile, request, is_first_tile, is_last_tile = work_tile
        sink = gl.load(get_pointer(attn_sink, (get_tile_rows(tile, B, H, SCORE_LAYOUT) % H,)))
        if IS_FP8_CACHE:  # with explicit positions, cos_sin does not depend on status
            cos_sin = _load_tile_cos_sin(block, work_tile, step * 0, B, H)
        mbarrier.wait(barriers.mask_full, num_started_requests & 1, is_first_tile)
        status = smem.status.load(LINEAR_LAYOUT).item()
        if not IS_FP8_CACHE:
            cos_sin = _load_tile_cos_sin(block, work_tile, status, B, H)
        bias = smem.bias.load(gl.SliceLayout(0, get_mma_layout(W)))
        main = bias[None, :].broadcast_to((BLOCK_M, W))
        tail = gl.zeros((BLOCK_M, NUM_BLOCK_KEYS), gl.float32, SCORE_LAYOUT)
        partial_squares = gl.zeros((BLOCK_M, NUM_PARTIAL_SQUARES), gl.float32, SCORE_LAYOUT)
        async_copy.wait_group(0)
        barrier()
        mbarrier.wait(barriers.block_full, num_started_requests & 1, is_first_tile)

        for pair_start in range(0, num_loop_chunks, 2):
            for i in gl.static_range(2):
                if i % CHUNKS_PER_FENCE == 0:
                    _wait_for_chunks(barriers, pair_start + i, step, CHUNKS_PER_FENCE)
                q = smem.q.index(pair_start + i).load(SCORE_LAYOUT)
                partial_squares = _accumulate_squares(partial_squares, q)
                main, tail = _accumulate_scores(smem, pair_start + i, q, main, tail)
        _wait_for_chunks(barriers, ROPE_CHUNK - 1, step, CHUNKS_PER_PAIR)
        q = smem.q.index(ROPE_CHUNK - 1).load(SCORE_LAYOUT)
        q_rope = smem.q.index(ROPE_CHUNK).load(SCORE_LAYOUT)
        main, tail = _accumulate_scores(smem, ROPE_CHUNK - 1, q, main, tail)
        partial_squares = _accumulate_squares(_accumulate_squares(partial_squares, q), q_rope)
        if block.APPLY_ROPE:
            rotated = apply_rope(q_rope.to(gl.float32), cos_sin)
            if HEADROOM != 1:
                main, tail = warpgroup_mma_wait(0, deps=(main, tail))
                main, tail = main * (1 / HEADROOM), tail * (1 / HEADROOM)
                rotated *= 1 / HEADROOM
            q_rope = rotated.to(q_rope.dtype)
        mbarrier.wait(barriers.block_rope_full, num_started_requests & 1, is_first_tile)
        main, tail = _accumulate_scores(smem, ROPE_CHUNK, q_rope, main, tail)
        mbarrier.arrive(barriers.q_empty)
        scale = gl.full((BLOCK_M,), softmax_scale * HEADROOM, gl.float32, sink.type.layout)
        if block.Q_NORM:
            scale *= compute_inverse_rms(_sum_rows(partial_squares), block.eps, D)
        main, tail = warpgroup_mma_wait(0, deps=(main, tail))

        main = gl.convert_layout(main, SCORE_LAYOUT, assert_trivial=True)
        tail = gl.convert_layout(sum_key_pairs(tail), SCORE_LAYOUT, assert_trivial=True)
        tail = mask_scores(tail, (key < 2 * B) & (key % 2 == 0))
        main, tail, shift = exponentiate_scores(main, tail, scale)
        inv_row_sum = compute_inv_row_sum(_sum_rows(main) + _sum_rows(tail), sink, shift)
        main = to_mma_operand(main.to(smem.q.dtype), OUTPUT_LAYOUT)
        tail = to_mma_operand(sum_key_pairs(tail).to(smem.q.dtype), OUTPUT_LAYOUT)

        rows = get_output_rows(output, request, get_tile_rows(tile, B, H, STORE_LAYOUT), B, H, D)
        scales = rows
        if output.IS_FP8:
            scales = get_scale_rows(
                output, request, get_tile_rows(tile, B, H, OUTPUT_LAYOUT), B, H, D
            )
        inv_row_sum = gl.convert_layout(
            inv_row_sum, gl.SliceLayout(1, OUTPUT_LAYOUT), assert_trivial=True
        )
        epilogue = EpilogueArgs(
            MainTail(main, tail), inv_row_sum, cos_sin, rows, scales, is_last_tile
        )
        start_chunk = gl.maximum(work_range.start_chunk - tile * NUM_CHUNKS, 0)
        end_chunk = gl.minimum(work_range.end_chunk - tile * NUM_CHUNKS, NUM_CHUNKS)
        if is_last_tile:
            _release_key_chunks(barriers, 0, start_chunk)
        if status < 0:
            _fill_output(output, epilogue, status == STATUS_INVALID, start_chunk, end_chunk)
            end_chunk = start_chunk
        elif UNROLL_EPILOGUE and end_chunk - start_chunk == NUM_CHUNKS:
            _run_epilogue(output, epilogue, smem, barriers, 0, NUM_CHUNKS)
        else:
            for chunk in range(start_chunk, end_chunk, CHUNKS_PER_PAIR):
                _run_epilogue(output, epilogue, smem, barriers, chunk, CHUNKS_PER_PAIR)
        if is_last_tile:
            _release_key_chunks(barriers, end_chunk, NUM_CHUNKS)
        num_started_requests += is_first_tile.to(gl.int32)
    exit_warpgroup()


@gluon.jit
def _release_key_chunks(barriers: Barriers, start_chunk: tl.tensor, end_chunk: tl.tensor) -> None:
    for pair in range(start_chunk // CHUNKS_PER_PAIR, end_chunk // CHUNKS_PER_PAIR):
        mbarrier.arrive(barriers.pair_empty.index(pair))


@gluon.jit
def _get_key_buffers(smem: SharedStorage, chunk: tl.tensor) -> MainTail:
    return MainTail(smem.window.index(chunk), smem.block.index(chunk))


@gluon.jit
def _fill_output(
    output: OutputArgs,
    epilogue: EpilogueArgs,
    is_invalid: tl.tensor,
    start_chunk: tl.tensor,
    end_chunk: tl.tensor,
) -> None:
    """Store zeros, or NaN if `is_invalid`."""
    dtype: gl.constexpr = output.out.pointer.dtype.element_ty
    value = gl.where(is_invalid, FP8_NAN if output.IS_FP8 else float("nan"), 0).to(dtype)
    for chunk in range(start_chunk, end_chunk):
        store_chunk(epilogue.rows, chunk, gl.full((BLOCK_M, BLOCK_D), value, dtype, STORE_LAYOUT))
        if output.IS_FP8:
            store_scales(epilogue.scales, chunk * BLOCK_D, gl.zeros_like(epilogue.inv_row_sum))


@gluon.jit
def _run_epilogue(
    output: OutputArgs,
    epilogue: EpilogueArgs,
    smem: SharedStorage,
    barriers: Barriers,
    start_chunk: tl.tensor,
    CHUNK_COUNT: gl.constexpr,
) -> None:
    """Store CHUNK_COUNT output chunks, overlapping each with the next chunk's MMAs.

    The loop is unrolled, so that a whole tile's descriptors and addresses are constants.
    """
    probs, inv_row_sum, cos_sin, rows, _, is_last_tile = epilogue
    pending_acc = start_pv_mma(probs, _get_key_buffers(smem, start_chunk))
    for i in gl.static_range(CHUNK_COUNT):
        acc = warpgroup_mma_wait(0, deps=(pending_acc,))
        if i + 1 < CHUNK_COUNT:
            pending_acc = start_pv_mma(probs, _get_key_buffers(smem, start_chunk + i + 1))
        elif output.INVERSE_ROPE:
            if start_chunk + i == ROPE_CHUNK:
                rotated = apply_rope(acc, gl.convert_layout(cos_sin, OUTPUT_LAYOUT), INVERSE=True)
                acc = gl.convert_layout(rotated, OUTPUT_LAYOUT, assert_trivial=True)
        if i % CHUNKS_PER_PAIR == 1:
            mbarrier.arrive(
                barriers.pair_empty.index((start_chunk + i) // CHUNKS_PER_PAIR), pred=is_last_tile
            )
        if not output.IS_FP8:
            store_chunk(rows, start_chunk + i, (acc * inv_row_sum[:, None]).to(smem.q.dtype))
        elif i % CHUNKS_PER_PAIR == 0:
            previous_acc = acc
        else:
            fp8_values = quantize_output(
                (previous_acc, acc), inv_row_sum, epilogue.scales, (start_chunk + i) * BLOCK_D, True
            )
            store_chunk(rows, start_chunk + i - 1, fp8_values[0])
            store_chunk(rows, start_chunk + i, fp8_values[1])
