"""RMSNorm and RoPE with gathered cos/sin rows, into a new tensor, a padded block or a ring cache.

The three kernels share their arithmetic and tile shape, so their results are bitwise identical.
"""

from typing import Any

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
from dspark.kernels.runtime.launch import AlignedTensorArg, Launch, TensorArg, make_aligned_arg
from dspark.kernels.runtime.target import TargetInfo

TILE_ELEMENTS = 2048


@triton.jit
def _store_norm_rope(
    rows: RowPointers,
    cos_sin: RowPointers,
    output_rows: RowPointers,
    weight: TensorArg,
    eps: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    NORM_DIM: tl.constexpr,
    APPLY_NORM: tl.constexpr = True,
    INVERSE: tl.constexpr = False,
) -> None:
    """Store RMSNorm and RoPE of `rows` in `output_rows`, with zeros where `rows.mask` is false.

    The norm and `weight` apply to the first `NORM_DIM` channels.
    """
    offs_d = tl.arange(0, next_power_of_2(D))
    if weight is None:
        weight_tile = None
    else:
        weight_tile = tl.load(get_pointer(weight, (offs_d,)), offs_d < NORM_DIM, other=1.0)[None, :]
    x = load_tile(rows, offs_d, D)
    x = apply_norm_rope(
        x, weight_tile, cos_sin, offs_d, eps, D, R, NORM_DIM if APPLY_NORM else 0, INVERSE
    )
    store_tile(output_rows, offs_d, D, tl.where(rows.mask[:, None], x, 0.0))


