"""The output of window attention: rows in the input dtype, or FP8 values and scales.

`row` is an index into the B·H query rows of one request.
"""

from typing import NamedTuple, TypeAlias

import triton
import triton.language as tl

from dspark.kernels.common.addressing import RowPointers, get_pointer
from dspark.kernels.common.fp8 import compute_scale_exponent, encode_fp8, exponent_to_scale
from dspark.kernels.runtime.launch import TensorArg

OUTPUT_GROUP_SIZE = tl.constexpr(128)  # output channels that share a scale
MIN_OUTPUT_AMAX = tl.constexpr(1e-10)


class DenseOutput(NamedTuple):
    out: TensorArg  # contiguous, since constant strides save instructions
    INVERSE_ROPE: tl.constexpr = True
    IS_FP8: tl.constexpr = False


class Fp8Output(NamedTuple):
    out: TensorArg  # [G, B, groups, HEADS_PER_GROUP·D]
    scales: TensorArg  # [G, B, groups, HEADS_PER_GROUP·D / 128]
    HEADS_PER_GROUP: tl.constexpr
    NATIVE_FP8: tl.constexpr
    INVERSE_ROPE: tl.constexpr = True
    IS_FP8: tl.constexpr = True


OutputArgs: TypeAlias = tl.tuple  # DenseOutput or Fp8Output


@triton.jit
def get_output_rows(
    output: OutputArgs,
    request: tl.tensor,
    row: tl.tensor,
    B: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
) -> RowPointers:
    if output.IS_FP8:
        group_pointers = get_pointer(
            output.out, (request, row // H, row % H // output.HEADS_PER_GROUP)
        )
        pointers = group_pointers + row % output.HEADS_PER_GROUP * D
    else:
        pointers = output.out.pointer + request.to(tl.int64) * (B * H * D) + row * D
    return RowPointers(pointers, 1, row < B * H)


@triton.jit
def get_scale_rows(
    output: Fp8Output,
    request: tl.tensor,
    row: tl.tensor,
    B: tl.constexpr,
    H: tl.constexpr,
    D: tl.constexpr,
) -> RowPointers:
    index = (
        request,
        row // H,
        row % H // output.HEADS_PER_GROUP,
        row % output.HEADS_PER_GROUP * (D // OUTPUT_GROUP_SIZE),
    )
    return RowPointers(get_pointer(output.scales, index), output.scales.strides[3], row < B * H)


@triton.jit
def store_scales(scales: RowPointers, channel: tl.tensor, amax: tl.tensor) -> tl.tensor:
    """Store each row's scale for the group that contains `channel`, and return its exponent."""
    exponent = compute_scale_exponent(amax, MIN_OUTPUT_AMAX)
    offset = channel // OUTPUT_GROUP_SIZE * scales.stride_d
    tl.store(scales.pointers + offset, exponent_to_scale(exponent), scales.mask)
    return exponent


@triton.jit
def quantize_output(
    chunks: tl.tuple,
    inv_row_sum: tl.tensor,
    scales: RowPointers,
    channel: tl.tensor,
    NATIVE_FP8: tl.constexpr,
) -> tl.tuple:
    """Normalize and quantize the fp32 `chunks` of the group at `channel`, and store its scales."""
    magnitudes = tl.abs(chunks[0])
    for i in tl.static_range(1, len(chunks)):
        magnitudes = tl.maximum(magnitudes, tl.abs(chunks[i]))
    exponent = store_scales(scales, channel, tl.max(magnitudes, 1) * inv_row_sum)
    multiplier = (inv_row_sum * exponent_to_scale(254 - exponent))[:, None]
    fp8_values: tl.tuple = ()
    for i in tl.static_range(len(chunks)):
        fp8_values = fp8_values + (encode_fp8(chunks[i] * multiplier, NATIVE_FP8),)
    return fp8_values
