"""A fake of `tensorrt_llm._torch.models.modeling_dspark`."""

import dataclasses
import functools
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from dspark import Config
from dspark.testing import baseline

NUM_EMBEDDINGS = 64


@dataclasses.dataclass(frozen=True)
class ModelShape:
    config: Config
    hidden_size: int
    q_rank: int
    n_groups: int
    o_rank: int
    vocab_size: int = 256  # of the Markov head
    markov_rank: int = 16


V4_FLASH = ModelShape(Config.v4_flash(), 4096, 1024, 8, 1024, vocab_size=129280, markov_rank=256)
V4_PRO = ModelShape(Config.v4_pro(), 7168, 1536, 16, 1024, vocab_size=129280, markov_rank=512)


def dspark_attention_forward_batched(
    x: Tensor,
    main_x: Tensor,
    start_pos: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    valid_len: Tensor | None = None,
    *,
    wq_a: Tensor,
    q_norm_w: Tensor,
    wq_b: Tensor,
    wkv: Tensor,
    kv_norm_w: Tensor,
    wo_a: Tensor,
    wo_b: Tensor,
    attn_sink: Tensor,
    n_heads: int,
    head_dim: int,
    rope_head_dim: int,
    n_groups: int,
    o_lora_rank: int,
    window_size: int,
    eps: float,
    softmax_scale: float,
    freqs_cis: Tensor,
    persist: bool = False,
    q_b_norm_enabled: bool = True,
) -> Tensor:
    window, freqs = kv_cache if persist else kv_cache.clone(), torch.view_as_real(freqs_cis)
    context_kv = linear(main_x, wkv)
    baseline.write_windows(
        context_kv, kv_norm_w[None], freqs, slots, start_pos, window[:, None], eps
    )
    q = linear(baseline.apply_rms_norm(linear(x, wq_a), q_norm_w, eps), wq_b)
    attn_output = baseline.window_attention(
        q.unflatten(2, (n_heads, head_dim)), linear(x, wkv), window, slots, start_pos, valid_len,
        attn_sink, freqs, kv_norm_w, softmax_scale, eps, q_b_norm_enabled,
    )  # fmt: skip
    groups = attn_output.flatten(2).unflatten(2, (n_groups, -1))
    low_rank_output = torch.einsum(
        "rtgk,gok->rtgo", groups, wo_a.unflatten(0, (n_groups, o_lora_rank))
    )
    return linear(low_rank_output.flatten(2), wo_b)


class VanillaMarkov(torch.nn.Module):
    """As in upstream, its parameters are fp32 regardless of the checkpoint's dtype."""

    def __init__(self, vocab_size: int, markov_rank: int) -> None:
        super().__init__()
        self.markov_w1 = torch.nn.Embedding(vocab_size, markov_rank)
        self.markov_w2 = torch.nn.Linear(markov_rank, vocab_size, bias=False)

    def get_prev_embeddings(self, token_ids: Tensor) -> Tensor:
        return self.markov_w1(token_ids)

    def sample_block_tokens(
        self,
        base_logits: Tensor,
        *,
        first_prev_token_ids: Tensor,
        hidden_states: Tensor | None,
        temperature: float = 0.0,
    ) -> tuple[Tensor, Tensor]:
        tokens, scores = [first_prev_token_ids], []
        for step_logits in base_logits.unbind(1):
            scores.append(step_logits + self.markov_w2(self.get_prev_embeddings(tokens[-1])))
            probabilities = (scores[-1] / temperature).softmax(1) if temperature else None
            tokens.append(
                scores[-1].argmax(1)
                if probabilities is None
                else probabilities.multinomial(1)[:, 0]
            )
        return torch.stack(tokens[1:], 1), torch.stack(scores, 1)


def dspark_propose(
    base_logits: Tensor,
    *,
    bonus_token_ids: Tensor,
    markov_head: Any,
    confidence_head: Any = None,
    temperature: float = 0.0,
) -> tuple[Tensor, Tensor | None, Tensor]:
    tokens, scores = markov_head.sample_block_tokens(
        base_logits,
        first_prev_token_ids=bonus_token_ids,
        hidden_states=None,
        temperature=temperature,
    )
    confidence = confidence_head and confidence_head(markov_head.get_prev_embeddings(tokens))
    return tokens, confidence, scores


class DSv4DSparkForCausalLM:
    def __init__(self, markov_head: VanillaMarkov) -> None:
        self.markov_head = markov_head

    def load_weights(self, weights: dict[str, Tensor]) -> None:
        for name, parameter in self.markov_head.named_parameters():
            parameter.data.copy_(weights[name])


