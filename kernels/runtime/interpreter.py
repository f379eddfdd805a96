"""Workarounds for Triton's interpreter, as functions that are also correct when compiled.

The interpreter truncates fp32 to bf16, multiplies bf16 tiles as integers, propagates NaN in a
maximum, loses the constexprs in a named tuple, and (3.6 with NumPy 2.4 or later) cannot loop to a
run-time bound.
"""

import functools
from typing import Any

import triton
import triton.language as tl

from dspark.kernels.runtime.triton_compat import IS_INTERPRETER_ENABLED, get_interpreted_int

INTERPRETED = tl.constexpr(IS_INTERPRETER_ENABLED)


def to_interpreter_argument(argument: Any) -> Any:
    """Unwrap constexprs. Those in a named tuple are unwrapped on access, or they become tensors."""
    if hasattr(argument, "_fields"):
        tuple_type: Any = type(argument)
        return _make_unwrapping_type(tuple_type)(*argument)
    return _unwrap_constexpr(argument)


def _unwrap_constexpr(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


@functools.cache
def _make_unwrapping_type(tuple_type: Any) -> type:
    def get_field(self: Any, name: str) -> Any:
        return _unwrap_constexpr(tuple_type.__getattribute__(self, name))

    return type(tuple_type.__name__, (tuple_type,), {"__getattribute__": get_field})


@triton.jit
def round_to(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Round fp32 to the nearest value of `dtype`, ties to even."""
    if INTERPRETED and dtype == tl.bfloat16:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16, 0x7FFF)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(dtype)
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor = None) -> tl.tensor:
    """Return `acc + a @ b` in fp32. fp32 inputs are not truncated to TF32."""
    if INTERPRETED:
        a, b = a.to(tl.float32), b.to(tl.float32)
    return tl.dot(a, b, acc, input_precision="ieee")


@triton.jit
def clamp_min(x: tl.tensor, min_value: tl.constexpr) -> tl.tensor:
    """Return `max(x, min_value)`, or `min_value` where `x` is NaN."""
    if INTERPRETED:
        x = tl.where(x == x, x, min_value)
    return tl.maximum(x, min_value)


@triton.jit
def _identity(x: tl.tensor) -> tl.tensor:
    return x


# Wrap every run-time argument of `range` in this.
as_loop_bound = get_interpreted_int if INTERPRETED else _identity
