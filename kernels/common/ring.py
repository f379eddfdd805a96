"""Ring buffer indexing: position p is in column p mod W, and the newest `valid_len` are visible."""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.runtime.launch import TensorArg


@triton.jit
def get_ring_column(position: tl.tensor, W: tl.constexpr) -> tl.tensor:
    if W & (W - 1) == 0:
        column = position.to(tl.int32) & (W - 1)
    else:
        column = (position % W).to(tl.int32)
        column = tl.where(column < 0, column + W, column)
    return column


@triton.jit
def load_window_extent(
    start_pos: TensorArg, valid_len: TensorArg, row: tl.tensor, W: tl.constexpr
) -> tl.tuple:
    """Load the newest position of batch row `row`, and its number of visible positions."""
    newest_position = tl.load(get_pointer(start_pos, (row,))).to(tl.int64)
    if valid_len is None:
        num_valid = tl.minimum(newest_position, W) + 1
    else:
        num_valid = tl.load(get_pointer(valid_len, (row,))).to(tl.int64)
    return newest_position, num_valid


@triton.jit
def is_visible(
    column: tl.tensor, newest_position: tl.tensor, num_valid: tl.tensor, W: tl.constexpr
) -> tl.tensor:
    age = get_ring_column(get_ring_column(newest_position, W) - column, W)
    return (column < W) & (age < tl.minimum(tl.maximum(num_valid, 0), W).to(tl.int32))
