"""Tile size heuristics for the attention kernels that keep a tile's scores in registers."""

from typing import Any, NamedTuple

import triton

from dspark.kernels.common.addressing import next_power_of_2
from dspark.kernels.runtime.errors import UnsupportedValueError
from dspark.kernels.runtime.target import TargetInfo

MIN_MMA_DIM = 16  # the smallest dimension of a tensor core tile

# Hopper tile sizes: the M of a warpgroup MMA, and the channels in a swizzled shared memory row.
HOPPER_BLOCK_M, HOPPER_BLOCK_D, HOPPER_HEAD_DIM = 64, 64, 512
HOPPER_NUM_CHUNKS = HOPPER_HEAD_DIM // HOPPER_BLOCK_D


@triton.constexpr_function
def get_mma_dim(size: int) -> int:
    """Return the smallest valid `tl.dot` dimension that is at least `size`."""
    return next_power_of_2(max(size, MIN_MMA_DIM))


class ProblemShape(NamedTuple):
    num_groups: int
    num_rows: int  # queries per group; they share the group's keys
    num_keys: int
    head_dim: int
    element_size: int


class TileConfig(NamedTuple):
    """A program processes `block_m` queries, in chunks of `block_d` channels."""

    block_m: int
    block_d: int
    num_tiles: int
    options: dict[str, Any]


def choose_tile_config(target: TargetInfo, problem: ProblemShape) -> TileConfig:
    """Choose tile sizes independently of `num_groups`, so that results are batch-invariant."""
    num_groups, num_rows, num_keys, head_dim, element_size = problem
    # An fp32 dot reads both the keys and the larger probability tile from shared memory.
    fp32_bytes = (num_keys + floor_power_of_2(num_keys - 1) + 2 * MIN_MMA_DIM) * MIN_MMA_DIM * 4
    if element_size == 4 and fp32_bytes > target.max_shared_memory:
        raise UnsupportedValueError(
            f"q: expected 16-bit data for a tile of {num_keys} keys, got float32, which needs "
            f"{fp32_bytes} bytes of shared memory but the target has {target.max_shared_memory}"
        )
    # fp32 runs on the FMA units, fully unrolled, so its tiles must be small to compile in time.
    max_block_size = 64 if element_size == 2 else MIN_MMA_DIM
    block_m = get_mma_dim(min(max_block_size, num_rows, floor_power_of_2(11264 // num_keys)))
    block_d = get_mma_dim(
        min(max_block_size, head_dim, floor_power_of_2(block_m * 128 // num_keys))
    )
    stage_bytes = (num_keys + block_m) * block_d * element_size
    num_stages = min(3, max(1, target.max_shared_memory // 2 // stage_bytes))
    if block_m > MIN_MMA_DIM and num_keys <= 192:
        num_warps = block_m // MIN_MMA_DIM  # whole rows per warp: no cross-warp softmax
    else:
        num_warps = 4 if num_keys <= 256 else 8
    num_tiles = num_groups * triton.cdiv(num_rows, block_m)
    return TileConfig(block_m, block_d, num_tiles, dict(num_warps=num_warps, num_stages=num_stages))


def choose_num_splits(target: TargetInfo, num_tiles: int, max_splits: int) -> int:
    """Choose how many programs split a tile's output channels, to occupy idle SMs.

    Each split recomputes the tile's scores.
    """
    return floor_power_of_2(min(max_splits, target.num_sms // max(num_tiles, 1)))


def floor_power_of_2(limit: int) -> int:
    return 1 << max(limit.bit_length() - 1, 0)
