"""Batch-wide top-k of survival probabilities.

A candidate is one schedulable position of one request, and has a unique int64 priority. For a small
batch, each program computes the ranks of `CANDIDATES_PER_PROGRAM` candidates by comparing them with
all others, so programs need no synchronization. That work is quadratic, so for a large batch,
sampled priorities instead split the range into one bucket per program. Only the program whose
bucket contains the top-k threshold continues: it gathers the bucket's candidates, and finds the
threshold by binary search.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.runtime.interpreter import as_loop_bound
from dspark.kernels.runtime.launch import Launch, Plan, TensorArg
from dspark.kernels.runtime.target import TargetInfo

CANDIDATES_PER_PROGRAM = 16
BLOCK_CANDIDATES = tl.constexpr(256)
# On an H100, ranking and bucket selection take about the same time at this candidate count.
MAX_RANKED_CANDIDATES = 3072

SCAN_BLOCK_M = tl.constexpr(512)
MAX_BUCKETS = tl.constexpr(128)
# Greater than any priority, which has 31 bits of survival, 8 of column and 16 of row.
PRIORITY_SENTINEL = tl.constexpr(2**55)


class BatchInputs(NamedTuple):
    confidences: TensorArg
    slots: TensorArg  # None if no row is padding
    num_rows: tl.tensor
    survival_eps: tl.tensor


@triton.jit
def _is_active(batch: BatchInputs, row: tl.tensor) -> tl.tensor:
    is_active = row < batch.num_rows
    if batch.slots is not None:
        is_active = tl.load(get_pointer(batch.slots, (row,)), is_active, other=-1) >= 0
    return is_active


@triton.jit
def _compute_row_priorities(
    batch: BatchInputs, row: tl.tensor, MIN_LEN: tl.constexpr, MAX_LEN: tl.constexpr
) -> tl.tuple:
    """Return a priority for each column in [MIN_LEN, MAX_LEN), or -1 if it is not eligible.

    Greater priorities are selected first.
    """
    is_active, pointers = _is_active(batch, row), get_pointer(batch.confidences, (row,))
    survival = tl.full(row.shape, 1.0, tl.float32)
    priorities: tl.tuple = ()
    # `tl.cumprod` multiplies in another order, which would change the last bit and thus the ties.
    for column in tl.static_range(MAX_LEN):
        survival *= tl.load(pointers, row < batch.num_rows, other=0.0).to(tl.float32)
        pointers += batch.confidences.strides[1]
        if column >= MIN_LEN:
            # Non-negative floats have the same order as their bit patterns.
            bits = tl.abs(survival).to(tl.int32, bitcast=True).to(tl.int64)
            priority = (bits << 24) | (0xFFFFFF - (column << 16) - row)
            is_eligible = is_active & (survival >= batch.survival_eps)
            priorities = priorities + (tl.where(is_eligible, priority, -1),)
    return priorities


@triton.jit
def _compute_priority(
    batch: BatchInputs,
    candidate: tl.tensor,
    ROW_STRIDE: tl.constexpr,
    MIN_LEN: tl.constexpr,
    MAX_LEN: tl.constexpr,
) -> tl.tensor:
    by_column = _compute_row_priorities(batch, candidate // ROW_STRIDE, MIN_LEN, MAX_LEN)
    priority = tl.full(candidate.shape, -1, tl.int64)
    for column in tl.static_range(MAX_LEN - MIN_LEN):
        priority = tl.where(candidate % ROW_STRIDE == column, by_column[column], priority)
    return priority


@triton.jit
def _count_selected_by_rank(
    batch: BatchInputs,
    budget: tl.tensor,
    MIN_LEN: tl.constexpr,
    MAX_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> tl.tensor:
    """Count the selected candidates in each of this program's `BLOCK_M` rows."""
    ROW_STRIDE: tl.constexpr = MAX_LEN - MIN_LEN + (MAX_LEN == MIN_LEN)
    candidate = tl.program_id(0) * BLOCK_M * BLOCK_N + tl.arange(0, BLOCK_M * BLOCK_N)
    # Prefetch `others` by one iteration, so that a small batch waits for memory only once.
    others = _compute_priority(batch, tl.arange(0, BLOCK_CANDIDATES), ROW_STRIDE, MIN_LEN, MAX_LEN)
    priority = _compute_priority(batch, candidate, BLOCK_N, MIN_LEN, MAX_LEN)
    num_greater = tl.zeros((BLOCK_CANDIDATES, BLOCK_M * BLOCK_N), tl.int32)
    for tile_start in range(
        BLOCK_CANDIDATES, as_loop_bound(batch.num_rows * ROW_STRIDE), BLOCK_CANDIDATES
    ):
        num_greater += (others[:, None] > priority[None, :]).to(tl.int32)
        others = _compute_priority(
            batch, tile_start + tl.arange(0, BLOCK_CANDIDATES), ROW_STRIDE, MIN_LEN, MAX_LEN
        )
    rank = tl.sum(num_greater + (others[:, None] > priority[None, :]).to(tl.int32), 0)
    is_selected = ((priority >= 0) & (rank < budget)).to(tl.int32)
    return tl.sum(tl.reshape(is_selected, (BLOCK_M, BLOCK_N)), 1)


