"""Calls of the CUDA driver API that neither PyTorch nor Triton offers."""

import ctypes
import functools

_PREFERRED_SHARED_MEMORY_CARVEOUT = 9  # a CUfunction_attribute, in percent


@functools.cache
def _load_driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def call_driver(name: str, *arguments: object) -> None:
    if status := getattr(_load_driver(), name)(*arguments):
        raise RuntimeError(f"{name} failed with CUDA error {status}")


def set_max_carveout(function: int) -> None:
    """Have the kernel with the handle `function` prefer the most shared memory over L1."""
    attribute = _PREFERRED_SHARED_MEMORY_CARVEOUT
    call_driver("cuFuncSetAttribute", ctypes.c_void_p(function), attribute, 100)
