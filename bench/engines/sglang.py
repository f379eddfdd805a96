"""SGLang's V4 drafter, with its own pool, attention backend and proposer."""

from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.srt.model_executor.cuda_graph_config import CudaGraphConfig, PhaseConfig
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_parallel
from torch import Tensor, nn

from bench.case import DEVICE
from bench.engines.drafter import (
    BLOCK_SIZE,
    MAX_POSITION,
    MAX_REQUESTS,
    BaseDrafter,
    DrafterShape,
    randomize_weights,
)
from dspark.sglang.rules import PAGE_SIZE


def make_last_rank_state(tp_size: int) -> dict[str, Any]:
    """Return the parallel state of the last of `tp_size` ranks, without a process group."""
    group = SimpleNamespace(world_size=tp_size, rank=tp_size - 1, rank_in_group=tp_size - 1)
    sizes = dict(tp=tp_size, attn_tp=tp_size, moe_tp=tp_size, pp=1, attn_cp=1, attn_dp=1, moe_ep=1)
    return (
        {f"{axis}_size": size for axis, size in sizes.items()}
        | {f"{axis}_rank": size - 1 for axis, size in sizes.items()}
        | dict(tp_group=group, attn_tp_group=group)
    )


# SGLang's modules read these settings as they are imported.
get_context().override_server_args(
    device=DEVICE.type, page_size=PAGE_SIZE, speculative_num_draft_tokens=BLOCK_SIZE + 1,
    max_running_requests=MAX_REQUESTS,
    cuda_graph_config=CudaGraphConfig(PhaseConfig(bs=[1, 2, 4, *range(8, 257, 8)]), PhaseConfig()),
).install()  # fmt: skip
get_parallel().override_permanently(**make_last_rank_state(1))
load_plugins()

from sglang.srt.configs.deepseek_v4 import DeepSeekV4Config
from sglang.srt.layers.vocab_parallel_embedding import ParallelLMHead
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v4_dspark as v4
from sglang.srt.speculative.dspark_components import dspark_draft, dspark_draft_sampler
from sglang.srt.speculative.spec_tp_sync import SpecTpSync

from dspark.sglang.trials.attention import SglangScratchCache


def make_proposer(model: Any, is_sampled: bool, config: Any = None) -> Any:
    """SGLang's worker makes one as soon as it has loaded the drafter."""
    model_config = SimpleNamespace(
        head_dim=512, v_head_dim=512, hf_text_config=config, hf_config=config,
        context_len=MAX_POSITION,
    )  # fmt: skip
    runner = SimpleNamespace(device=DEVICE, model_config=model_config)
    return dspark_draft.DraftBlockProposer(
        draft_model=model, draft_model_runner=runner, gamma=BLOCK_SIZE,
        mask_token_id=1, draft_block_spec_info=None, tp_sync=SpecTpSync(get_parallel().tp_group),
        random_seed=7, greedy_draft=not is_sampled,
    )  # fmt: skip


def draft_block(proposer: Any, logits: Tensor, anchors: Tensor, temperatures: Tensor) -> Any:
    """Return (tokens, scores), through the name by which SGLang's graph calls the head."""
    return dspark_draft_sampler.draft_markov_block(
        markov_head=proposer.draft_model.markov_head, base_logits=logits, anchor_tokens=anchors,
        draft_hidden=logits[..., :8], step_temperatures=temperatures, noise=proposer.noise,
        tp_sync=proposer._tp_sync, greedy_draft=proposer._greedy_draft,
    )  # fmt: skip


class AttentionStage(nn.Module):
    """A stage without its experts and hyper-connections."""

    def __init__(self, config: Any, layer_id: int, alt_streams: Any, **_: Any) -> None:
        super().__init__()
        self.self_attn = v4.DSparkAttention(config, layer_id, alt_streams=alt_streams)


class EngineDrafter(SglangScratchCache, BaseDrafter):
    def __init__(self, shape: DrafterShape, is_sampled: bool, **pool: Any) -> None:
        """Attention is that of the last of 64 / `num_heads` ranks. The head is not sharded."""
        self.config = DeepSeekV4Config(
            architectures=["DeepseekV4ForCausalLMDSpark"], quantization_config=None,
            rope_scaling={}, compress_ratios=[], kv_source_layer_ids=[], index_source_layer_ids=[],
            engram_layer_ids=[], engram_num_embeddings=[],
        )  # fmt: skip
        self.config.update(shape._replace(num_heads=64).make_hf_config())
        if shape.is_v41:
            self.config.update(dict(model_type="deepseek_v41", q_head_norm=False))
        with set_default_torch_dtype(torch.bfloat16), DEVICE:
            stages = mock.patch.object(v4, "DSparkV4Stage", AttentionStage)
            with stages, get_parallel().override(**make_last_rank_state(64 // shape.num_heads)):
                model = v4.DeepseekV4ForCausalLMDSpark(self.config)
            model.attach_shared_modules(
                embed_tokens=None, lm_head=ParallelLMHead(shape.vocab_size, 8)
            )
        randomize_weights(model.to(DEVICE).requires_grad_(False))
        self.w1, self.w2 = model.markov_head.markov_w1.weight, model.markov_head.markov_w2.weight
        self.proposer = make_proposer(model, is_sampled, self.config)
        super().__init__(self.proposer, **pool)

    def start_batch(self, lengths: Sequence[int], temperatures: Sequence[float]) -> None:
        self.allocate_pages(len(lengths), max(lengths))
        self.build_metadata(lengths)
        self.temperatures = torch.tensor(temperatures, device=DEVICE)

    def draft(self, logits: Tensor, tokens: Tensor) -> Tensor:
        drafts, self.draft_scores = draft_block(
            self.proposer, logits, tokens[:, 0], self.temperatures
        )
        return drafts

    def get_scores(self) -> Tensor:
        return self.draft_scores

    def get_gemms(self) -> list[tuple[Any, str]]:
        names = "wq_a", "q_norm", "wq_b", "wkv", "wo_b"
        modules = [getattr(layer, name) for layer in self.layers for name in names]
        return [
            (self, "project_context_kv"),
            (v4, "_apply_wo_a_bf16_matmul"),
            *((m, "forward") for m in modules),
        ]
