"""Sparse attention in Gluon for Hopper, for few heads or many indices: 16-bit data, D 512.

Few heads would fill little of a warpgroup MMA's M dimension of 64. So the keys map to M, and the
scores and the output are transposed. The output then fits in registers, so an online softmax reads
each key once. The producer warpgroup fills a pipeline of NUM_STAGES stages of 64 keys each.
"""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dspark.kernels.common.addressing import (
    RowPointers,
    get_pointer,
    get_row_pointers,
    get_tile_pointers,
)
from dspark.kernels.common.hopper import (
    BLOCK_M,
    LOAD_LAYOUT,
    SWIZZLED_LAYOUT,
    D,
    SmemBuffer,
    allocate_barriers,
    exit_warpgroup,
    get_mma_layout,
    start_chunk_copy,
    wait_for_stage,
)
from dspark.kernels.common.softmax import (
    compute_inv_row_sum,
    compute_log2_scale,
    compute_score_bias,
    get_softmax_shift,
)
from dspark.kernels.common.tiling import MIN_MMA_DIM
from dspark.kernels.runtime.launch import TensorArg
from dspark.kernels.runtime.triton_compat import barrier
from dspark.kernels.sparse_attn.portable import (
    SparseAttnArgs,
    WorkTile,
    get_key_rows,
    get_work_tile,
    load_indices,
)

NUM_STAGES = gl.constexpr(3)
MIN_MMA_K = gl.constexpr(MIN_MMA_DIM)  # the fewest keys that a P·V MMA reduces over
ROW_LAYOUT = gl.constexpr(gl.SliceLayout(1, LOAD_LAYOUT))


class Pipeline(NamedTuple):
    keys: SmemBuffer
    full_barrier: SmemBuffer
    empty_barrier: SmemBuffer


@gluon.jit
def _run_producer(args: SparseAttnArgs, pipeline: Pipeline, BLOCK_H: gl.constexpr) -> None:
    pipeline_index, offs_n = 0, gl.arange(0, BLOCK_M, ROW_LAYOUT)
    num_work_tiles, num_indices = args.num_work_tiles.to(gl.int32), args.num_indices.to(gl.int32)
    tile = get_work_tile(args, gl.program_id(0), BLOCK_H)
    gdc_wait()
    index = load_indices(args, tile, offs_n)
    for work_id in range(gl.program_id(0), num_work_tiles, gl.num_programs(0)):
        for end_n in range(BLOCK_M, num_indices + BLOCK_M, BLOCK_M):
            key_rows = get_key_rows(args, tile, index)
            if end_n >= num_indices:
                tile = get_work_tile(
                    args, gl.minimum(work_id + gl.num_programs(0), num_work_tiles - 1), BLOCK_H
                )
            # Load the next indices first, or the load would queue behind this stage's copies.
            index = load_indices(args, tile, gl.where(end_n < num_indices, end_n, 0) + offs_n)
            stage = wait_for_stage(pipeline.empty_barrier, pipeline_index + NUM_STAGES)
            start_chunk_copy(pipeline.keys.index(stage), key_rows, 0)
            async_copy.mbarrier_arrive(pipeline.full_barrier.index(stage), increment_count=False)
            pipeline_index += 1
    exit_warpgroup()


@gluon.jit
def _get_head_rows(
    tensor: TensorArg, args: SparseAttnArgs, tile: WorkTile, BLOCK_H: gl.constexpr
) -> RowPointers:
    head = tile.first_head + gl.arange(0, BLOCK_H, ROW_LAYOUT)
    return get_row_pointers(tensor, (tile.request, tile.query, head), head < args.H)


@gluon.jit
def _start_q_copy(q_smem: SmemBuffer, args: SparseAttnArgs, work_id: tl.tensor) -> None:
    if work_id < args.num_work_tiles:
        tile = get_work_tile(args, work_id, q_smem.shape[0])
        start_chunk_copy(q_smem, _get_head_rows(args.q, args, tile, q_smem.shape[0]), 0)
    async_copy.commit_group()


