"""What can be determined about a function without running it."""

import builtins
import dis
import functools
import inspect
from collections import deque
from collections.abc import Callable, Iterator
from inspect import Parameter
from types import CodeType, ModuleType
from typing import Any

from torch import Tensor

Function = Callable[..., Any]

_BUILTIN_METHODS = {name for cls in (Tensor, dict, list, set, deque) for name in dir(cls)}


def get_parameters(function: Function) -> list[Parameter]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.replace(annotation=Parameter.empty) for parameter in parameters]


def compare_parameters(replacement: list[Parameter], original: list[Parameter]) -> Iterator[str]:
    """Yield the difference, if any. An option that only `original` has must be off by default."""
    replacement_names, original_names = ({p.name for p in side} for side in (replacement, original))
    num_positional = sum(p.kind != p.KEYWORD_ONLY for p in replacement)
    expected = [p for p in replacement if p.name in original_names or p.default is p.empty]
    actual = [
        p
        for index, p in enumerate(original)
        if p.name in replacement_names
        or not is_option_off(p.default)
        or (index < num_positional and p.kind != p.KEYWORD_ONLY)
    ]
    if inspect.Signature(expected) != inspect.Signature(actual):
        changed = ", ".join(sorted({*map(str, expected)} ^ {*map(str, actual)})) or "their order"
        yield f"has parameters that differ in {changed}"


def is_option_off(value: object) -> bool:
    return value is None or value is False


def get_bind_error(
    signature: inspect.Signature, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> str:
    """Return why `args` and `kwargs` do not match `signature`, or an empty string."""
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


def iter_wrappers(function: Any) -> Iterator[Any]:
    """Yield `function`, and each callable that it wraps or binds, from the outermost inward."""
    while function is not None:
        if inspect.ismethod(function) or isinstance(function, staticmethod | classmethod):
            function = function.__func__
        elif isinstance(function, functools.partial):
            function = function.func
        else:
            yield function
            function = getattr(function, "__dict__", {}).get("__wrapped__")


def unwrap_function(function: Any) -> Any:
    return [None, *iter_wrappers(function)][-1]


def get_referenced_names(function: Function | None) -> set[str]:
    """Return the globals, attributes and string constants in the code of `function`."""
    code = getattr(unwrap_function(function), "__code__", None)
    codes = list(_iter_code_objects(code)) if code else []
    constants = {value for code in codes for value in code.co_consts if isinstance(value, str)}
    return {name for code in codes for name in code.co_names} | set(
        filter(str.isidentifier, constants)
    )


def get_local_helpers(function: Function) -> list[Function]:
    """Return `function`, and each function of its module that it calls directly or indirectly."""
    functions = [unwrap_function(function)]
    for caller in functions:
        namespace = getattr(caller, "__globals__", {})
        for name in sorted(get_referenced_names(caller)):
            helper = namespace.get(name)
            if getattr(helper, "__globals__", None) is namespace and helper not in functions:
                functions.append(helper)
    return functions


def get_used_state(function: Function, module: ModuleType, known_names: set[str]) -> set[str]:
    """Return the engine's attributes and globals that `function` or its helpers use.

    A helper is a function or method that `module` defines. One in `known_names` is not followed.
    """
    classes = [c for c in vars(module).values() if inspect.isclass(c)]
    namespaces = [vars(module), *(vars(c) for c in classes if c.__module__ == module.__name__)]
    used: set[str] = set()
    visited: set[str] = set()
    pending = [function]
    while pending:
        for name in set(_iter_engine_names(inspect.unwrap(pending.pop()))) - visited:
            values = (namespace.get(name) for namespace in namespaces)
            helpers = [
                f for f in values if inspect.isfunction(f) and f.__module__ == module.__name__
            ]
            if helpers and name not in known_names:
                visited.add(name)
                pending += helpers
            else:
                used.add(name)
    return used


def _iter_engine_names(function: Function) -> Iterator[str]:
    """Yield all names but those of Python, PyTorch and other modules, and `getattr`'s strings."""
    for code in _iter_code_objects(function.__code__):
        is_external = in_getattr = False
        for instruction in dis.get_instructions(code):
            opname, name = instruction.opname, instruction.argval
            if opname in ("LOAD_GLOBAL", "STORE_GLOBAL"):
                value = function.__globals__.get(name)
                in_getattr |= name in ("getattr", "hasattr", "setattr")
                is_torch = str(getattr(value, "__module__", "")).startswith("torch")
                is_external = inspect.ismodule(value) or is_torch or hasattr(builtins, name)
                if not is_external:
                    yield name
            elif opname.endswith(("_ATTR", "_METHOD")):
                if not (is_external or name in _BUILTIN_METHODS):
                    yield name
            elif opname != "EXTENDED_ARG":
                is_external = False
                if in_getattr and opname == "LOAD_CONST" and isinstance(name, str):
                    in_getattr = False
                    yield name


def _iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _iter_code_objects(constant)
