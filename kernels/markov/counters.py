"""The totals of `markov_draft`. One program of its last kernel adds them, after the walk."""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.runtime.interpreter import as_loop_bound
from dspark.kernels.runtime.launch import TensorArg

BLOCK_POSITIONS = tl.constexpr(512)


class DraftCounters(NamedTuple):
    totals: TensorArg  # the op's `counters`
    work: TensorArg  # [G * B]
    num_requests: tl.tensor


@triton.jit
def update_counters(counters: DraftCounters, num_unpruned: tl.tensor, B: tl.constexpr) -> None:
    num_requests = counters.num_requests.to(tl.int32)
    # The walk's budget keeps a call's sum below 2**31.
    num_candidates = tl.zeros((BLOCK_POSITIONS,), tl.int32)
    is_slow = tl.zeros((BLOCK_POSITIONS,), tl.int32)
    for start in tl.range(0, as_loop_bound(num_requests * B), BLOCK_POSITIONS, num_stages=1):
        position = start + tl.arange(0, BLOCK_POSITIONS)
        work = tl.load(get_pointer(counters.work, (position,)), position < num_requests * B, 0)
        num_candidates += tl.maximum(work, 0)
        is_slow = tl.where((work < 0) & (position < (num_requests + 1) // 2 * B), 1, is_slow)
    counts = 1, num_requests, tl.sum(num_candidates), num_unpruned, tl.max(is_slow)
    for i in tl.static_range(len(counts)):
        pointer = counters.totals.pointer + i * counters.totals.strides[0]
        tl.atomic_add(pointer, tl.cast(counts[i], tl.int64), sem="relaxed")
