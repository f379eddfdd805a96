"""Find changes by another plug-in or the user to the code that a replacement bypasses."""

import functools
import inspect
import re
import sys
from collections.abc import Iterator, Mapping, Sequence, Set
from typing import Any

from torch import nn

from dspark.patching.envs import require
from dspark.patching.introspection import (
    get_local_helpers,
    get_referenced_names,
    iter_wrappers,
    unwrap_function,
)
from dspark.patching.patch import Member, PatchTarget

# The top-level packages, besides the engine's own, whose functions are no override.
TRUSTED_PACKAGES = {"dspark", "torch", "triton", *sys.stdlib_module_names} - {"unittest"}


class OverrideDetector:
    """Follows the functions `roots` of the engine `package` through the functions that they call.

    `kept_names` are not followed, because the replacement calls them too. The forward hooks of
    `modules` count as overrides.
    """

    def __init__(
        self,
        roots: Sequence[Member],
        package: str,
        kept_names: Set[str] = frozenset(),
        modules: Sequence[nn.Module] = (),
    ) -> None:
        self.roots, self.package, self.kept_names = roots, package, kept_names
        self._modules = modules
        self._scan()

    @classmethod
    def from_target(cls, target: PatchTarget, package: str) -> "OverrideDetector":
        roots = [*target.bypassed, *[(target.owner, target.name)] * (not target.wraps_original)]
        names = map(get_referenced_names, get_local_helpers(target.replacement))
        modules = [
            o for o, name in target.bypassed if isinstance(o, nn.Module) and name == "forward"
        ]
        return cls(roots, package, set().union(*names), modules)

    def get_override(self) -> str:
        """Describe a current override, or return an empty string. Rescan only after a change."""
        for namespace, name, value in self._bindings:
            if namespace.get(name) is not value:
                self._scan()
                break
        return self._override or next(filter(None, map(_get_hook, self._modules)), "")

    def _scan(self) -> None:
        self._bindings: list[tuple[Mapping[str, Any], str, Any]] = []
        self._override = next(iter([*self._iter_overrides()]), "")

    def _iter_overrides(self) -> Iterator[str]:
        owners = {id(owner): owner for owner, _ in self.roots}.values()
        pending, visited = [*self.roots], set()
        for owner, name in pending:
            if (id(owner), name) in visited:
                continue
            visited.add((id(owner), name))
            for function in self._bind(owner, name):
                if source := self._get_foreign_module(function, name):
                    label = getattr(owner, "__name__", type(owner).__name__)
                    yield f"{label}.{name} is overridden by {source}"
                function = unwrap_function(function)
                module = sys.modules.get(getattr(function, "__globals__", {}).get("__name__", ""))
                # An imported function is checked, but the library behind it is not followed.
                is_imported = inspect.ismodule(owner) and module is not owner
                if module and _get_package(module.__name__) == self.package and not is_imported:
                    names = sorted(get_referenced_names(function) - self.kept_names)
                    pending += [(o, n) for n in names for o in (module, *owners)]

    def _bind(self, owner: Any, name: str) -> list[Any]:
        """Return the definitions of the callable `owner.name`, and record where they are bound."""
        classes = () if inspect.ismodule(owner) else getattr(owner, "__mro__", type(owner).__mro__)
        namespaces = [vars(owner), *(vars(cls) for cls in classes if cls is not owner)]
        values = [namespace.get(name) for namespace in namespaces]
        functions = [
            value
            for value in values
            if (callable(value) or isinstance(value, classmethod))
            and not isinstance(value, type | nn.Module)
        ]
        if functions:
            end = max(index for index, value in enumerate(values) if value is not None) + 1
            self._bindings += zip(namespaces[:end], [name] * end, values, strict=False)
        # A wrapper around one of our patches takes effect, so only what lies behind that counts.
        patches = [getattr(f, "__dict__", {}).get("_dspark_patch") for f in functions]
        functions = [
            patch.saved if patch else f for f, patch in zip(functions, patches, strict=True)
        ]
        return [function for function in functions if function is not None]

    def _get_foreign_module(self, function: Any, name: str) -> str:
        for wrapper in iter_wrappers(function):
            namespace = wrapper.__globals__ if inspect.isfunction(wrapper) else {}
            module_name = str(namespace.get("__name__", type(wrapper).__module__))
            package = _get_package(module_name)
            if package == self.package:
                if ".plugins" in module_name:  # SGLang wraps another plug-in's hooks itself
                    return f"a hook in {module_name}"
            elif package not in TRUSTED_PACKAGES and not self._is_import(function, name, package):
                return module_name
        return ""

    def _is_import(self, function: Any, name: str, package: str) -> bool:
        """Return whether a module of the engine imports `function` from `package` by itself."""
        statement = re.compile(rf"^\s*(from|import) {re.escape(package)}\b", re.MULTILINE)
        return any(
            _get_package(module_name) == self.package
            and getattr(module, "__dict__", {}).get(name) is function
            and vars(module).get("__file__")
            and statement.search(inspect.getsource(module))
            for module_name, module in list(sys.modules.items())
        )


def require_no_override(instance: Any, package: str, method: str) -> None:
    """Fall back if `method` is overridden, for an `instance` that did not exist at patch time."""
    cls: type = type(instance)
    require(method not in vars(instance), f"{cls.__name__}.{method} is overridden on the instance")
    override = _get_class_detector(cls, method, package).get_override()
    if isinstance(instance, nn.Module) and method == "forward":
        override = override or _get_hook(instance)
    require(not override, override)


@functools.cache
def _get_class_detector(cls: type, method: str, package: str) -> OverrideDetector:
    return OverrideDetector([(cls, method)], package)


def _get_hook(module: nn.Module) -> str:
    shared = nn.modules.module
    has_hook = (
        module._forward_hooks
        or module._forward_pre_hooks
        or shared._global_forward_hooks
        or shared._global_forward_pre_hooks
    )
    return f"{type(module).__name__} has a forward hook" if has_hook else ""


def _get_package(module_name: str) -> str:
    return module_name.partition(".")[0]
