"""The attention and the context write of DeepSeek-V4's and V4.1's drafters in vLLM."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm.distributed.parallel_state import get_pcp_group
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.fusion.quant_activation import QuantizedActivation
from vllm.model_executor.layers.quantization.utils.quant_utils import kFp8Dynamic128Sym

from dspark import ops
from dspark.patching import PatchTarget, import_owner, require, require_device
from dspark.patching.plugins import get_class_name
from dspark.vllm import rules
from dspark.vllm.backend import require_default_backend

_HOPPER_RECIPE = (1, 128, 128)  # the scales of an FP8 `wo_a`, as `paged_window_attention_fp8` has


def get_targets(speculator: Any) -> list[PatchTarget]:
    model = speculator.model
    rules.require_v4_drafter(get_class_name(model))
    layers = [stage.attn for stage in model.model.layers]
    _require_supported_settings(speculator)
    for layer in layers:
        _require_supported_layer(layer)
    metadata = import_owner(
        "vllm.v1.attention.backends.mla.sparse_swa", "DeepseekSparseSWAMetadata"
    )
    targets = [
        PatchTarget(
            layer,
            "forward",
            functools.partial(_forward, speculator.num_query_per_req),
            bypassed=[(layer, "_o_proj")] * _has_fp8_output(layer),
            variables=dict(layer=layer, cache=layer.swa_cache_layer, metadata=metadata),
            rows_per_request=speculator.num_query_per_req,
        )
        for layer in layers
    ]
    write = "precompute_and_store_context_kv"
    return [
        *targets,
        PatchTarget(
            model,
            write,
            _write_context,
            bypassed=[(model.model, write), *((layer.kv_norm, "forward") for layer in layers)],
            callers=[(speculator, "_precompute_context_kv")],
            variables=dict(model=model, layer=layers[0]),
            rows_per_request=speculator.num_speculative_steps + 1,
        ),
    ]


def _require_supported_settings(speculator: Any) -> None:
    config = speculator.vllm_config
    require_default_backend(config)
    require(config.lora_config is None, "LoRA is on")
    # The speculator's own config always has a prefill context parallel size of 1.
    require(speculator.dcp_size == get_pcp_group().world_size == 1, "context parallelism is on")
    is_causal = not speculator.requires_non_causal
    if hasattr(speculator.model, "get_draft_attn_causal"):
        is_causal = any(speculator.model.get_draft_attn_causal())
    rules.require_non_causal_block(is_causal)


def _require_supported_layer(layer: Any) -> None:
    record = "MXFP8" if getattr(layer, "kv_mxfp8", False) else layer.kv_cache_dtype
    rules.require_supported_layer(get_class_name(layer), record, layer.compress_ratio)
    require_device(layer.attn_sink.device)


def _has_fp8_output(layer: Any) -> bool:
    return layer.wo_a.weight.dtype == torch.float8_e4m3fn and layer._einsum_recipe == _HOPPER_RECIPE


def _forward(
    block_size: int,
    layer: Any,
    positions: Tensor,
    hidden_states: Tensor,
    llama_4_scaling: Tensor | None = None,
) -> Tensor:
    metadata_by_layer, cache = get_forward_context().attn_metadata, layer.swa_cache_layer
    if metadata_by_layer is None:  # vLLM is profiling its memory
        return NotImplemented
    metadata, num_tokens = metadata_by_layer[cache.prefix], len(hidden_states)
    require(
        metadata.num_decode_tokens == num_tokens and num_tokens % block_size == 0,
        f"num_tokens: expected only decode tokens, in blocks of block_size={block_size}",
    )
    q_lora, scale, kv = layer._split_qkv_and_norm(layer._fused_wqa_wkv_gemm(hidden_states))
    num_heads, num_groups = layer.n_local_heads, layer.n_local_groups
    q = layer._wq_b_proj(q_lora, scale).view(-1, block_size, num_heads, layer.head_dim)
    arguments = (
        q, kv.unflatten(0, (-1, block_size)), cache.kv_cache, metadata.block_size,
        metadata.decode_swa_indices[::block_size, 0], metadata.decode_swa_lens[::block_size],
        positions.view(-1, block_size), layer.attn_sink[:num_heads], _get_cos_sin(layer), None,
        layer.scale, layer.eps,
    )  # fmt: skip
    options = dict(q_norm=rules.HAS_Q_NORM[get_class_name(layer)], window_size=layer.window_size)
    if not _has_fp8_output(layer):
        out = ops.paged_window_attention(*arguments, inverse_rope=False, **options)
        return layer._o_proj(out.flatten(0, 1), positions)
    values, scales = ops.paged_window_attention_fp8(*arguments, num_groups, **options)
    values, scales = values.flatten(0, 1), scales.flatten(0, 1)
    projected = layer.wo_a.grouped_forward(
        QuantizedActivation(values, scales, q.dtype, values.shape, kFp8Dynamic128Sym),
        positions, layer.rotary_emb.cos_sin_cache, n_groups=num_groups,
        heads_per_group=num_heads // num_groups, nope_dim=layer.nope_head_dim,
        rope_dim=layer.rope_head_dim, o_lora_rank=layer.o_lora_rank, einsum_recipe=_HOPPER_RECIPE,
        tma_aligned_scales=False,
    )  # fmt: skip
    return getattr(layer, "_wo_b_proj", layer.wo_b)(projected.flatten(1))  # V4.1 may also reduce


def _write_context(
    model: Any,
    context_states: Tensor,
    context_positions: Tensor,
    context_slot_mappings: list[Any] | None = None,
) -> Any:
    if context_slot_mappings is None or any(slots is None for slots in context_slot_mappings):
        return NotImplemented  # vLLM is profiling its memory
    layers = [stage.attn for stage in model.model.layers]
    layer, kv = layers[0], model.model.context_wkv_proj(context_states)
    return ops.write_pages(
        list(kv.split(layer.head_dim, 1)), [layer.kv_norm.weight for layer in layers],
        _get_cos_sin(layer), context_positions, context_slot_mappings,
        [layer.swa_cache_layer.kv_cache for layer in layers], layer.swa_cache_layer.block_size,
        layer.kv_norm.variance_epsilon, round_norm=True,
    )  # fmt: skip


def _get_cos_sin(layer: Any) -> Tensor:
    """Return [positions, R/2, 2]. vLLM stores all cosines of a position, and then all sines."""
    return layer.rotary_emb.cos_sin_cache.unflatten(1, (2, -1)).mT
