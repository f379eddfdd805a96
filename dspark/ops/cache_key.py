"""The key of an op's plan cache: the layout of the arguments, on which checks and plans depend."""

from collections.abc import Callable, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor

from dspark.kernels.runtime.interpreter import INTERPRETED

# A GPU's index is faster to compare. The interpreter must also tell the CPU from other devices.
DEVICE_ACCESSOR = "device" if INTERPRETED else "get_device()"

# Takes a call's arguments, and returns their layout, their tensors and the token count.
KeyFunction = Callable[..., tuple[tuple[Any, ...], list[Tensor], int]]


def build_key_function(parameters: Sequence[Parameter], token_params: Sequence[str]) -> KeyFunction:
    """Generate the function, since a loop over the arguments would cost each call microseconds.

    The token count is the first dimension of `token_params[0]`. For each of `token_params`, the
    layout has the difference between its first dimension and that count.
    """
    layout, tensors, num_tokens = [], [], "0"
    for name, annotation in ((parameter.name, parameter.annotation) for parameter in parameters):
        x = "x" if annotation == list[Tensor] else name
        shape = f"{x}.shape"
        if name in token_params:
            shape = f"(shape := (*{x}.shape,))[0] - _num_tokens, shape[1:]"
        tensor_spec = f"{shape}, {x}.stride(), {x}.dtype, {x}.{DEVICE_ACCESSOR}"
        if name in token_params[:1]:
            num_tokens = f"{name}[0].shape[0]" if annotation == list[Tensor] else f"{name}.shape[0]"
        if annotation is Tensor:
            layout.append(tensor_spec)
            tensors.append(name)
        elif annotation == Tensor | None:
            layout.append(f"{name} is None or ({tensor_spec})")
            tensors.append(f"*(() if {name} is None else ({name},))")
        elif annotation == list[Tensor]:
            layout.append(f"tuple([({tensor_spec}) for x in {name}])")
            tensors.append(f"*{name}")
        else:
            layout.append(name)
    names = ", ".join(parameter.name for parameter in parameters)
    results = f"({', '.join(layout)},), [{', '.join(tensors)}], _num_tokens"
    scope: dict[str, Any] = {}
    exec(f"def get_key({names}):\n _num_tokens = {num_tokens}\n return {results}", scope)
    return scope["get_key"]


class StaticArguments:
    """Trailing arguments shared by many calls, whose layout is read once.

    None of them may have a token dimension.
    """

    def __init__(self, *arguments: Any) -> None:
        # The caller cannot change the layout of a detached alias.
        self.arguments = tuple(a.detach() if isinstance(a, Tensor) else a for a in arguments)
        self.tensors = [a for a in self.arguments if isinstance(a, Tensor)]
        specs = [
            (a.shape, a.stride(), a.dtype, a.device) if isinstance(a, Tensor) else a
            for a in self.arguments
        ]
        self.layout = repr(specs)  # a string caches its hash
