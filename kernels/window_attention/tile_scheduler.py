"""The tile scheduler of the Hopper window attention kernel.

A request's B·H query rows form tiles of 64 rows, and a tile's output has eight chunks. Chunks are
numbered across the batch, and each program processes a contiguous range of them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.tiling import HOPPER_BLOCK_M, HOPPER_NUM_CHUNKS, choose_num_splits
from dspark.kernels.runtime.target import TargetInfo

WINDOW_SIZE, MAX_BLOCK_SIZE = tl.constexpr(128), tl.constexpr(8)  # limited by shared memory
NUM_CHUNKS = tl.constexpr(HOPPER_NUM_CHUNKS)
CHUNKS_PER_PAIR = tl.constexpr(2)  # work ranges are aligned to pairs of chunks


@triton.constexpr_function
def get_tiles_per_request(block_size: int, num_heads: int) -> int:
    return -(-block_size * num_heads // HOPPER_BLOCK_M)


def partition_batch(
    target: TargetInfo, num_requests: int, block_size: int, num_heads: int
) -> tuple[int, int]:
    """Return `(num_programs, chunks_per_unit)`. `num_programs` is at most `target.num_sms`.

    The programs divide the batch evenly, in units of `chunks_per_unit` chunks.
    """
    tiles_per_request = get_tiles_per_request(block_size, num_heads)
    num_tiles, chunks_per_tile = num_requests * tiles_per_request, NUM_CHUNKS.value
    if num_tiles <= target.num_sms:
        num_splits = choose_num_splits(target, num_tiles, chunks_per_tile // CHUNKS_PER_PAIR.value)
        return num_tiles * num_splits, chunks_per_tile // num_splits
    programs_per_request = target.num_sms // num_requests
    if 3 * tiles_per_request <= 4 * programs_per_request:
        # The second wave would be small. Splitting its tiles within each request avoids most of it.
        return num_requests * programs_per_request, CHUNKS_PER_PAIR.value
    # Use the fewest programs that finish in num_waves: each additional one loads one more window.
    num_waves = triton.cdiv(num_tiles, target.num_sms)
    num_programs = triton.cdiv(num_tiles, num_waves)
    if (
        num_waves * block_size * num_heads % (5 * tiles_per_request) == 0
        and num_programs * num_waves - num_tiles < 4
    ):
        # Programs that stay a multiple of five rows apart lose up to 10% on an H100, which has five
        # HBM stacks. One more program makes the ranges uneven.
        num_programs = min(num_programs + 1, target.num_sms)
    return num_programs, chunks_per_tile


class WorkRange(NamedTuple):
    start_chunk: tl.tensor
    end_chunk: tl.tensor
    first_tile: tl.tensor  # the tile at step 0
    num_tiles: tl.tensor
    direction: tl.tensor


class WorkTile(NamedTuple):
    tile: tl.tensor
    request: tl.tensor
    is_first_tile: tl.tensor  # of its request, within the work range
    is_last_tile: tl.tensor  # of its request, and another request follows in the work range


@triton.jit
def get_work_range(
    units_per_program: tl.tensor,
    num_extra_units: tl.tensor,
    chunks_per_unit: tl.tensor,
    SINGLE_TILE: tl.constexpr,
) -> WorkRange:
    """Return this program's range: `units_per_program` units, and its share of the extra units."""
    program, num_programs = tl.program_id(0), tl.num_programs(0)
    num_units, num_extra = units_per_program.to(tl.int32), num_extra_units.to(tl.int32)
    if SINGLE_TILE:
        num_units, num_extra = 1, 0
    unit_size = chunks_per_unit.to(tl.int32)
    start_chunk = (program * num_units + program * num_extra // num_programs) * unit_size
    end_chunk = ((program + 1) * num_units + (program + 1) * num_extra // num_programs) * unit_size
    min_tile, max_tile = start_chunk // NUM_CHUNKS, (end_chunk - 1) // NUM_CHUNKS
    # Adjacent programs iterate in opposite directions, so they load a shared window concurrently.
    is_reversed = program % 2 == 1
    return WorkRange(
        start_chunk,
        end_chunk,
        tl.where(is_reversed, max_tile, min_tile),
        max_tile - min_tile + 1,
        tl.where(is_reversed, -1, 1),
    )


@triton.jit
def specialize_work_range(work_range: WorkRange, SINGLE_TILE: tl.constexpr) -> WorkRange:
    """With SINGLE_TILE, make the tile count a constant. It cannot enter a warpgroup as one."""
    if SINGLE_TILE:
        start_chunk, end_chunk, first_tile, _, _ = work_range
        one = tl.cast(1, tl.int32)
        work_range = WorkRange(start_chunk, end_chunk, first_tile, one, one)
    return work_range


@triton.jit
def get_work_tile(
    work_range: WorkRange, step: tl.tensor, B: tl.constexpr, H: tl.constexpr
) -> WorkTile:
    TILES_PER_REQUEST: tl.constexpr = get_tiles_per_request(B, H)
    tile = work_range.first_tile + step * work_range.direction
    request = tile // TILES_PER_REQUEST
    is_first_tile = (step == 0) | ((tile - work_range.direction) // TILES_PER_REQUEST != request)
    has_next_tile = step + 1 < work_range.num_tiles
    is_last_tile = has_next_tile & ((tile + work_range.direction) // TILES_PER_REQUEST != request)
    return WorkTile(tile, request, is_first_tile, is_last_tile)
