"""The references of `dspark.ops.worker`. `dspark.kernels.common.slot_state` describes the state."""

import torch
from torch import Tensor

from dspark.constants import GENERATION_STRIDE, Fault
from dspark.reference.attention import window_attention
from dspark.reference.kv_write import write_windows


def _load_slot_state(counters: Tensor, slot_handles: Tensor) -> tuple[Tensor, ...]:
    """Return (slots, is_initialized, ctx_len, valid_len, fault), zeroing other owners' counters."""
    slots = slot_handles.fmod(GENERATION_STRIDE)
    owner_handle, ctx_len, valid_len, fault = counters[slots, 0].unbind(1)
    is_initialized = (owner_handle == slot_handles) & (slot_handles >= 0)
    return slots, is_initialized, *(field * is_initialized for field in (ctx_len, valid_len, fault))


def prefill(
    kv: Tensor,
    chunks: Tensor,
    counters: Tensor,
    kv_windows: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    eps: float,
    kv_rounding: str | None,
) -> None:
    slot_handles, first_position, length, end = chunks[chunks[:, 0] >= 0].T
    slots, _, ctx_len, valid_len, _ = _load_slot_state(counters, slot_handles)
    window = kv_windows.shape[2]
    chunk, age = (torch.arange(window, device=kv.device) < length[:, None]).nonzero().T
    rows, positions = kv[end[chunk] - 1 - age], (first_position + length)[chunk] - age
    write_windows(rows, norm_weight, freqs, slots[chunk], positions, kv_windows, eps, kv_rounding)
    num_kept = (valid_len - (ctx_len - first_position)).clamp(min=0) * (first_position <= ctx_len)
    valid_len = (num_kept + length).clamp(max=window)
    fields = [slot_handles, first_position + length, valid_len, 0 * valid_len]
    counters[slots] = torch.stack(fields, 1)[:, None]


def commit(
    kv: Tensor,
    offsets: Tensor | None,
    num_accepted: Tensor,
    input_positions: Tensor,
    report: Tensor,
    slot_handles: Tensor,
    counters: Tensor,
    kv_windows: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    eps: float,
    kv_rounding: str | None,
    block_size: int,
    max_position: int,
) -> None:
    """Prefill each row's accepted tokens as a chunk, which is empty if the row has a fault."""
    position = input_positions.long()
    if offsets is None:
        kv, offsets = kv.flatten(0, 1), kv.shape[1] * torch.arange(len(kv) + 1, device=kv.device)
    row_start, row_end = offsets[:-1].long(), offsets[1:].long()
    row_length = (row_end - row_start).clamp(max=block_size + 1)
    is_valid_count = (num_accepted >= 0) & (num_accepted <= row_length)
    is_valid_position = (position >= 0) & (position <= max_position)
    in_bounds = (row_start >= 0) & (row_start <= row_end) & (row_end <= len(kv))
    fault = ~(is_valid_count & in_bounds) * int(Fault.NUM_ACCEPTED)
    fault = fault.where(is_valid_position, Fault.POSITION) * (slot_handles >= 0)
    slots, is_initialized, ctx_len, _, _ = _load_slot_state(counters, slot_handles)
    report[:] = torch.stack([fault, (position - ctx_len) * is_initialized], 1)
    length = num_accepted * (fault == 0)
    chunks = torch.stack(
        [slot_handles, position * is_valid_position, length, row_start + length], 1
    )
    prefill(kv, chunks, counters, kv_windows, norm_weight, freqs, eps, kv_rounding)
    counters[slots[slot_handles >= 0], :, 3] = fault[slot_handles >= 0, None]
    counters[slots[fault == Fault.POSITION], :, 2] = 0


def attend(
    q: Tensor,
    block_kv: Tensor,
    stage: int,
    attn_sink: Tensor,
    softmax_scale: float,
    q_norm: bool,
    slot_handles: Tensor,
    counters: Tensor,
    kv_windows: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    eps: float,
    kv_rounding: str | None,
    block_size: int,
) -> Tensor:
    slots, is_initialized, ctx_len, valid_len, fault = _load_slot_state(counters, slot_handles)
    slots = slots.where((slots < 0) | (is_initialized & (fault == 0)), len(kv_windows))
    weights = attn_sink[stage], freqs, norm_weight[stage], softmax_scale, eps, q_norm, kv_rounding
    return window_attention(q, block_kv, kv_windows[:, stage], slots, ctx_len, valid_len, *weights)
