"""A sum whose rounding is the same in every kernel, whatever the tile's layout."""

import triton
import triton.language as tl

MMA_VECTOR_SIZE = tl.constexpr(2)  # adjacent columns that a thread holds in an MMA's result


@triton.constexpr_function
def _log2(size: int) -> int:
    return size.bit_length() - 1


@triton.jit
def sum_in_fixed_order(x: tl.tensor, VECTOR_SIZE: tl.constexpr) -> tl.tensor:
    """Sum the rows of fp32 `x` in pairs: within each vector of adjacent columns, then by halves.

    `tl.sum` adds in the order of the layout. This order is as fast where a thread holds vectors
    of VECTOR_SIZE columns. In Gluon the result's layout equals that of `gl.sum`, by another name.
    """
    for _ in tl.static_range(_log2(min(VECTOR_SIZE, x.shape[1]))):
        x = tl.sum(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)), 2)
    for _ in tl.static_range(_log2(x.shape[1])):
        x = tl.sum(tl.reshape(x, (x.shape[0], 2, x.shape[1] // 2)), 1)
    return tl.sum(x, 1)
