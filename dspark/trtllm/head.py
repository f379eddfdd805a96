"""The Markov head under TensorRT-LLM's `dspark_propose`, which keeps the confidence head."""

import contextvars
import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from dspark.ops.checks import FLOAT_DTYPES, ArgumentChecker, engine_arguments
from dspark.patching import heads, is_forced, require
from dspark.patching.introspection import Function
from dspark.patching.overrides import require_no_override

# How many ranks draft the same requests in the current call of `forward_head`.
_num_replicas = contextvars.ContextVar("num_replicas", default=1)


def forward_head(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    mapping = model.model_config.mapping
    token = _num_replicas.set(
        mapping.cp_size * (1 if mapping.enable_attention_dp else mapping.tp_size)
    )
    try:
        return original(model, *args, **kwargs)
    finally:
        _num_replicas.reset(token)


def propose(original: Function, base_logits: Tensor, *, markov_head: Any, **options: Any) -> Any:
    # The patch is applied at import, before the ranks can communicate. Each rank derives this rule
    # from the shared mapping, so one that is unpatched still drafts like the others.
    require(
        _num_replicas.get() == 1 or is_forced("head"),
        f"{_num_replicas.get()} ranks must draft alike; DSPARK_FORCE=head on all of them opts in",
    )
    name = type(markov_head).__name__
    require(name == "VanillaMarkov", f"markov_head: expected a VanillaMarkov, got {name}")
    heads.require_plain_weights(markov_head.markov_w1, markov_head.markov_w2)
    require_no_override(markov_head, "tensorrt_llm", "sample_block_tokens")
    for module in markov_head.markov_w1, markov_head.markov_w2:
        require_no_override(module, "tensorrt_llm", "forward")
    replacement = SimpleNamespace(
        sample_block_tokens=functools.partial(_sample_block_tokens, markov_head),
        get_prev_embeddings=markov_head.get_prev_embeddings,
    )
    return original(base_logits, markov_head=replacement, **options)


def _sample_block_tokens(
    markov_head: Any,
    base_logits: Tensor,
    *,
    first_prev_token_ids: Tensor,
    hidden_states: Tensor | None,
    temperature: float = 0.0,
    **unknown: Any,
) -> tuple[Tensor, Tensor]:
    require(temperature <= 0, f"temperature: expected 0, got {temperature}")
    require(not unknown, f"sample_block_tokens: unknown options {sorted(unknown)}")
    with engine_arguments():
        ArgumentChecker().check_tensor("base_logits", base_logits, "G B V", FLOAT_DTYPES)
    weight_dtype = markov_head.markov_w2.weight.dtype
    score_dtype = torch.promote_types(base_logits.dtype, weight_dtype)
    scores = base_logits.new_empty(base_logits.shape, dtype=score_dtype)
    # Upstream upcasts the checkpoint's bf16 weights to fp32, which the tensor cores do not take.
    dtype = torch.bfloat16 if weight_dtype == torch.float32 else None
    head = heads.get_or_create_head(markov_head, _get_weights, dtype=dtype)
    head.fp32_sum = score_dtype == torch.float32
    return head.draft(base_logits, first_prev_token_ids, logits_out=scores), scores


def _get_weights(markov_head: Any) -> list[Tensor]:
    return [markov_head.markov_w1.weight, markov_head.markov_w2.weight]
