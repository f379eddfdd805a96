"""The configuration of a drafter's attention."""

from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch

from dspark.checkpoint import check_attention_settings, divide_heads, parse_fields, read_settings
from dspark.ops.checks import ArgumentChecker, check_finite, check_rounding

_DIMENSIONS = dict(n_heads="H", head_dim="D", window_size="W", block_size="B", n_stages="S")
_MAX_POSITION = 2**24 - 64  # above 2**24, adjacent positions have the same float32 RoPE angle


def _check_type(name: str, value: object, expected_type: type, description: str) -> None:
    # `bool` is a subclass of `int`, but True is neither a size nor an epsilon.
    if not isinstance(value, expected_type) or isinstance(value, bool) != (expected_type is bool):
        raise TypeError(f"{name}: expected {description}, got {value!r}")


@dataclass(frozen=True)
class Config:
    """The defaults are V4-Flash's. `max_position` is the maximum request length, in tokens."""

    n_heads: int = 64
    head_dim: int = 512
    rope_head_dim: int = 64
    window_size: int = 128
    block_size: int = 5
    n_stages: int = 3
    eps: float = 1e-6
    q_norm: bool = True
    rope_theta: float = 10000.0
    max_position: int = 1048576
    kv_rounding: str | None = None

    def __post_init__(self) -> None:
        for name in (*_DIMENSIONS, "rope_head_dim", "max_position"):
            _check_type(name, getattr(self, name), int, "an int")
        for name in ("eps", "rope_theta"):
            _check_type(name, getattr(self, name), Real, "a number")
        _check_type("q_norm", self.q_norm, bool, "a bool")
        for name, dimension in _DIMENSIONS.items():
            ArgumentChecker().check_size(name, dimension, getattr(self, name))
        if self.head_dim % 2:
            raise ValueError(f"head_dim: expected an even number, got {self.head_dim}")
        if self.rope_head_dim not in range(0, self.head_dim + 1, 2):
            raise ValueError(
                f"rope_head_dim: expected an even number from 0 to head_dim = {self.head_dim}, "
                f"got {self.rope_head_dim}"
            )
        if not 1 <= self.max_position <= _MAX_POSITION:
            raise ValueError(
                f"max_position: expected 1 to {_MAX_POSITION}, got {self.max_position}"
            )
        check_rounding(self.kv_rounding)
        check_finite("eps", self.eps)
        check_finite("rope_theta", self.rope_theta, 1)

    @classmethod
    def v4_flash(cls, **overrides: Any) -> "Config":
        return cls(**overrides)

    @classmethod
    def v4_pro(cls, **overrides: Any) -> "Config":
        return replace(cls(n_heads=128), **overrides)

    @classmethod
    def v41_flash(cls, **overrides: Any) -> "Config":
        return replace(cls(eps=1e-20, q_norm=False), **overrides)

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, tp_size: int = 1, **overrides: Any) -> "Config":
        """Read the configuration of a V4 or V4.1 checkpoint.

        `checkpoint` is its directory, the path of its `config.json`, that file's parsed content or
        a `transformers` config. `tp_size` is the number of tensor-parallel ranks that share the
        heads. `overrides` are fields to use in place of the checkpoint's values.
        """
        _check_type("tp_size", tp_size, int, "an int")
        settings = read_settings(checkpoint)
        fields, source_keys = parse_fields(settings, overrides)
        try:
            config = cls(**fields, **overrides)
        except ValueError as error:
            key = source_keys.get(str(error).partition(":")[0])
            if key is None:
                raise
            raise ValueError(f"{error} (the checkpoint has {key} = {settings[key]!r})") from None
        check_attention_settings(settings, overrides, config.n_stages)
        return replace(config, n_heads=divide_heads(config.n_heads, tp_size))

    @property
    def softmax_scale(self) -> float:
        return self.head_dim**-0.5

    def phases(self, frames: torch.Tensor) -> torch.Tensor:
        """Return RoPE's (cos, sin) at the positions `frames`, as float32 [..., R/2, 2].

        The angles are computed in float32, as upstream does.
        """
        # `inv_freq` is always computed on the CPU, because devices round differently and one ulp
        # is 0.06 rad at position 1,000,000.
        channels = torch.arange(0, self.rope_head_dim, 2, dtype=torch.float32, device="cpu")
        inv_freq = 1.0 / self.rope_theta ** (channels / self.rope_head_dim)
        angles = frames.float()[..., None] * inv_freq.to(frames.device)
        return torch.view_as_real(torch.polar(angles.new_ones(()), angles))
