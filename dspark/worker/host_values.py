"""Conversion of arguments that must be on the host, since reading a GPU tensor synchronizes."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from torch import Tensor


def to_host_value(name: str, value: Any) -> Any:
    """Return `value`, converted to Python numbers if it is an array or a CPU tensor."""
    if isinstance(value, Tensor) and not value.is_cpu:
        raise TypeError(
            f"{name}: expected host values, got a tensor on {value.device}. Reading it would "
            "synchronize with the device, so pass the scheduler's Python values"
        )
    return value.tolist() if isinstance(value, Tensor | np.ndarray) else value


def to_host_list(name: str, values: Any, num_requests: int | None = None) -> list[Any]:
    """Return `values` as a list with one item per request, and check `num_requests` if given."""
    if type(values) is not list:
        values = to_host_value(name, values)
        if isinstance(values, str | bytes) or not isinstance(values, Iterable):
            raise TypeError(f"{name}: expected a sequence with an item per request, got {values!r}")
        values = list(values)
    if any(issubclass(item_type, Tensor) for item_type in set(map(type, values))):
        values = [to_host_value(name, value) for value in values]
    if num_requests is not None and len(values) != num_requests:
        raise ValueError(
            f"{name}: expected {num_requests} values, one per request, got {len(values)}"
        )
    return values


def to_host_int(name: str, value: Any, min_value: int = 0) -> int:
    if type(value) is not int:
        value = to_host_value(name, value)
        if not isinstance(value, int | np.integer):
            raise TypeError(f"{name}: expected an integer, got {value!r}")
    if value < min_value:
        raise ValueError(f"{name}: expected at least {min_value}, got {value}")
    return int(value)


def to_host_ints(name: str, values: Any, num_requests: int | None = None) -> list[int]:
    return [to_host_int(name, value) for value in to_host_list(name, values, num_requests)]
