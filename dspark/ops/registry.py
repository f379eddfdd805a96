"""Turn a typed function, a launch plan and a reference into an op under `torch.ops.dspark`."""

import functools
import inspect
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from dspark.kernels.runtime.interpreter import INTERPRETED
from dspark.kernels.runtime.launch import Launch, Plan
from dspark.kernels.runtime.launcher import bind_plan, make_meta_tensor
from dspark.kernels.runtime.target import TargetInfo, get_target
from dspark.ops.cache_key import StaticArguments, build_key_function
from dspark.ops.checks import ArgumentChecker

MAX_CACHED_LAYOUTS = 2048  # per op
_NO_STATIC_ARGUMENTS = StaticArguments()

Function = TypeVar("Function", bound=Callable[..., Any])
BoundCall = Callable[[list[Tensor], int], Any]  # takes a call's tensors and its token count

# `torch.library.custom_op` would double the cost of an eager call.
_library = torch.library.Library("dspark", "FRAGMENT")


class Op:
    """An op without the dispatcher. It checks and plans once per layout of its arguments."""

    def __init__(
        self,
        fake_impl: Callable[..., Any],
        planner: Callable[..., Launch | Plan],
        reference: Callable[..., Any],
        token_params: Sequence[str],
    ) -> None:
        self.fake_impl, self.planner, self.reference = fake_impl, planner, reference
        self.parameters = list(inspect.signature(fake_impl).parameters.values())
        self.token_params = token_params
        self._get_key_function = functools.cache(
            lambda num_arguments: build_key_function(self.parameters[:num_arguments], token_params)
        )
        self.plan_cache: dict[tuple[Any, ...], BoundCall] = {}

    def __call__(
        self, *arguments: Any, static_arguments: StaticArguments = _NO_STATIC_ARGUMENTS
    ) -> Any:
        try:
            layout, tensors, num_tokens = self._get_key_function(len(arguments))(*arguments)
        except (AttributeError, IndexError):  # raise the error that names the invalid argument
            self.run_fake(*arguments, *static_arguments.arguments)
            raise
        is_cuda = tensors[0].is_cuda
        if not (is_cuda or INTERPRETED):
            self.run_fake(*arguments, *static_arguments.arguments)
            with torch.no_grad():
                return self.reference(
                    *self._append_defaults(arguments + static_arguments.arguments)
                )
        device = tensors[0].get_device()
        if is_cuda and device != torch.cuda.current_device():
            with torch.cuda.device(device):
                return self(*arguments, static_arguments=static_arguments)
        target = get_target(device)
        key = target, static_arguments.layout, layout
        call = self.plan_cache.get(key)
        if call is None:
            arguments += static_arguments.arguments
            call = self.plan_cache[key] = self._bind(target, arguments, tensors[0].device)
            if len(self.plan_cache) > MAX_CACHED_LAYOUTS:
                self.plan_cache.pop(next(iter(self.plan_cache)), None)
        return call(tensors + static_arguments.tensors, num_tokens)

    def run_fake(self, *arguments: Any) -> Any:
        """Check the arguments, and return the results uninitialized."""
        self._check_devices(arguments)
        return self.fake_impl(*arguments)

    def plan(self, target: TargetInfo, *arguments: Any) -> Plan:
        """Return the launches for `target`. The tensors may be on any device."""
        return self._build_plan(target, arguments)[0]

    def _append_defaults(self, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        """Append the trailing default values, which the dispatcher omits."""
        return arguments + tuple(p.default for p in self.parameters[len(arguments) :])

    def _iter_named_tensors(self, arguments: Sequence[Any]) -> Iterator[tuple[str, Any]]:
        """Yield (name, argument) for each tensor that is passed or required."""
        for parameter, argument in zip(self.parameters, arguments, strict=False):
            if parameter.annotation == list[Tensor]:
                yield from ((f"{parameter.name}[{i}]", item) for i, item in enumerate(argument))
            elif parameter.annotation is Tensor or isinstance(argument, Tensor):
                yield parameter.name, argument

    def _check_devices(self, arguments: Sequence[Any]) -> None:
        checker = ArgumentChecker()
        for name, tensor in self._iter_named_tensors(arguments):
            checker.check_device(name, tensor)

    def _build_plan(
        self, target: TargetInfo, arguments: tuple[Any, ...]
    ) -> tuple[Plan, list[tuple[str, Tensor]], tuple[Tensor, ...]]:
        self._check_devices(arguments)
        meta_arguments = [_to_meta(argument) for argument in self._append_defaults(arguments)]
        returned = self.fake_impl(*meta_arguments)
        results = (returned,) if isinstance(returned, Tensor) else returned or ()
        plan = self.planner(target, *meta_arguments, *results)
        plan = plan if isinstance(plan, Plan) else Plan([plan])
        return plan, list(self._iter_named_tensors(meta_arguments)), results

    def _bind(
        self, target: TargetInfo, arguments: tuple[Any, ...], device: torch.device
    ) -> BoundCall:
        plan, operands, results = self._build_plan(target, arguments)
        launch_kernels = bind_plan(plan, [*operands, *(("result", tensor) for tensor in results)])
        # `empty_like` is the fastest allocation, so use it if an operand has the result's layout.
        templates = {_get_spec(x): i for i, (_, x) in enumerate(operands) if x.is_contiguous()}
        if self.token_params:  # the operands' shapes vary between calls
            templates = {}
        allocations = [(templates.get(_get_spec(x)), *_get_spec(x)) for x in results]
        num_operands, num_results = len(operands), len(results)

        def call(tensors: list[Tensor], num_tokens: int) -> Any:
            for template_index, shape, strides, dtype in allocations:
                tensors.append(
                    torch.empty_strided(shape, strides, dtype=dtype, device=device)
                    if template_index is None
                    else torch.empty_like(tensors[template_index])
                )
            launch_kernels(tensors, num_tokens)
            if num_results == 1:
                return tensors[num_operands]
            return tuple(tensors[num_operands:]) or None

        return call


def _get_spec(tensor: Tensor) -> tuple[tuple[int, ...], tuple[int, ...], torch.dtype]:
    return tuple(tensor.shape), tensor.stride(), tensor.dtype


def _to_meta(argument: Any) -> Any:
    if type(argument) is list:
        return [_to_meta(item) for item in argument]
    return make_meta_tensor(argument) if isinstance(argument, Tensor) else argument


OPS: dict[str, Op] = {}


def define_op(
    planner: Callable[..., Launch | Plan],
    reference: Callable[..., Any],
    *,
    mutates: Sequence[str] = (),
    token_params: Sequence[str] = (),
    name: str = "",
) -> Callable[[Function], Function]:
    """Register the decorated function as an op, and replace it with a call of that op.

    The function is the op's fake implementation, and its signature is the schema. It raises on an
    invalid argument, and returns the results uninitialized. `planner` takes the target, the
    arguments and the results. On a GPU both run once per layout, on meta tensors.

    `token_params` names the parameters whose first dimension is the token count, starting with the
    op's first. That count is not part of the layout, so the shapes of the results cannot depend on
    it, and the plan only through functions of it.
    """

    def decorate(fake_impl: Function) -> Function:
        fake_impl = inspect.unwrap(fake_impl)  # it may be an op already, under another name
        op = OPS[name or fake_impl.__name__] = Op(fake_impl, planner, reference, token_params)
        return register_op(fake_impl, op, op.run_fake, mutates, name)

    return decorate


def register_op(
    prototype: Function,
    call: Callable[..., Any],
    fake_impl: Callable[..., Any],
    mutates: Sequence[str],
    name: str = "",
) -> Function:
    """Register `call` under `torch.ops.dspark` with the signature of `prototype`.

    `name` may have the form `op.overload`.
    """
    name = name or prototype.__name__
    _library.define(name + torch.library.infer_schema(prototype, mutates_args=mutates))
    _library.impl(name, call, "CompositeExplicitAutograd")
    # Inference only: a weight that is an `nn.Parameter` must not start an autograd graph.
    _library.impl(name, torch.library.fallthrough_kernel, "Autograd")
    torch.library.register_fake(f"dspark::{name}", fake_impl, lib=_library)
    packet, _, overload = name.partition(".")
    registered = getattr(getattr(torch.ops.dspark, packet), overload or "default")

    @functools.wraps(prototype)
    def call_op(*args: Any, **kwargs: Any) -> Any:
        return registered(*args, **kwargs)

    return cast(Function, call_op)
