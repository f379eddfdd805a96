"""Key indices of each block row: the visible window columns or -1, then the block's rows."""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.common.ring import is_visible, load_window_extent
from dspark.kernels.runtime.launch import Launch, TensorArg
from dspark.kernels.runtime.target import TargetInfo


@triton.jit
def store_indices(
    out: TensorArg,
    row: tl.tensor,
    start: tl.tensor,
    valid: tl.tensor,
    W: tl.constexpr,
    B: tl.constexpr,
) -> None:
    for tile_start in tl.static_range(0, W + B, 256):
        key = tile_start + tl.arange(0, 256)
        index = tl.where((key >= W) | is_visible(key, start, valid, W), key, -1)
        pointers = get_pointer(out, (row,)) + key.to(tl.int64) * out.strides[2]
        for _ in tl.static_range(B):
            tl.store(pointers, index, key < W + B)
            pointers += out.strides[1]


@triton.jit
def topk_idxs_kernel(
    start_pos: TensorArg, valid_len: TensorArg, out: TensorArg, W: tl.constexpr, B: tl.constexpr
) -> None:
    row = tl.program_id(0)
    start, valid = load_window_extent(start_pos, valid_len, row, W)
    store_indices(out, row, start, valid, W, B)


def plan_topk_idxs(
    target: TargetInfo,
    start_pos: torch.Tensor,
    valid_len: torch.Tensor | None,
    window_size: int,
    block_size: int,
    out: torch.Tensor,
) -> Launch:
    arguments = dict(start_pos=start_pos, valid_len=valid_len, out=out, W=window_size, B=block_size)
    return Launch(topk_idxs_kernel, len(out), arguments)