@gluon.jit
def _run_consumer(
    args: SparseAttnArgs,
    attn_sink: TensorArg,
    out: TensorArg,
    softmax_scale: tl.tensor,
    pipeline: Pipeline,
    BLOCK_H: gl.constexpr,
) -> None:
    dtype: gl.constexpr = pipeline.keys.dtype
    MMA_LAYOUT: gl.constexpr = get_mma_layout(BLOCK_H)
    q_smem = gl.allocate_shared_memory(dtype, [BLOCK_H, D], SWIZZLED_LAYOUT)
    out_smem = gl.allocate_shared_memory(dtype, [BLOCK_H, D], SWIZZLED_LAYOUT)
    probs_smem = gl.allocate_shared_memory(dtype, [BLOCK_H, BLOCK_M], SWIZZLED_LAYOUT)
    probs_smem = probs_smem.permute((1, 0))
    pipeline_index, offs_n = 0, gl.arange(0, BLOCK_M, gl.SliceLayout(1, MMA_LAYOUT))
    scale, num_indices = compute_log2_scale(softmax_scale), args.num_indices.to(gl.int32)
    gdc_wait()
    gdc_launch_dependents()
    _start_q_copy(q_smem, args, gl.program_id(0))
    for work_id in range(gl.program_id(0), args.num_work_tiles.to(gl.int32), gl.num_programs(0)):
        tile = get_work_tile(args, work_id, BLOCK_H)
        head = tile.first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(0, MMA_LAYOUT))
        sink = gl.load(get_pointer(attn_sink, (head,)), head < args.H, other=0.0)
        index = load_indices(args, tile, offs_n)
        row_max = gl.full((BLOCK_H,), float("-inf"), gl.float32, gl.SliceLayout(0, MMA_LAYOUT))
        partial_row_sums = gl.zeros((BLOCK_M, BLOCK_H), gl.float32, MMA_LAYOUT)
        acc = gl.zeros((D, BLOCK_H), gl.float32, MMA_LAYOUT)
        async_copy.wait_group(0)
        barrier()
        for start_n in range(0, num_indices, BLOCK_M):
            bias = compute_score_bias(index >= 0, index >= args.num_keys)
            stage = wait_for_stage(pipeline.full_barrier, pipeline_index)
            keys = pipeline.keys.index(stage)
            fence_async_shared()
            index = load_indices(args, tile, start_n + BLOCK_M + offs_n)
            scores = warpgroup_mma(
                keys, q_smem.permute((1, 0)), gl.zeros_like(partial_row_sums), use_acc=False
            )
            scores = scores * scale + bias[:, None]
            previous_row_max, row_max = row_max, gl.maximum(row_max, gl.max(scores, 0))
            scores = gl.exp2(scores - get_softmax_shift(row_max)[None, :])
            rescale_factor = gl.exp2(previous_row_max - get_softmax_shift(row_max))[None, :]
            probs_smem.store(scores.to(dtype))
            fence_async_shared()
            partial_row_sums, acc = partial_row_sums * rescale_factor + scores, acc * rescale_factor
            barrier()
            if start_n + BLOCK_M >= num_indices:
                _start_q_copy(q_smem, args, work_id + gl.num_programs(0))
            if start_n + MIN_MMA_K >= num_indices:  # such as the block after a window of 128
                tail_keys = keys.slice(0, MIN_MMA_K).permute((1, 0))
                acc = warpgroup_mma(tail_keys, probs_smem.slice(0, MIN_MMA_K), acc)
            else:
                acc = warpgroup_mma(keys.permute((1, 0)), probs_smem, acc)
            barrier()
            mbarrier.arrive(pipeline.empty_barrier.index(stage))
            pipeline_index += 1
        row_sum = gl.sum(partial_row_sums, 0)
        acc *= compute_inv_row_sum(row_sum, sink, get_softmax_shift(row_max))[None, :]
        out_smem.permute((1, 0)).store(acc.to(dtype))
        offs_d = gl.arange(0, D, gl.SliceLayout(0, LOAD_LAYOUT))
        pointers, mask = get_tile_pointers(_get_head_rows(out, args, tile, BLOCK_H), offs_d, D)
        gl.store(pointers, out_smem.load(LOAD_LAYOUT), mask)
    exit_warpgroup()


@gluon.jit
def sparse_attn_transposed(
    args: SparseAttnArgs,
    attn_sink: TensorArg,
    out: TensorArg,
    softmax_scale: tl.tensor,
    BLOCK_H: gl.constexpr,
) -> None:
    pipeline = Pipeline(
        gl.allocate_shared_memory(
            out.pointer.dtype.element_ty, [NUM_STAGES, BLOCK_M, D], SWIZZLED_LAYOUT
        ),
        allocate_barriers(NUM_STAGES, 128),  # one arrival per producer thread
        allocate_barriers(NUM_STAGES, 1),
    )
    gl.warp_specialize(
        [
            (_run_consumer, (args, attn_sink, out, softmax_scale, pipeline, BLOCK_H)),
            (_run_producer, (args, pipeline, BLOCK_H)),
        ],
        worker_num_warps=[4],
        worker_num_regs=[152],
    )
