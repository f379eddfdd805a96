"""Layouts, barriers and tile copies of the Gluon kernels for Hopper.

A tile has 64 rows, the M dimension of a warpgroup MMA. The head dimension is processed in chunks of
64 channels, the 128 bytes of one swizzled row of shared memory.
"""

from typing import Any, NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import shared_memory_descriptor as SmemBuffer
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, warpgroup_mma

from dspark.kernels.common.addressing import RowPointers, get_tile_pointers
from dspark.kernels.common.tiling import (
    HOPPER_BLOCK_D,
    HOPPER_BLOCK_M,
    HOPPER_HEAD_DIM,
    HOPPER_NUM_CHUNKS,
)
from dspark.kernels.runtime.triton_compat import async_load

BLOCK_M, BLOCK_D, D, NUM_CHUNKS = map(
    gl.constexpr, (HOPPER_BLOCK_M, HOPPER_BLOCK_D, HOPPER_HEAD_DIM, HOPPER_NUM_CHUNKS)
)

SWIZZLED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
UNSWIZZLED_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
# 16 bytes per thread, and whole 128-byte cache lines per warp.
LOAD_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# Like LOAD_LAYOUT, but each warp keeps its rows of the MMA layout, so converting needs no barrier.
STORE_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [4, 0], [8, 0]],
        lane_bases=[[0, 8], [0, 16], [0, 32], [1, 0], [2, 0]],
        warp_bases=[[16, 0], [32, 0]],
        block_bases=[],
        shape=[64, 64],
    )
)


class MainTail(NamedTuple):
    """One value for the main key tile and one for the tail key tile."""

    main: Any
    tail: Any


@gluon.constexpr_function
def get_mma_layout(num_columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, num_columns, 16])


@gluon.jit
def allocate_barriers(NUM_BARRIERS: gl.constexpr, ARRIVAL_COUNT: gl.constexpr) -> SmemBuffer:
    barriers = gl.allocate_shared_memory(gl.int64, [NUM_BARRIERS, 1], mbarrier.MBarrierLayout())
    for i in gl.static_range(NUM_BARRIERS):
        mbarrier.init(barriers.index(i), ARRIVAL_COUNT)
    return barriers


@gluon.jit
def wait_for_stage(barriers: SmemBuffer, pipeline_index: tl.tensor) -> tl.tensor:
    """Wait on the barrier of the stage at `pipeline_index`, and return the stage.

    A wait for parity 1 passes on a new barrier. So a producer waits on the empty barriers with
    `pipeline_index + NUM_STAGES`, which does not block in the first pass over the stages.
    """
    NUM_STAGES: gl.constexpr = barriers.shape[0]
    mbarrier.wait(barriers.index(pipeline_index % NUM_STAGES), pipeline_index // NUM_STAGES & 1)
    return pipeline_index % NUM_STAGES


@gluon.jit
def exit_warpgroup() -> None:
    """Exit the warpgroup's threads.

    Otherwise Triton returns to a loop that all warpgroups share, across which the compiler keeps
    every warpgroup's addresses in the registers of all of them.
    """
    gl.inline_asm_elementwise("cp.async.wait_all; exit;", "=r", [], gl.int32, is_pure=False, pack=1)


@gluon.jit
def to_mma_operand(x: tl.tensor, result_layout: gl.constexpr) -> tl.tensor:
    """Convert `x` to the layout of an MMA's A operand, without data movement."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, result_layout, 2), assert_trivial=True)


@gluon.jit
def _convert_row_layout(rows: RowPointers, LAYOUT: gl.constexpr) -> RowPointers:
    """Convert `rows` to a LAYOUT with the same row distribution, without data movement."""
    pointers = gl.convert_layout(rows.pointers, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    mask = gl.convert_layout(rows.mask, gl.SliceLayout(1, LAYOUT), assert_trivial=True)
    return RowPointers(pointers, rows.stride_d, mask)


@gluon.jit
def start_chunk_copy(
    buffer: SmemBuffer, rows: RowPointers, chunk: tl.tensor, LAYOUT: gl.constexpr = LOAD_LAYOUT
) -> None:
    """Start an asynchronous copy of one chunk of `rows`. Masked rows are zero-filled, not read."""
    WIDTH: gl.constexpr = buffer.shape[1]
    offs_d = gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))
    pointers, mask = get_tile_pointers(_convert_row_layout(rows, LAYOUT), offs_d, WIDTH)
    async_load(buffer, pointers + chunk * WIDTH, mask, cache_modifier=".cg")


@gluon.jit
def start_pv_mma(probs: MainTail, value_buffers: MainTail) -> tl.tensor:
    """Start the two P·V MMAs of an output chunk, for the main and the tail key tile."""
    acc = gl.zeros((BLOCK_M, BLOCK_D), gl.float32, get_mma_layout(BLOCK_D))
    acc = warpgroup_mma(probs.tail, value_buffers.tail, acc, use_acc=False, is_async=True)
    return warpgroup_mma(probs.main, value_buffers.main, acc, is_async=True)


@gluon.jit
def store_chunk(rows: RowPointers, chunk: tl.tensor, values: tl.tensor) -> None:
    pointers, mask = get_tile_pointers(
        rows, gl.arange(0, BLOCK_D, gl.SliceLayout(0, STORE_LAYOUT)), BLOCK_D
    )
    gl.store(pointers + chunk * BLOCK_D, gl.convert_layout(values, STORE_LAYOUT), mask)


@gluon.jit
def prefetch_rows(
    rows: RowPointers, LAYOUT: gl.constexpr = LOAD_LAYOUT, ROW_BYTES: gl.constexpr = 2 * D
) -> None:
    """Prefetch whole `rows` into L2. LAYOUT is the one that `start_chunk_copy` gets for them."""
    CACHE_LINE_LAYOUT: gl.constexpr = gl.BlockedLayout(
        [1, 1], LAYOUT.threads_per_warp, [4, 1], [1, 0]
    )
    ELEMENT_SIZE: gl.constexpr = rows.pointers.dtype.element_ty.primitive_bitwidth // 8
    offs_d = gl.arange(0, NUM_CHUNKS, gl.SliceLayout(0, CACHE_LINE_LAYOUT)) * (128 // ELEMENT_SIZE)
    pointers, mask = get_tile_pointers(
        _convert_row_layout(rows, CACHE_LINE_LAYOUT), offs_d, ROW_BYTES // ELEMENT_SIZE
    )
    gl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.u32 p, $2, 0; @p prefetch.global.L2 [$1]; }",
        "=r,l,r",
        [pointers, mask.to(gl.int32)],
        gl.int32,
        is_pure=False,
        pack=1,
    )
