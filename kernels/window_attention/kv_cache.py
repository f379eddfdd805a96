"""The keys of one request, for all window attention kernels.

The window comes from a `KVCache`. The block's own rows come with the queries, in a `DraftBlock`.
Each block row becomes two adjacent keys: its rounded value and the rounding residual. The tensor
cores need 16 keys anyway, and rounding the block would use most of the error tolerance when the
window is nearly empty.
"""

from typing import Any, NamedTuple, TypeAlias

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, get_row_pointers, is_in_range
from dspark.kernels.common.fp8 import round_normalized
from dspark.kernels.common.norm_rope import compute_inverse_rms, load_cos_sin
from dspark.kernels.common.page_layout import get_page_rows
from dspark.kernels.common.reduction import sum_in_fixed_order
from dspark.kernels.common.ring import is_visible, load_window_extent
from dspark.kernels.common.slot_state import decode_slot, load_slot_state
from dspark.kernels.runtime.interpreter import round_to
from dspark.kernels.runtime.launch import TensorArg

# q's squares are summed sequentially for each channel index modulo this, as an MMA's tile has them.
NUM_PARTIAL_SQUARES = tl.constexpr(16)


class RingCache(NamedTuple):
    """One ring buffer per slot."""

    windows: TensorArg
    slots: TensorArg
    start_pos: TensorArg
    valid_len: TensorArg | None
    num_slots: tl.tensor
    W: tl.constexpr
    KIND: tl.constexpr = "ring"


class WorkerCache(NamedTuple):
    """One ring buffer per slot, whose extent is in the worker's slot state."""

    windows: TensorArg
    slot_handles: TensorArg
    counters: TensorArg
    num_slots: tl.tensor
    W: tl.constexpr
    KIND: tl.constexpr = "worker"


class PagedCache(NamedTuple):
    """The last `min(valid_lengths, W)` tokens before `positions`, addressed by `block_tables`.

    A token past the capacity, past the block table or in a page outside `pool` is masked.
    """

    pool: TensorArg
    block_tables: TensorArg
    positions: TensorArg
    valid_lengths: TensorArg
    capacities: TensorArg
    num_pages: tl.tensor
    max_pages_per_request: tl.tensor  # the width of block_tables
    PAGE_SIZE: tl.constexpr
    W: tl.constexpr
    KIND: tl.constexpr = "paged"


class Fp8PagedCache(NamedTuple):
    """The slots `indices` of an FP8 pool. With `lengths`, the last B belong to the draft block."""

    pool: TensorArg
    indices: TensorArg
    lengths: TensorArg | None
    num_slots: tl.tensor
    num_indices: tl.tensor
    PAGE_SIZE: tl.constexpr
    W: tl.constexpr
    NATIVE_FP8: tl.constexpr
    KIND: tl.constexpr = "fp8"


KVCache: TypeAlias = tl.tuple  # one of the four caches above; Triton cannot parse a union


class UnrotatedBlock(NamedTuple):
    """Projection outputs, to which the kernel applies RMSNorm and RoPE."""

    q: TensorArg
    block_kv: TensorArg
    cos_sin: TensorArg  # one row per position
    positions: TensorArg | None  # None if the block follows the ring's newest position
    kv_norm_weight: TensorArg | None  # None if block_kv is already normalized
    num_positions: tl.tensor
    eps: tl.tensor
    Q_NORM: tl.constexpr
    ROUNDING: tl.constexpr
    APPLY_ROPE: tl.constexpr = True


class RotatedBlock(NamedTuple):
    """Queries and block rows that are already normalized and rotated."""

    q: TensorArg
    block_kv: TensorArg
    cos_sin: TensorArg  # one row per request and block token, for the inverse RoPE
    positions: None = None
    kv_norm_weight: None = None
    Q_NORM: tl.constexpr = False
    ROUNDING: tl.constexpr = None
    APPLY_ROPE: tl.constexpr = False


DraftBlock: TypeAlias = tl.tuple  # UnrotatedBlock or RotatedBlock


def get_rope_dim(block: DraftBlock) -> int:
    return 2 * block.cos_sin.pointer.shape[-2]


class RingExtent(NamedTuple):
    slot: tl.tensor
    start_pos: tl.tensor
    valid_len: tl.tensor