class DSv4DSparkDraftModel:
    """Its random weights are the same bf16 values for every `dtype`."""

    def __init__(
        self, shape: ModelShape, device: torch.device, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        config, hidden = shape.config, shape.hidden_size
        generator = torch.Generator(device).manual_seed(0)

        def make_weight(*size: int, mean: float = 0.0, std: float | None = None) -> Tensor:
            values = torch.randn(size, device=device, generator=generator)
            return (mean + values * (std or size[-1] ** -0.5)).bfloat16().to(dtype)

        def make_stage() -> Any:
            q_dim, o_dim = config.n_heads * config.head_dim, shape.n_groups * shape.o_rank
            weights = dict(
                wq_a=make_weight(shape.q_rank, hidden),
                q_norm_w=make_weight(shape.q_rank, mean=1, std=0.2),
                wq_b=make_weight(q_dim, shape.q_rank),
                wkv=make_weight(config.head_dim, hidden),
                kv_norm_w=make_weight(config.head_dim, mean=1, std=0.2),
                wo_a=make_weight(o_dim, q_dim // shape.n_groups),
                wo_b=make_weight(hidden, o_dim),
                attn_sink=make_weight(config.n_heads, std=1).float(),
            )
            return SimpleNamespace(_dspark_attn=weights)

        self.shape, self.embedding = shape, make_weight(NUM_EMBEDDINGS, hidden, std=1)
        self.block_size = config.block_size
        mapping = SimpleNamespace(tp_size=1, cp_size=1, enable_attention_dp=False)
        self.model_config = SimpleNamespace(mapping=mapping)
        self.mtp_layers = [make_stage() for _ in range(config.n_stages)]
        self.mtp_layers[0].main_proj = functools.partial(
            linear, weight=make_weight(hidden, 3 * hidden)
        )
        self.mtp_layers[0].main_norm = functools.partial(torch.rms_norm, normalized_shape=[hidden])
        self._attn_params: dict[str, Any] = dict(
            n_heads=config.n_heads,
            head_dim=config.head_dim,
            rope_head_dim=config.rope_head_dim,
            n_groups=shape.n_groups,
            o_lora_rank=shape.o_rank,
            window_size=config.window_size,
            eps=config.eps,
            softmax_scale=config.softmax_scale,
        )
        if not config.q_norm:
            self._attn_params["q_b_norm_enabled"] = False
        self._freqs_cap, self._runtime_position_ceiling = 64 + self.block_size + 2, 0
        self._freqs_tables: dict[int, Tensor] = {}

    def _dspark_freqs_table(self, device: torch.device) -> Tensor:
        length = self._runtime_position_ceiling or self._freqs_cap
        if length not in self._freqs_tables:
            cos_sin = self.shape.config.phases(torch.arange(length, device=device))
            self._freqs_tables[length] = torch.view_as_complex(cos_sin)
        return self._freqs_tables[length]

    def write_context_windows(
        self, main_hidden: Tensor, positions: Tensor, stage_windows: Tensor
    ) -> None:
        self._write_windows(
            main_hidden, positions, positions.new_zeros(1), None, stage_windows[None]
        )

    def write_context_windows_batched(
        self,
        main_hidden: Tensor,
        positions: Tensor,
        slots: Tensor,
        mask: Tensor,
        kv_windows: Tensor,
    ) -> None:
        self._write_windows(main_hidden, positions, slots[:, None], mask, kv_windows)

    def _write_windows(
        self,
        hidden: Tensor,
        rope_positions: Tensor,
        slots: Tensor,
        mask: Tensor | None,
        windows: Tensor,
    ) -> None:
        main_x = self._project_hidden(hidden)
        stages = [stage._dspark_attn for stage in self.mtp_layers]
        kv = torch.stack([linear(main_x, stage["wkv"]) for stage in stages], -2)
        norm_weights = torch.stack([stage["kv_norm_w"] for stage in stages])
        freqs = torch.view_as_real(self._dspark_freqs_table(hidden.device))
        eps = self._attn_params["eps"]
        baseline.write_windows(kv, norm_weights, freqs, slots, rope_positions, windows, eps, mask)

    def _project_hidden(self, hidden: Tensor) -> Tensor:
        return self.mtp_layers[0].main_norm(self.mtp_layers[0].main_proj(hidden))

    def _forward_stage(self, stage: Any, *inputs: Tensor, valid_len: Tensor | None) -> Tensor:
        x, main_x, start_pos, stage_window, slots = inputs
        return dspark_attention_forward_batched(
            x,
            main_x,
            start_pos,
            stage_window,
            slots,
            valid_len=valid_len,
            freqs_cis=self._dspark_freqs_table(x.device),
            persist=True,
            **stage._dspark_attn,
            **self._attn_params,
        )

    def forward_head(self, base_logits: Tensor, **options: Any) -> Any:
        return dspark_propose(base_logits, **options)

    def forward_batched(
        self,
        main_hidden: Tensor,
        bonus_token_ids: Tensor,
        start_pos: Tensor,
        *,
        kv_windows: Tensor,
        slots: Tensor,
        valid_len: Tensor | None = None,
    ) -> Tensor:
        tokens = torch.nn.functional.pad(bonus_token_ids[:, None], (0, self.block_size - 1))
        x, main_x = self.embedding[tokens], self._project_hidden(main_hidden)[:, None]
        for stage, window in zip(self.mtp_layers, kv_windows.unbind(1), strict=True):
            x = self._forward_stage(stage, x, main_x, start_pos, window, slots, valid_len=valid_len)
        return x
