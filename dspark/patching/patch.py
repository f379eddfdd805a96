"""Install a replacement for an attribute of the engine, with a fallback, and restore it again."""

import contextlib
import functools
import inspect
import logging
import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from types import MethodType
from typing import Any, NamedTuple

from torch import Tensor

from dspark import metrics
from dspark.kernels.runtime.errors import UnsupportedError
from dspark.patching.envs import require_device
from dspark.patching.introspection import Function, get_bind_error, is_option_off

logger = logging.getLogger("dspark")

Member = tuple[Any, str]  # a module, class or instance, and the name of one of its attributes


class RequiredComponentError(RuntimeError):
    """A component that `DSPARK_REQUIRE` lists stays the engine's."""

    @classmethod
    def from_reasons(cls, reasons: Mapping[str, str]) -> "RequiredComponentError":
        statuses = "; ".join(format_stock_statuses(reasons))
        return cls(f"DSPARK_REQUIRE: expected {', '.join(reasons)} to be patched, got {statuses}")


def format_stock_statuses(reasons: Mapping[str, str]) -> list[str]:
    return [f"{component}: stock ({reason})" for component, reason in reasons.items()]


class PatchTarget(NamedTuple):
    """A function of the engine, and its replacement with the same parameters or `**kwargs`.

    The replacement falls back to the original by raising `UnsupportedError`, or without a log line
    by returning `NotImplemented`. Until then it must do nothing that the original cannot repeat.
    """

    owner: Any  # a module, a class, or an instance whose class stays unchanged
    name: str
    replacement: Function  # on a class or an instance, it takes `self`
    wraps_original: bool = False  # it takes the original as first argument, and always calls it
    default: Function | None = None  # the original, if `name` is an optional hook that is absent
    bypassed: Sequence[Member] = ()  # what it skips, besides the original and the helpers of that
    callers: Sequence[Member] = ()  # the functions that must refer to `name`
    variables: Mapping[str, Any] = {}  # its variables' values or classes, to check their attributes
    required_names: str = ""  # attributes that the original must use; if empty, none are checked
    allowed_names: str = ""  # the only other attributes and globals that the original may use
    ignored_options: str = ""  # keywords that only save the original work
    rows_per_request: int = 1  # in the first tensor argument, which so gives a call's batch size

    @property
    def is_instance(self) -> bool:
        return not (inspect.ismodule(self.owner) or inspect.isclass(self.owner))

    @property
    def label(self) -> str:
        """The function's name, after that of its class if it has one."""
        if inspect.ismodule(self.owner):
            return self.name
        return f"{(type(self.owner) if self.is_instance else self.owner).__name__}.{self.name}"

    @property
    def qualified_name(self) -> str:
        is_module = inspect.ismodule(self.owner)
        return f"{self.owner.__name__ if is_module else self.owner.__module__}.{self.label}"


_Layer = tuple[PatchTarget, Callable[[], None], bool]  # the arguments of `_add_fallback`


class _Patch:
    """One patched attribute. Each component that targets it adds a layer around the original."""

    def __init__(self, engine: str, target: PatchTarget) -> None:
        self.engine, self.target = engine, target
        self.layers: dict[str, _Layer] = {}
        self.saved = vars(target.owner).get(target.name)  # None if inherited or absent
        self.original = self.call = self._get_original()

        def patched(*args: Any, **kwargs: Any) -> Any:
            return self.call(*args, **kwargs)

        if (current := getattr(target.owner, target.name, None)) is not None:
            functools.update_wrapper(patched, getattr(current, "__func__", current))
        vars(patched)["_dspark_patch"] = self
        self.installed = MethodType(patched, target.owner) if target.is_instance else patched

    def set_layers(self, layers: dict[str, _Layer]) -> None:
        """Without `layers`, restore the attribute, unless another party has wrapped the patch."""
        self.layers, call = layers, self.original
        for component, layer in layers.items():
            call = _add_fallback(call, component, *layer)
        self.call = call
        if not layers and vars(self.target.owner).get(self.target.name) is self.installed:
            _rebind(self.target, self.installed, self.saved)
            del _patches[self]

    def _get_original(self) -> Function:
        target, saved = self.target, self.saved
        if not target.is_instance:
            return getattr(target.owner, target.name)
        if saved is not None:
            return lambda _, *args, **kwargs: saved(*args, **kwargs)
        # Looked up in each call, so that a later patch of the class takes effect.
        default: Any = target.default
        return lambda self, *args, **kwargs: getattr(type(self), target.name, default)(
            self, *args, **kwargs
        )