@triton.jit
def _store_lengths(out: TensorArg, batch: BatchInputs, row: tl.tensor, length: tl.tensor) -> None:
    tl.store(
        get_pointer(out, (row,)), tl.where(_is_active(batch, row), length, 0), row < batch.num_rows
    )


@triton.jit
def _get_bucket_bounds(
    batch: BatchInputs, MIN_LEN: tl.constexpr, MAX_LEN: tl.constexpr
) -> tl.tuple:
    """Return this program's priority range `[low, high)`. The bucket is empty if `low` is -1."""
    ROW_STRIDE: tl.constexpr = MAX_LEN - MIN_LEN + (MAX_LEN == MIN_LEN)
    program, last_program = tl.arange(0, MAX_BUCKETS), tl.num_programs(0) - 1
    row = program * tl.cdiv(batch.num_rows, last_program + 1)
    lower_bounds = _compute_priority(
        batch, row * ROW_STRIDE + program % ROW_STRIDE, ROW_STRIDE, MIN_LEN, MAX_LEN
    )
    lower_bounds = tl.where(program < last_program, lower_bounds, 0)
    low = tl.sum(tl.where(program == tl.program_id(0), lower_bounds, 0))
    return low, tl.min(tl.where(lower_bounds > low, lower_bounds, PRIORITY_SENTINEL))


@triton.jit
def _select_in_bucket(
    out: TensorArg,
    batch: BatchInputs,
    scratch: TensorArg,
    budget: tl.tensor,
    low: tl.tensor,
    high: tl.tensor,
    MIN_LEN: tl.constexpr,
    MAX_LEN: tl.constexpr,
) -> None:
    """Store all lengths. `budget` is what remains for the priorities in `[low, high)`."""
    # Each thread appends to its own column of `scratch`, which avoids a prefix sum.
    offs_m = tl.arange(0, SCAN_BLOCK_M)
    gathered = scratch.pointer.to(tl.pointer_type(tl.int64)) + offs_m
    num_gathered = tl.zeros(offs_m.shape, tl.int32)
    for tile_start in range(0, as_loop_bound(batch.num_rows), SCAN_BLOCK_M):
        priorities = _compute_row_priorities(batch, tile_start + offs_m, MIN_LEN, MAX_LEN)
        length = tl.full(offs_m.shape, MIN_LEN, tl.int32)
        for column in tl.static_range(MAX_LEN - MIN_LEN):
            length += priorities[column] >= high
            in_bucket = (priorities[column] >= low) & (priorities[column] < high)
            tl.store(gathered + num_gathered * SCAN_BLOCK_M, priorities[column], in_bucket)
            num_gathered += in_bucket
        _store_lengths(out, batch, tile_start + offs_m, length)
    tl.debug_barrier()

    max_gathered, high = tl.max(num_gathered), tl.where(tl.sum(num_gathered) <= budget, low, high)
    while high - low > 1:  # invariant: `budget` covers all priorities >= `high`
        middle, num_at_least_middle = (low + high) >> 1, tl.zeros(offs_m.shape, tl.int32)
        for index in range(0, as_loop_bound(max_gathered)):
            num_at_least_middle += (
                tl.load(gathered + index * SCAN_BLOCK_M, index < num_gathered, other=-1) >= middle
            )
        surplus = budget - tl.sum(num_at_least_middle)
        low, high = tl.where(surplus <= 0, middle, low), tl.where(surplus >= 0, middle, high)
    for index in range(0, as_loop_bound(max_gathered)):
        priority = tl.load(gathered + index * SCAN_BLOCK_M, index < num_gathered, other=-1)
        tl.atomic_add(get_pointer(out, (~priority & 0xFFFF,)), 1, priority >= high, sem="relaxed")


