"""Sparse attention in Gluon for Hopper: 16-bit data, D 512, at most 256 indices.

A persistent program streams chunks of q and of the keys through a pipeline of NUM_STAGES stages. A
tile takes one pipeline step for each of its eight chunks, and one more for each chunk that was
evicted before the softmax. The epilogue runs in pipeline order, so it overlaps the next tile's
loads.

- The producer warpgroup fills each empty stage.
- The fence warp writes a tile's mask and issues the proxy fence for each stage. That fence waits
  for its own thread's loads and stores, and this warp has none in flight.
- The consumer warpgroup computes the scores, the softmax and the output.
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
    warpgroup_mma_wait,
)
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dspark.kernels.common.addressing import RowPointers, get_pointer, get_row_pointers
from dspark.kernels.common.hopper import (
    BLOCK_D,
    BLOCK_M,
    LOAD_LAYOUT,
    NUM_CHUNKS,
    STORE_LAYOUT,
    SWIZZLED_LAYOUT,
    UNSWIZZLED_LAYOUT,
    MainTail,
    SmemBuffer,
    allocate_barriers,
    get_mma_layout,
    prefetch_rows,
    start_chunk_copy,
    start_pv_mma,
    store_chunk,
    to_mma_operand,
    wait_for_stage,
)
from dspark.kernels.common.softmax import compute_score_bias, compute_sink_softmax
from dspark.kernels.runtime.launch import TensorArg
from dspark.kernels.sparse_attn.portable import (
    SparseAttnArgs,
    get_key_rows,
    get_work_tile,
    load_indices,
)

CHUNKS_PER_PAIR = gl.constexpr(2)  # a program stores at least one pair of output chunks
OUTPUT_LAYOUT = gl.constexpr(get_mma_layout(BLOCK_D))


class Pipeline(NamedTuple):
    q: SmemBuffer
    keys: MainTail
    bias: MainTail
    full_barrier: SmemBuffer
    ready_barrier: SmemBuffer  # the stage is full and fenced
    empty_barrier: SmemBuffer


@gluon.jit
def _get_output_steps(pipeline: Pipeline, args: SparseAttnArgs, split: tl.tensor) -> tl.tuple:
    """Return the half-open range of pipeline steps whose output chunks `split` stores."""
    num_steps = NUM_CHUNKS // args.num_splits.to(gl.int32)
    first_step = NUM_CHUNKS - pipeline.q.shape[0] + split * num_steps
    return first_step, first_step + num_steps


@gluon.jit
def _run_producer(args: SparseAttnArgs, pipeline: Pipeline) -> None:
    NUM_STAGES: gl.constexpr = pipeline.q.shape[0]
    BLOCK_N_MAIN: gl.constexpr = pipeline.keys.main.shape[1]
    ROW_LAYOUT: gl.constexpr = gl.SliceLayout(1, LOAD_LAYOUT)
    pipeline_index = 0
    gdc_wait()
    for work_id in tl.range(
        gl.program_id(0), args.num_work_tiles.to(gl.int32), gl.num_programs(0), disable_licm=True
    ):
        tile = get_work_tile(args, work_id, BLOCK_M)
        main_index = load_indices(args, tile, gl.arange(0, BLOCK_N_MAIN, ROW_LAYOUT))
        tail_index = load_indices(
            args, tile, BLOCK_N_MAIN + gl.arange(0, pipeline.keys.tail.shape[1], ROW_LAYOUT)
        )
        head = tile.first_head + gl.arange(0, BLOCK_M, ROW_LAYOUT)
        q_rows = get_row_pointers(args.q, (tile.request, tile.query, head), head < args.H)
        # DRAM reads whole rows faster than chunks, but L2 is the bottleneck if keys are reloaded.
        if NUM_STAGES == NUM_CHUNKS and pipeline_index > 0:
            prefetch_rows(q_rows)
        key_rows = MainTail(
            get_key_rows(args, tile, main_index), get_key_rows(args, tile, tail_index)
        )
        for step in range(gl.maximum(_get_output_steps(pipeline, args, tile.split)[1], NUM_CHUNKS)):
            stage = wait_for_stage(pipeline.empty_barrier, pipeline_index + NUM_STAGES)
            if step < NUM_CHUNKS:
                start_chunk_copy(pipeline.q.index(stage), q_rows, step)
            start_chunk_copy(pipeline.keys.main.index(stage), key_rows.main, step % NUM_CHUNKS)
            start_chunk_copy(pipeline.keys.tail.index(stage), key_rows.tail, step % NUM_CHUNKS)
            async_copy.mbarrier_arrive(pipeline.full_barrier.index(stage), increment_count=False)
            pipeline_index += 1


@gluon.jit
def _run_fence_warp(args: SparseAttnArgs, pipeline: Pipeline) -> None:
    LINEAR_LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    BLOCK_N_MAIN: gl.constexpr = pipeline.keys.main.shape[1]
    pipeline_index = 0
    gdc_wait()
    for work_id in range(gl.program_id(0), args.num_work_tiles.to(gl.int32), gl.num_programs(0)):
        tile = get_work_tile(args, work_id, BLOCK_M)
        main_index = load_indices(args, tile, gl.arange(0, BLOCK_N_MAIN, LINEAR_LAYOUT))
        tail_index = load_indices(
            args, tile, BLOCK_N_MAIN + gl.arange(0, pipeline.keys.tail.shape[1], LINEAR_LAYOUT)
        )
        for step in range(gl.maximum(_get_output_steps(pipeline, args, tile.split)[1], NUM_CHUNKS)):
            stage = wait_for_stage(pipeline.full_barrier, pipeline_index)
            if step == 0:  # this stage was released after the previous tile's softmax
                pipeline.bias.main.store(
                    compute_score_bias(main_index >= 0, main_index >= args.num_keys)
                )
                pipeline.bias.tail.store(
                    compute_score_bias(tail_index >= 0, tail_index >= args.num_keys)
                )
            fence_async_shared()
            mbarrier.arrive(pipeline.ready_barrier.index(stage))
            pipeline_index += 1


@gluon.jit
def _load_score_bias(bias: SmemBuffer) -> tl.tensor:
    BLOCK_N: gl.constexpr = bias.shape[0]
    values = bias.load(gl.SliceLayout(0, get_mma_layout(BLOCK_N)))
    return values[None, :].broadcast_to((BLOCK_M, BLOCK_N))


@gluon.jit
def _run_consumer(
    args: SparseAttnArgs,
    attn_sink: TensorArg,
    out: TensorArg,
    softmax_scale: tl.tensor,
    pipeline: Pipeline,
) -> None:
    NUM_STAGES: gl.constexpr = pipeline.q.shape[0]
    SCORE_LAYOUT: gl.constexpr = get_mma_layout(pipeline.keys.tail.shape[1])
    pipeline_index = 0
    gdc_wait()
    gdc_launch_dependents()
    for work_id in tl.range(
        gl.program_id(0), args.num_work_tiles.to(gl.int32), gl.num_programs(0), disable_licm=True
    ):
        tile = get_work_tile(args, work_id, BLOCK_M)
        first_step, end_step = _get_output_steps(pipeline, args, tile.split)
        head = tile.first_head + gl.arange(0, BLOCK_M, gl.SliceLayout(1, SCORE_LAYOUT))
        sink = gl.load(get_pointer(attn_sink, (head,)), head < args.H, other=0.0)
        wait_for_stage(pipeline.ready_barrier, pipeline_index)
        main, tail = _load_score_bias(pipeline.bias.main), _load_score_bias(pipeline.bias.tail)
        for step in range(NUM_CHUNKS):
            stage = wait_for_stage(pipeline.ready_barrier, pipeline_index + step)
            query, keys = pipeline.q.index(stage), _get_key_buffers(pipeline, stage)
            main = warpgroup_mma(query, keys.main.permute((1, 0)), main, is_async=True)
            tail = warpgroup_mma(query, keys.tail.permute((1, 0)), tail, is_async=True)
            main, tail = warpgroup_mma_wait(2, deps=(main, tail))
            previous_stage = (pipeline_index + step + NUM_STAGES - 1) % NUM_STAGES
            empty_barrier = pipeline.empty_barrier.index(previous_stage)
            mbarrier.arrive(empty_barrier, pred=(step > 0) & (step <= first_step))
        main, tail = warpgroup_mma_wait(0, deps=(main, tail))

        scale = gl.full((BLOCK_M,), softmax_scale, gl.float32, sink.type.layout)
        main = gl.convert_layout(main, SCORE_LAYOUT, assert_trivial=True)
        main, tail, inv_row_sum = compute_sink_softmax(main, tail, scale, sink)
        inv_row_sum = gl.convert_layout(
            inv_row_sum, gl.SliceLayout(1, OUTPUT_LAYOUT), assert_trivial=True
        )
        main, tail = main.to(pipeline.q.dtype), tail.to(pipeline.q.dtype)
        probs = MainTail(to_mma_operand(main, OUTPUT_LAYOUT), to_mma_operand(tail, OUTPUT_LAYOUT))
        head = tile.first_head + gl.arange(0, BLOCK_M, gl.SliceLayout(1, STORE_LAYOUT))
        out_rows = get_row_pointers(out, (tile.request, tile.query, head), head < args.H)
        if args.num_splits == 1:
            _run_epilogue(
                probs,
                inv_row_sum,
                out_rows,
                pipeline,
                pipeline_index,
                NUM_CHUNKS - NUM_STAGES,
                NUM_CHUNKS,
            )
        else:
            for step in range(first_step, end_step, CHUNKS_PER_PAIR):
                _run_epilogue(
                    probs, inv_row_sum, out_rows, pipeline, pipeline_index, step, CHUNKS_PER_PAIR
                )
        pipeline_index += end_step


@gluon.jit
def _get_key_buffers(pipeline: Pipeline, stage: tl.tensor) -> MainTail:
    return MainTail(pipeline.keys.main.index(stage), pipeline.keys.tail.index(stage))


@gluon.jit
def _run_epilogue(
    probs: MainTail,
    inv_row_sum: tl.tensor,
    out_rows: RowPointers,
    pipeline: Pipeline,
    pipeline_index: tl.tensor,
    first_step: tl.tensor,
    NUM_STEPS: gl.constexpr,
) -> None:
    """Store the output chunks of NUM_STEPS steps, overlapping each with the next step's MMAs."""
    stage = wait_for_stage(pipeline.ready_barrier, pipeline_index + first_step)
    pending_acc = start_pv_mma(probs, _get_key_buffers(pipeline, stage))
    for i in gl.static_range(NUM_STEPS):
        acc, consumed_stage = warpgroup_mma_wait(0, deps=(pending_acc,)), stage
        if i + 1 < NUM_STEPS:
            stage = wait_for_stage(pipeline.ready_barrier, pipeline_index + first_step + i + 1)
            pending_acc = start_pv_mma(probs, _get_key_buffers(pipeline, stage))
        mbarrier.arrive(pipeline.empty_barrier.index(consumed_stage))
        store_chunk(
            out_rows,
            (first_step + i) % NUM_CHUNKS,
            (acc * inv_row_sum[:, None]).to(pipeline.q.dtype),
        )


