"""Where a component may run: the user's environment variables, and the device."""

import os
from collections.abc import Collection

import torch

from dspark.kernels.runtime.errors import UnsupportedValueError
from dspark.kernels.runtime.interpreter import INTERPRETED

COMPONENTS = ("attention", "slots", "head")


def is_disabled(component: str) -> bool:
    return _is_listed("DSPARK_DISABLE", component)


def is_forced(component: str) -> bool:
    return _is_listed("DSPARK_FORCE", component)


def get_required(components: Collection[str]) -> set[str]:
    """Return those of an adapter's `components` that `DSPARK_REQUIRE` lists."""
    return _parse_components("DSPARK_REQUIRE", components)


def require(condition: object, reason: str) -> None:
    """Fall back to the engine for a component, or for one call of it, unless `condition`."""
    if not condition:
        raise UnsupportedValueError(reason)


def require_device(device: torch.device) -> None:
    """Fall back unless the kernels run on `device`. Elsewhere the ops run their references."""
    has_kernels = device.type == "cuda" or (INTERPRETED and device.type == "cpu")
    require(has_kernels, f"device: expected cuda, got {device.type}")


def _is_listed(variable: str, component: str) -> bool:
    return component in _parse_components(variable, COMPONENTS)


def _parse_components(variable: str, components: Collection[str]) -> set[str]:
    names = set(os.environ.get(variable, "").replace(",", " ").split())
    if unknown := names - {*components, "all"}:
        raise ValueError(
            f"{variable}: expected {', '.join(components)} or all, got {min(unknown)!r}"
        )
    return set(components) if "all" in names else names
