"""Store the last W tokens of each prefill chunk, one program per token.

The program of a chunk's newest token (`age == 0`) also updates the slot's counters.
"""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, is_in_range, next_power_of_2
from dspark.kernels.common.slot_state import (
    count_valid_rows,
    decode_slot,
    load_slot_state,
    store_fields,
)
from dspark.kernels.kv_write.windows import (
    WindowOutput,
    make_per_token_launch,
    make_window_output,
    write_token,
)
from dspark.kernels.runtime.launch import Launch, TensorArg, get_token_count, make_aligned_arg
from dspark.kernels.runtime.target import TargetInfo


@triton.jit
def prefill_kernel(
    kv: TensorArg,
    chunks: TensorArg,
    counters: TensorArg,
    num_tokens: tl.tensor,
    programs_per_chunk: tl.tensor,
    output: WindowOutput,
) -> None:
    chunk = tl.program_id(0) // programs_per_chunk.to(tl.int32)
    age = tl.program_id(0) % programs_per_chunk.to(tl.int32)
    pointer, stride = get_pointer(chunks, (chunk,)), chunks.strides[1]
    slot_handle, first_position = tl.load(pointer), tl.load(pointer + stride)
    length, token = tl.load(pointer + 2 * stride), tl.load(pointer + 3 * stride) - 1 - age
    slot = decode_slot(slot_handle, output.num_slots)
    if (age < length) & is_in_range(token, num_tokens):
        write_token(kv, (token,), slot, first_position + length - age, output)
    if age == 0:
        stage = tl.arange(0, next_power_of_2(output.S))
        target_slot = tl.where(stage < output.S, slot, -1)
        state = load_slot_state(counters, (target_slot, stage), slot_handle)
        valid_len = count_valid_rows(state, first_position) + length
        tl.debug_barrier()
        fields = (slot_handle, first_position + length, tl.minimum(valid_len, output.W), 0)
        store_fields(counters, (target_slot, stage), fields, target_slot >= 0)


def plan_prefill(
    target: TargetInfo,
    kv: torch.Tensor,
    chunks: torch.Tensor,
    counters: torch.Tensor,
    kv_windows: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs: torch.Tensor,
    eps: float,
    kv_rounding: str | None,
) -> Launch:
    num_chunks, window = len(chunks), kv_windows.shape[2]

    def get_programs_per_chunk(num_tokens: int) -> int:
        return max(1, min(num_tokens, window))

    output = make_window_output(norm_weight, freqs, kv_windows, eps, kv_rounding)
    arguments = dict(
        kv=make_aligned_arg(kv),
        chunks=chunks,
        counters=counters,
        num_tokens=get_token_count,
        programs_per_chunk=get_programs_per_chunk,
    )
    return make_per_token_launch(
        prefill_kernel,
        lambda num_tokens: num_chunks * get_programs_per_chunk(num_tokens),
        output,
        **arguments,
    )
