"""Check that the engine has the functions and attributes that a replacement was written for."""

import ast
import importlib
import importlib.metadata
import inspect
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from packaging.specifiers import SpecifierSet

from dspark.kernels.runtime.errors import UnsupportedValueError
from dspark.patching.introspection import (
    compare_parameters,
    get_bind_error,
    get_local_helpers,
    get_parameters,
    get_referenced_names,
    get_used_state,
    unwrap_function,
)
from dspark.patching.patch import PatchTarget


class UnknownUpstreamError(RuntimeError):
    """The engine's code differs from the code that the adapter was written for."""


def require_version(distribution: str, specifier: str) -> None:
    """`specifier` is a version range such as "==0.36.*"."""
    version = importlib.metadata.version(distribution)
    if not SpecifierSet(specifier).contains(version, prereleases=True):
        raise UnknownUpstreamError(f"expected {distribution}{specifier}, found {version}")


def import_owner(module_name: str, class_name: str = "") -> Any:
    """Return the engine's module `module_name`, or its class `class_name`."""
    try:
        module = importlib.import_module(module_name)
    except ImportError as error:
        if error.name == module_name.partition(".")[0]:
            raise  # the whole engine is missing
        if isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(
            f"{error.name}."
        ):
            raise UnknownUpstreamError(f"module {module_name} is missing") from error
        raise UnsupportedValueError(f"{module_name} cannot be imported: {error}") from error
    owner = getattr(module, class_name, None) if class_name else module
    if owner is None and getattr(module.__spec__, "_initializing", False):
        raise UnsupportedValueError(f"the patch ran before {module_name} had defined {class_name}")
    if owner is None:
        raise UnknownUpstreamError(f"{module_name} has no class {class_name}")
    return owner


def check_compatibility(targets: Sequence[PatchTarget]) -> None:
    """Raise `UnknownUpstreamError` with every difference."""
    differences = [f"{t.label} {found}" for t in targets for found in _iter_differences(t)]
    if differences:
        raise UnknownUpstreamError("; ".join(dict.fromkeys(differences)))


def _iter_differences(target: PatchTarget) -> Iterator[str]:
    original = getattr(target.owner, target.name, target.default)
    if not callable(original):
        yield "is missing"
        return
    has_self = not inspect.ismodule(target.owner)
    expected = get_parameters(target.replacement)[target.wraps_original + has_self :]
    is_variadic = any(p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD) for p in expected)
    if original is not target.default and not is_variadic:
        actual = get_parameters(original)[inspect.isclass(target.owner) :]
        yield from compare_parameters(expected, actual)
    if required := set(target.required_names.split()):
        known = required.union(target.allowed_names.split())
        used = get_used_state(original, inspect.getmodule(target.owner) or target.owner, known)
        if unknown := used - known:
            yield f"uses {', '.join(sorted(unknown))}, which the replacement would not update"
        if missing := required - used:
            yield f"does not use {', '.join(sorted(missing))}"
    for owner, name in target.callers:
        if target.name not in get_referenced_names(getattr(owner, name, None)):
            yield f"is not called by {name}, so replacing it would have no effect"
    if target.variables:
        for function in get_local_helpers(target.replacement):
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))):
                yield from _check_expression(node, target)


def _check_expression(node: ast.AST, target: PatchTarget) -> Iterator[str]:
    """Check an attribute or a method call of one of `target.variables` in the replacement."""
    if isinstance(node, ast.Attribute):
        owner = _evaluate(node.value, target)
        if owner is not None and not _has_attribute(owner, node.attr):
            yield f"needs {ast.unparse(node)}, which is missing"
    elif isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        callee = _evaluate(node.func, target)
        callee = callee.forward if isinstance(callee, torch.nn.Module) else callee
        if inspect.isfunction(unwrap_function(callee)):
            is_unbound = inspect.isclass(_evaluate(node.func.value, target))
            args = (None,) * (len(node.args) + is_unbound)
            kwargs = dict.fromkeys(keyword.arg or "" for keyword in node.keywords)
            if error := get_bind_error(inspect.signature(callee), args, kwargs):
                yield f"cannot call {ast.unparse(node.func)}: {error}"


def _evaluate(node: ast.AST, target: PatchTarget) -> Any:
    """Return the value of a chain of attributes on one of `target.variables`, or else None."""
    if isinstance(node, ast.Name):
        return target.variables.get(node.id)
    if isinstance(node, ast.Attribute) and (owner := _evaluate(node.value, target)) is not None:
        value = getattr(owner, node.attr, None)
        return None if inspect.isclass(owner) and not inspect.isfunction(value) else value
    return None


def _has_attribute(owner: Any, name: str) -> bool:
    """Return whether `owner` has `name`. A class stands for an instance that does not exist yet."""
    if hasattr(owner, name) or not inspect.isclass(owner):
        return hasattr(owner, name)
    return any(
        name in inspect.get_annotations(cls)
        or name in get_referenced_names(vars(cls).get("__init__"))
        for cls in owner.__mro__
    )
