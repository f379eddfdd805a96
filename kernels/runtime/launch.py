"""A kernel launch as a value, which can be compiled for any target without a GPU.

`kernel[grid](...)` specializes on the value of every integer and the alignment of every pointer,
so a server keeps compiling new variants. Here the signature is fixed: integers are i64, floats are
fp32, and a tensor is a `TensorArg`. Only an `AlignedTensorArg` is specialized on alignment.

An argument may also be a tuple or a named tuple of such values. Upper-case parameters and fields
are constexprs. An integer that depends on the call's token count is given as a function of that
count.
"""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from dspark.kernels.runtime.interpreter import INTERPRETED, to_interpreter_argument
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.runtime.triton_compat import (
    CompiledKernel,
    Specialization,
    compile_kernel,
    get_pointer_type,
)

VECTOR_BYTES = 16


@triton.jit
def wait_for_previous_grid(USE_PDL: tl.constexpr) -> None:
    """Wait for the previous grid in the stream, and allow the next one to start."""
    if USE_PDL and not INTERPRETED:
        gdc_wait()
        gdc_launch_dependents()


class TensorArg(NamedTuple):
    """In a plan, `pointer` is any torch view of an operand, and gives the address and the dtype."""

    pointer: Any
    strides: Any


class AlignedTensorArg(TensorArg):
    """A tensor whose last dimension is accessed in 16-byte vectors if its layout allows."""

    def has_aligned_strides(self) -> bool:
        *outer, inner = self.strides
        itemsize = self.pointer.element_size()
        return inner == 1 and all(stride * itemsize % VECTOR_BYTES == 0 for stride in outer)


class WordTensorArg(AlignedTensorArg):
    """Contiguous rows of words, which the kernel accesses as narrower types.

    An unaligned one does not select `Plan.unaligned`. Its vectors shrink to one word instead.
    """


def make_tensor_arg(tensor: torch.Tensor) -> TensorArg:
    return TensorArg(tensor, tensor.stride())


def make_aligned_arg(tensor: torch.Tensor) -> AlignedTensorArg:
    return AlignedTensorArg(tensor, tensor.stride())


def get_token_count(num_tokens: int) -> int:
    return num_tokens


@dataclass(frozen=True)
class Launch:
    kernel: Any
    grid_size: int | Callable[[int], int]
    arguments: dict[str, Any]  # by parameter name
    options: dict[str, Any] = field(default_factory=dict)  # compile options, such as num_warps
    # Give the SM its largest shared memory capacity. Kernels with different capacities cannot share
    # an SM, so a dependent launch would place several programs on each of the first idle SMs.
    max_carveout: bool = False

    def __post_init__(self) -> None:
        if unknown := self.arguments.keys() - self.kernel.arg_names:
            raise TypeError(
                f"arguments: expected parameters of {self.kernel.__name__}, "
                f"got {', '.join(sorted(unknown))}"
            )

    @functools.cached_property
    def values(self) -> tuple[Any, ...]:
        """The arguments in order, with tensors as `TensorArg` and constants as `tl.constexpr`."""
        return tuple(_wrap_argument(name, self.arguments[name]) for name in self.kernel.arg_names)

    @functools.cached_property
    def tensor_args(self) -> list[TensorArg]:
        return list(_iter_tensor_args(self.values))

    def get_specialization(self, aligned: bool, words_aligned: bool = True) -> Specialization:
        """Return the specialization for aligned tensors, or with `aligned=False` for any layout.

        With `words_aligned=False`, each `WordTensorArg` is aligned only to its element size.
        """
        constants: dict[tuple[int, ...], Any] = {}
        divisors: dict[tuple[int, ...], int] = {}

        def get_type(value: Any, path: tuple[int, ...]) -> Any:
            if isinstance(value, TensorArg):
                strides = ["i64"] * len(value.strides)
                if aligned and isinstance(value, AlignedTensorArg):
                    *outer, inner = range(len(strides))
                    strides[inner], constants[(*path, 1, inner)] = "constexpr", 1
                    itemsize, vector_bytes = value.pointer.element_size(), VECTOR_BYTES
                    if isinstance(value, WordTensorArg) and not words_aligned:
                        vector_bytes = itemsize
                    divisors[(*path, 0)] = vector_bytes
                    divisors.update({(*path, 1, i): vector_bytes // itemsize for i in outer})
                return TensorArg(get_pointer_type(value.pointer), tuple(strides))
            if isinstance(value, tuple):
                return rebuild_tuple(value, (get_type(v, (*path, i)) for i, v in enumerate(value)))
            if isinstance(value, tl.constexpr):
                constants[path] = value.value
                return "constexpr"
            return get_scalar_type(value)

        return Specialization(get_type(self.values, ()), constants, divisors)

    def compile(
        self, target: Any = None, aligned: bool = True, words_aligned: bool = True
    ) -> CompiledKernel:
        """Compile for the `GPUTarget` `target`. Only `None`, the current device, needs a GPU."""
        options = dict(enable_fp_fusion=True) | self.options
        specialization = self.get_specialization(aligned, words_aligned)
        return compile_kernel(self.kernel, specialization, options, target)

    def enable_pdl(self, target: TargetInfo) -> "Launch":
        """Return a copy that uses programmatic dependent launch if `target` has it.

        The kernel must take `USE_PDL` and pass it to `wait_for_previous_grid`.
        """
        options = self.options | (dict(launch_pdl=True) if target.has_pdl else {})
        arguments = self.arguments | dict(USE_PDL=target.has_pdl)
        return replace(self, arguments=arguments, options=options)

    def interpret(self, num_programs: int, values: Sequence[Any]) -> None:
        self.kernel[(num_programs,)](*map(to_interpreter_argument, values))


class Plan(NamedTuple):
    """Launches in stream order. Each call allocates its own `scratch`, given as meta tensors."""

    launches: Sequence[Launch]
    scratch: Sequence[torch.Tensor] = ()
    unaligned: "Plan | None" = None  # the fallback, if the kernels require aligned tensors
    alternatives: Sequence["Plan"] = ()  # for other batch sizes; they are compiled with this plan


def get_scalar_type(value: Any) -> str:
    return "fp32" if isinstance(value, float) else "i64"


def rebuild_tuple(template: tuple[Any, ...], fields: Iterable[Any]) -> tuple[Any, ...]:
    """Return `fields` as a tuple or a named tuple of the type of `template`."""
    return getattr(template, "_make", tuple)(fields)


def _wrap_argument(name: str, value: Any) -> Any:
    if value is None or name.isupper():
        return tl.constexpr(value)
    if isinstance(value, torch.Tensor):
        return make_tensor_arg(value)
    if isinstance(value, tuple | list) and not isinstance(value, TensorArg):
        names = getattr(value, "_fields", [name] * len(value))
        return rebuild_tuple(value, map(_wrap_argument, names, value))  # type: ignore[arg-type]
    return value


def _iter_tensor_args(value: Any) -> Iterator[TensorArg]:
    if isinstance(value, TensorArg):
        yield value
    elif isinstance(value, tuple):
        for item in value:
            yield from _iter_tensor_args(item)