class PagedExtent(NamedTuple):
    capacity: tl.tensor
    end_pos: tl.tensor
    valid_len: tl.tensor


class RequestInfo(NamedTuple):
    """Per-request metadata. For padding, both `is_active` and `is_invalid` are false."""

    extent: Any  # of the window: a RingExtent, a PagedExtent, or the number of FP8 slots
    first_position: tl.tensor  # the row of cos_sin for the block's first token
    is_active: tl.tensor
    is_invalid: tl.tensor


@triton.jit
def load_request_info(
    cache: KVCache, block: DraftBlock, request: tl.tensor, B: tl.constexpr
) -> RequestInfo:
    if cache.KIND == "ring":
        slot = tl.load(get_pointer(cache.slots, (request,))).to(tl.int64)
        is_occupied, in_bounds = slot >= 0, slot < cache.num_slots
        start_pos, valid_len = load_window_extent(
            cache.start_pos, cache.valid_len, request, cache.W
        )
        extent = RingExtent(slot, start_pos, valid_len)
    elif cache.KIND == "worker":
        slot_handle = tl.load(get_pointer(cache.slot_handles, (request,)))
        slot = decode_slot(slot_handle, cache.num_slots)
        slot_state = load_slot_state(cache.counters, (slot,), slot_handle)
        is_occupied, start_pos = slot_handle >= 0, slot_state.ctx_len
        in_bounds = slot_state.is_initialized & (slot_state.fault == 0)
        extent = RingExtent(slot, start_pos, slot_state.valid_len)
    elif cache.KIND == "fp8":
        is_occupied, in_bounds, extent = request >= 0, request >= 0, cache.num_indices
        if cache.lengths is not None:
            length = tl.load(get_pointer(cache.lengths, (request,))).to(tl.int64)
            extent = length - B
            is_occupied, in_bounds = length > 0, extent <= tl.minimum(cache.num_indices, cache.W)
    else:
        capacity = tl.load(get_pointer(cache.capacities, (request,))).to(tl.int64)
        is_occupied, in_bounds = request >= 0, request >= 0
        start_pos, valid_len = load_window_extent(
            cache.positions, cache.valid_lengths, request, cache.W
        )
        extent = PagedExtent(capacity, start_pos, valid_len)  # type: ignore[assignment]
    first_position = request * 0
    if cache.KIND == "fp8":
        for token in tl.static_range(B):
            position = tl.load(get_pointer(block.positions, (request, request * 0 + token)))
            in_bounds &= is_in_range(position, block.num_positions)
    elif block.APPLY_ROPE:
        first_position = start_pos + 1
        in_bounds &= (start_pos >= -1) & (start_pos < block.num_positions - B)
    return RequestInfo(extent, first_position, is_occupied & in_bounds, is_occupied & ~in_bounds)


