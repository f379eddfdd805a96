"""Bind a plan, made on meta tensors, to the tensors of each call.

Each meta tensor has its own storage. So any slice or reinterpretation of it in a plan can be
traced to its operand, and a tensor that the plan computed is detected.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from dspark.kernels.runtime.driver import set_max_carveout
from dspark.kernels.runtime.errors import UnsupportedValueError
from dspark.kernels.runtime.interpreter import INTERPRETED
from dspark.kernels.runtime.launch import (
    VECTOR_BYTES,
    AlignedTensorArg,
    Launch,
    Plan,
    TensorArg,
    WordTensorArg,
    get_scalar_type,
    rebuild_tuple,
)
from dspark.kernels.runtime.triton_compat import CompiledKernel, format_launch_call, load_kernel

# Takes a call's operands, or their addresses, and its token count.
Launcher = Callable[[Sequence[Any], int], None]
BoundPlan = tuple[Sequence[Launcher], Sequence[Tensor]]  # with the meta tensors of its scratch

_loaded_kernels: dict[tuple[Any, ...], CompiledKernel] = {}


class OperandOffset(NamedTuple):
    operand: int
    offset: int  # in bytes


OffsetResolver = Callable[[TensorArg], OperandOffset]


def _allocate_like(tensor: Tensor, device: Any) -> Tensor:
    return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device=device)


def make_meta_tensor(tensor: Tensor) -> Tensor:
    return _allocate_like(tensor, "meta")


def bind_plan(plan: Plan, meta_operands: Sequence[tuple[str, Tensor]]) -> Launcher:
    """Return a function that runs `plan` on the current device.

    Its operands must have the layouts of `meta_operands`, which are (name, meta tensor) pairs.
    """
    meta_tensors = [tensor for _, tensor in meta_operands]
    resolve_offset = _make_offset_resolver([*meta_tensors, *plan.scratch])
    itemsizes = {
        (resolve_offset(tensor_arg).operand, tensor_arg.pointer.element_size())
        for launch in plan.launches
        for tensor_arg in launch.tensor_args
    }
    # The operands that a kernel accesses with a wider dtype than their own.
    required_alignments = [
        (index, itemsize, name)
        for index, itemsize in itemsizes
        for name, operand in meta_operands[index : index + 1]
        if itemsize > operand.itemsize
    ]
    is_interpreted = bool(INTERPRETED)
    bind = _bind_interpreted if is_interpreted else _bind_compiled
    get_bound_plan = functools.cache(functools.partial(bind, plan, meta_tensors))

    def launch_kernels(operands: Sequence[Tensor], num_tokens: int) -> None:
        addresses = list(map(Tensor.data_ptr, operands))
        for index, alignment, name in required_alignments:
            if addresses[index] % alignment:
                raise UnsupportedValueError(
                    f"{name}: expected an address that is a multiple of {alignment} bytes, "
                    f"got {addresses[index]:#x}"
                )
        # This compiles all variants first, so that a failed compile leaves the operands unmodified.
        launchers, meta_scratch = get_bound_plan(*[x % VECTOR_BYTES for x in addresses])
        if meta_scratch:
            scratch = [_allocate_like(tensor, operands[0].device) for tensor in meta_scratch]
            operands = [*operands, *scratch]
            addresses += map(Tensor.data_ptr, scratch)
        for launcher in launchers:
            launcher(operands if is_interpreted else addresses, num_tokens)

    return launch_kernels


def _make_offset_resolver(meta_tensors: Sequence[Tensor]) -> OffsetResolver:
    index_by_storage = {id(x.untyped_storage()): i for i, x in enumerate(meta_tensors)}

    def resolve_offset(tensor_arg: TensorArg) -> OperandOffset:
        tensor = tensor_arg.pointer
        if id(tensor.untyped_storage()) not in index_by_storage:
            raise RuntimeError(
                "launch argument: expected a view of an argument, a result or scratch memory, "
                f"got another tensor of shape {list(tensor.shape)}"
            )
        offset = tensor.storage_offset() * tensor.element_size()
        return OperandOffset(index_by_storage[id(tensor.untyped_storage())], offset)

    return resolve_offset


def _is_token_function(value: Any) -> bool:
    return callable(value) and not isinstance(value, tl.constexpr)


def _bind_interpreted(plan: Plan, meta_tensors: Sequence[Tensor], *_: int) -> BoundPlan:
    resolve_offset = _make_offset_resolver([*meta_tensors, *plan.scratch])

    def interpret(launch: Launch, operands: Sequence[Tensor], num_tokens: int) -> None:
        values = launch.grid_size, launch.values
        launch.interpret(*_resolve_value(values, resolve_offset, operands, num_tokens))

    return [functools.partial(interpret, launch) for launch in plan.launches], plan.scratch


def _resolve_value(
    value: Any, resolve_offset: OffsetResolver, operands: Sequence[Tensor], num_tokens: int
) -> Any:
    """Return `value` with views of `operands` for meta tensors, and token functions evaluated."""
    if isinstance(value, TensorArg):
        (index, offset), dtype = resolve_offset(value), value.pointer.dtype
        operand = operands[index]
        storage_offset = (operand.storage_offset() * operand.itemsize + offset) // dtype.itemsize
        pointer = operand.new_empty(0, dtype=dtype)
        if operand.numel():
            pointer.set_(operand.untyped_storage(), storage_offset, (1,), (1,))
        return TensorArg(pointer, value.strides)
    if isinstance(value, tuple):
        items = (_resolve_value(item, resolve_offset, operands, num_tokens) for item in value)
        return rebuild_tuple(value, items)
    return value(num_tokens) if _is_token_function(value) else value


def _flatten_parameters(value: Any, value_type: Any) -> Iterator[Any]:
    """Yield the compiled kernel's parameters for `value`. A `TensorArg` stands for its address."""
    if isinstance(value, TensorArg):
        yield value
        yield from _flatten_parameters(tuple(value.strides), value_type.strides)
    elif isinstance(value, tuple):
        for item, item_type in zip(value, value_type, strict=True):
            yield from _flatten_parameters(item, item_type)
    elif value_type != "constexpr":
        yield value


