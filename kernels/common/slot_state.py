"""The worker's per-slot counters, which are tagged with a slot handle.

A slot handle is `slot + generation * GENERATION_STRIDE`, or -1 for padding. The generation is the
number of earlier requests in the slot. A slot's counters are (owner_handle, ctx_len, valid_len,
fault), and read as zeros through any other handle. Reassigning a slot therefore needs no launch,
and no reset flag that a graph replay would apply twice.

`counters` is int64 [N, S, 4]. Each stage has a copy, so that the programs of `commit_kernel` need
no grid-wide synchronization.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark import constants
from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.runtime.launch import TensorArg

GENERATION_STRIDE = tl.constexpr(constants.GENERATION_STRIDE)


class SlotState(NamedTuple):
    """A slot handle's counters, which are zeros unless the handle owns the slot's entry."""

    is_initialized: tl.tensor
    ctx_len: tl.tensor
    valid_len: tl.tensor
    fault: tl.tensor


@triton.jit
def decode_slot(slot_handle: tl.tensor, num_slots: tl.tensor) -> tl.tensor:
    slot = slot_handle & (GENERATION_STRIDE - 1)
    return tl.where((slot_handle >= 0) & (slot < num_slots), slot, -1)


@triton.jit
def load_slot_state(counters: TensorArg, index: tl.tuple, slot_handle: tl.tensor) -> SlotState:
    """Load `counters[index]` for `slot_handle`. `index[0]` is the handle's slot, or -1."""
    pointer, stride = get_pointer(counters, index), counters.strides[len(index)]
    mask = index[0] >= 0
    owner_handle, ctx_len = tl.load(pointer, mask), tl.load(pointer + stride, mask)
    valid_len, fault = tl.load(pointer + 2 * stride, mask), tl.load(pointer + 3 * stride, mask)
    is_owner = mask & (owner_handle == slot_handle)
    return SlotState(
        is_owner,
        tl.where(is_owner, ctx_len, 0),
        tl.where(is_owner, valid_len, 0),
        tl.where(is_owner, fault, 0),
    )


@triton.jit
def count_valid_rows(state: SlotState, position: tl.tensor) -> tl.tensor:
    """Count the window's valid rows that directly precede a token at `position`."""
    num_rewound = state.ctx_len - position
    return tl.where(num_rewound >= 0, tl.maximum(state.valid_len - num_rewound, 0), 0)


@triton.jit
def store_fields(table: TensorArg, index: tl.tuple, fields: tl.tuple, mask: tl.tensor) -> None:
    """Store `fields` along the last axis of `table[index]` where `mask` is set."""
    for field in tl.static_range(len(fields)):
        tl.store(get_pointer(table, index) + field * table.strides[len(index)], fields[field], mask)
