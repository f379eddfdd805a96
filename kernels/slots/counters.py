"""The per-slot counters of `reset_slots` and `advance_slots`."""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.runtime.launch import TensorArg


class SlotCounters(NamedTuple):
    ctx_len: TensorArg
    valid_len: TensorArg
    initialized: TensorArg
    num_slots: tl.tensor


@triton.jit
def store_counters(
    counters: SlotCounters,
    slot: tl.tensor,
    ctx_len: tl.tensor,
    valid_len: tl.tensor,
    initialized: tl.tensor,
    mask: tl.tensor,
) -> None:
    tl.store(get_pointer(counters.ctx_len, (slot,)), ctx_len, mask)
    tl.store(get_pointer(counters.valid_len, (slot,)), valid_len, mask)
    tl.store(get_pointer(counters.initialized, (slot,)), initialized, mask)