# An ordered set. It is weak, so that an instance's patch is freed with that instance.
_patches: weakref.WeakKeyDictionary[_Patch, None] = weakref.WeakKeyDictionary()


@functools.cache
def warn_once(message: str) -> None:
    """Log `message`, unless it has been logged since the last patch was installed."""
    logger.warning(message)


def install_patch(
    engine: str,
    component: str,
    target: PatchTarget,
    check: Callable[[], None] = lambda: None,
    is_required: bool = False,
) -> None:
    """Install `target`, in place of any earlier one of `component`. `check` runs in each call."""
    patch = _get_or_create_patch(engine, target)
    patch.set_layers(patch.layers | {component: (target, check, is_required)})
    warn_once.cache_clear()


@contextlib.contextmanager
def patch_temporarily(engine: str, component: str, target: PatchTarget) -> Iterator[None]:
    """Install `target` until the block ends, and then any earlier one of `component` again."""
    patch = _get_or_create_patch(engine, target)
    layers = patch.layers
    patch.set_layers(layers | {component: (target, lambda: None, False)})
    try:
        yield
    finally:
        patch.set_layers(layers)


def _get_or_create_patch(engine: str, target: PatchTarget) -> _Patch:
    current = getattr(target.owner, target.name, None)
    patch = getattr(current, "_dspark_patch", None)  # `functools.wraps` copies it to wrappers
    if not isinstance(patch, _Patch) or patch.target.owner is not target.owner:
        patch = _Patch(engine, target)
        _patches[patch] = None
        _rebind(target, current, patch.installed)
    return patch


def restore_originals(engine: str) -> tuple[str, ...]:
    """Undo the patches of `engine`, and return the names of their targets."""
    names = []
    for patch in [patch for patch in _patches if patch.engine == engine]:
        if patch.layers:
            names.append(patch.target.qualified_name)
        patch.set_layers({})
    return tuple(names)


def _add_fallback(
    original: Function,
    component: str,
    target: PatchTarget,
    check: Callable[[], None],
    is_required: bool,
) -> Function:
    """Call the replacement, and `original` if it does not support the call or its keywords.

    A keyword that the replacement lacks is dropped if it is None, False or an ignored option. Each
    reason is logged once. Any other error is raised, an invalid argument to an op included.

    Some settings show only in a call, such as the layout of SGLang's cache. So if `is_required`, an
    unsupported call raises until the replacement has run once, as it does in an engine's warm-up.
    """
    replacement = target.replacement
    if target.wraps_original:
        replacement = functools.partial(replacement, original)
    signature = inspect.signature(replacement)
    parameters = signature.parameters
    has_kwargs = any(parameter.kind == parameter.VAR_KEYWORD for parameter in parameters.values())
    ignored = set(target.ignored_options.split())
    allows_fallback = not is_required

    def call(*args: Any, **kwargs: Any) -> Any:
        nonlocal allows_fallback
        keywords = {
            name: value
            for name, value in kwargs.items()
            if has_kwargs or name in parameters or not (is_option_off(value) or name in ignored)
        }
        try:
            check()
            tensor = None if target.wraps_original else find_tensor(*args, *keywords.values())
            if tensor is not None:
                require_device(tensor.device)
            if (result := replacement(*args, **keywords)) is not NotImplemented:
                allows_fallback = True
                if not target.wraps_original:
                    metrics.count_call(component)
                return result
            reason = ""
        except UnsupportedError as error:
            reason = str(error).partition("\n")[0]
        except TypeError:
            if not (reason := get_bind_error(signature, args, keywords)):
                raise
        if reason and not allows_fallback:
            raise RequiredComponentError.from_reasons({component: f"{target.label}: {reason}"})
        if reason:
            metrics.count_fallback(component, reason)
            warn_once(f"dspark falls back to the engine's {target.label}: {reason}")
        return original(*args, **kwargs)

    return call


def find_tensor(*arguments: Any) -> Tensor | None:
    return next((argument for argument in arguments if isinstance(argument, Tensor)), None)


def _rebind(target: PatchTarget, old: Any, new: Any) -> None:
    """Set or delete the attribute, also in each engine module that has imported it by name."""
    if new is None:
        return delattr(target.owner, target.name)
    setattr(target.owner, target.name, new)
    if inspect.ismodule(target.owner):
        prefix = target.owner.__name__.partition(".")[0] + "."
        for name, module in list(sys.modules.items()):
            if name.startswith(prefix) and getattr(module, "__dict__", {}).get(target.name) is old:
                setattr(module, target.name, new)
