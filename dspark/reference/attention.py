"""The references of `dspark.ops.attention`."""

import torch
from torch import Tensor

from dspark.reference.common import (
    append_block_mask,
    apply_rms_norm,
    apply_rope,
    compute_attention,
    gather_rows,
    is_in_range,
    make_keys,
    upcast_to_float,
)
from dspark.reference.slots import window_mask

PAGED_WINDOW_SIZE = 128  # fixed: the paged op's schema has no such argument


def window_attention(
    q: Tensor,
    block_kv: Tensor,
    kv_window: Tensor,
    slots: Tensor,
    start_pos: Tensor,
    valid_len: Tensor | None,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor,
    softmax_scale: float,
    eps: float,
    q_norm: bool = True,
    kv_rounding: str | None = None,
) -> Tensor:
    block_size = q.shape[1]
    positions = start_pos.long()[:, None] + 1 + torch.arange(block_size, device=q.device)
    is_active = is_in_range(slots, len(kv_window)) & is_in_range(positions, len(freqs)).all(1)
    cos_sin = gather_rows(freqs, positions, is_active[:, None].expand_as(positions))
    queries = apply_rope(
        apply_rms_norm(q, eps) if q_norm else upcast_to_float(q), cos_sin[:, :, None]
    )
    block = make_keys(block_kv, kv_norm_weight, cos_sin, eps, kv_rounding)
    keys = torch.cat([upcast_to_float(gather_rows(kv_window, slots.long(), is_active)), block], 1)
    visible = append_block_mask(window_mask(start_pos, valid_len, kv_window.shape[1]), block_size)
    out = compute_attention(queries, keys[:, None], visible[:, None], attn_sink, softmax_scale)
    out = apply_rope(out, cos_sin[:, :, None], inverse=True)
    out = out.masked_fill(~is_active[:, None, None, None], torch.nan)
    return out.masked_fill(slots[:, None, None, None] < 0, 0).to(q.dtype).contiguous()


def sparse_attn(
    q: Tensor, kv: Tensor, attn_sink: Tensor, topk_idxs: Tensor, softmax_scale: float
) -> Tensor:
    num_requests, num_keys = kv.shape[:2]
    visible = is_in_range(topk_idxs, num_keys)
    rows = topk_idxs + num_keys * torch.arange(num_requests, device=q.device)[:, None, None]
    keys = upcast_to_float(gather_rows(kv.flatten(0, 1), rows, visible))
    out = compute_attention(upcast_to_float(q), keys, visible, attn_sink, softmax_scale)
    out_of_bounds = (topk_idxs >= num_keys).any(-1)
    return out.masked_fill(out_of_bounds[:, :, None, None], torch.nan).to(q.dtype).contiguous()


def fused_dsv4_dspark_attention(
    q: Tensor,
    draft_block: Tensor,
    kv_cache: Tensor,
    slots_i32: Tensor,
    cache_seqs: Tensor,
    valid_len: Tensor,
    attn_sink: Tensor,
    inverse_rope_freqs: Tensor,
    softmax_scale: float,
) -> Tensor:
    is_active = (slots_i32 >= 0) & (slots_i32 < len(kv_cache))
    window = kv_cache.new_zeros(len(q), *kv_cache.shape[1:])
    window[is_active] = kv_cache[slots_i32[is_active]]
    visible = window_mask(cache_seqs, valid_len, kv_cache.shape[1])
    out = _compute_rotated_attention(
        q, draft_block, window, visible, attn_sink, inverse_rope_freqs, softmax_scale
    )
    out[~is_active] = torch.nan
    out[slots_i32 < 0] = 0
    return out


def fused_dsv4_dspark_attention_paged(
    q: Tensor,
    draft_block: Tensor,
    kv_pages: Tensor,
    block_tables: Tensor,
    positions: Tensor,
    valid_lengths: Tensor,
    capacities: Tensor,
    attn_sink: Tensor,
    inverse_rope_freqs: Tensor,
    softmax_scale: float,
) -> Tensor:
    num_pages, page_size, head_dim = kv_pages.shape
    age = torch.arange(PAGED_WINDOW_SIZE, 0, -1, device=q.device)
    token = positions[:, None] - age
    end = capacities.clamp(max=block_tables.shape[1] * page_size)
    in_window = (age <= valid_lengths[:, None]) & (token >= 0) & (token < end[:, None])
    page = torch.full_like(token, -1)
    page[in_window] = block_tables[in_window.nonzero()[:, 0], token[in_window] // page_size].long()
    visible = (page >= 0) & (page < num_pages)
    window = kv_pages.new_zeros(len(q), PAGED_WINDOW_SIZE, head_dim)
    window[visible] = kv_pages[page[visible], token[visible] % page_size]
    return _compute_rotated_attention(
        q, draft_block, window, visible, attn_sink, inverse_rope_freqs, softmax_scale
    )


def _compute_rotated_attention(
    q: Tensor,
    draft_block: Tensor,
    window: Tensor,
    visible: Tensor,
    attn_sink: Tensor,
    cos_sin: Tensor,
    scale: float,
) -> Tensor:
    num_requests, block_size = q.shape[:2]
    keys = upcast_to_float(torch.cat([window, draft_block[:, :block_size]], 1))
    visible = torch.cat([visible, visible.new_ones(num_requests, block_size)], 1)
    out = compute_attention(upcast_to_float(q), keys[:, None], visible[:, None], attn_sink, scale)
    return apply_rope(out, cos_sin[:, :, None], inverse=True).to(q.dtype).contiguous()
