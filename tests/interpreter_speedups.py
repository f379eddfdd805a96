"""Remove repeated work from Triton's interpreter, which spends most of its time on types.

Triton's code still computes every value, except the exact conversion from bf16 to fp32.
"""

import dataclasses
import functools

import numpy as np
import triton.language as tl
from triton.runtime import interpreter


def install_speedups():
    _patch_language_once_per_launch()
    # Outside debug mode, the results of the overflow checks are discarded.
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)
    interpreter._get_np_dtype = _cache_by_type_name(interpreter._get_np_dtype)
    _cache_block_types()
    _cache_tensor_attributes()
    _skip_broadcast_of_equal_shapes()
    _cache_computation_types()
    _widen_bf16_by_shift()


def _patch_language_once_per_launch():
    """Triton patches `tl` or `tl.core` again at each call of a helper function that imports it."""
    launch, patch_language, scopes = interpreter.GridExecutor.__call__, interpreter._patch_lang, {}

    @functools.cache
    def get_language_modules(function):
        return tuple(x for x in function.__globals__.values() if x is tl or x is tl.core)

    def patch_language_once(function):
        modules = get_language_modules(function)
        if modules not in scopes:
            scopes[modules] = patch_language(function)
        return scopes[modules]

    def clear_scopes_and_launch(*args, **kwargs):
        scopes.clear()  # the previous launch has undone its patches
        return launch(*args, **kwargs)

    interpreter._patch_lang = patch_language_once
    interpreter.GridExecutor.__call__ = clear_scopes_and_launch


def _cache_by_type_name(function):
    """Cache a function of one Triton type. Pointer and block types are not hashable."""
    results = {}

    def call_cached(triton_type):
        if triton_type.name not in results:
            results[triton_type.name] = function(triton_type)
        return results[triton_type.name]

    return call_cached


def _cache_block_types():
    initialize, attributes = tl.block_type.__init__, {}

    def initialize_cached(self, element_ty, shape):
        key = element_ty.name, *shape
        if key not in attributes:
            initialize(self, element_ty, shape)
            attributes[key] = dict(vars(self))
        vars(self).update(attributes[key], element_ty=element_ty)

    tl.block_type.__init__ = initialize_cached


def _cache_tensor_attributes():
    initialize, attributes = tl.tensor.__init__, {}

    def initialize_cached(self, handle, type):
        if type.name not in attributes:
            initialize(self, None, type)
            attributes[type.name] = dict(vars(self))
        vars(self).update(attributes[type.name], handle=handle, type=type, dtype=type.scalar)

    tl.tensor.__init__ = initialize_cached


def _skip_broadcast_of_equal_shapes():
    semantic = interpreter.interpreter_semantic
    broadcast = semantic.broadcast_impl_value

    def broadcast_if_needed(lhs, rhs):
        is_equal = lhs.shape.values == rhs.shape.values
        return (lhs, rhs) if is_equal else broadcast(lhs, rhs)

    semantic.broadcast_impl_value = broadcast_if_needed


def _cache_computation_types():
    semantic, results = interpreter.interpreter_semantic, {}
    compute_type = semantic.computation_type_impl

    def compute_type_cached(lhs_type, lhs_is_scalar, rhs_type, *flags):
        key = lhs_type.name, lhs_is_scalar, rhs_type.name, *flags
        if key not in results:
            results[key] = compute_type(lhs_type, lhs_is_scalar, rhs_type, *flags)
        return results[key]

    semantic.computation_type_impl = compute_type_cached


def _widen_bf16_by_shift():
    convert = interpreter._convert_float

    def convert_float(values, source_type, target_type, rounding_mode):
        if source_type.is_bf16() and target_type.is_fp32():
            return values.view(np.uint16).astype(np.uint32) << np.uint32(16)
        return convert(values, source_type, target_type, rounding_mode)

    interpreter._convert_float = convert_float
