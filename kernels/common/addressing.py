"""Pointer arithmetic, loads and stores on `TensorArg` kernel arguments."""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.runtime.interpreter import round_to
from dspark.kernels.runtime.launch import TensorArg


class RowPointers(NamedTuple):
    """The rows of a tile. A row whose `mask` is false loads as zeros and is not stored."""

    pointers: tl.tensor  # to channel 0 of each row
    stride_d: tl.tensor
    mask: tl.tensor


@triton.constexpr_function
def next_power_of_2(size: int) -> int:
    """Return the smallest power of two that is at least `size`."""
    return 1 << (size - 1).bit_length()


@triton.jit
def get_pointer(tensor: TensorArg, index: tl.tuple) -> tl.tensor:
    """Return pointers to `tensor[index]`, with 64-bit offsets. `index` may omit trailing axes."""
    pointer = tensor.pointer
    for axis in tl.static_range(len(index)):
        pointer = pointer + index[axis].to(tl.int64) * tensor.strides[axis]
    return pointer


@triton.jit
def get_row_pointers(tensor: TensorArg, index: tl.tuple, mask: tl.tensor) -> RowPointers:
    # Triton 3.9's interpreter widens the `&` of a scalar and a tile of booleans to integers.
    return RowPointers(
        get_pointer(tensor, index), tensor.strides[len(tensor.strides) - 1], mask != 0
    )


@triton.jit
def get_tile_pointers(rows: RowPointers, offs_d: tl.tensor, DIM: tl.constexpr) -> tl.tuple:
    """Return pointers and a mask, both [rows, channels]. `offs_d` outside [0, DIM) is masked."""
    in_bounds = (offs_d >= 0) & (offs_d < DIM)
    pointers = rows.pointers[:, None] + offs_d.to(tl.int64)[None, :] * rows.stride_d
    return pointers, rows.mask[:, None] & in_bounds[None, :]


@triton.jit
def load_tile(rows: RowPointers, offs_d: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    pointers, mask = get_tile_pointers(rows, offs_d, DIM)
    return tl.load(pointers, mask, other=0.0)


@triton.jit
def store_tile(rows: RowPointers, offs_d: tl.tensor, DIM: tl.constexpr, values: tl.tensor) -> None:
    """Store fp32 `values`, rounded to the dtype of `rows`."""
    pointers, mask = get_tile_pointers(rows, offs_d, DIM)
    tl.store(pointers, round_to(values, pointers.dtype.element_ty), mask)


@triton.jit
def is_in_range(index: tl.tensor, size: tl.tensor) -> tl.tensor:
    return (index >= 0) & (index < size)
