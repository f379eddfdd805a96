"""The scratch memory through which the portable kernels pass a request's prepared rows."""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.addressing import RowPointers, get_pointer
from dspark.kernels.runtime.launch import TensorArg

ROPE_BLOCK_D = tl.constexpr(64)  # channels that are rotated at once


class Scratch(NamedTuple):
    """Contiguous tensors. The keys are the block's pairs, and then a dequantized FP8 window."""

    keys: TensorArg  # [G, keys, D]
    window_bias: TensorArg  # [G, BLOCK_N] for an FP8 window, from `compute_score_bias`
    q_rope: TensorArg  # [G, B·H, D - get_q_scratch_start(D, R)], rotated
    softmax_params: TensorArg  # [G, at least 3·B·H]: the rows' scales, sinks and block biases
    cos_sin: TensorArg  # [G, NUM_BLOCK_KEYS / 2, R], zeros for an inactive request
    B: tl.constexpr
    H: tl.constexpr
    D: tl.constexpr
    R: tl.constexpr
    BLOCK_N: tl.constexpr  # the window's columns, padded
    NUM_BLOCK_KEYS: tl.constexpr
    HEADROOM: tl.constexpr  # from `get_rope_headroom`


@triton.constexpr_function
def get_q_scratch_start(head_dim: int, rope_dim: int) -> int:
    """Return the first channel of q that goes through scratch memory. At least one chunk does."""
    return min(head_dim - rope_dim, head_dim - 1) // ROPE_BLOCK_D.value * ROPE_BLOCK_D.value


@triton.jit
def get_scratch_rows(
    tensor: TensorArg, request: tl.tensor, row: tl.tensor, mask: tl.tensor, WIDTH: tl.constexpr
) -> RowPointers:
    """Return rows of the contiguous `tensor`, whose constant strides save instructions."""
    return RowPointers(get_pointer(tensor, (request,)) + row * WIDTH, 1, mask)


@triton.jit
def get_key_rows(scratch: Scratch, request: tl.tensor, key: tl.tensor) -> RowPointers:
    return get_scratch_rows(scratch.keys, request, key, key >= 0, scratch.D)


@triton.jit
def get_q_rope_rows(scratch: Scratch, request: tl.tensor, row: tl.tensor) -> RowPointers:
    WIDTH: tl.constexpr = scratch.D - get_q_scratch_start(scratch.D, scratch.R)
    return get_scratch_rows(scratch.q_rope, request, row, row < scratch.B * scratch.H, WIDTH)
