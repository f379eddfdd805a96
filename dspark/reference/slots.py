"""The references of `dspark.ops.slots`."""

import torch
from torch import Tensor

from dspark.reference.common import append_block_mask, gather_rows, is_in_range


def reset_slots(
    slots: Tensor,
    ctx_len: Tensor,
    valid_len: Tensor,
    initialized: Tensor,
    kv_windows: Tensor | None = None,
) -> None:
    valid_slots = slots[is_in_range(slots, len(ctx_len))].long()
    for state in (ctx_len, valid_len, initialized, kv_windows):
        if state is not None:
            state.index_fill_(0, valid_slots, 0)


def window_mask(start_pos: Tensor, valid_len: Tensor | None, window_size: int) -> Tensor:
    column = torch.arange(window_size, device=start_pos.device)
    if valid_len is None:
        return column <= start_pos[:, None]
    return (start_pos[:, None] - column) % window_size < valid_len[:, None]


def topk_idxs(
    start_pos: Tensor, valid_len: Tensor | None, window_size: int, block_size: int
) -> Tensor:
    key = torch.arange(window_size + block_size, dtype=torch.int32, device=start_pos.device)
    visible = append_block_mask(window_mask(start_pos, valid_len, window_size), block_size)
    return torch.where(visible, key, -1)[:, None].repeat(1, block_size, 1)


def advance_slots(
    slots: Tensor,
    num_accepted: Tensor,
    input_positions: Tensor,
    ctx_len: Tensor,
    valid_len: Tensor,
    initialized: Tensor,
    window_size: int,
    position_cap: int | None = None,
    reset: Tensor | None = None,
    topk_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    is_active = is_in_range(slots, len(ctx_len))
    slot = slots.long()
    keep_mask = is_active if reset is None else is_active & ~reset
    is_initialized = gather_rows(initialized, slot, keep_mask)
    old_pos = torch.where(
        is_initialized, gather_rows(ctx_len, slot, keep_mask), input_positions
    ).long()
    start = old_pos + num_accepted
    if position_cap is not None:
        old_pos, start = old_pos.clamp(max=position_cap), start.clamp(max=position_cap)
    valid = (gather_rows(valid_len, slot, keep_mask).long() + num_accepted).clamp(max=window_size)
    old_pos, start, valid = old_pos * is_active, start * is_active, valid * is_active
    ctx_len[slot[is_active]] = start[is_active].to(ctx_len.dtype)
    valid_len[slot[is_active]] = valid[is_active].to(valid_len.dtype)
    initialized[slot[is_active]] = True
    if topk_out is not None:
        topk_out.copy_(topk_idxs(start, valid, window_size, topk_out.shape[1]))
    return old_pos, start, valid
