"""Per-request scalars. The host stores them by slot, and uploads them in batch order."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from dspark.constants import GENERATION_STRIDE
from dspark.worker.host_values import to_host_list, to_host_value

# Maps a default's Python type to (host dtype, device dtype, accepted value types).
_SCALAR_TYPES: dict[type, tuple[Any, torch.dtype, Any]] = {
    bool: (np.bool_, torch.bool, bool | np.bool_),
    int: (np.int64, torch.int64, int | np.integer),
    float: (np.float32, torch.float32, int | float | np.integer | np.floating),
}


def _decode_slots(slot_handles: Any) -> np.ndarray:
    return np.fmod(np.asarray(slot_handles, np.int64), GENERATION_STRIDE)


class RequestScalars:
    def __init__(self, defaults: Mapping[str, float], num_slots: int) -> None:
        for name, default in defaults.items():
            if type(default) not in _SCALAR_TYPES:
                raise TypeError(f"{name}: expected a bool, int or float default, got {default!r}")
        self._types = {name: type(default) for name, default in defaults.items()}
        # The last entry keeps the default. Padding rows index it with slot -1.
        self._columns = self.parse_values(defaults, num_slots + 1)

    def __len__(self) -> int:
        return len(self._types)

    def parse_values(self, values: Mapping[str, Any], num_requests: int) -> dict[str, np.ndarray]:
        """Check and convert each scalar's values: one per request, or one to broadcast."""
        return {
            name: self._parse_column(name, to_host_value(name, v), num_requests)
            for name, v in values.items()
        }

    def _parse_column(self, name: str, argument: Any, num_requests: int) -> np.ndarray:
        if name not in self._types:
            raise ValueError(
                f"{name}: expected one of the declared scalars {list(self._types)}, got {name!r}"
            )
        dtype, _, accepted_types = _SCALAR_TYPES[self._types[name]]
        values = (
            [argument] * num_requests
            if np.isscalar(argument)
            else to_host_list(name, argument, num_requests)
        )
        for value in values:
            if not isinstance(value, accepted_types):
                raise TypeError(f"{name}: expected {self._types[name].__name__}s, got {value!r}")
            if dtype is np.int64 and not -(2**63) <= int(value) < 2**63:
                raise ValueError(f"{name}: expected values that fit int64, got {value}")
        return np.array(values, dtype)

    def set_values(self, slot_handles: list[int], parsed: Mapping[str, np.ndarray]) -> None:
        slots = _decode_slots(slot_handles)
        for name, values in parsed.items():
            self._columns[name][slots] = values

    def reset_values(self, slot_handles: list[int]) -> None:
        slots = _decode_slots(slot_handles)
        for column in self._columns.values():
            column[slots] = column[-1]

    def pack_values(self, slots: np.ndarray, buffer: np.ndarray) -> None:
        """Write the values of `slots` at the start of each scalar's row of the int64 `buffer`."""
        for index, column in enumerate(self._columns.values()):
            buffer[index].view(column.dtype)[: len(slots)] = column[slots]

    def unpack_values(self, buffer: torch.Tensor, num_rows: int) -> dict[str, torch.Tensor]:
        return {
            name: buffer[index].view(_SCALAR_TYPES[scalar_type][1])[:num_rows]
            for index, (name, scalar_type) in enumerate(self._types.items())
        }
