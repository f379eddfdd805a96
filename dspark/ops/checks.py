"""Argument checks. An error names the argument, the expected value and the actual value.

A size beyond `LIMITS` or a floating-point format that a kernel lacks is an unsupported
configuration, on which an adapter falls back. Any other failure is the caller's error.
"""

import contextlib
import math
from collections.abc import Iterator, Sequence

import torch

from dspark.kernels.runtime.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    UnsupportedTypeError,
    UnsupportedValueError,
)

FLOAT_DTYPES = (torch.bfloat16, torch.float16, torch.float32)
INDEX_DTYPES = (torch.int32, torch.int64)

# The range of each named dimension that has one.
LIMITS = {
    "B": (1, 16),
    "H": (1, 1024),
    "D": (2, 1024),
    "W": (1, 1024),
    "S": (1, 16),
    "P": (1, 65536),
    "G": (0, 65536),
    "k": (0, 2048),
    "V": (1, 2**19),
    "targets": (1, 2**24),
    "rank": (1, 512),
    "table_width": (1, 256),
}


class ArgumentChecker:
    """The arguments of one call, which must agree on their device and their named dimensions."""

    def __init__(self) -> None:
        self._sizes: dict[str, tuple[int, str]] = {}
        self._device: tuple[torch.device, str] | None = None

    def __getitem__(self, dimension: str) -> int:
        return self._sizes[dimension][0]

    def check_size(self, name: str, dimension: str, size: int) -> None:
        """Check or record the `size` of `dimension` in `name`. A dimension such as "2" is fixed."""
        if dimension.isdigit():
            if size != int(dimension):
                raise ArgumentValueError(f"{name}: expected size {dimension}, got {size}")
        elif dimension in self._sizes:
            expected, origin = self._sizes[dimension]
            if size != expected:
                raise ArgumentValueError(
                    f"{name}: expected {dimension} = {expected} as in {origin}, got {size}"
                )
        else:
            if dimension in LIMITS:
                minimum, maximum = LIMITS[dimension]
                if size < minimum or size > maximum:
                    raise UnsupportedValueError(
                        f"{name}: expected {dimension} from {minimum} to {maximum}, got {size}"
                    )
            self._sizes[dimension] = size, name

    def check_device(self, name: str, tensor: object) -> None:
        """Check that `tensor` is a tensor, on the device of the tensors checked before."""
        if not isinstance(tensor, torch.Tensor):
            actual = "None" if tensor is None else type(tensor).__name__
            raise ArgumentTypeError(f"{name}: expected a tensor, got {actual}")
        device, origin = self._device = self._device or (tensor.device, name)
        if tensor.device != device:
            raise ArgumentValueError(
                f"{name}: expected device {device} as {origin}, got {tensor.device}"
            )

    def check_optional(
        self,
        name: str,
        tensor: torch.Tensor | None,
        shape: str,
        dtypes: Sequence[torch.dtype],
        mutated: bool = False,
    ) -> None:
        if tensor is not None:
            self.check_tensor(name, tensor, shape, dtypes, mutated)

    def check_tensor(
        self,
        name: str,
        tensor: torch.Tensor,
        shape: str,
        dtypes: Sequence[torch.dtype],
        mutated: bool = False,
    ) -> None:
        """Check a tensor against a shape such as "G B D"."""
        self.check_device(name, tensor)
        if tensor.dtype not in dtypes:
            expected = " or ".join(map(str, dtypes))
            error = UnsupportedTypeError if dtypes[0].is_floating_point else ArgumentTypeError
            raise error(f"{name}: expected dtype {expected}, got {tensor.dtype}")
        dimensions = shape.split()
        if tensor.dim() != len(dimensions):
            raise ArgumentValueError(
                f"{name}: expected shape [{', '.join(dimensions)}], got {list(tensor.shape)}"
            )
        for dimension, size in zip(dimensions, tensor.shape, strict=True):
            self.check_size(name, dimension, size)
        if mutated and _is_expanded(tensor):
            raise ArgumentValueError(
                f"{name}: expected memory of its own for each element, since it is written; "
                f"got an expanded view with strides {tensor.stride()}"
            )

    def check_kv_windows(
        self,
        norm_weight: torch.Tensor,
        freqs: torch.Tensor,
        kv_windows: torch.Tensor,
        names: tuple[str, str] = ("norm_weight", "kv_windows"),
    ) -> None:
        """Check the windows that an op writes, and its norm weight and RoPE table."""
        weight_name, windows_name = names
        self.check_tensor(windows_name, kv_windows, "N S W D", FLOAT_DTYPES, mutated=True)
        self.check_tensor(weight_name, norm_weight, "S D", FLOAT_DTYPES)
        self.check_cos_sin("freqs", freqs)

    def check_softmax(self, attn_sink: torch.Tensor, softmax_scale: float) -> None:
        self.check_tensor("attn_sink", attn_sink, "H", [torch.float32])
        check_finite("softmax_scale", softmax_scale)

    def check_cos_sin(self, name: str, freqs: torch.Tensor, rows: str = "positions") -> None:
        """Check the RoPE table `freqs` [*rows, R/2, 2] against dimension D."""
        self.check_tensor(name, freqs, f"{rows} R/2 2", [torch.float32])
        dim, origin = self._sizes["D"]
        if dim % 2:
            raise ArgumentValueError(f"{origin}: expected an even head dimension D, got {dim}")
        num_pairs = self["R/2"]
        if 2 * num_pairs > dim:
            raise ArgumentValueError(
                f"{name}: expected at most D/2 = {dim // 2} pairs, got {num_pairs}"
            )
        if freqs.numel() and (freqs.stride(-1) != 1 or (num_pairs > 1 and freqs.stride(-2) != 2)):
            raise ArgumentValueError(
                f"{name}: expected the last two axes to be contiguous, got strides {freqs.stride()}"
            )


@contextlib.contextmanager
def engine_arguments() -> Iterator[None]:
    """Within this block, check values that an engine chose. A failure is then unsupported."""
    try:
        yield
    except ArgumentTypeError as error:
        raise UnsupportedTypeError(*error.args) from None
    except ArgumentValueError as error:
        raise UnsupportedValueError(*error.args) from None


def check_finite(name: str, value: float, minimum: float = 0) -> None:
    if not minimum <= value < math.inf:
        raise ArgumentValueError(
            f"{name}: expected a finite number of at least {minimum}, got {value}"
        )


def check_rounding(kv_rounding: str | None) -> None:
    if kv_rounding not in (None, "v4", "v41"):
        raise ArgumentValueError(f"kv_rounding: expected None, 'v4' or 'v41', got {kv_rounding!r}")


def allocate_contiguous_like(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.new_empty(tensor.shape)


def _is_expanded(tensor: torch.Tensor) -> bool:
    axes = zip(tensor.shape, tensor.stride(), strict=True)
    return any(stride == 0 and size > 1 for size, stride in axes) and tensor.numel() > 0
