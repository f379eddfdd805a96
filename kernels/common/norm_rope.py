"""RMSNorm and RoPE. No function creates an index tensor, so Triton and Gluon kernels share them."""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import RowPointers, get_pointer, get_row_pointers, load_tile
from dspark.kernels.common.fp8 import round_key, round_normalized
from dspark.kernels.runtime.launch import AlignedTensorArg, TensorArg


def make_cos_sin_arg(freqs: torch.Tensor) -> AlignedTensorArg:
    """View `freqs` [..., R/2, 2] as rows of R channels: cos, sin, cos, sin, ..."""
    return AlignedTensorArg(freqs, (*freqs.stride()[:-2], 1))


@triton.jit
def load_cos_sin(
    table: TensorArg, index: tl.tuple, row_mask: tl.tensor, offs_d: tl.tensor, R: tl.constexpr
) -> tl.tensor:
    """Load channels `offs_d` of the rows `table[index]`.

    `table` comes from `make_cos_sin_arg`, or is [..., R/2, 2] with arbitrary strides.
    """
    if len(table.strides) == len(index) + 1:
        cos_sin = load_tile(get_row_pointers(table, index, row_mask), offs_d, R)
    else:
        stride_pair, stride_sin = table.strides[len(index)], table.strides[len(index) + 1]
        offsets = (offs_d >> 1) * stride_pair + (offs_d & 1) * stride_sin
        mask = (row_mask != 0)[:, None] & ((offs_d >= 0) & (offs_d < R))[None, :]
        cos_sin = tl.load(get_pointer(table, index)[:, None] + offsets[None, :], mask, other=0.0)
    return cos_sin


@triton.jit
def sum_squares(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.float32)
    return tl.sum(x * x, 1)


@triton.jit
def compute_inverse_rms(sum_of_squares: tl.tensor, eps: tl.tensor, D: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(sum_of_squares * (1.0 / D) + eps)


@triton.jit
def apply_rope(x: tl.tensor, cos_sin: tl.tensor, INVERSE: tl.constexpr = False) -> tl.tensor:
    """Rotate adjacent channel pairs of fp32 `x` [rows, channels] by `cos_sin` of that shape."""
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    cos, sin = tl.split(tl.reshape(cos_sin, (x.shape[0], x.shape[1] // 2, 2)))
    if INVERSE:
        sin = -sin
    # These FMAs match the engines' kernels, including the sign of zero. The compiler's own
    # contraction varies.
    rotated = tl.join(tl.fma(even, cos, odd * sin * -1.0), tl.fma(even, sin, odd * cos))
    return tl.reshape(rotated, x.shape)


@triton.jit
def apply_norm_rope(
    x: tl.tensor,
    norm_weight: tl.tensor,
    cos_sin_rows: RowPointers,
    offs_d: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    NORM_DIM: tl.constexpr,
    INVERSE: tl.constexpr = False,
    ROUNDING: tl.constexpr = None,
) -> tl.tensor:
    """Apply RMSNorm and RoPE to whole rows `x`, and return fp32.

    Normalize the first NORM_DIM channels, multiply by `norm_weight` unless it is None, and rotate
    the last R channels by `cos_sin_rows`.
    """
    dtype: tl.constexpr = x.dtype
    if R > 0:
        # Load first: the compiler does not move a load across a reduction.
        cos_sin = load_tile(cos_sin_rows, offs_d - (D - R), R)
    x = x.to(tl.float32)
    if NORM_DIM == D:
        x *= compute_inverse_rms(sum_squares(x), eps, D)[:, None]
    elif NORM_DIM > 0:
        norm_mask = (offs_d < NORM_DIM)[None, :]
        inverse_rms = compute_inverse_rms(sum_squares(tl.where(norm_mask, x, 0.0)), eps, NORM_DIM)
        x *= tl.where(norm_mask, inverse_rms[:, None], 1.0)
    if norm_weight is not None:
        x *= norm_weight.to(tl.float32)
    x = round_normalized(x, dtype, ROUNDING)
    if R > 0:
        x = tl.where((offs_d >= D - R)[None, :], apply_rope(x, cos_sin, INVERSE), x)
    return round_key(x, offs_d < D - R, dtype, ROUNDING)
