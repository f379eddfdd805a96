"""A `MarkovHead` on an engine's weights, and the hooks that keep its table up to date."""

import contextlib
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dspark.head import MarkovHead, check_target_ids
from dspark.kernels.runtime.errors import UnsupportedError
from dspark.ops.checks import INDEX_DTYPES, ArgumentChecker, engine_arguments
from dspark.ops.markov import check_weights
from dspark.patching.envs import require, require_device
from dspark.patching.introspection import Function
from dspark.patching.patch import PatchTarget

# It takes the engine's module. It returns w1 and w2, and for a reduced vocabulary the offsets:
# column i is then token `i + offsets[i]`.
WeightGetter = Callable[[Any], Sequence[Tensor]]


class EngineHead(MarkovHead):
    """Follows the weights of `owner`, also to new storage. With `dtype`, it works on copies.

    `options` are those of `MarkovHead`.
    """

    @torch.inference_mode(False)
    def __init__(
        self,
        owner: object,
        get_weights: WeightGetter,
        fp32_sum: bool = False,
        dtype: torch.dtype | None = None,
        **options: Any,
    ) -> None:
        self.owner, self._get_weights = weakref.ref(owner), get_weights
        weights = w1, w2, *offsets = self._get_source_weights()
        require_device(w2.device)
        is_capturing = w2.is_cuda and torch.cuda.is_current_stream_capturing()
        require(
            not is_capturing, "a capture cannot build the head's table; run one eager step first"
        )
        check_weights(checker := ArgumentChecker(), w1, w2)
        checker.check_optional("offsets", offsets[0] if offsets else None, "V", INDEX_DTYPES)
        self._layout, self._has_copies = _get_layout(weights), dtype not in (None, w2.dtype)
        ids = map(torch.empty_like, offsets)
        w1, w2 = (weight.detach().to(dtype=dtype) for weight in (w1, w2))
        super().__init__(w1, w2, *ids, fp32_sum=fp32_sum, **options)
        _heads.add(self)

    def forget_calls(self) -> None:
        """Restart the counters and the checksum schedule, after calls that differ between ranks."""
        self.reset_counters()
        self._num_calls, self._pending = 0, None

    def _get_source_weights(self) -> list[Tensor]:
        return list(self._get_weights(self.owner()))

    @torch.no_grad()
    def _update_weights(self) -> None:
        weights = w1, w2, *offsets = self._get_source_weights()
        layout = _get_layout(weights)
        require(layout == self._layout, f"Markov weights: expected {self._layout}, got {layout}")
        if self._has_copies:
            self.w1.copy_(w1)
            self.w2.copy_(w2)
        else:
            self.w1, self.w2 = w1.detach(), w2.detach()
        if self.draft_to_target is not None:
            ids = offsets[0] + torch.arange(len(w2), device=w2.device)
            if self.scatter_scores:  # a captured draft keeps the last ids that lose no score
                with engine_arguments():
                    check_target_ids(ids, len(w1), scatter_scores=True)
            self.draft_to_target.copy_(ids)


_heads: weakref.WeakSet[EngineHead] = weakref.WeakSet()
_head_cache: weakref.WeakKeyDictionary[object, EngineHead] = weakref.WeakKeyDictionary()


def get_heads() -> list[EngineHead]:
    """Return the heads whose owners are alive, in no particular order."""
    return [head for head in _heads if head.owner() is not None]


def find_head(owner: object) -> EngineHead | None:
    return next((head for head in _heads if head.owner() is owner), None)


def get_or_create_head(owner: object, get_weights: WeightGetter, **options: Any) -> EngineHead:
    """Return the head of `owner`. It is built on first use, and lives as long as `owner`."""
    if owner not in _head_cache:
        _head_cache[owner] = EngineHead(owner, get_weights, **options)
    return _head_cache[owner]


def require_plain_weights(*modules: Any) -> None:
    """Fall back unless each of `modules` is a lookup in, or a product with, its `weight` alone."""
    for module in modules:
        name = type(module).__name__
        require(isinstance(module.weight, nn.Parameter), f"{name}.weight is not a parameter")
        for option in "bias", "max_norm":
            require(getattr(module, option, None) is None, f"{name}.{option} is set")


def refresh() -> None:
    """Rebuild each head's table in place if its weights have changed, without any delay."""
    _update_heads(EngineHead.refresh)


def make_reload_hook(owner: Any, name: str) -> PatchTarget:
    """Return a target for a function of the engine after which the weights may have changed."""
    return PatchTarget(owner, name, _run_and_refresh, wraps_original=True)


def make_step_hook(owner: Any, name: str, head: EngineHead | None = None) -> PatchTarget:
    """Return a target for a function that all ranks call on the host in each step.

    A graph replay runs none of our Python code, so this hook detects the changes that no reload
    hook sees. It keeps `head` alive.
    """

    def refresh_and_run(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        _update_heads(EngineHead.refresh_if_stale, head)
        return original(*args, **kwargs)

    return PatchTarget(owner, name, refresh_and_run, wraps_original=True)


def _run_and_refresh(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    result = original(*args, **kwargs)
    refresh()
    return result


def _update_heads(update: Callable[[EngineHead], None], only: EngineHead | None = None) -> None:
    for head in [only] if only else list(_heads):
        owner = head.owner()  # a strong reference, or the garbage collector could free it meanwhile
        # If the weights' layout has changed, the next eager draft falls back and logs it.
        with contextlib.suppress(UnsupportedError):
            if owner is not None:
                update(head)


def _get_layout(weights: Sequence[Tensor]) -> list[tuple[Any, ...]]:
    return [(list(weight.shape), weight.dtype, weight.device) for weight in weights]
