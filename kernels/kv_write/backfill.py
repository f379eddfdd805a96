"""`write_windows` for a masked [G, m] batch of tokens, with one slot per batch row."""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.kv_write.windows import (
    WindowOutput,
    make_per_token_launch,
    make_window_output,
    write_token,
)
from dspark.kernels.runtime.launch import AlignedTensorArg, Launch, TensorArg
from dspark.kernels.runtime.target import TargetInfo


@triton.jit
def backfill_kernel(
    kv: TensorArg,
    mask: TensorArg,
    positions: TensorArg,
    slots: TensorArg,
    tokens_per_row: tl.tensor,
    output: WindowOutput,
) -> None:
    tokens_per_row = tokens_per_row.to(tl.int32)
    request, token = tl.program_id(0) // tokens_per_row, tl.program_id(0) % tokens_per_row
    is_selected = tl.load(get_pointer(mask, (request, token))) != 0
    slot = tl.where(is_selected, tl.load(get_pointer(slots, (request,))), -1)
    rope_position = tl.load(get_pointer(positions, (request, token)))
    write_token(kv, (request, token), slot, rope_position, output)


def plan_backfill(
    target: TargetInfo,
    kv: torch.Tensor,
    weight: torch.Tensor,
    freqs: torch.Tensor,
    mask: torch.Tensor,
    positions: torch.Tensor,
    slots: torch.Tensor,
    windows: torch.Tensor,
    eps: float,
) -> Launch:
    kv_by_stage = AlignedTensorArg(
        kv, (*kv.stride()[:2], weight.shape[1] * kv.stride(2), kv.stride(2))
    )
    tokens_per_row = mask.shape[1]
    arguments = dict(
        kv=kv_by_stage, mask=mask, positions=positions, slots=slots, tokens_per_row=tokens_per_row
    )
    output = make_window_output(weight, freqs, windows, eps)
    return make_per_token_launch(
        backfill_kernel, lambda num_requests: num_requests * tokens_per_row, output, **arguments
    )
