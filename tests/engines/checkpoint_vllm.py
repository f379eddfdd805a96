"""A prefill and one draft on the CPU, by vLLM's loaders, models and speculator."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
import vllm_harness  # noqa: F401

# isort: split
from checkpoint_step import StepOutput, compute_attention
from reference_kernels import apply_rms_norm
from vllm import _custom_ops
from vllm.config import set_current_vllm_config
from vllm.engine.arg_utils import EngineArgs
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.model_loader import get_model
from vllm.model_executor.models import registry
from vllm.v1.worker.gpu.spec_decode.dflash.speculator import prepare_dflash_inputs
from vllm.v1.worker.gpu.spec_decode.dspark.speculator import DSparkSpeculator
from vllm.v1.worker.gpu.spec_decode.eagle.eagle3_utils import set_eagle3_aux_hidden_state_layers

from bench.engines.vllm import init_parallel_groups

MAX_LENGTH = 64


def write_rms_norm(out, x, weight, eps):
    out.copy_(apply_rms_norm(x, eps, weight if weight.dim() == 1 else weight[:, None, None]))


def rotate_in_place(positions, q, _, head_size, table, is_neox_style):
    arguments = positions, q, None, head_size, table.shape[1], table, is_neox_style
    q.copy_(RotaryEmbedding.forward_static(*arguments)[0])


def create_config(directory):
    speculative = dict(
        method="dspark", model=f"{directory}/drafter", attention_backend="TRITON_ATTN"
    )
    with mock.patch.object(registry, "_run_in_subprocess", lambda call: call()):
        return EngineArgs(
            model=f"{directory}/target", speculative_config=speculative, skip_tokenizer_init=True,
            dtype="float32", max_model_len=MAX_LENGTH, max_num_seqs=1, enforce_eager=True,
            attention_backend="TRITON_ATTN", kernel_config=dict(enable_jit_warmup=False),
            compilation_config=dict(mode=0, custom_ops=["none"]),
        ).create_engine_config()  # fmt: skip


def prepare_inputs(speculator, positions, anchor):
    """Fill the speculator's buffers with the block's tokens and positions, by vLLM's kernel."""
    zero, length = torch.zeros(1).int(), len(positions)
    batch = SimpleNamespace(
        num_reqs=1, num_scheduled_tokens=np.array([length]), positions=positions, idx_mapping=zero,
        query_start_loc=torch.tensor([0, length]).int(),
    )  # fmt: skip
    query_slots, context_slots = torch.zeros(2, speculator.max_num_tokens).long()
    prepare_dflash_inputs(
        speculator.input_buffers, query_slots, speculator.context_positions, context_slots,
        speculator.sample_indices, speculator.sample_pos, speculator.sample_idx_mapping,
        speculator.temperature, speculator.seeds, batch, zero + 1, zero, anchor[None], zero,
        zero.float(), zero.long(), (zero + 1)[None], MAX_LENGTH, MAX_LENGTH, 0, 1, 1,
        speculator.parallel_drafting_token_id, speculator.num_query_per_req,
        speculator.num_speculative_steps, 1, speculator.max_num_tokens, MAX_LENGTH,
        speculator.sample_from_anchor,
    )  # fmt: skip
    return context_slots[:length]


def run_step(directory, context_tokens, anchor):
    config, cache, positions = create_config(directory), {}, torch.arange(len(context_tokens))

    def attend(layer, q, k, v):
        is_causal = layer not in cache or not speculator.requires_non_causal
        context = cache.get(layer)
        return compute_attention(q, k, v, context, layer.head_size, layer.impl.scale, is_causal)

    with (
        set_current_vllm_config(config),
        mock.patch.object(Attention, "forward", attend),
        mock.patch.object(RMSNorm, "forward", RMSNorm.forward_native),
        mock.patch.multiple(_custom_ops, rms_norm=write_rms_norm, rotary_embedding=rotate_in_place),
    ):
        init_parallel_groups()
        target = get_model(vllm_config=config)
        set_eagle3_aux_hidden_state_layers(target, config.speculative_config)
        speculator = DSparkSpeculator(config, torch.device("cpu"))
        drafter = speculator.model = speculator.load_draft_model(target, set())
        for layer in drafter.model.layers:
            attention = layer.self_attn.attn
            attention.impl.do_kv_cache_update = lambda key, k, v, *_: cache.update({key: (k, v)})

        hidden_states, features = target(context_tokens, positions)
        slots = prepare_inputs(speculator, positions, anchor)
        context = drafter.combine_hidden_states(torch.cat(features, 1))
        context_positions = speculator.context_positions[: len(context)]
        drafter.precompute_and_store_context_kv(context, context_positions, slots)
        inputs, num_rows = speculator.input_buffers, speculator.num_query_per_req
        rows = drafter(inputs.input_ids[:num_rows], inputs.positions[:num_rows])
        speculator.use_confidence_head = True
        speculator._sample_sequential(1, rows)
        return StepOutput(
            target.compute_logits(hidden_states),
            drafter.compute_draft_logits(rows),
            speculator.draft_tokens[0],
            speculator.draft_token_confidence_probs[0],
        )
