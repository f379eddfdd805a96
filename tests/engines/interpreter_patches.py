"""Importing this fixes the bugs of Triton's interpreter that affect the engines' own kernels."""

import numpy as np
import torch
import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime import interpreter

original_convert, original_binary_op = (
    interpreter._convert_float,
    interpreter.InterpreterBuilder.binary_op,
)


def convert_to_nearest(values, source, target, mode):
    """The interpreter truncates to bf16, and loses carries and subnormals on the way to FP8."""
    narrow_types = {
        tl.bfloat16: (torch.bfloat16, torch.uint16),
        tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8),
    }
    if source != tl.float32 or target not in narrow_types:
        return original_convert(values, source, target, mode)
    dtype, bits = narrow_types[target]
    return torch.from_numpy(np.array(values).view(np.float32)).to(dtype).view(bits).numpy()


def binary_op_with_booleans(self, *arguments):
    """The interpreter gives a comparison of scalars the type of its operands."""
    result = original_binary_op(self, *arguments)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


interpreter._convert_float = convert_to_nearest
interpreter.InterpreterBuilder.binary_op = binary_op_with_booleans
libdevice.log1p = lambda x: tl.log(1 + x)
