"""The visible columns of each batch row's window."""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import next_power_of_2
from dspark.kernels.common.ring import is_visible, load_window_extent
from dspark.kernels.runtime.launch import Launch, TensorArg, make_aligned_arg
from dspark.kernels.runtime.target import TargetInfo

TILE_ELEMENTS = 512


@triton.jit
def window_mask_kernel(
    start_pos: TensorArg,
    valid_len: TensorArg,
    out: TensorArg,
    num_rows: tl.tensor,
    W: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    # Clamp out-of-range rows to the last row, so that no load needs a mask.
    row = tl.minimum(tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M), num_rows.to(tl.int32) - 1)[
        :, None
    ]
    start, valid = load_window_extent(start_pos, valid_len, row, W)
    column = tl.arange(0, next_power_of_2(W))[None, :]
    # `out` is contiguous, and its constant strides allow vectorized stores.
    tl.store(out.pointer + row * W + column, is_visible(column, start, valid, W), column < W)


def plan_window_mask(
    target: TargetInfo,
    start_pos: torch.Tensor,
    valid_len: torch.Tensor,
    window_size: int,
    out: torch.Tensor,
) -> Launch:
    block_m = max(1, TILE_ELEMENTS // triton.next_power_of_2(window_size))
    arguments = dict(
        start_pos=start_pos, valid_len=valid_len, out=make_aligned_arg(out), num_rows=len(out)
    )
    tile_arguments = dict(W=window_size, BLOCK_M=block_m)
    return Launch(window_mask_kernel, triton.cdiv(len(out), block_m), arguments | tile_arguments)
