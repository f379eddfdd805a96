"""Store a step's accepted tokens at `input_positions`, and update the slots' counters.

A program handles one stage of one batch row. No other program reads the counters that it updates.
"""

import triton
import triton.language as tl
from torch import Tensor

from dspark.constants import Fault
from dspark.kernels.common.addressing import get_pointer, get_row_pointers, is_in_range
from dspark.kernels.common.slot_state import (
    count_valid_rows,
    decode_slot,
    load_slot_state,
    store_fields,
)
from dspark.kernels.kv_write.windows import WindowOutput, make_window_output, write_rows
from dspark.kernels.runtime.interpreter import as_loop_bound
from dspark.kernels.runtime.launch import (
    AlignedTensorArg,
    Launch,
    TensorArg,
    get_token_count,
    make_aligned_arg,
)
from dspark.kernels.runtime.target import TargetInfo

BLOCK_TOKENS = tl.constexpr(8)
FAULT_POSITION = tl.constexpr(Fault.POSITION.value)
FAULT_NUM_ACCEPTED = tl.constexpr(Fault.NUM_ACCEPTED.value)


@triton.jit
def commit_kernel(
    kv: TensorArg,
    offsets: TensorArg,
    num_accepted: TensorArg,
    input_positions: TensorArg,
    slot_handles: TensorArg,
    report: TensorArg,
    counters: TensorArg,
    num_tokens: tl.tensor,
    max_row_length: tl.tensor,
    max_position: tl.tensor,
    output: WindowOutput,
) -> None:
    """Commit `kv[request, :num_tokens]`, or the range of it that `offsets` gives the request."""
    request, stage = tl.program_id(0) // output.S, tl.program_id(0) % output.S
    slot_handle = tl.load(get_pointer(slot_handles, (request,)))
    accepted = tl.load(get_pointer(num_accepted, (request,))).to(tl.int64)
    position = tl.load(get_pointer(input_positions, (request,))).to(tl.int64)
    row_start, row_length = 0 * accepted, num_tokens.to(tl.int64)
    if offsets is not None:
        row_start = tl.load(get_pointer(offsets, (request,))).to(tl.int64)
        row_end = tl.load(get_pointer(offsets, (request + 1,)))
        in_bounds = (row_start >= 0) & (row_start <= row_end) & (row_end <= num_tokens)
        row_length = tl.where(in_bounds, tl.minimum(row_end - row_start, max_row_length), -1)
    slot = decode_slot(slot_handle, output.num_slots)
    state = load_slot_state(counters, (slot, stage), slot_handle)
    is_valid_position = is_in_range(position, max_position + 1)
    count_fault = tl.where(is_in_range(accepted, row_length + 1), 0, FAULT_NUM_ACCEPTED)
    fault = tl.where(is_valid_position, count_fault, FAULT_POSITION)
    accepted, fault = tl.where(fault == 0, accepted, 0), tl.where(slot >= 0, fault, 0)

    for start in range(0, as_loop_bound(max_row_length.to(tl.int32)), BLOCK_TOKENS):
        token = start + tl.arange(0, BLOCK_TOKENS)
        target_slot = tl.where((token < accepted) & (token >= accepted - output.W), slot, -1)
        rows = get_row_pointers(kv, (request, row_start + token, stage), token < row_length)
        write_rows(rows, target_slot, stage + 0 * token, position + 1 + token, output)

    valid_len = tl.where(
        is_valid_position, tl.minimum(count_valid_rows(state, position) + accepted, output.W), 0
    )
    end_position = tl.where(is_valid_position, position + accepted, 0)
    tl.debug_barrier()  # all threads must load the counters before one thread stores them
    store_fields(counters, (slot, stage), (slot_handle, end_position, valid_len, fault), slot >= 0)
    jump = tl.where(state.is_initialized, position - state.ctx_len, 0)
    store_fields(report, (request,), (fault, jump), stage == 0)


def plan_commit(
    target: TargetInfo,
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
) -> Launch:
    is_packed = offsets is not None
    arguments = dict(
        kv=AlignedTensorArg(kv, (0, *kv.stride())) if is_packed else make_aligned_arg(kv),
        offsets=offsets,
        num_accepted=num_accepted,
        input_positions=input_positions,
        slot_handles=slot_handles,
        report=report,
        counters=counters,
        num_tokens=get_token_count if is_packed else kv.shape[1],
        max_row_length=block_size + 1 if is_packed else kv.shape[1],
        max_position=max_position,
        output=make_window_output(norm_weight, freqs, kv_windows, eps, kv_rounding),
    )
    return Launch(commit_kernel, len(slot_handles) * kv_windows.shape[1], arguments)