@triton.jit
def verify_lens_kernel(
    confidences: TensorArg,
    slots: TensorArg,
    device_budget: TensorArg,
    out: TensorArg,
    scratch: TensorArg,
    budget: tl.tensor,
    num_rows: tl.tensor,
    use_ranking: tl.tensor,
    survival_eps: tl.tensor,
    MIN_LEN: tl.constexpr,
    MAX_LEN: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    batch = BatchInputs(confidences, slots, num_rows.to(tl.int32), survival_eps)
    if device_budget is not None:
        budget = tl.load(device_budget.pointer)
    if use_ranking != 0:
        row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
        num_selected = _count_selected_by_rank(batch, budget, MIN_LEN, MAX_LEN, BLOCK_M, BLOCK_N)
        _store_lengths(out, batch, row, MIN_LEN + num_selected)
    else:
        low, high = _get_bucket_bounds(batch, MIN_LEN, MAX_LEN)
        num_at_least_high = tl.zeros((SCAN_BLOCK_M,), tl.int32)
        num_at_least_low = tl.zeros((SCAN_BLOCK_M,), tl.int32)
        for tile_start in range(0, as_loop_bound(batch.num_rows), SCAN_BLOCK_M):
            priorities = _compute_row_priorities(
                batch, tile_start + tl.arange(0, SCAN_BLOCK_M), MIN_LEN, MAX_LEN
            )
            for column in tl.static_range(MAX_LEN - MIN_LEN):
                num_at_least_high += priorities[column] >= high
                num_at_least_low += priorities[column] >= low
        budget = tl.maximum(budget, 0)
        remaining_budget = budget - tl.sum(num_at_least_high)
        if (
            (low >= 0)
            & (remaining_budget >= 0)
            & ((budget < tl.sum(num_at_least_low)) | (low == 0))
        ):
            _select_in_bucket(out, batch, scratch, remaining_budget, low, high, MIN_LEN, MAX_LEN)


def plan_verify_lens(
    target: TargetInfo,
    confidences: torch.Tensor,
    budget: torch.Tensor | int,
    slots: torch.Tensor | None,
    min_verify_len: int,
    max_verify_len: int,
    survival_eps: float,
    out: torch.Tensor,
) -> Plan:
    num_requests, block_size = confidences.shape
    max_len = min(max_verify_len or block_size, block_size)
    candidates_per_row = max(1, max_len - min_verify_len)
    block_n = triton.next_power_of_2(candidates_per_row)
    block_m = CANDIDATES_PER_PROGRAM // block_n
    use_ranking = num_requests * candidates_per_row <= MAX_RANKED_CANDIDATES
    # `scratch` holds one int64 per candidate. It has the dtype of `out`, so that a small batch can
    # pass `out` instead to the same compiled kernel, and allocate nothing.
    scratch_size = 2 * candidates_per_row * (num_requests + SCAN_BLOCK_M.value)
    scratch = [] if use_ranking else [out.new_empty(scratch_size)]
    arguments = dict(
        confidences=confidences,
        slots=slots,
        device_budget=TensorArg(budget, ()) if isinstance(budget, torch.Tensor) else None,
        out=out,
        scratch=TensorArg(out if use_ranking else scratch[0], ()),
        budget=0 if isinstance(budget, torch.Tensor) else budget,
        num_rows=num_requests,
        use_ranking=int(use_ranking),
        survival_eps=survival_eps,
        MIN_LEN=min_verify_len,
        MAX_LEN=max_len,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
    )
    num_buckets = min(MAX_BUCKETS.value, target.num_sms, num_requests)
    num_programs = triton.cdiv(num_requests, block_m) if use_ranking else num_buckets
    # Without maxnreg=64, ptxas spills in order to stay at 48 registers.
    options = dict(num_warps=8, **target.get_maxnreg_option(64))
    return Plan([Launch(verify_lens_kernel, num_programs, arguments, options)], scratch)
