"""Which functions of TensorRT-LLM the patch replaces."""

import functools
import inspect
import sys
from typing import Any

import torch
from torch import Tensor

from dspark import patching
from dspark.kernels.runtime.errors import UnsupportedValueError
from dspark.patching import PatchTarget, Report, heads, import_owner
from dspark.patching.components import Component
from dspark.patching.introspection import Function
from dspark.patching.layer import dspark_attention_forward_batched
from dspark.trtllm import head, slots, windows

ENGINE = "TensorRT-LLM"
MODEL = "tensorrt_llm._torch.models.modeling_dspark"
WORKER = "tensorrt_llm._torch.speculative.dspark"

_COUNTERS = "_ctx_len _valid_len _position_initialized"
_WINDOWS = f"{_COUNTERS} _kv_windows"
_WEIGHTS = "_dspark_attn _attn_params _dspark_freqs_table mtp_layers main_proj main_norm"
# All else that the slot functions may use. The replacements update it, or it holds no state.
_ALLOWED_NAMES = """
    _assign_slot _req_to_slot _free_slots _scratch_slot _win _position_cap _kv_windows
    _confidence_logits _dspark_worker _maybe_log_parallel_stats _reset_parallel_slot
    request_ids num_generations num_contexts context_capture_lens batch_indices_cuda
    get_hidden_states write_context_windows prefer_pinned _rmsnorm _rope_last_dims
    _rope_last_dims_batched ATTENTION_DP_DUMMY_REQUEST_ID _NEUTRAL_CONFIDENCE_LOGIT
"""


@patching.exit_on_error_if_required()
def patch(*, replace_fused: bool = False, strict: bool = True) -> Report:
    """Make TensorRT-LLM's V4 drafter run these kernels. Call it before any graph is captured.

    Upstream's fused attention keeps the calls that it supports, unless `replace_fused`. A component
    of an unknown version raises `UnknownUpstreamError`, with nothing changed. Without `strict`,
    that component stays the engine's and the others are replaced. If
    `DSPARK_REQUIRE` is set, every error is a `SystemExit`.
    """
    components: dict[str, Component] = dict(
        attention=functools.partial(_get_attention_targets, replace_fused),
        slots=_get_slot_targets,
        head=_get_head_targets,
    )
    return patching.apply_patches(ENGINE, "tensorrt_llm", components, strict)


def unpatch() -> tuple[str, ...]:
    """Undo `patch`, and return the names restored. A captured graph keeps what it recorded."""
    return patching.restore_originals(ENGINE)


def _get_attention_targets(replace_fused: bool) -> list[PatchTarget]:
    is_forced = replace_fused or patching.is_forced("attention")
    target = PatchTarget(
        import_owner(MODEL),
        "dspark_attention_forward_batched",
        dspark_attention_forward_batched if is_forced else _attend_unless_fused,
        callers=[(import_owner(MODEL, "DSv4DSparkDraftModel"), "_forward_stage")],
        ignored_options="rope_metadata ring_attention_metadata",
    )
    return [target]


def _get_head_targets() -> list[PatchTarget]:
    module, model = import_owner(MODEL), import_owner(MODEL, "DSv4DSparkDraftModel")
    return [
        PatchTarget(
            module,
            "dspark_propose",
            head.propose,
            wraps_original=True,
            callers=[(model, "forward_head")],
            required_names="sample_block_tokens",
            allowed_names="get_prev_embeddings with_markov confident_prefix_length",
        ),
        PatchTarget(model, "forward_head", head.forward_head, wraps_original=True),
        heads.make_reload_hook(import_owner(MODEL, "DSv4DSparkForCausalLM"), "load_weights"),
        heads.make_step_hook(import_owner(WORKER, "DSparkSpecMetadata"), "prepare"),
    ]


def _get_slot_targets() -> list[PatchTarget]:
    model = import_owner(MODEL, "DSv4DSparkDraftModel")
    worker = import_owner(WORKER, "DSv4DSparkWorker")
    advance = getattr(worker, "_advance_generation_state", None)
    patching.require(
        advance is None or "gen_start" not in inspect.signature(advance).parameters,
        "this version updates its slots with a fused kernel of its own",
    )
    targets: list[tuple[Any, str, Function, str]] = [
        (model, "write_context_windows", windows.write_context_windows, _WEIGHTS),
        (model, "write_context_windows_batched", windows.write_context_windows_batched, _WEIGHTS),
        (worker, "_advance_generation_state", slots.advance_generation_state, f"{_COUNTERS} _win"),
        (worker, "_assign_slot", slots.assign_slot, f"{_WINDOWS} _req_to_slot _free_slots"),
        (worker, "_seed_context_windows", slots.seed_context_windows, f"{_WINDOWS} _seq_lens"),
    ]
    metadata = import_owner(WORKER, "DSparkSpecMetadata")
    make_target = functools.partial(PatchTarget, allowed_names=_ALLOWED_NAMES)
    return [
        *(
            make_target(owner, name, new, required_names=names)
            for owner, name, new, names in targets
        ),
        make_target(
            metadata,
            "prepare",
            slots.prepare,
            wraps_original=True,
            bypassed=[(worker, "_assign_slot")],
            required_names=f"""{_COUNTERS} _win_inited _scratch_slot _graph_dummy_id_floor
            _batch_to_slot""",
        ),
    ]


@functools.wraps(dspark_attention_forward_batched)
def _attend_unless_fused(
    x: Tensor,
    main_x: Tensor,
    start_pos: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    valid_len: Tensor | None = None,
    **layer: Any,
) -> Tensor:
    upstream = sys.modules[MODEL]
    if valid_len is not None and getattr(upstream, "IS_CUTLASS_DSL_AVAILABLE", False):
        # Upstream's own support checks decide. They read only layouts, so empty tensors suffice.
        (num_requests, block_size, _), dim = x.shape, layer["head_dim"]
        q = x.new_empty(num_requests, block_size, layer["n_heads"], dim)
        num_pairs = layer["rope_head_dim"] // 2
        freqs = x.new_empty(num_requests, block_size, num_pairs, 2, dtype=torch.float32)
        if upstream.is_fused_dsv4_dspark_attention_supported(
            q, kv_cache, valid_len, layer["attn_sink"], freqs
        ) and upstream.is_fused_dspark_attention_preparation_supported(
            x.new_empty(num_requests, 1, dim), x.new_empty(num_requests, block_size, dim),
            layer["kv_norm_w"], freqs.new_empty(num_requests, num_pairs, 2), freqs.flatten(0, 1),
            kv_cache, slots, start_pos,
        ):  # fmt: skip
            raise UnsupportedValueError(
                "its own fused kernels apply; patch(replace_fused=True) replaces them"
            )
        del q  # as large as the layer's own
    return dspark_attention_forward_batched(
        x, main_x, start_pos, kv_cache, slots, valid_len, **layer
    )