@gluon.jit
def sparse_attn_hopper(
    args: SparseAttnArgs,
    attn_sink: TensorArg,
    out: TensorArg,
    softmax_scale: tl.tensor,
    BLOCK_N_MAIN: gl.constexpr,
    BLOCK_N_TAIL: gl.constexpr,
    NUM_STAGES: gl.constexpr,
) -> None:
    dtype: gl.constexpr = out.pointer.dtype.element_ty
    pipeline = Pipeline(
        gl.allocate_shared_memory(dtype, [NUM_STAGES, BLOCK_M, BLOCK_D], SWIZZLED_LAYOUT),
        MainTail(
            gl.allocate_shared_memory(dtype, [NUM_STAGES, BLOCK_N_MAIN, BLOCK_D], SWIZZLED_LAYOUT),
            gl.allocate_shared_memory(dtype, [NUM_STAGES, BLOCK_N_TAIL, BLOCK_D], SWIZZLED_LAYOUT),
        ),
        MainTail(
            gl.allocate_shared_memory(gl.float32, [BLOCK_N_MAIN], UNSWIZZLED_LAYOUT),
            gl.allocate_shared_memory(gl.float32, [BLOCK_N_TAIL], UNSWIZZLED_LAYOUT),
        ),
        allocate_barriers(NUM_STAGES, 128),  # one arrival per producer thread
        allocate_barriers(NUM_STAGES, 1),
        allocate_barriers(NUM_STAGES, 1),
    )
    gl.warp_specialize(
        [
            (_run_consumer, (args, attn_sink, out, softmax_scale, pipeline)),
            (_run_producer, (args, pipeline)),
            (_run_fence_warp, (args, pipeline)),
        ],
        worker_num_warps=[4, 1],
        worker_num_regs=[152, 96],
    )
