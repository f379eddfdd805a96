"""The producer warpgroup: it copies q and the window, and dequantizes FP8 rows."""

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier
from triton.language.extra.cuda import gdc_wait

from dspark.kernels.common.addressing import RowPointers
from dspark.kernels.common.hopper import (
    BLOCK_D,
    LOAD_LAYOUT,
    NUM_CHUNKS,
    exit_warpgroup,
    prefetch_rows,
    start_chunk_copy,
)
from dspark.kernels.common.page_layout import (
    ROW_BYTES,
    PageRowPointers,
    dequantize_group,
    get_fp8_rows,
    get_rope_rows,
    load_exponents,
)
from dspark.kernels.runtime.triton_compat import barrier, reinterpret
from dspark.kernels.window_attention.hopper.smem import (
    ROPE_CHUNK,
    Barriers,
    SharedStorage,
    W,
    get_q_rows,
    make_opaque_bound,
)
from dspark.kernels.window_attention.kv_cache import (
    DraftBlock,
    KVCache,
    get_window_rows,
    load_request_info,
)
from dspark.kernels.window_attention.tile_scheduler import (
    CHUNKS_PER_PAIR,
    WorkRange,
    get_work_tile,
)

FP8_LOAD_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 16], [8, 4], [4, 1], [1, 0]))
FP8_SMEM_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(16, 1, 1, [1, 0]))
# The same row distribution as FP8_LOAD_LAYOUT.
ROPE_LOAD_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [8, 4], [4, 1], [1, 0]))


@gluon.jit
def _arrive_after_copies(barriers: Barriers, chunk: tl.tensor) -> None:
    async_copy.mbarrier_arrive(barriers.chunk_full.index(chunk), increment_count=False)


