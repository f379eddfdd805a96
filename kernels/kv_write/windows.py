"""Apply RMSNorm and RoPE to projected rows, and scatter them into every stage's window."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import (
    RowPointers,
    get_pointer,
    get_row_pointers,
    is_in_range,
    load_tile,
    next_power_of_2,
    store_tile,
)
from dspark.kernels.common.norm_rope import apply_norm_rope, make_cos_sin_arg
from dspark.kernels.common.ring import get_ring_column
from dspark.kernels.runtime.launch import Launch, TensorArg, get_token_count, make_aligned_arg
from dspark.kernels.runtime.target import TargetInfo


class WindowOutput(NamedTuple):
    """Every stage's windows, and the norm, RoPE and rounding parameters of the stored rows."""

    norm_weight: TensorArg
    freqs: TensorArg
    kv_windows: TensorArg
    num_slots: tl.tensor
    num_positions: tl.tensor
    eps: tl.tensor
    S: tl.constexpr
    W: tl.constexpr
    D: tl.constexpr
    R: tl.constexpr
    ROUNDING: tl.constexpr


def make_window_output(
    norm_weight: torch.Tensor,
    freqs: torch.Tensor,
    kv_windows: torch.Tensor,
    eps: float,
    rounding: str | None = None,
) -> WindowOutput:
    num_slots, num_stages, window, dim = kv_windows.shape
    tensor_args = (
        make_aligned_arg(norm_weight),
        make_cos_sin_arg(freqs),
        make_aligned_arg(kv_windows),
    )
    geometry = num_stages, window, dim, 2 * freqs.shape[1]
    return WindowOutput(*tensor_args, num_slots, len(freqs), eps, *geometry, rounding)


@triton.jit
def write_rows(
    rows: RowPointers,
    slot: tl.tensor,
    stage: tl.tensor,
    rope_position: tl.tensor,
    output: WindowOutput,
) -> None:
    """Normalize, rotate and store `rows`, unless `slot` or `rope_position` is out of range.

    The loads of the rows and norm weights are not masked by `slot` or `rope_position`, so they do
    not wait for those values.
    """
    D: tl.constexpr = output.D
    offs_d = tl.arange(0, next_power_of_2(D))
    store_mask = (
        rows.mask
        & is_in_range(slot, output.num_slots)
        & is_in_range(rope_position, output.num_positions)
    )
    weight_tile = load_tile(get_row_pointers(output.norm_weight, (stage,), rows.mask), offs_d, D)
    cos_sin = get_row_pointers(output.freqs, (rope_position + 0 * stage,), store_mask)
    result = apply_norm_rope(
        load_tile(rows, offs_d, D),
        weight_tile,
        cos_sin,
        offs_d,
        output.eps,
        D,
        output.R,
        NORM_DIM=D,
        ROUNDING=output.ROUNDING,
    )
    store_tile(
        get_row_pointers(
            output.kv_windows, (slot, stage, get_ring_column(rope_position, output.W)), store_mask
        ),
        offs_d,
        D,
        result,
    )


@triton.jit
def write_token(
    kv: TensorArg, token: tl.tuple, slot: tl.tensor, rope_position: tl.tensor, output: WindowOutput
) -> None:
    """Store `kv[token]` [S, D] in every stage's window."""
    stage = tl.arange(0, next_power_of_2(output.S))
    write_rows(
        get_row_pointers(kv, token + (stage,), stage < output.S), slot, stage, rope_position, output
    )


def make_per_token_launch(
    kernel: Any, grid_size: Callable[[int], int], output: WindowOutput, **arguments: Any
) -> Launch:
    """Make a launch with a program per token, and enough warps to hold [S, D] in registers."""
    num_elements = triton.next_power_of_2(output.S) * triton.next_power_of_2(output.D)
    return Launch(
        kernel,
        grid_size,
        arguments | dict(output=output),
        dict(num_warps=max(4, num_elements // 1024)),
    )


@triton.jit
def write_windows_kernel(
    kv: TensorArg, slots: TensorArg, frames: TensorArg, output: WindowOutput
) -> None:
    token = tl.program_id(0)
    write_token(
        kv,
        (token,),
        tl.load(get_pointer(slots, (token,))),
        tl.load(get_pointer(frames, (token,))),
        output,
    )


def plan_write_windows(
    target: TargetInfo,
    kv: torch.Tensor,
    norm_weight: torch.Tensor,
    freqs: torch.Tensor,
    slots: torch.Tensor,
    frames: torch.Tensor,
    kv_windows: torch.Tensor,
    eps: float,
    kv_rounding: str | None,
) -> Launch:
    output = make_window_output(norm_weight, freqs, kv_windows, eps, kv_rounding)
    arguments = dict(kv=make_aligned_arg(kv), slots=slots, frames=frames)
    return make_per_token_launch(write_windows_kernel, get_token_count, output, **arguments)
