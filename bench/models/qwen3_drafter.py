"""A trainable DSpark drafter, with the function and the checkpoint of `Qwen3DSparkModel`."""

from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.nn import functional
from transformers.models.qwen3 import modeling_qwen3 as qwen3

from bench.models.target import CALLBACK_ATTENTION, Sequences

MASK_TOKEN_ID = 0
INHERITED_FIELDS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads",
    "head_dim", "rms_norm_eps", "rope_parameters", "max_position_embeddings", "dtype",
)  # fmt: skip


def make_config(target_config: Any, num_layers: int, block_size: int, markov_rank: int) -> Any:
    """The drafter reads target layers evenly spaced from the second to the third from last."""
    num_target_layers = target_config.num_hidden_layers
    layer_ids = torch.linspace(1, num_target_layers - 3, num_layers).add(0.5).int().unique()
    fields = {name: getattr(target_config, name) for name in INHERITED_FIELDS} | dict(
        architectures=["Qwen3DSparkModel"], num_hidden_layers=num_layers, block_size=block_size,
        num_target_layers=num_target_layers, target_layer_ids=layer_ids.tolist(),
        mask_token_id=MASK_TOKEN_ID, markov_rank=markov_rank, markov_head_type="vanilla",
        enable_confidence_head=True, confidence_head_with_markov=True,
    )  # fmt: skip
    return qwen3.Qwen3Config(**fields, attn_implementation=CALLBACK_ATTENTION)


class Qwen3Drafter(nn.Module):
    """Its own weights are fp32. It shares the frozen embedding and LM head of `target`."""

    def __init__(self, config: Any, target: Any) -> None:
        super().__init__()
        hidden_size, rank = config.hidden_size, config.markov_rank
        self.config, self.lm_head = config, target.lm_head
        self.backbone: Any = qwen3.Qwen3Model(config)
        self.backbone.embed_tokens = target.model.embed_tokens
        self.fc = nn.Linear(len(config.target_layer_ids) * hidden_size, hidden_size, bias=False)
        self.hidden_norm = qwen3.Qwen3RMSNorm(hidden_size, config.rms_norm_eps)
        self.markov_head: Any = nn.Module()
        self.markov_head.markov_w1 = nn.Embedding(config.vocab_size, rank)
        self.markov_head.markov_w2 = nn.Linear(rank, config.vocab_size, bias=False)
        self.confidence_head = nn.ModuleDict(dict(proj=nn.Linear(hidden_size + rank, 1)))
        for weight in (self.fc.weight, *self.markov_head.parameters()):
            nn.init.normal_(weight, std=config.initializer_range)
        self.to(target.device)

    def get_block_positions(self, anchor_positions: Tensor) -> Tensor:
        """Return the positions [S, A * B] of the blocks that start at `anchor_positions` [S, A]."""
        offsets = torch.arange(self.config.block_size, device=anchor_positions.device)
        return (anchor_positions[..., None] + offsets).flatten(1)

    def forward(self, sequences: Sequences, anchor_positions: Tensor) -> Tensor:
        """Return the hidden states [S, A * B, hidden], each of which predicts the next position.

        A block is its anchor and B - 1 mask tokens. It attends to all of itself, and to the
        target's features before the anchor.
        """
        block_size, dtype = self.config.block_size, self.lm_head.weight.dtype
        positions = self.get_block_positions(anchor_positions)
        rows = torch.arange(positions.shape[1], device=positions.device)
        context_positions = torch.arange(sequences.tokens.shape[1], device=positions.device)
        tokens = sequences.tokens.gather(1, positions).where(rows % block_size == 0, MASK_TOKEN_ID)
        embeddings = self.backbone.embed_tokens(tokens).float()
        context_mask = context_positions < (positions - rows % block_size)[..., None]
        block_mask = rows[:, None] // block_size == rows // block_size
        mask = torch.cat([context_mask, block_mask.expand(len(tokens), -1, -1)], 2)[:, None]
        cos, sin = self.backbone.rotary_emb(embeddings, context_positions[None])

        def attend(layer: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            context_k, context_v = (
                projection(context).unflatten(2, (-1, layer.head_dim)).transpose(1, 2)
                for projection in (layer.k_proj, layer.v_proj)
            )
            context_k = layer.k_norm(context_k)
            context_k = context_k * cos + qwen3.rotate_half(context_k) * sin
            # PyTorch's fused kernel for a mask does not support grouped KV heads.
            k, v = (
                torch.cat(parts, 2).to(dtype).repeat_interleave(layer.num_key_value_groups, 1)
                for parts in ((context_k, k), (context_v, v))
            )
            return functional.scaled_dot_product_attention(q.to(dtype), k, v, mask)

        with torch.autocast(positions.device.type, dtype, enabled=dtype != torch.float32):
            context = self.hidden_norm(self.fc(sequences.features)).to(dtype)
            output = self.backbone(
                inputs_embeds=embeddings, position_ids=positions, use_cache=False, attend=attend
            )
        return output.last_hidden_state.to(dtype)

    def compute_scores(self, hidden_states: Tensor, previous_tokens: Tensor) -> Tensor:
        """Return the base logits plus the Markov bias, for rows [N, hidden] and tokens [N]."""
        w1_rows = self.markov_head.markov_w1(previous_tokens).to(hidden_states.dtype)
        w2 = self.markov_head.markov_w2.weight.to(hidden_states.dtype)
        return self.lm_head(hidden_states).addmm_(w1_rows, w2.T)

    def compute_confidence_logits(self, hidden_states: Tensor, previous_tokens: Tensor) -> Tensor:
        inputs = hidden_states.float(), self.markov_head.markov_w1(previous_tokens)
        return self.confidence_head["proj"](torch.cat(inputs, 1))[:, 0]

    def save_checkpoint(self, directory: Path) -> None:
        """Omit the frozen weights, which both engines take from the target."""
        self.config.save_pretrained(directory)
        weights = {
            name.removeprefix("backbone."): weight.detach().to("cpu", self.lm_head.weight.dtype)
            for name, weight in self.named_parameters()
            if weight.requires_grad
        }
        save_file(weights, directory / "model.safetensors", dict(format="pt"))
