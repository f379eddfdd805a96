"""vLLM's speculator, with the drafter that its own loader builds."""

import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from vllm import distributed
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader
from vllm.model_executor.models import registry
from vllm.models.deepseek_v4.nvidia.ops import o_proj
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator

from bench.case import DEVICE
from bench.engines.drafter import (
    BLOCK_SIZE,
    MAX_POSITION,
    MAX_REQUESTS,
    NUM_STAGES,
    BaseDrafter,
    DrafterShape,
    randomize_weights,
)
from dspark.vllm.trials.attention import VllmScratchCache


def init_parallel_groups() -> None:
    """Create the groups for vLLM's current config, with one rank if no process group exists."""
    if not torch.distributed.is_initialized():
        store = torch.distributed.HashStore()
        torch.distributed.init_process_group("gloo", store=store, rank=0, world_size=1)
    rank, world_size = torch.distributed.get_rank(), torch.distributed.get_world_size()
    distributed.init_distributed_environment(world_size, rank, local_rank=0, backend="gloo")
    distributed.destroy_model_parallel()  # the groups depend on the model
    distributed.ensure_model_parallel_initialized(world_size, 1)


def load_speculator(
    checkpoint: dict[str, Any], drafter: dict[str, Any] | None = None, **options: Any
) -> Any:
    """`checkpoint` and `drafter` are `config.json` fields. `options` go to `vllm.LLM`."""
    # vLLM would start a process to inspect each model's class.
    in_process = mock.patch.object(registry, "_run_in_subprocess", lambda call: call())
    with tempfile.TemporaryDirectory() as directory, in_process:
        speculative = dict(method="dspark", **options.pop("speculative_config", {}))
        for name, fields in dict(target=checkpoint, drafter=drafter).items():
            Path(directory, name).mkdir()
            Path(directory, name, "config.json").write_text(json.dumps(fields))
        if drafter:
            speculative["model"] = f"{directory}/drafter"
        config = EngineArgs(
            model=f"{directory}/target", skip_tokenizer_init=True, load_format="dummy",
            max_num_seqs=MAX_REQUESTS, max_model_len=MAX_POSITION,
            compilation_config=dict(mode=0, cudagraph_mode="FULL_DECODE_ONLY"),
            kernel_config=dict(enable_jit_warmup=False), **options,
            speculative_config=speculative,
        ).create_engine_config()  # fmt: skip
        config.kernel_config.ir_op_priority.set_default()  # as a worker does
        shared_module = nn.Identity()  # for the modules that the drafter shares with its target
        target = SimpleNamespace(
            model=SimpleNamespace(embed_tokens=shared_module), lm_head=shared_module
        )
        random_weights = mock.patch.object(
            DummyModelLoader, "load_weights", lambda _, model, *__: randomize_weights(model)
        )
        with set_current_vllm_config(config), random_weights:
            init_parallel_groups()
            speculator = DSparkSpeculator(config, DEVICE)
            speculator.load_model(target)
    return speculator


def fp8_einsum(equation: str, a: Any, b: Any, out: Tensor, recipe: Any) -> None:
    """Replace DeepGEMM, which is never timed. The weights' scales are all 1."""
    (fp8_values, scales), (weight, _) = a, b
    rows = fp8_values.float() * scales.repeat_interleave(recipe[2], 2)
    out.copy_(torch.einsum(equation, rows, weight.float().view(*out.shape[1:], -1)))


class EngineDrafter(VllmScratchCache, BaseDrafter):
    emulated_gemms = ((o_proj, "fp8_einsum"),)

    def __init__(
        self, shape: DrafterShape, is_sampled: bool, fp8: bool = False, **options: Any
    ) -> None:
        """With `fp8`, `wo_a` takes FP8 as it does in the released checkpoints."""
        version = "41" if shape.is_v41 else "4"
        # As in the released configs. If every target layer were a sliding window, vLLM would make
        # the draft block causal.
        ratios = [0, 0, 2 if shape.is_v41 else 4]
        checkpoint = shape.make_hf_config() | dict(
            architectures=[f"DeepseekV{version}ForCausalLM"], model_type=f"deepseek_v{version}",
            dtype="bfloat16", expert_dtype="fp8", compress_ratios=ratios, rope_theta=10000,
            num_nextn_predict_layers=NUM_STAGES, hc_mult=4, hc_eps=1e-6, hc_sinkhorn_iters=20,
            index_topk=512, n_shared_experts=1, swiglu_limit=10.0, hidden_act="silu",
            norm_topk_prob=True, routed_scaling_factor=1.5, scoring_func="sqrtsoftplus",
        )  # fmt: skip
        method = dict(draft_sample_method="probabilistic" if is_sampled else "greedy")
        options["speculative_config"] = method | options.get("speculative_config", {})
        if shape.is_v41:  # its default attention on Hopper needs the CuTe DSL
            options.setdefault("attention_backend", "FLASHMLA_SPARSE_DSV41")
        options.setdefault("kv_cache_dtype", "fp8")
        super().__init__(load_speculator(checkpoint | options.pop("checkpoint", {}), **options))
        self.model, inner = self.speculator.model, self.speculator.model.model
        self.w1, self.w2 = inner.markov_head.markov_w1.weight, inner.markov_head.markov_w2.weight
        if fp8:
            o_proj.fp8_einsum = fp8_einsum
            for wo_a in (layer.wo_a for layer in self.layers):
                wo_a.weight.data, wo_a.weight_scale = wo_a.weight.to(torch.float8_e4m3fn), None

    def start_batch(self, lengths: Sequence[int], temperatures: Sequence[float]) -> None:
        num_requests = len(lengths)
        self.allocate_pages(num_requests, max(lengths))
        self.build_metadata(lengths)
        is_active = self.positions[::BLOCK_SIZE, None] > 0

        # A request's state index differs from its batch index.
        speculator = self.speculator
        self.state_indices = torch.arange(num_requests, device=DEVICE).flip(0)
        speculator.temperature[self.state_indices] = torch.tensor(temperatures, device=DEVICE)
        speculator.seeds[self.state_indices] = torch.arange(num_requests, device=DEVICE)
        rows = self.state_indices[:, None].expand(-1, BLOCK_SIZE).where(is_active, -1)
        speculator.sample_idx_mapping[: num_requests * BLOCK_SIZE] = rows.flatten()
        speculator.sample_pos[: num_requests * BLOCK_SIZE] = self.positions + 1
        self.hidden = self.w1.new_ones(
            num_requests * BLOCK_SIZE, self.config.model_config.get_hidden_size()
        )

    def draft(self, logits: Tensor, tokens: Tensor) -> Tensor:
        speculator, num_requests = self.speculator, len(tokens)
        speculator.model.compute_draft_logits = lambda _: logits.flatten(0, 1)
        speculator.input_buffers.input_ids = tokens.flatten()
        speculator._sample_sequential(num_requests, self.hidden)
        return speculator.draft_tokens[:num_requests]

    def get_scores(self) -> Tensor:
        return self.speculator.draft_logits.values[self.state_indices]

    def get_gemms(self) -> list[tuple[Any, str]]:
        names = "fused_wqa_wkv", "wq_b", "wo_b"
        linears = [getattr(layer, name) for layer in self.layers for name in names]
        linears.append(self.speculator.model.model.context_wkv_proj)
        return [(linear, "forward") for linear in linears]
