"""The fastest exact Markov heads of vLLM 0.36.0 and SGLang 1.0.1, called like `MarkovHead.draft`.

Each returns its tokens and its own score buffer. Their latency does not depend on the data.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from bench.results import Problem
from dspark import MarkovHead


def make_sglang_head(head: MarkovHead, problem: Problem) -> Any:
    """Wrap V4's head, on a single rank."""
    from sglang.srt.runtime_context import get_context, get_parallel

    group, device = SimpleNamespace(world_size=1, rank=0, rank_in_group=0), head.w2.device
    get_context().override_server_args(device=device.type).install()
    get_parallel().override_permanently(
        tp_size=1, tp_rank=0, attn_tp_size=1, attn_tp_rank=0, tp_group=group, attn_tp_group=group
    )
    from sglang.srt.models.deepseek_v4_dspark import DSparkV4MarkovHead, MarkovW2ShardGeometry
    from sglang.srt.speculative.dspark_components.dspark_draft import DraftNoise, draft_markov_block
    from sglang.srt.speculative.spec_tp_sync import SpecTpSync

    engine_head = DSparkV4MarkovHead(
        vocab_size=problem.width, markov_rank=problem.rank
    ).requires_grad_(False)
    engine_head.markov_w1.weight.data, engine_head.markov_w2.weight.data = head.w1, head.w2
    engine_head._tp_shard = MarkovW2ShardGeometry(1, 0, problem.width, problem.width, problem.width)
    noise = DraftNoise(0, torch.zeros(1, dtype=torch.int64, device=device))
    static_arguments = dict(
        markov_head=engine_head, draft_hidden=None, noise=noise, tp_sync=SpecTpSync(group)
    )
    zeros = torch.zeros(problem.batch, device=device)

    def draft(logits: Tensor, anchors: Tensor, temperature: Tensor = zeros, *_: Tensor) -> Any:
        step_arguments = dict(
            base_logits=logits, anchor_tokens=anchors, step_temperatures=temperature
        )
        return draft_markov_block(
            **static_arguments, **step_arguments, greedy_draft=temperature is zeros
        )

    return draft


def make_vllm_head(head: MarkovHead, problem: Problem) -> Any:
    """Wrap V4.1's fused sampler, with a stub of the speculator attributes that it reads."""
    from vllm.models.deepseek_v41.nvidia.ops.fused_markov import FusedMarkovSampler

    with head.w2.device:
        sampler = FusedMarkovSampler(problem.batch, problem.width, problem.rank, head.w2.dtype)
        token_indices = torch.arange(problem.batch * problem.block)
        static_arguments = dict(
            sample_idx_mapping=(token_indices // problem.block).int(), sample_pos=token_indices
        )
        tokens = torch.empty(problem.batch, problem.block, dtype=torch.int64)
    weights = SimpleNamespace(
        markov_head=SimpleNamespace(markov_w1=SimpleNamespace(weight=head.w1))
    )

    def draft(
        logits: Tensor, anchors: Tensor, temperature: Tensor, seeds: Tensor, _: Tensor, out: Tensor
    ) -> Any:
        model = SimpleNamespace(
            model=weights,
            compute_draft_logits=lambda _: logits.flatten(0, 1),
            markov_embed=lambda _: head.w1[anchors],
            markov_bias=lambda embedding: linear(embedding, head.w2),
        )
        # Empty indices, so that its two gathers of the inputs launch nothing.
        speculator = SimpleNamespace(
            **static_arguments, model=model, num_speculative_steps=problem.block,
            temperature=temperature, seeds=seeds, draft_tokens=tokens,
            draft_logits=SimpleNamespace(values=out), sample_indices=token_indices[:0],
            _anchor_idx=token_indices[:0], input_buffers=SimpleNamespace(input_ids=anchors),
        )  # fmt: skip
        sampler(speculator, problem.batch, anchors)
        return tokens, out

    return draft