@gluon.jit
def run_producer(
    cache: KVCache,
    block: DraftBlock,
    work_range: WorkRange,
    smem: SharedStorage,
    barriers: Barriers,
    B: gl.constexpr,
    H: gl.constexpr,
) -> None:
    num_started_requests = 0
    for step in tl.range(work_range.num_tiles, disable_licm=True):
        tile, request, is_first_tile, _ = get_work_tile(work_range, step, B, H)
        gdc_wait()
        request_info = load_request_info(cache, block, request, B)
        q_rows = get_q_rows(block.q, tile, B, H)
        column = gl.arange(
            0, W, gl.SliceLayout(1, FP8_LOAD_LAYOUT if cache.KIND == "fp8" else LOAD_LAYOUT)
        )
        window, _ = get_window_rows(cache, request, request_info, column)
        if cache.KIND == "fp8":
            if step > 0:
                _start_next_q_copy(q_rows, smem, barriers, step, 1)
            start_chunk_copy(smem.q.index(1), q_rows, 1)
            _arrive_after_copies(barriers, 0)
            _arrive_after_copies(barriers, 1)
            # At step 0, q follows the FP8 values, unless the batch is too small to saturate DRAM.
            defer_q = (step == 0) & (work_range.end_chunk - work_range.start_chunk >= NUM_CHUNKS)
            if not defer_q:
                for first_chunk in gl.static_range(CHUNKS_PER_PAIR, NUM_CHUNKS, CHUNKS_PER_PAIR):
                    _start_q_pair_copy(q_rows, smem, barriers, first_chunk)
            if is_first_tile:
                _load_fp8_window(window, q_rows, smem, barriers, num_started_requests, defer_q)
            else:
                for resident_chunk in gl.static_range(NUM_CHUNKS):
                    mbarrier.arrive(barriers.chunk_full.index(resident_chunk))
        elif step == 0:
            # Interleave q and the window: the first MMA needs both.
            for chunk in gl.static_range(NUM_CHUNKS):
                if chunk == NUM_CHUNKS // 2:
                    # Otherwise the KV producer's loads would queue behind all these copies.
                    mbarrier.wait(barriers.block_full, 0)
                if chunk % 2 == 0:
                    for q_chunk in gl.static_range(chunk + (chunk == 0), chunk + 2):
                        start_chunk_copy(smem.q.index(q_chunk), q_rows, q_chunk)
                start_chunk_copy(smem.window.index(chunk), window, chunk)
                _arrive_after_copies(barriers, chunk)
        else:
            _start_next_q_copy(q_rows, smem, barriers, step, NUM_CHUNKS)
            for next_chunk in range(NUM_CHUNKS):
                if is_first_tile:
                    mbarrier.wait(
                        barriers.pair_empty.index(next_chunk // CHUNKS_PER_PAIR),
                        (num_started_requests - 1) & 1,
                    )
                    start_chunk_copy(smem.window.index(next_chunk), window, next_chunk)
                _arrive_after_copies(barriers, next_chunk)
        num_started_requests += is_first_tile.to(gl.int32)
    exit_warpgroup()


@gluon.jit
def _start_next_q_copy(
    q_rows: RowPointers,
    smem: SharedStorage,
    barriers: Barriers,
    step: tl.tensor,
    NUM_Q_CHUNKS: gl.constexpr,
) -> None:
    """Start copying NUM_Q_CHUNKS chunks of q, once the previous tile's scores are done."""
    mbarrier.wait(barriers.q_empty, (step - 1) & 1)
    prefetch_rows(q_rows)  # DRAM reads whole rows faster than chunks
    for chunk in range(NUM_Q_CHUNKS):
        start_chunk_copy(smem.q.index(chunk), q_rows, chunk)


@gluon.jit
def _start_q_pair_copy(
    q_rows: RowPointers, smem: SharedStorage, barriers: Barriers, first_chunk: tl.tensor
) -> None:
    """Copy two chunks of q before arriving for either: the consumer reads the last two together."""
    for i in gl.static_range(CHUNKS_PER_PAIR):
        start_chunk_copy(smem.q.index(first_chunk + i), q_rows, first_chunk + i)
    for i in gl.static_range(CHUNKS_PER_PAIR):
        _arrive_after_copies(barriers, first_chunk + i)


@gluon.jit
def _load_fp8_window(
    window: PageRowPointers,
    q_rows: RowPointers,
    smem: SharedStorage,
    barriers: Barriers,
    num_started_requests: tl.tensor,
    copy_q: tl.tensor,
) -> None:
    """Copy each chunk's FP8 values into half of its buffer, and dequantize them in place.

    Loads into registers would contend for the small remaining L1 cache. With `copy_q`, all chunks
    of q but the first pair are copied during the dequantization.
    """
    half_buffers = reinterpret(smem.window, gl.uint8, [2 * NUM_CHUNKS, W, BLOCK_D], FP8_SMEM_LAYOUT)
    exponents = load_exponents(window)
    if num_started_requests > 0:
        prefetch_rows(get_fp8_rows(window), FP8_LOAD_LAYOUT, ROW_BYTES)
    for chunk in gl.static_range(ROPE_CHUNK):
        if chunk % CHUNKS_PER_PAIR == 0 and num_started_requests > 0:
            mbarrier.wait(
                barriers.pair_empty.index(chunk // CHUNKS_PER_PAIR), (num_started_requests - 1) & 1
            )
        start_chunk_copy(
            half_buffers.index(2 * chunk), get_fp8_rows(window), chunk, FP8_LOAD_LAYOUT
        )
        async_copy.commit_group()
    start_chunk_copy(smem.window.index(ROPE_CHUNK), get_rope_rows(window), 0, ROPE_LOAD_LAYOUT)
    async_copy.mbarrier_arrive(barriers.chunk_full.index(ROPE_CHUNK))
    mbarrier.arrive(barriers.chunk_full.index(ROPE_CHUNK))
    for dequant_chunk in range(make_opaque_bound(ROPE_CHUNK)):
        if (
            copy_q
            & (dequant_chunk % CHUNKS_PER_PAIR == 0)
            & (dequant_chunk + CHUNKS_PER_PAIR < NUM_CHUNKS)
        ):
            _start_q_pair_copy(q_rows, smem, barriers, dequant_chunk + CHUNKS_PER_PAIR)
        async_copy.commit_group()  # even if empty, so that wait_group's count holds
        async_copy.wait_group(ROPE_CHUNK)
        keys = dequantize_group(
            half_buffers.index(2 * dequant_chunk).load(FP8_LOAD_LAYOUT),
            exponents,
            dequant_chunk,
        )
        barrier()
        smem.window.index(dequant_chunk).store(keys)
        mbarrier.arrive(barriers.chunk_full.index(dequant_chunk))
