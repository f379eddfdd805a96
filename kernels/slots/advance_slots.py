"""Reset, advance, mask and index selection in one launch.

Every row must read the state from before the step, even when rows share a slot, as the padding rows
of an engine's scratch slot do. There is no grid-wide synchronization, so each slot has one owner
program: every program scans all rows, and reads all rows that it owns before it writes any.
"""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, is_in_range
from dspark.kernels.common.ring import get_ring_column
from dspark.kernels.common.tiling import floor_power_of_2
from dspark.kernels.runtime.interpreter import as_loop_bound
from dspark.kernels.runtime.launch import Launch, TensorArg, make_tensor_arg
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.slots.counters import SlotCounters, store_counters
from dspark.kernels.slots.topk_idxs import store_indices

NO_POSITION_CAP = 2**63 - 1
ROW_SENTINEL = tl.constexpr(2**31 - 1)


@triton.jit
def _load_owned_slots(
    slots: TensorArg, row: tl.tensor, num_rows: tl.tensor, num_slots: tl.tensor
) -> tl.tuple:
    """Return `(slot, is_owned, is_active)`. An active row is owned and has an in-range slot."""
    slot = tl.load(get_pointer(slots, (row,)), row < num_rows, other=-1)
    in_bounds = is_in_range(slot, num_slots)
    owner = tl.where(in_bounds, slot.to(tl.int32), row) & (tl.num_programs(0) - 1)
    is_owned = (row < num_rows) & (owner == tl.program_id(0))
    return slot, is_owned, is_owned & in_bounds


@triton.jit
def advance_slots_kernel(
    slots: TensorArg,
    num_accepted: TensorArg,
    input_positions: TensorArg,
    counters: SlotCounters,
    reset: TensorArg,
    topk_out: TensorArg,
    old_out: TensorArg,
    start_out: TensorArg,
    valid_out: TensorArg,
    num_rows: tl.tensor,
    position_cap: tl.tensor,
    W: tl.constexpr,
    B: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    num_rows = num_rows.to(tl.int32)
    row = tl.arange(0, BLOCK_M)
    slot, start, valid = tl.zeros((BLOCK_M,), tl.int64), row.to(tl.int64), row.to(tl.int64)
    is_active = row < 0
    for tile_start in range(0, as_loop_bound(num_rows), BLOCK_M):
        row = tile_start + tl.arange(0, BLOCK_M)
        loaded_slot, is_owned, is_active = _load_owned_slots(
            slots, row, num_rows, counters.num_slots
        )
        slot = loaded_slot.to(tl.int64)
        accepted = tl.load(get_pointer(num_accepted, (row,)), row < num_rows).to(tl.int64)
        position = tl.load(get_pointer(input_positions, (row,)), row < num_rows).to(tl.int64)
        keep_mask = is_active
        if reset is not None:
            keep_mask &= tl.load(get_pointer(reset, (row,)), row < num_rows) == 0
        is_initialized = (
            tl.load(get_pointer(counters.initialized, (slot,)), keep_mask, other=0) != 0
        )
        old_pos = tl.where(
            is_initialized, tl.load(get_pointer(counters.ctx_len, (slot,)), keep_mask), position
        )
        valid = tl.load(get_pointer(counters.valid_len, (slot,)), keep_mask, other=0) + accepted
        valid = tl.where(is_active, tl.minimum(valid, W), 0)
        start = tl.where(is_active, tl.minimum(old_pos + accepted, position_cap), 0)
        tl.store(
            get_pointer(old_out, (row,)),
            tl.where(is_active, tl.minimum(old_pos, position_cap), 0),
            is_owned,
        )
        tl.store(get_pointer(start_out, (row,)), start, is_owned)
        tl.store(get_pointer(valid_out, (row,)), valid, is_owned)
        if topk_out is not None:
            _store_owned_indices(topk_out, tile_start, is_owned, start, valid, W, B)

    tl.debug_barrier()
    # The last tile is still in registers, so batches of up to BLOCK_M rows reload nothing.
    for tile_start in range(0, as_loop_bound(num_rows - BLOCK_M), BLOCK_M):
        prev_row = tile_start + tl.arange(0, BLOCK_M)
        prev_slot, _, prev_mask = _load_owned_slots(slots, prev_row, num_rows, counters.num_slots)
        prev_start = tl.load(get_pointer(start_out, (prev_row,)), prev_mask)
        prev_valid = tl.load(get_pointer(valid_out, (prev_row,)), prev_mask)
        store_counters(counters, prev_slot, prev_start, prev_valid, 1, prev_mask)
    store_counters(counters, slot, start, valid, 1, is_active)


@triton.jit
def _store_owned_indices(
    topk_out: TensorArg,
    tile_start: tl.tensor,
    is_owned: tl.tensor,
    start: tl.tensor,
    valid: tl.tensor,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    # Pack (index in the tile, newest column, valid count) into an int32, so that one reduction
    # returns all three.
    num_valid = tl.maximum(valid, 0).to(tl.int32)
    packed_rows = (
        (tl.arange(0, is_owned.shape[0]) << 21) | (get_ring_column(start, W) << 11) | num_valid
    )
    packed_rows = tl.where(is_owned, packed_rows, ROW_SENTINEL)
    packed_row = tl.min(packed_rows)
    while packed_row != ROW_SENTINEL:
        row = tile_start + (packed_row >> 21)
        store_indices(topk_out, row, (packed_row >> 11) & 1023, packed_row & 2047, W, B)
        packed_row = tl.min(tl.where(packed_rows > packed_row, packed_rows, ROW_SENTINEL))


def plan_advance_slots(
    target: TargetInfo,
    slots: torch.Tensor,
    num_accepted: torch.Tensor,
    input_positions: torch.Tensor,
    ctx_len: torch.Tensor,
    valid_len: torch.Tensor,
    initialized: torch.Tensor,
    window_size: int,
    position_cap: int | None,
    reset: torch.Tensor | None,
    topk_out: torch.Tensor | None,
    old_out: torch.Tensor,
    start_out: torch.Tensor,
    valid_out: torch.Tensor,
) -> Launch:
    arguments = dict(
        slots=slots,
        num_accepted=num_accepted,
        input_positions=input_positions,
        counters=SlotCounters(
            make_tensor_arg(ctx_len),
            make_tensor_arg(valid_len),
            make_tensor_arg(initialized),
            len(ctx_len),
        ),
        reset=reset,
        topk_out=topk_out,
        old_out=old_out,
        start_out=start_out,
        valid_out=valid_out,
        num_rows=len(slots),
        position_cap=NO_POSITION_CAP if position_cap is None else position_cap,
        W=window_size,
        B=0 if topk_out is None else topk_out.shape[1],
        BLOCK_M=256,
    )
    # With `topk_out`, use two programs per row, so that few own more than one row.
    min_programs = triton.cdiv(len(slots), 64) if topk_out is None else 2 * len(slots)
    num_programs = min(triton.next_power_of_2(min_programs), floor_power_of_2(2 * target.num_sms))
    # `_store_owned_indices` needs block-wide reductions, which are faster with fewer warps.
    options = dict(num_warps=8 if topk_out is None else 4)
    return Launch(advance_slots_kernel, num_programs if min_programs else 0, arguments, options)
