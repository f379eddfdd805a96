"""The window attention kernel that supports a geometry on a target. Needs no GPU."""

from typing import Any, NamedTuple

import torch

from dspark.config import Config
from dspark.kernels.runtime.errors import ArgumentError
from dspark.kernels.runtime.target import TARGETS, TargetInfo, get_target, get_target_by_name
from dspark.kernels.window_attention.plan import get_hopper_unsupported_reasons
from dspark.ops.registry import OPS


class Support(NamedTuple):
    """True if a kernel supports the geometry. `reason` says why none, or not the fastest, does."""

    kernel: str | None
    reason: str

    def __bool__(self) -> bool:
        return self.kernel is not None


def support(
    chip: str | None = None, dtype: torch.dtype = torch.bfloat16, **geometry: Any
) -> Support:
    """Return the window attention kernel for `geometry`, which takes the fields of `Config`.

    `chip` is an architecture name such as "sm_90", and defaults to the current GPU.
    """
    target = resolve_target(chip)
    try:
        config = Config(**geometry)
    except ValueError as error:
        return Support(None, str(error))
    try:
        plan = OPS["window_attention"].plan(target, *_make_meta_arguments(config, dtype))
    except ArgumentError as error:
        return Support(None, str(error))
    launch = plan.launches[-1]
    reasons = get_hopper_unsupported_reasons(target, launch.arguments)
    return Support(launch.kernel.__name__, "; ".join(reasons))


def resolve_target(name: str | None) -> TargetInfo:
    """Return the target called `name`, or the current GPU's if `name` is None."""
    if name is not None:
        return get_target_by_name(name)
    if not torch.cuda.is_available():
        raise ValueError(f"chip: expected one of {', '.join(TARGETS)}, got None and no GPU")
    return get_target(torch.cuda.current_device())


def _make_meta_arguments(config: Config, dtype: torch.dtype) -> tuple[Any, ...]:
    """Return the arguments of `window_attention` for one request, as meta tensors."""
    block_size, num_heads, head_dim = config.block_size, config.n_heads, config.head_dim
    q = torch.empty(1, block_size, num_heads, head_dim, dtype=dtype, device="meta")
    kv_window = q.new_empty(1, config.window_size, head_dim)
    slots = start_pos = valid_len = q.new_empty(1, dtype=torch.int64)
    attn_sink = q.new_empty(num_heads, dtype=torch.float32)
    freqs = attn_sink.new_empty(1, config.rope_head_dim // 2, 2)
    return (
        q, q[:, :, 0], kv_window, slots, start_pos, valid_len, attn_sink, freqs,
        q.new_empty(head_dim), config.softmax_scale, config.eps, config.q_norm, config.kv_rounding,
    )  # fmt: skip
