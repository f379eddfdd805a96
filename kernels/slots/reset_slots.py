"""Zero slots. A program zeroes a tile of one slot's windows, and `BLOCK_SLOTS` slots' counters."""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import (
    get_pointer,
    get_row_pointers,
    is_in_range,
    next_power_of_2,
    store_tile,
)
from dspark.kernels.runtime.launch import Launch, TensorArg, make_aligned_arg, make_tensor_arg
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.slots.counters import SlotCounters, store_counters

TILE_ELEMENTS = 8192
BLOCK_SLOTS = tl.constexpr(128)


@triton.jit
def reset_slots_kernel(
    slots: TensorArg,
    counters: SlotCounters,
    kv_windows: TensorArg,
    num_indices: tl.tensor,
    S: tl.constexpr,
    W: tl.constexpr,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)
    slot = tl.load(get_pointer(slots, (index,)), index < num_indices, other=-1)
    if kv_windows is not None:
        TILES_PER_SLOT: tl.constexpr = (S * W + BLOCK_M - 1) // BLOCK_M
        target_slot = tl.load(get_pointer(slots, (tl.program_id(0) // TILES_PER_SLOT,)))
        row = tl.program_id(0) % TILES_PER_SLOT * BLOCK_M + tl.arange(0, BLOCK_M)
        rows = get_row_pointers(
            kv_windows,
            (target_slot, row // W, row % W),
            is_in_range(target_slot, counters.num_slots) & (row < S * W),
        )
        store_tile(
            rows,
            tl.arange(0, next_power_of_2(D)),
            D,
            tl.zeros((BLOCK_M, next_power_of_2(D)), tl.float32),
        )
    store_counters(counters, slot, 0, 0, 0, is_in_range(slot, counters.num_slots))


def plan_reset_slots(
    target: TargetInfo,
    slots: torch.Tensor,
    ctx_len: torch.Tensor,
    valid_len: torch.Tensor,
    initialized: torch.Tensor,
    kv_windows: torch.Tensor | None,
) -> Launch:
    num_stages, window, dim = (1, 1, 1) if kv_windows is None else kv_windows.shape[1:]
    block_m = TILE_ELEMENTS // triton.next_power_of_2(dim)
    if kv_windows is None:
        num_programs = triton.cdiv(len(slots), BLOCK_SLOTS.value)
    else:
        num_programs = len(slots) * triton.cdiv(num_stages * window, block_m)
    arguments = dict(
        slots=slots,
        counters=SlotCounters(
            make_tensor_arg(ctx_len),
            make_tensor_arg(valid_len),
            make_tensor_arg(initialized),
            len(ctx_len),
        ),
        kv_windows=None if kv_windows is None else make_aligned_arg(kv_windows),
        num_indices=len(slots),
        S=num_stages,
        W=window,
        D=dim,
        BLOCK_M=block_m,
    )
    return Launch(reset_slots_kernel, num_programs, arguments)
