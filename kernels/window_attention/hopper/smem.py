"""Shared memory buffers, barriers and row indexing common to the warpgroups."""

from typing import NamedTuple

import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dspark.kernels.common.addressing import RowPointers, get_row_pointers
from dspark.kernels.common.hopper import (
    BLOCK_D,
    BLOCK_M,
    LOAD_LAYOUT,
    NUM_CHUNKS,
    SWIZZLED_LAYOUT,
    UNSWIZZLED_LAYOUT,
    D,
    SmemBuffer,
    allocate_barriers,
)
from dspark.kernels.runtime.launch import TensorArg
from dspark.kernels.runtime.triton_compat import reinterpret
from dspark.kernels.window_attention.tile_scheduler import (
    CHUNKS_PER_PAIR,
    MAX_BLOCK_SIZE,
    WINDOW_SIZE,
    get_tiles_per_request,
)

W = WINDOW_SIZE
NUM_BLOCK_KEYS = gl.constexpr(2 * MAX_BLOCK_SIZE)
NUM_PAIRS = gl.constexpr(NUM_CHUNKS // CHUNKS_PER_PAIR)
ROPE_CHUNK = gl.constexpr(NUM_CHUNKS - 1)  # the chunk that holds the RoPE channels

# A request's status is its `first_position` if it is active, and otherwise one of these.
STATUS_PADDING = gl.constexpr(-1)
STATUS_INVALID = gl.constexpr(-2)

LINEAR_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class SharedStorage(NamedTuple):
    q: SmemBuffer
    window: SmemBuffer
    block: SmemBuffer
    block_unchunked: SmemBuffer  # aliases `block` as [NUM_BLOCK_KEYS, D]
    bias: SmemBuffer  # the additive mask of the window's columns
    status: SmemBuffer


class Barriers(NamedTuple):
    # One phase per tile:
    chunk_full: SmemBuffer
    q_empty: SmemBuffer
    # One phase per request:
    mask_full: SmemBuffer
    block_full: SmemBuffer
    block_rope_full: SmemBuffer
    pair_empty: SmemBuffer


@gluon.jit
def allocate_shared_storage(dtype: gl.constexpr) -> SharedStorage:
    block_keys = gl.allocate_shared_memory(dtype, [NUM_BLOCK_KEYS, D], SWIZZLED_LAYOUT)
    return SharedStorage(
        gl.allocate_shared_memory(dtype, [NUM_CHUNKS, BLOCK_M, BLOCK_D], SWIZZLED_LAYOUT),
        gl.allocate_shared_memory(dtype, [NUM_CHUNKS, W, BLOCK_D], SWIZZLED_LAYOUT),
        reinterpret(block_keys, dtype, [NUM_CHUNKS, NUM_BLOCK_KEYS, BLOCK_D], SWIZZLED_LAYOUT),
        block_keys,
        gl.allocate_shared_memory(gl.float32, [W], UNSWIZZLED_LAYOUT),
        gl.allocate_shared_memory(gl.int32, [1], UNSWIZZLED_LAYOUT),
    )


@gluon.jit
def allocate_pipeline_barriers(IS_FP8_CACHE: gl.constexpr) -> Barriers:
    # One arrival per producer thread for its copies, and with FP8 one for the dequantized stores.
    chunk_full = allocate_barriers(NUM_CHUNKS, 128 + IS_FP8_CACHE)
    pair_empty = allocate_barriers(NUM_PAIRS, 1)
    q_empty = allocate_barriers(1, 1).index(0)
    mask_full = allocate_barriers(1, 1).index(0)
    block_full = allocate_barriers(1, 1).index(0)
    block_rope_full = allocate_barriers(1, 1).index(0)
    return Barriers(chunk_full, q_empty, mask_full, block_full, block_rope_full, pair_empty)


@gluon.jit
def get_tile_rows(
    tile: tl.tensor,
    B: gl.constexpr,
    H: gl.constexpr,
    LAYOUT: gl.constexpr,
    ROW_STEP: gl.constexpr = 1,
) -> tl.tensor:
    """Return the tile's indices into its request's B·H rows, unsigned for cheaper division."""
    first_row = tile.to(gl.uint32) % get_tiles_per_request(B, H) * BLOCK_M
    offsets = gl.arange(0, BLOCK_M // ROW_STEP, gl.SliceLayout(1, LAYOUT)).to(gl.uint32)
    return first_row + offsets * ROW_STEP


@gluon.jit
def get_q_rows(q: TensorArg, tile: tl.tensor, B: gl.constexpr, H: gl.constexpr) -> RowPointers:
    row = get_tile_rows(tile, B, H, LOAD_LAYOUT)
    request = tile // get_tiles_per_request(B, H)
    return get_row_pointers(q, (request, row // H, row % H), row < B * H)


@gluon.jit
def make_opaque_bound(COUNT: gl.constexpr) -> tl.tensor:
    """Return COUNT as a run-time value, so that the compiler cannot unroll a loop up to it."""
    return gl.minimum(gl.num_programs(1), 1) * COUNT