@triton.jit
def get_window_rows(
    cache: KVCache, request: tl.tensor, request_info: RequestInfo, column: tl.tensor
) -> tl.tuple:
    """Return the rows at the window's `column`, masked unless visible, and `out_of_bounds`.

    An out-of-bounds column makes the request's output NaN.
    """
    W: tl.constexpr = cache.W
    extent, out_of_bounds = request_info.extent, column < 0
    if cache.KIND == "fp8":
        # Not masked by the length, so that this load does not wait for that one.
        slot = tl.load(
            get_pointer(cache.indices, (request, column)), column < cache.num_indices, other=-1
        )
        in_window = column < tl.minimum(extent, W)
        rows = get_page_rows(cache.pool, cache.num_slots, cache.PAGE_SIZE, slot, in_window)
        out_of_bounds = in_window & (slot >= cache.num_slots)
    elif cache.KIND == "paged":
        token = extent.end_pos - W + column
        capacity = tl.minimum(extent.capacity, cache.max_pages_per_request * cache.PAGE_SIZE)
        visible = is_in_range(token, capacity)
        visible &= (column < W) & (W - column <= extent.valid_len)
        page = tl.load(
            get_pointer(cache.block_tables, (request, token // cache.PAGE_SIZE)), visible, other=-1
        )
        rows = get_row_pointers(
            cache.pool, (page, token % cache.PAGE_SIZE), is_in_range(page, cache.num_pages)
        )
    else:
        visible = request_info.is_active & is_visible(column, extent.start_pos, extent.valid_len, W)
        rows = get_row_pointers(cache.windows, (extent.slot, column), visible)
    return rows, out_of_bounds


@triton.jit
def get_block_positions(
    block: DraftBlock,
    request: tl.tensor,
    first_position: tl.tensor,
    token: tl.tensor,
    B: tl.constexpr,
) -> tl.tensor:
    """Return the row of `block.cos_sin` for each block `token`."""
    rope_position = first_position + token
    if block.positions is not None:
        rope_position = tl.load(get_pointer(block.positions, (request, token)), token < B, other=0)
    return rope_position


@triton.jit
def load_block_cos_sin(
    block: DraftBlock,
    request: tl.tensor,
    rope_position: tl.tensor,
    row_mask: tl.tensor,
    offs_d: tl.tensor,
    R: tl.constexpr,
) -> tl.tensor:
    if block.APPLY_ROPE:
        cos_sin = load_cos_sin(block.cos_sin, (rope_position,), row_mask, offs_d, R)
    else:
        cos_sin = load_cos_sin(block.cos_sin, (request, rope_position), row_mask, offs_d, R)
    return cos_sin


@triton.jit
def sum_block_squares(block_kv: tl.tensor) -> tl.tensor:
    values = block_kv.to(tl.float32)
    return sum_in_fixed_order(values * values, 8)


@triton.jit
def compute_block_inverse_rms(
    block: DraftBlock, sum_of_squares: tl.tensor, row_mask: tl.tensor, D: tl.constexpr
) -> tl.tensor:
    """Return the RMSNorm factor of each block row, or 0 where `row_mask` is false."""
    inverse_rms = tl.where(row_mask, 1.0, 0.0)
    if block.kv_norm_weight is not None:
        inverse_rms = tl.where(row_mask, compute_inverse_rms(sum_of_squares, block.eps, D), 0.0)
    return inverse_rms


@triton.jit
def load_norm_weight(
    block: DraftBlock, offs_d: tl.tensor, D: tl.constexpr, VOLATILE: tl.constexpr = False
) -> tl.tensor:
    norm_weight = tl.where(offs_d < D, 1.0, 0.0)
    if block.kv_norm_weight is not None:
        norm_weight = tl.load(
            get_pointer(block.kv_norm_weight, (offs_d,)), offs_d < D, other=0.0, volatile=VOLATILE
        )
    return norm_weight


@triton.jit
def normalize_keys(
    block: DraftBlock, block_kv: tl.tensor, inverse_rms: tl.tensor, norm_weight: tl.tensor
) -> tl.tensor:
    """Return channels of `block_kv` in fp32, after RMSNorm and before RoPE."""
    keys = block_kv.to(tl.float32)
    if block.kv_norm_weight is not None:
        keys = keys * inverse_rms[:, None] * norm_weight.to(tl.float32)[None, :]
        keys = round_normalized(keys, block_kv.dtype, block.ROUNDING)
    return keys


@triton.constexpr_function
def get_rope_headroom(is_fp16: bool, has_rope: bool) -> float:
    """Return the divisor of a rotated q: RoPE can grow a channel by √2, which overflows fp16."""
    return 2.0 if has_rope and is_fp16 else 1.0


@triton.jit
def compute_residual(rows: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return what fp32 `rows` lose when they are rounded to `dtype`.

    Clearing their last bit keeps one kernel from fusing the multiplication that computed them into
    the subtraction, which would round unlike another kernel.
    """
    cleared = (rows.to(tl.int32, bitcast=True) & -2).to(tl.float32, bitcast=True)
    return cleared - round_to(rows, dtype).to(tl.float32)


@triton.jit
def split_key_pairs(rows: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Split each of fp32 `rows` into two keys: its value in `dtype`, then the residual."""
    pairs = tl.join(round_to(rows, dtype), round_to(compute_residual(rows, dtype), dtype))
    return tl.reshape(tl.permute(pairs, (0, 2, 1)), (2 * rows.shape[0], rows.shape[1]))


@triton.jit
def sum_key_pairs(x: tl.tensor) -> tl.tensor:
    """Replace both columns of each key pair by their sum. Only the even one enters the softmax."""
    rounded, residual = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(rounded + residual, rounded + residual), x.shape)
