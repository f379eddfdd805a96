"""The base class and helpers of the vLLM and SGLang drafters."""

import contextlib
import importlib
import os
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

from bench.case import DEVICE
from dspark.patching.attention_trial import ScratchCache

BLOCK_SIZE, NUM_STAGES, WINDOW_SIZE, MAX_POSITION, MAX_REQUESTS = 5, 3, 128, 4096, 64
HEADS_PER_GROUP = 8  # the heads that share one group of `wo_a`


class DrafterShape(NamedTuple):
    """V4-Flash by default. `num_heads` is per tensor-parallel rank."""

    num_heads: int = 64
    hidden_size: int = 4096
    lora_rank: int = 1024  # the rank of both the query's and the output's projection
    vocab_size: int = 129280
    markov_rank: int = 256
    is_v41: bool = False

    def make_hf_config(self) -> dict[str, Any]:
        """Return the fields of a checkpoint's `config.json` that both engines read."""
        return dict(
            hidden_size=self.hidden_size, vocab_size=self.vocab_size, head_dim=512,
            qk_rope_head_dim=64, num_attention_heads=self.num_heads, num_key_value_heads=1,
            q_lora_rank=self.lora_rank, o_lora_rank=self.lora_rank,
            o_groups=self.num_heads // HEADS_PER_GROUP, num_hidden_layers=NUM_STAGES,
            sliding_window=WINDOW_SIZE, max_position_embeddings=MAX_POSITION, rms_norm_eps=1e-6,
            n_routed_experts=8, num_experts_per_tok=2, moe_intermediate_size=128,
            dspark_block_size=BLOCK_SIZE, dspark_markov_rank=self.markov_rank,
            dspark_noise_token_id=1, dspark_target_layer_ids=list(range(NUM_STAGES)),
        )  # fmt: skip


class BaseDrafter(ScratchCache):
    """The components of a draft step that the plug-in can replace, on the engine's own code."""

    model: Any
    w1: Tensor
    w2: Tensor
    emulated_gemms: Sequence[tuple[Any, str]] = ()  # slow replacements, which are never timed

    @abstractmethod
    def start_batch(self, lengths: Sequence[int], temperatures: Sequence[float]) -> None:
        """Start a batch on empty, shuffled pages. A length of 0 marks a padding row."""

    @abstractmethod
    def draft(self, logits: Tensor, tokens: Tensor) -> Tensor:
        """`tokens` [requests, block] are the drafter's input, with the anchors in column 0."""

    @abstractmethod
    def get_scores(self) -> Tensor:
        """Return the last sampled draft's scores for the verifier, [requests, block, vocab]."""

    @abstractmethod
    def get_gemms(self) -> list[tuple[Any, str]]:
        """Return the (owner, attribute name) of each other function that only projects."""

    @contextlib.contextmanager
    def memoize_gemms(self, emulated_only: bool = False) -> Iterator[None]:
        """Within this block each GEMM runs once for a shape, and then returns that result."""
        with contextlib.ExitStack() as stack:
            for owner, name in [*self.emulated_gemms, *([] if emulated_only else self.get_gemms())]:
                stack.enter_context(
                    mock.patch.object(owner, name, memoize_by_shape(getattr(owner, name)))
                )
            yield


def load_drafter(
    engine: str,
    shape: DrafterShape,
    is_sampled: bool,
    disable: str = "",
    force: str = "all",
    **options: Any,
) -> BaseDrafter:
    """Load a drafter with `DSPARK_DISABLE=disable` and `DSPARK_FORCE=force`.

    By default no start-up check runs, so that ours runs at every batch size. The weights depend
    only on `shape`.
    """
    module = importlib.import_module(f"bench.engines.{engine}")
    with mock.patch.dict(os.environ, DSPARK_DISABLE=disable, DSPARK_FORCE=force):
        drafter: BaseDrafter = module.EngineDrafter(shape, is_sampled, **options)
    return drafter


def randomize_weights(model: nn.Module) -> None:
    """A vector's first values do not depend on how far the engine pads it."""
    for seed, weight in enumerate(model.parameters()):
        if weight.dim() == 1:
            weight.data.copy_(1 + torch.arange(seed, seed + len(weight)).sin() / 2)
        elif weight.is_floating_point():
            generator = torch.Generator(DEVICE).manual_seed(seed)
            weight.data.normal_(0, weight.shape[-1] ** -0.5, generator=generator)


def memoize_by_shape(function: Callable[..., Any]) -> Callable[..., Any]:
    results: dict[Any, Any] = {}

    def memoized(*args: Any, **kwargs: Any) -> Any:
        shapes = tuple(argument.shape for argument in args if isinstance(argument, Tensor))
        if shapes not in results:
            results[shapes] = function(*args, **kwargs)
        return results[shapes]

    return memoized
