"""Replacements for the two window writers of `DSv4DSparkDraftModel`."""

from typing import Any

import torch
from torch import Tensor

from dspark import ops
from dspark.patching.layer import project_stages


def write_context_windows(
    model: Any, main_hidden: Tensor, positions: Tensor, stage_windows: Tensor
) -> None:
    positions = positions.to(main_hidden.device)[None]
    slot, mask = positions.new_zeros(1), torch.ones_like(positions, dtype=torch.bool)
    write_context_windows_batched(
        model, main_hidden[None], positions, slot, mask, stage_windows[None]
    )


@torch.inference_mode()
def write_context_windows_batched(
    model: Any,
    main_hidden: Tensor,
    positions: Tensor,
    slots: Tensor,
    mask: Tensor,
    kv_windows: Tensor,
) -> None:
    first_stage = model.mtp_layers[0]
    if getattr(first_stage, "_dspark_attn", None) is None or positions.numel() == 0:
        return
    main_x = first_stage.main_norm(first_stage.main_proj(main_hidden)).flatten(0, 1)
    kv, norm_weights = project_stages(main_x, model.mtp_layers)
    ops.cute_dsl_dspark_backfill(
        kv.view(*positions.shape, -1),
        norm_weights,
        torch.view_as_real(model._dspark_freqs_table(main_x.device)),
        mask,
        positions,
        slots,
        kv_windows,
        model._attn_params["eps"],
    )
