"""The target model, which generates the drafter's training text and supplies its inputs."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AutoModelForCausalLM

MODEL_TYPES = "llama", "qwen3"
MIN_LAYERS = 4
# A model with this attention implementation builds no mask, and calls its `attend` argument.
CALLBACK_ATTENTION = "callback"


def _call_attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, attend: Callable[..., Tensor], **__: Any
) -> tuple[Tensor, None]:
    """`q`, `k`, `v` and the result of `attend` are [sequences, heads, tokens, head_dim]."""
    return attend(layer, q, k, v).transpose(1, 2), None


AttentionInterface.register(CALLBACK_ATTENTION, _call_attention)


class Sequences(NamedTuple):
    tokens: Tensor  # [S, T]
    prompt_lengths: Tensor  # [S]
    features: Tensor  # [S, T, layers * hidden], the outputs of the layers that the drafter reads
    hidden_states: Tensor  # [S, T, hidden], the input of the LM head


def load_target(name: str, device: torch.device, dtype: torch.dtype) -> Any:
    target: Any = AutoModelForCausalLM.from_pretrained(
        name, dtype=dtype, attn_implementation=CALLBACK_ATTENTION
    )
    model_type, num_layers = target.config.model_type, target.config.num_hidden_layers
    if model_type not in MODEL_TYPES or num_layers < MIN_LAYERS:
        raise ValueError(
            f"target: expected one of {MODEL_TYPES} with at least {MIN_LAYERS} layers, "
            f"got {model_type!r} with {num_layers}"
        )
    return target.to(device).requires_grad_(False)


def generate_tokens(
    target: Any, tokens: Tensor, prompt_lengths: Tensor, temperatures: Tensor
) -> None:
    """Overwrite each row of `tokens` [S, T] after its prompt, without a host synchronization.

    Prompts are decoded token by token too, so all rows are at one position and need no mask.
    Generation continues after an end-of-sequence token, as in a benchmark with `ignore_eos`.
    """
    config, (num_sequences, length) = target.config, tokens.shape
    shape = num_sequences, config.num_key_value_heads, length, config.head_dim
    caches = [
        [tokens.new_empty(shape, dtype=target.dtype) for _ in "kv"] for _ in target.model.layers
    ]

    def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        keys, values = (cache[:, :, : position + 1] for cache in caches[layer.layer_idx])
        keys[:, :, -1:], values[:, :, -1:] = k, v
        # The query heads of one KV head become rows, so that the cache is read once.
        rows = q.reshape(*k.shape[:2], -1, config.head_dim)
        return scaled_dot_product_attention(rows, keys, values).reshape(q.shape)

    position_ids = torch.arange(length, device=tokens.device).view(-1, 1, 1)
    for position in range(length - 1):
        inputs, outputs = tokens[:, position, None], tokens[:, position + 1]
        logits = target(
            inputs, position_ids=position_ids[position], use_cache=False, attend=attend
        ).logits[:, 0]
        negative_gumbel = torch.empty_like(logits, dtype=torch.float32).exponential_().log_()
        sampled = (logits - negative_gumbel.mul_(temperatures[:, None])).argmax(1)
        outputs.copy_(outputs.where(position + 1 < prompt_lengths, sampled))


def extract_features(
    target: Any, layer_ids: list[int], tokens: Tensor, prompt_lengths: Tensor
) -> Sequences:
    def attend(_: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)

    output = target.model(tokens, output_hidden_states=True, use_cache=False, attend=attend)
    # `hidden_states[0]` is the embedding.
    features = torch.cat([output.hidden_states[index + 1] for index in layer_ids], 2)
    return Sequences(tokens, prompt_lengths, features, output.last_hidden_state)
