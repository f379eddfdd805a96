"""The references of `dspark.ops.pages`, and `read_pages`, which dequantizes rows of a pool."""

from typing import Any

import torch
from torch import Tensor

from dspark.reference.common import (
    append_block_mask,
    apply_rms_norm,
    apply_rope,
    compute_attention,
    gather_rows,
    is_in_range,
    quantize_fp8,
    round_through_fp8,
    upcast_to_float,
)

NOPE_DIM, GROUP_SIZE, ROW_BYTES, SCALE_BYTES = 448, 64, 576, 8


def _split_rows_and_scales(pages: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    flat, end = pages.flatten(1), page_size * ROW_BYTES
    scales = flat[:, end : end + page_size * SCALE_BYTES].unflatten(1, (page_size, SCALE_BYTES))
    return flat[:, :end].unflatten(1, (page_size, ROW_BYTES)), scales


def read_pages(pages: Tensor, page_size: int, slots: Tensor) -> Tensor:
    """Return the fp32 rows [..., 512] at `slots`, with zeros for a slot outside the pool."""
    in_bounds = is_in_range(slots, len(pages) * page_size)
    index = slots[in_bounds] // page_size, slots[in_bounds] % page_size
    rows, exponents = (part[index] for part in _split_rows_and_scales(pages, page_size))
    scales = torch.exp2(exponents[:, :-1].float() - 127).repeat_interleave(GROUP_SIZE, 1)
    values = torch.zeros(*slots.shape, 512, device=pages.device)
    nope = rows[:, :NOPE_DIM].view(torch.float8_e4m3fn).float() * scales
    values[in_bounds] = torch.cat([nope, rows[:, NOPE_DIM:].view(torch.bfloat16).float()], 1)
    return values


def write_pages(
    kv: list[Tensor],
    norm_weight: list[Tensor],
    freqs: Tensor,
    positions: Tensor,
    slots: list[Tensor],
    pages: list[Tensor],
    page_size: int,
    eps: float,
    round_norm: bool = False,
) -> None:
    for stage_kv, weight, slot, pool in zip(kv, norm_weight, slots, pages, strict=True):
        is_active = is_in_range(slot, len(pool) * page_size) & is_in_range(positions, len(freqs))
        keys = apply_rms_norm(stage_kv[is_active], eps) * weight
        keys = apply_rope(
            upcast_to_float(keys.to(stage_kv.dtype)) if round_norm else keys,
            freqs[positions[is_active]],
        )
        fp8_values, scales = quantize_fp8(keys[:, :NOPE_DIM], GROUP_SIZE)
        parts = fp8_values.to(torch.float8_e4m3fn), keys[:, NOPE_DIM:].bfloat16()
        rows, exponents = _split_rows_and_scales(pool, page_size)
        index = slot[is_active] // page_size, slot[is_active] % page_size
        rows[index] = torch.cat([part.contiguous().view(torch.uint8) for part in parts], 1)
        exponents[..., :-1][index] = (scales.log2().round() + 127).byte()
        if round_norm:
            exponents[..., -1][index] = 0


def paged_window_attention(
    q: Tensor,
    block_kv: Tensor,
    pages: Tensor,
    page_size: int,
    indices: Tensor,
    lengths: Tensor | None,
    positions: Tensor,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor | None,
    softmax_scale: float,
    eps: float,
    q_norm: bool = True,
    round_block: bool = True,
    inverse_rope: bool = True,
    window_size: int = 128,
) -> Tensor:
    block_size, num_indices = q.shape[1], indices.shape[1]
    position_in_bounds = is_in_range(positions, len(freqs))
    visible, is_active = indices >= 0, position_in_bounds.all(1)
    if lengths is not None:
        context_len = lengths.long().clamp(min=0) - block_size
        visible &= torch.arange(num_indices, device=q.device) < context_len[:, None]
        is_active &= context_len <= min(window_size, num_indices)
    is_active &= ~(visible & ~is_in_range(indices, len(pages) * page_size)).any(1)
    cos_sin = gather_rows(freqs, positions.long(), position_in_bounds)
    queries = apply_rope(
        apply_rms_norm(q, eps) if q_norm else upcast_to_float(q), cos_sin[:, :, None]
    )
    block = (
        upcast_to_float(block_kv)
        if kv_norm_weight is None
        else apply_rms_norm(block_kv, eps) * kv_norm_weight
    )
    block = apply_rope(block, cos_sin)
    if round_block:
        nope = round_through_fp8(block[..., :NOPE_DIM], GROUP_SIZE)
        rope = block[..., NOPE_DIM:].bfloat16()
        block = torch.cat([nope, rope], -1)
    keys = torch.cat([read_pages(pages, page_size, indices), block], 1)[:, None].to(queries.dtype)
    out = compute_attention(
        queries, keys, append_block_mask(visible, block_size)[:, None], attn_sink, softmax_scale
    )
    out = apply_rope(out, cos_sin[:, :, None], inverse=True) if inverse_rope else out
    out = out.masked_fill(~is_active[:, None, None, None], torch.nan)
    if lengths is not None:
        out = out.masked_fill(lengths[:, None, None, None] <= 0, 0)
    return out.to(q.dtype).contiguous()


def paged_window_attention_fp8(
    q: Tensor,
    block_kv: Tensor,
    pages: Tensor,
    page_size: int,
    indices: Tensor,
    lengths: Tensor | None,
    positions: Tensor,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor | None,
    softmax_scale: float,
    eps: float,
    groups: int,
    q_norm: bool = True,
    round_block: bool = True,
    window_size: int = 128,
) -> tuple[Tensor, Tensor]:
    key_arguments = (block_kv, pages, page_size, indices, lengths)
    weight_arguments = (attn_sink, freqs, kv_norm_weight)
    options: Any = q_norm, round_block, True, window_size
    out = paged_window_attention(
        upcast_to_float(q),
        *key_arguments,
        positions,
        *weight_arguments,
        softmax_scale,
        eps,
        *options,
    )
    fp8_values, scales = quantize_fp8(
        out.unflatten(2, (groups, -1)).flatten(3), 128, min_amax=1e-10
    )
    fp8_values = (
        fp8_values.permute(2, 0, 1, 3).to(torch.float8_e4m3fn).contiguous().permute(1, 2, 0, 3)
    )
    padded_tokens = (len(q) * q.shape[1] + 3) // 4 * 4
    strides = q.shape[1], 1, scales.shape[3] * padded_tokens, padded_tokens
    return fp8_values, scales.new_empty_strided(scales.shape, strides, dtype=torch.float32).copy_(
        scales
    )
