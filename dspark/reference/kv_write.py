"""The references of `dspark.ops.kv_write`."""

import torch
from torch import Tensor

from dspark.constants import DRAFT_BLOCK_ALIGNMENT
from dspark.reference.common import (
    apply_rms_norm,
    apply_rope,
    is_in_range,
    make_keys,
    upcast_to_float,
)


def write_windows(
    kv: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    slots: Tensor,
    frames: Tensor,
    kv_windows: Tensor,
    eps: float,
    kv_rounding: str | None = None,
) -> None:
    in_bounds = is_in_range(slots, len(kv_windows)) & is_in_range(frames, len(freqs))
    slot, rope_position = slots[in_bounds].long(), frames[in_bounds].long()
    rows = make_keys(kv[in_bounds], norm_weight, freqs[rope_position][:, None], eps, kv_rounding)
    kv_windows[slot, :, rope_position % kv_windows.shape[2]] = rows.to(kv_windows.dtype)


def cute_dsl_dspark_backfill(
    kv: Tensor,
    weight: Tensor,
    freqs: Tensor,
    mask: Tensor,
    positions: Tensor,
    slots: Tensor,
    windows: Tensor,
    eps: float,
) -> None:
    rows, token_slots = kv[mask].unflatten(1, weight.shape), slots[:, None].expand_as(mask)[mask]
    write_windows(rows, weight, freqs, token_slots, positions[mask], windows, eps)


def cute_dsl_dspark_rmsnorm_rope(
    x: Tensor,
    weight: Tensor | None,
    freqs: Tensor,
    num_heads: int,
    rope_dim: int,
    eps: float,
    apply_weight: bool,
    apply_rmsnorm: bool,
    inverse_rope: bool,
    norm_dim: int | None = None,
) -> Tensor:
    rows = upcast_to_float(x).reshape(len(freqs), num_heads, x.shape[-1])
    normalized = rows[..., :norm_dim]
    if apply_rmsnorm:
        normalized = apply_rms_norm(normalized, eps)
    if apply_weight and weight is not None:
        normalized = normalized * weight
    rows = torch.cat([normalized, rows[..., normalized.shape[-1] :]], -1)
    rows = apply_rope(rows, freqs[:, None, : rope_dim // 2], inverse_rope)
    return rows.to(x.dtype).reshape(x.shape).contiguous()


def cute_dsl_dspark_rmsnorm_rope_cache_write(
    x: Tensor,
    weight: Tensor,
    freqs: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    start_pos: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    in_bounds = (slots >= 0) & (slots < len(kv_cache)) & (start_pos >= 0)
    keys = _apply_norm_rope(x, weight, freqs, eps)
    kv_cache[slots[in_bounds], start_pos[in_bounds] % kv_cache.shape[1]] = keys[in_bounds, 0]
    return slots.clamp(-(2**31), 2**31 - 1).int(), start_pos.to(torch.int32, copy=True)


def cute_dsl_dspark_rmsnorm_rope_draft_block(
    x: Tensor, weight: Tensor, freqs: Tensor, eps: float
) -> Tensor:
    padding = -x.shape[1] % DRAFT_BLOCK_ALIGNMENT
    return torch.nn.functional.pad(_apply_norm_rope(x, weight, freqs, eps), (0, 0, 0, padding))


def _apply_norm_rope(x: Tensor, weight: Tensor, freqs: Tensor, eps: float) -> Tensor:
    rope_dim = 2 * freqs.shape[1]
    return cute_dsl_dspark_rmsnorm_rope(x, weight, freqs, 1, rope_dim, eps, True, True, False)
