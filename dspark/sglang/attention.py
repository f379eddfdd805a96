"""The attention and the context write of DeepSeek-V4's and V4.1's drafters in SGLang."""

import sys
from typing import Any

import torch
from sglang.srt.model_executor.forward_context import get_attn_backend, get_token_to_kv_pool
from sglang.srt.model_executor.runner import get_is_capture_mode
from torch import Tensor

from dspark import ops
from dspark.patching import PatchTarget, import_owner, require, require_device
from dspark.patching.plugins import get_class_name
from dspark.sglang import rules

_BACKEND = "sglang.srt.layers.attention.deepseek_v4_backend", "DeepseekV4AttnBackend"
_POOL = "sglang.srt.mem_cache.deepseek_v4_memory_pool", "DeepSeekV4TokenToKVPool"
_STORE = "set_swa_key_buffer_radix_fused_norm_rope"


def get_targets(proposer: Any) -> list[PatchTarget]:
    model = proposer.draft_model
    rules.require_v4_drafter(get_class_name(model))
    rules.require_cuda_backend(torch.version.hip is not None)
    rules.require_supported_layout(import_owner(_POOL[0]).select_dsv4_kv_layout()[0].value)
    layers = [stage.self_attn for stage in model.stages]
    require_device(layers[0].attn_sink.device)
    # SGLang creates the backend and the pool after the drafter, so only their classes exist yet.
    backend, pool = import_owner(*_BACKEND), import_owner(*_POOL)
    metadata = import_owner(_BACKEND[0], "DSV4AttnMetadata")
    variables = dict(backend=backend, pool=pool, metadata=metadata, v4=sys.modules[rules.V4])
    targets = [
        PatchTarget(
            layer,
            "forward",
            _forward,
            bypassed=[(backend, "forward"), (pool, _STORE)],
            variables=variables | dict(layer=layer),
            rows_per_request=proposer.query_token_num,
        )
        for layer in layers
    ]
    return [
        *targets,
        PatchTarget(
            model,
            "store_commit_kv",
            _write_context,
            bypassed=[(pool, _STORE)],
            callers=[(model, "write_target_hidden_kv")],
            variables=dict(model=model, layer=layers[0], pool=pool),
            rows_per_request=proposer.gamma + 1,
        ),
    ]


def _forward(
    layer: Any,
    positions: Tensor,
    hidden_states: Tensor,
    forward_batch: Any,
    *,
    defer_all_reduce: bool = False,
) -> Any:
    if forward_batch.forward_mode.is_idle():
        return NotImplemented
    pool, backend = get_token_to_kv_pool(), get_attn_backend()
    _require_supported_pool(pool)
    _require_plain_instance(backend, _BACKEND, "forward")
    require(not backend.trtllm_attn, "the attention backend runs TensorRT-LLM's kernel")
    metadata, num_tokens = backend.forward_metadata.core_attn_metadata, len(hidden_states)
    block_size, num_heads = forward_batch.spec_info.draft_token_num, layer.n_local_heads
    require(
        len(metadata.swa_page_indices) >= num_tokens and num_tokens % block_size == 0,
        f"num_tokens: expected a page list for each token, in blocks of block_size={block_size}",
    )
    q, kv = _project_q_and_kv(layer, hidden_states)
    pool.wait_layer_transfer(layer.layer_id)
    first_rows = slice(0, num_tokens, block_size)
    out = ops.paged_window_attention(
        q.view(-1, block_size, num_heads, layer.head_dim), kv.unflatten(0, (-1, block_size)),
        pool.get_swa_raw_buffer(layer.layer_id), pool.get_swa_key_page_size(),
        metadata.swa_page_indices[first_rows], metadata.swa_topk_lengths[first_rows],
        positions.view(-1, block_size), layer._local_attn_sink()[:num_heads],
        torch.view_as_real(layer.freqs_cis), layer.kv_norm.weight, backend.softmax_scale, layer.eps,
        q_norm=layer.q_head_norm, window_size=layer.window_size,
    )  # fmt: skip
    v4, num_groups = sys.modules[rules.V4], layer.n_local_groups
    projected = v4._apply_wo_a_bf16_matmul(
        out.view(num_tokens, num_groups, -1),
        layer.wo_a.weight.view(num_groups, layer.o_lora_rank, -1),
        is_decode=False, is_target_verify=True, fast_path=layer.is_dsv41,
    )  # fmt: skip
    result, _ = layer.wo_b(projected.flatten(1), skip_all_reduce=defer_all_reduce)
    return v4.mhc.AttnOutput(result) if defer_all_reduce and layer.attn_tp_size > 1 else result


def _project_q_and_kv(layer: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """Return q and the block's keys, with their GEMMs on two streams where SGLang has them so."""

    def project_q() -> Tensor:
        return layer.wq_b(layer._normalize_q_lora(layer.wq_a(hidden)[0])[1])[0]

    is_small = len(hidden) <= layer._multi_stream_bs_limit
    if not (layer.alt_streams and is_small and get_is_capture_mode()):
        return project_q(), layer.kv_proj_only(hidden)
    main_stream, kv_stream = torch.cuda.current_stream(), layer.alt_streams[0]
    kv_stream.wait_stream(main_stream)
    with torch.cuda.stream(kv_stream):
        kv = layer.kv_proj_only(hidden)
    q = project_q()
    main_stream.wait_stream(kv_stream)
    return q, kv


def _write_context(
    model: Any, *, kvs: list[Tensor], swa_loc: Tensor, positions: Tensor, pool: Any
) -> None:
    _require_supported_pool(pool)
    layers = [stage.self_attn for stage in model.stages]
    layer = layers[0]
    ops.write_pages(
        list(kvs), [layer.kv_norm.weight for layer in layers],
        torch.view_as_real(layer.freqs_cis), positions, [swa_loc] * len(layers),
        [pool.get_swa_raw_buffer(layer.layer_id) for layer in layers],
        pool.get_swa_key_page_size(), layer.eps,
    )  # fmt: skip


def _require_supported_pool(pool: Any) -> None:
    _require_plain_instance(pool, _POOL, _STORE)
    require(pool.swa_kv_pool is not None, "the cache is not paged")
    layout = "uniform_fp8" if pool.uniform_fp8 else pool.kv_layout.value
    rules.require_supported_layout(layout)


def _require_plain_instance(instance: Any, expected: tuple[str, str], method: str) -> None:
    """Fall back for a subclass of `expected`, or if `instance` itself overrides `method`."""
    name = get_class_name(instance)
    require(name == ".".join(expected), f"expected a {expected[1]}, got a {name}")
    require(method not in vars(instance), f"{expected[1]}.{method} is overridden on the instance")
