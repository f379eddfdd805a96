"""Drop-in for TokenSpeed's DeepSeek-V4 drafter. Importable without it."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dspark import ops, patching
from dspark.patching import PatchTarget, Report, UnknownUpstreamError, heads, import_owner
from dspark.patching.components import Component
from dspark.patching.layer import dspark_attention_forward_batched, project_stages

__all__ = [
    "UnknownUpstreamError",
    "dspark_sparse_attn",
    "get_dspark_topk_idxs_batched",
    "patch",
    "unpatch",
]

ENGINE = "TokenSpeed"
MODEL = "tokenspeed.runtime.models.deepseek_v4_dspark"
ATTENTION, HEADS = f"{MODEL}_ops.attention", f"{MODEL}_ops.heads"
DRAFTER = "tokenspeed.runtime.execution.drafter.base"
INPUT_BUFFERS = "tokenspeed.runtime.execution.input_buffer"


@patching.exit_on_error_if_required()
def patch(*, strict: bool = True) -> Report:
    """Make TokenSpeed's V4 drafter run these kernels. Call it before any graph is captured.

    A component of an unknown version raises `UnknownUpstreamError`, with nothing changed.
    Without `strict`, that component stays the engine's and the others are replaced. If
    `DSPARK_REQUIRE` is set, every error is a `SystemExit`.
    """
    getters = dict(
        attention=_get_attention_targets, slots=_get_slot_targets, head=_get_head_targets
    )
    components = {name: functools.partial(_get_targets, get) for name, get in getters.items()}
    return patching.apply_patches(ENGINE, "tokenspeed", components, strict)


def unpatch() -> tuple[str, ...]:
    """Undo `patch`, and return the names restored. A captured graph keeps what it recorded."""
    return patching.restore_originals(ENGINE)


def dspark_sparse_attn(
    q: Tensor, kv: Tensor, attn_sink: Tensor, topk_indices: Tensor, softmax_scale: float
) -> Tensor:
    return ops.sparse_attn(q, kv, attn_sink.float(), topk_indices, softmax_scale)


def get_dspark_topk_idxs_batched(window_size: int, block_size: int, start_pos: Tensor) -> Tensor:
    return ops.topk_idxs(start_pos, None, window_size, block_size)


def _round_through_fp8(x: Tensor) -> Tensor:
    return sys.modules[ATTENTION].dspark_fp8_quant_dequant(x, 128)


_run_layer = functools.partial(
    dspark_attention_forward_batched, persist=True, round_input=_round_through_fp8, kv_rounding="v4"
)


@torch.no_grad()
def _write_context(
    model: Any,
    captured_hidden_states: Tensor,
    positions: Tensor,
    slots: Tensor,
    valid: Tensor,
    kv_windows: Tensor,
    dummy_slot: int,
) -> None:
    if captured_hidden_states.numel() == 0:
        return
    first_stage = model.stages[0]
    main_x = first_stage.main_norm(first_stage.main_proj(captured_hidden_states.contiguous())[0])
    kv, norm_weights = project_stages(_round_through_fp8(main_x).flatten(0, 1), model.stages)
    slots, positions = torch.where(valid, slots[:, None], -1).flatten(), positions.flatten()
    freqs = torch.view_as_real(model.freqs_cis)
    ops.write_windows(
        kv, norm_weights, freqs, slots, positions, kv_windows, model.rms_norm_eps, "v4"
    )


def _sample_block(
    local_base_logits: Tensor,
    bonus_token_ids: Tensor,
    markov_head: Any,
    lm_head: Any,
    tp_group: Any,
    candidates: Tensor,
    partials: Tensor | None,
    output: Tensor,
) -> Tensor:
    # So the head runs only on a single rank, and there are no ranks that could disagree.
    patching.require(partials is None, "the head is sharded by vocabulary")
    patching.require(not lm_head.shard_indices.num_added_elements, "the head has added tokens")
    head = heads.get_or_create_head(markov_head, _get_weights)
    return output.copy_(head.draft(local_base_logits[..., : len(head.w2)], bonus_token_ids))


def _get_weights(markov_head: Any) -> list[Tensor]:
    vocab_size = markov_head.projection.shard_indices.num_org_elements  # the other rows are padding
    return [markov_head.embedding.weight[:vocab_size], markov_head.projection.weight[:vocab_size]]


_KEY_HELPERS = "_dspark_fp8_linear _rmsnorm _rope_last_dims_batched _quantize_dspark_non_rope"


def _get_attention_targets() -> list[PatchTarget]:
    target = PatchTarget(
        import_owner(ATTENTION),
        "dspark_attention_forward_batched",
        _run_layer,
        required_names=f"""{_KEY_HELPERS} _normalize_query_per_head get_dspark_topk_idxs_batched
        dspark_sparse_attn _dspark_output_projection""",
    )
    return [target]


def _get_slot_targets() -> list[PatchTarget]:
    target = PatchTarget(
        import_owner(MODEL, "DeepseekV4DSparkModel"),
        "write_context_windows_batched",
        _write_context,
        required_names=f"""{_KEY_HELPERS} stages main_proj main_norm _dspark_attn freqs_cis
        rms_norm_eps""",
        allowed_names="window_size attention_params stage_id",
    )
    return [target]


def _get_head_targets() -> list[PatchTarget]:
    return [
        PatchTarget(
            import_owner(HEADS),
            "sample_dspark_block_greedy",
            _sample_block,
            required_names="""embedding projection weight shard_indices num_org_elements
            num_added_elements""",
            allowed_names="""org_vocab_start_index all_gather_single dspark_block_greedy_step
            dspark_block_greedy_resolve""",
        ),
        heads.make_reload_hook(import_owner(DRAFTER, "BaseDrafter"), "on_target_weights_updated"),
        heads.make_step_hook(import_owner(INPUT_BUFFERS, "InputBuffers"), "fill_input_buffers"),
    ]


def _get_targets(component: Component) -> Sequence[PatchTarget]:
    patching.require_version("tokenspeed", "==0.1.*")
    return component()
