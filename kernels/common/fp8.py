"""FP8 e4m3 quantization with a power-of-two scale per channel group, for Triton and Gluon.

A scale is stored as its biased fp32 exponent. NATIVE_FP8 means that the target has e4m3 conversion
instructions.
"""

import triton
import triton.language as tl

from dspark.kernels.runtime.interpreter import round_to

GROUP_SIZE = tl.constexpr(64)  # channels of a key that share a scale
FP8_NAN = tl.constexpr(0x7F)
MIN_KEY_AMAX = tl.constexpr(1e-4)  # lower bound on a group's amax when computing its scale


@triton.jit
def exponent_to_scale(exponent: tl.tensor) -> tl.tensor:
    return (exponent << 23).to(tl.float32, bitcast=True)


@triton.jit
def compute_scale_exponent(amax: tl.tensor, MIN_AMAX: tl.constexpr) -> tl.tensor:
    """Return the exponent of the smallest scale with `amax / scale` <= 448 = 1.75 · 2^8."""
    return ((tl.maximum(amax, MIN_AMAX).to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23) - 8


@triton.jit
def _round_to_e4m3(x: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """Round `x` to the nearest e4m3 value times the scale of `exponent`.

    Adding and subtracting `ROUNDING_BIAS * binade` drops the bits below the e4m3 mantissa.
    """
    binade = (x.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    binade = tl.maximum(binade, exponent_to_scale(exponent - 6))
    ROUNDING_BIAS: tl.constexpr = 1.5 * 2**20
    return tl.fma(binade, -ROUNDING_BIAS, tl.fma(binade, ROUNDING_BIAS, x))


@triton.jit
def encode_fp8(x: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Convert fp32 `x`, already divided by its scale, to e4m3 bytes."""
    if NATIVE_FP8:
        fp8_values = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        sign = x.to(tl.int32, bitcast=True) >> 24 & 0x80
        magnitude = _round_to_e4m3(tl.minimum(tl.abs(x), 448.0), tl.full((), 127, tl.int32))
        bits = (magnitude * (1 / 256)).to(tl.float16).to(tl.int16, bitcast=True) >> 7
        fp8_values = tl.where(x == x, sign | bits, FP8_NAN).to(tl.uint8)
    return fp8_values


@triton.jit
def decode_fp8(fp8_values: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Convert e4m3 bytes to fp32.

    Without NATIVE_FP8, the exponent and mantissa move into an fp16, one bit below its own fields,
    which gives 1/256 of the value.
    """
    if NATIVE_FP8:
        values = fp8_values.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(tl.float32)
    else:
        bits = fp8_values.to(tl.int8, bitcast=True).to(tl.int16) << 7 & -0x4080
        values = bits.to(tl.float16, bitcast=True).to(tl.float32) * 256
        values = tl.where(tl.abs(values) == 480, float("nan"), values)
    return values


@triton.jit
def split_groups(x: tl.tensor, MAX_GROUP_WIDTH: tl.constexpr) -> tl.tuple:
    """Return keys `x` [rows, channels] as [rows, groups, width], and each group's exponent."""
    GROUP_WIDTH: tl.constexpr = min(MAX_GROUP_WIDTH, x.shape[1])
    x = tl.reshape(x, (x.shape[0], x.shape[1] // GROUP_WIDTH, GROUP_WIDTH))
    return x, compute_scale_exponent(tl.max(tl.abs(x), 2), MIN_KEY_AMAX)


@triton.jit
def round_normalized(x: tl.tensor, dtype: tl.constexpr, ROUNDING: tl.constexpr) -> tl.tensor:
    """Round keys `x` to `dtype` between RMSNorm and RoPE, if the model's own code does."""
    if ROUNDING == "v4" or ROUNDING == "v41":
        x = round_to(x, dtype).to(tl.float32)
    return x


@triton.jit
def round_key(
    x: tl.tensor, is_nope: tl.tensor, dtype: tl.constexpr, ROUNDING: tl.constexpr
) -> tl.tensor:
    """Quantize and dequantize fp32 keys `x` [rows, whole groups], after RMSNorm and RoPE.

    `is_nope` marks the channels without RoPE. ROUNDING is None, "v4", "v41", or "pages", which is
    "v4" without `round_normalized`.
    """
    if ROUNDING == "v41":
        groups, exponents = split_groups(round_to(x, dtype).to(tl.float32), GROUP_SIZE // 2)
        x = tl.reshape(_round_to_e4m3(groups, exponents[:, :, None]), x.shape)
    elif ROUNDING is not None:
        groups, exponents = split_groups(tl.where(is_nope[None, :], x, 0.0), GROUP_SIZE)
        rope_values = round_to(x, tl.bfloat16 if ROUNDING == "pages" else dtype).to(tl.float32)
        # Select in the grouped shape: in Gluon 3.9, a reshape round trip can change the layout.
        is_quantized = tl.reshape(tl.broadcast_to(is_nope[None, :], x.shape), groups.shape)
        rounded = _round_to_e4m3(groups, exponents[:, :, None])
        rope_values = tl.reshape(rope_values, groups.shape)
        x = tl.reshape(tl.where(is_quantized, rounded, rope_values), x.shape)
    return x