def _bind_compiled(plan: Plan, meta_tensors: Sequence[Tensor], *remainders: int) -> BoundPlan:
    """Compile the variants for operands whose addresses modulo VECTOR_BYTES are `remainders`."""
    resolve_offset = _make_offset_resolver([*meta_tensors, *plan.scratch])
    launches = [launch for launch in plan.launches if launch.grid_size != 0]
    all_remainders = *remainders, *[0] * len(plan.scratch)

    def is_aligned(launch: Launch, check_words: bool) -> bool:
        """Check each `WordTensorArg`, or each other `AlignedTensorArg`."""
        return all(
            x.has_aligned_strides() and (all_remainders[index] + offset) % VECTOR_BYTES == 0
            for x in launch.tensor_args
            if isinstance(x, AlignedTensorArg) and isinstance(x, WordTensorArg) == check_words
            for index, offset in [resolve_offset(x)]
        )

    for alternative in plan.alternatives:
        _bind_compiled(alternative, meta_tensors, *remainders)
    if plan.unaligned and not all(is_aligned(launch, False) for launch in launches):
        return _bind_compiled(plan.unaligned, meta_tensors, *remainders)
    launchers = [
        _build_launcher(launch, resolve_offset, is_aligned(launch, False), is_aligned(launch, True))
        for launch in launches
    ]
    return launchers, plan.scratch


def _load_variant(compiled: CompiledKernel, parameters: Sequence[Any], aligned: bool) -> None:
    try:
        # Addresses are passed as i64, since Triton's launcher parses scalars fastest.
        load_kernel(compiled, [get_scalar_type(value) for value in parameters])
    except RuntimeError as error:
        if not torch.cuda.is_current_stream_capturing():
            raise
        raise RuntimeError(
            f"{compiled.name}: the driver did not load the variant for "
            f"{'aligned' if aligned else 'unaligned'} tensors during a CUDA graph capture. Call "
            "the op once before the capture, on tensors with the same strides and alignment"
        ) from error


def _build_launcher(
    launch: Launch, resolve_offset: OffsetResolver, aligned: bool, words_aligned: bool
) -> Launcher:
    device = torch.cuda.current_device()
    types, constants, divisors = launch.get_specialization(aligned, words_aligned)
    settings = *constants.items(), *divisors.items(), *launch.options.items(), launch.max_carveout
    key = launch.kernel.fn, device, types, *settings
    parameters = list(_flatten_parameters(launch.values, types))
    if key not in _loaded_kernels:
        compiled = launch.compile(aligned=aligned, words_aligned=words_aligned)
        _load_variant(compiled, parameters, aligned)
        if launch.max_carveout:
            set_max_carveout(compiled.function)
        _loaded_kernels[key] = compiled
    values = [launch.grid_size, *parameters]

    def format_value(i: int, value: Any) -> str:
        if isinstance(value, TensorArg):
            index, offset = resolve_offset(value)
            return f"addresses[{index}]" + f" + {offset}" * bool(offset)
        return f"values[{i}](num_tokens)" if callable(value) else repr(value)

    # Generated code is faster than a loop over the parameters.
    grid_size, *expressions = (format_value(i, value) for i, value in enumerate(values))
    call, scope = format_launch_call(_loaded_kernels[key], device, "grid_size", expressions)
    source = f"lambda addresses, num_tokens: (grid_size := {grid_size}) and {call}"
    return eval(source, scope | dict(values=values))