def _make_launch(kernel: Any, num_rows: int, dim: int, rope_dim: int, **arguments: Any) -> Launch:
    block_m = max(1, TILE_ELEMENTS // triton.next_power_of_2(dim))
    tile_arguments = dict(num_rows=num_rows, D=dim, R=rope_dim, BLOCK_M=block_m)
    return Launch(kernel, triton.cdiv(num_rows, block_m), arguments | tile_arguments)


@triton.jit
def rmsnorm_rope_kernel(
    x: TensorArg,
    weight: TensorArg,
    freqs: TensorArg,
    out: TensorArg,
    num_rows: tl.tensor,
    middle_size: tl.tensor,
    inner_size: tl.tensor,
    num_heads: tl.tensor,
    eps: tl.tensor,
    D: tl.constexpr,
    R: tl.constexpr,
    NORM_DIM: tl.constexpr,
    APPLY_NORM: tl.constexpr,
    INVERSE: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    middle_size, inner_size = middle_size.to(tl.int32), inner_size.to(tl.int32)
    num_heads = num_heads.to(tl.int32)
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask, outer = row < num_rows, row // inner_size
    rows = get_row_pointers(x, (outer // middle_size, outer % middle_size, row % inner_size), mask)
    cos_sin = get_row_pointers(freqs, (row // num_heads,), mask)
    output_rows = get_row_pointers(out, (row,), mask)
    _store_norm_rope(rows, cos_sin, output_rows, weight, eps, D, R, NORM_DIM, APPLY_NORM, INVERSE)


def plan_rmsnorm_rope(
    target: TargetInfo,
    x: torch.Tensor,
    weight: torch.Tensor | None,
    freqs: torch.Tensor,
    num_heads: int,
    rope_dim: int,
    eps: float,
    apply_weight: bool,
    apply_rmsnorm: bool,
    inverse_rope: bool,
    norm_dim: int | None,
    out: torch.Tensor,
) -> Launch:
    num_missing_dims = 4 - x.dim()
    outer_size, middle_size, inner_size, dim = (1,) * num_missing_dims + tuple(x.shape)
    return _make_launch(
        rmsnorm_rope_kernel,
        outer_size * middle_size * inner_size,
        dim,
        rope_dim,
        x=AlignedTensorArg(x, (0,) * num_missing_dims + x.stride()),
        weight=make_aligned_arg(weight) if apply_weight and weight is not None else None,
        # With rope_dim=0, `freqs` is never read and must not affect the alignment specialization.
        freqs=make_cos_sin_arg(freqs) if rope_dim else AlignedTensorArg(out, (0, 1)),
        out=AlignedTensorArg(out, (dim, 1)),
        middle_size=middle_size,
        inner_size=inner_size,
        num_heads=num_heads,
        eps=eps,
        NORM_DIM=dim if norm_dim is None else norm_dim,
        APPLY_NORM=apply_rmsnorm,
        INVERSE=inverse_rope,
    )


@triton.jit
def draft_block_kernel(
    x: TensorArg,
    weight: TensorArg,
    freqs: TensorArg,
    out: TensorArg,
    num_rows: tl.tensor,
    eps: tl.tensor,
    B: tl.constexpr,
    PADDED_B: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    request, token = row // PADDED_B, row % PADDED_B
    mask = (row < num_rows) & (token < B)
    rows = get_row_pointers(x, (request, token), mask)
    cos_sin = get_row_pointers(freqs, (request * B + token,), mask)
    output_rows = get_row_pointers(out, (request, token), row < num_rows)
    _store_norm_rope(rows, cos_sin, output_rows, weight, eps, D, R, D)


def plan_draft_block(
    target: TargetInfo,
    x: torch.Tensor,
    weight: torch.Tensor,
    freqs: torch.Tensor,
    eps: float,
    out: torch.Tensor,
) -> Launch:
    num_requests, padded_block_size, dim = out.shape
    tensor_args = dict(
        x=make_aligned_arg(x),
        weight=make_aligned_arg(weight),
        freqs=make_cos_sin_arg(freqs),
        out=make_aligned_arg(out),
    )
    arguments = tensor_args | dict(eps=eps, B=x.shape[1], PADDED_B=padded_block_size)
    num_rows = num_requests * padded_block_size
    return _make_launch(draft_block_kernel, num_rows, dim, 2 * freqs.shape[1], **arguments)


@triton.jit
def cache_write_kernel(
    x: TensorArg,
    weight: TensorArg,
    freqs: TensorArg,
    kv_cache: TensorArg,
    slots: TensorArg,
    start_pos: TensorArg,
    slots_i32: TensorArg,
    cache_seqs: TensorArg,
    num_rows: tl.tensor,
    num_slots: tl.tensor,
    eps: tl.tensor,
    W: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    row = tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)
    mask = row < num_rows
    slot = tl.load(get_pointer(slots, (row,)), mask, other=-1)
    rope_position = tl.load(get_pointer(start_pos, (row,)), mask, other=0)
    rows, cos_sin = get_row_pointers(x, (row,), mask), get_row_pointers(freqs, (row,), mask)
    output_rows = get_row_pointers(
        kv_cache,
        (slot, get_ring_column(rope_position, W)),
        is_in_range(slot, num_slots) & (rope_position >= 0),
    )
    _store_norm_rope(rows, cos_sin, output_rows, weight, eps, D, R, D)
    # Saturate, so that an out-of-range slot does not wrap around to an active one.
    saturated_slot = tl.minimum(tl.maximum(slot, -(2**31)), 2**31 - 1)
    tl.store(get_pointer(slots_i32, (row,)), saturated_slot.to(tl.int32), mask)
    tl.store(get_pointer(cache_seqs, (row,)), rope_position.to(tl.int32), mask)


def plan_cache_write(
    target: TargetInfo,
    x: torch.Tensor,
    weight: torch.Tensor,
    freqs: torch.Tensor,
    kv_cache: torch.Tensor,
    slots: torch.Tensor,
    start_pos: torch.Tensor,
    eps: float,
    slots_i32: torch.Tensor,
    cache_seqs: torch.Tensor,
) -> Launch:
    num_slots, window, dim = kv_cache.shape
    return _make_launch(
        cache_write_kernel,
        len(x),
        dim,
        2 * freqs.shape[1],
        x=AlignedTensorArg(x, (x.stride(0), x.stride(2))),
        weight=make_aligned_arg(weight),
        freqs=make_cos_sin_arg(freqs),
        kv_cache=make_aligned_arg(kv_cache),
        slots=slots,
        start_pos=start_pos,
        slots_i32=slots_i32,
        cache_seqs=cache_seqs,
        num_slots=num_slots,
        eps=eps,
        W=window,
    )
