"""A prefill and one draft on the CPU, by SGLang's config parser, models and head."""

from types import SimpleNamespace
from unittest import mock

import sglang_harness  # noqa: F401
import torch

# isort: split
from checkpoint_step import StepOutput, compute_attention
from sglang.srt.hf_transformers import get_config
from sglang.srt.layers.radix_attention import AttentionType, RadixAttention
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_loader.weight_utils import (
    filter_duplicate_safetensors_files,
    safetensors_weights_iterator,
)
from sglang.srt.models import dspark
from sglang.srt.models.llama import LlamaForCausalLM
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.dspark_components import dspark_config
from stub_modules import install_stubs

install_stubs("vllm")  # on a CPU, SGLang's RoPE imports a kernel from it that it never calls


def load_model(model_class, directory):
    config = get_config(str(directory), trust_remote_code=False)
    assert config.architectures == [model_class.__name__]
    model = model_class(config).requires_grad_(False)
    paths = [str(path) for path in directory.glob("*.safetensors")]
    index_name = "model.safetensors.index.json"
    paths = filter_duplicate_safetensors_files(paths, str(directory), index_name)
    model.load_weights(safetensors_weights_iterator(paths))
    return model


def make_batch(tokens):
    lengths = torch.tensor([len(tokens)])
    return ForwardBatch(
        forward_mode=ForwardMode.EXTEND, batch_size=1, input_ids=tokens, req_pool_indices=None,
        seq_lens=lengths, out_cache_loc=None, seq_lens_sum=len(tokens),
    )  # fmt: skip


def run_step(directory, context_tokens, anchor):
    cache, length = {}, len(context_tokens)
    store = SimpleNamespace(store=lambda layer, _, k, v, *__: cache.update({layer: (k, v)}))
    pool = SimpleNamespace(layer_router=SimpleNamespace(layer=lambda _: store))

    def attend(layer, q, k, v, *_, **__):
        is_causal = layer.attn_type == AttentionType.DECODER
        context = cache.get(layer)
        return compute_attention(q, k, v, context, layer.head_dim, layer.scaling, is_causal)

    pp_group = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    with (
        get_parallel().override(pp_group=pp_group),
        mock.patch.dict("os.environ", SGLANG_RAGGED_VERIFY_MODE="compact"),  # for the confidences
        mock.patch.object(RadixAttention, "forward", attend),
        mock.patch.object(dspark, "layer_window_locs"),
        mock.patch.object(dspark, "tensor_model_parallel_all_gather", lambda x, dim: x),
    ):
        target = load_model(LlamaForCausalLM, directory / "target")
        drafter = load_model(dspark.Qwen3DSparkModel, directory / "drafter")
        drafter.attach_shared_modules(
            embed_tokens=target.model.embed_tokens, lm_head=target.lm_head
        )
        runtime = dspark_config.resolve_runtime_config(
            draft_hf_config=drafter.config,
            speculative_num_draft_tokens=None,
            target_vocab_size=target.config.vocab_size,
        )
        target.set_dflash_layers_to_capture(drafter.draft_config.target_layer_ids)
        positions = torch.arange(length + runtime.gamma)
        hidden_states, features = target.model(
            context_tokens, positions[:length], make_batch(context_tokens)
        )
        drafter.write_target_hidden_kv(
            target_hidden=torch.cat(list(features), 1),
            pool=pool,
            positions=positions[:length],
            cache_loc=positions[:length],
        )
        assert drafter.sample_from_anchor
        block = torch.tensor([anchor] + [runtime.mask_token_id] * (runtime.gamma - 1))
        rows = drafter(block, positions[length:], make_batch(block)).hidden_states
        base_logits, confidence_features = drafter.compute_base_logits(rows)
        tokens = [anchor[None]]
        for logits in base_logits:
            bias, _ = drafter.markov_head.step_bias(tokens[-1], hidden_states=None, state=None)
            tokens.append((logits + bias).argmax(1))
        drafts = torch.stack(tokens[1:], 1)
        confidences, _ = drafter.compute_confidence(
            anchor_tokens=anchor, draft_tokens=drafts, confidence_features=confidence_features
        )
        target_logits, _ = drafter.compute_base_logits(hidden_states)
    return StepOutput(target_logits, base_logits, drafts[0], confidences[0])
