"""Normalize, rotate, quantize and store context rows in FP8 pages, one warp per token and stage."""

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import (
    get_pointer,
    get_row_pointers,
    is_in_range,
    load_tile,
    store_tile,
)
from dspark.kernels.common.fp8 import (
    GROUP_SIZE,
    encode_fp8,
    exponent_to_scale,
    round_normalized,
    split_groups,
)
from dspark.kernels.common.norm_rope import apply_rope, compute_inverse_rms, load_cos_sin
from dspark.kernels.common.page_layout import (
    HEAD_DIM,
    NOPE_DIM,
    ROPE_DIM,
    SCALE_BYTES,
    get_page_rows,
    get_rope_rows,
    make_pool_arg,
)
from dspark.kernels.runtime.launch import (
    Launch,
    TensorArg,
    make_aligned_arg,
    wait_for_previous_grid,
)
from dspark.kernels.runtime.target import TargetInfo

# An engine's summation order for the squares determines the last bit of the norm, and occasionally
# an FP8 value. Each order is (segment size, butterfly bits): sum segments of adjacent channels
# sequentially, then reduce pairs of segments over these bits of the segment index.
VLLM_REDUCTION_ORDER, SGLANG_REDUCTION_ORDER = (8, "012345"), (2, "43210765")


@triton.constexpr_function
def _get_butterfly_stride(butterfly_bits: str, step: int) -> int:
    return 1 << int(butterfly_bits[step])


@triton.jit
def _sum_squares_in_order(
    x: tl.tensor, SEGMENT_SIZE: tl.constexpr, BUTTERFLY_BITS: tl.constexpr
) -> tl.tensor:
    NUM_SEGMENTS: tl.constexpr = HEAD_DIM // SEGMENT_SIZE
    x = tl.reshape(x, (NUM_SEGMENTS, SEGMENT_SIZE))
    partial_sums = tl.zeros((NUM_SEGMENTS,), tl.float32)
    for offset in tl.static_range(SEGMENT_SIZE):
        value = tl.sum(tl.where(tl.arange(0, SEGMENT_SIZE)[None, :] == offset, x, 0.0), 1)
        partial_sums = tl.fma(value, value, partial_sums)
    for step in tl.static_range(len(BUTTERFLY_BITS)):
        pairs = tl.reshape(
            partial_sums,
            (
                NUM_SEGMENTS // 2 // _get_butterfly_stride(BUTTERFLY_BITS, step),
                2,
                _get_butterfly_stride(BUTTERFLY_BITS, step),
            ),
        )
        sums = tl.broadcast_to(tl.sum(pairs, 1, keep_dims=True), pairs.shape)
        partial_sums = tl.reshape(sums, (NUM_SEGMENTS,))
    return tl.max(partial_sums)


@triton.jit
def _select_stage(per_stage: tl.tuple, stage: tl.tensor) -> TensorArg:
    selected = per_stage[0]
    for index in tl.static_range(1, len(per_stage)):
        if stage == index:
            selected = per_stage[index]
    return selected


@triton.jit
def write_pages_kernel(
    kv: tl.tuple,
    norm_weight: tl.tuple,
    freqs: TensorArg,
    positions: TensorArg,
    slots: tl.tuple,
    pools: tl.tuple,
    num_slots: tl.tuple,
    num_positions: tl.tensor,
    eps: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    ROUNDING: tl.constexpr,
    SEGMENT_SIZE: tl.constexpr,
    BUTTERFLY_BITS: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    token = tl.program_id(0) // len(kv) + tl.arange(0, 1)
    stage = tl.program_id(0) % len(kv)
    offs_d, offs_rope = tl.arange(0, HEAD_DIM), tl.arange(0, ROPE_DIM)
    kv_row = get_row_pointers(_select_stage(kv, stage), (token,), token >= 0)
    weight = _select_stage(norm_weight, stage)
    wait_for_previous_grid(USE_PDL)
    position = tl.load(get_pointer(positions, (token,)))
    slot = tl.load(get_pointer(_select_stage(slots, stage), (token,)))
    x, row_weight = load_tile(kv_row, offs_d, HEAD_DIM), tl.load(get_pointer(weight, (offs_d,)))
    x_rope = load_tile(kv_row, offs_rope + NOPE_DIM, HEAD_DIM)
    rope_weight = tl.load(get_pointer(weight, (offs_rope + NOPE_DIM,)))
    is_valid_position = is_in_range(position, num_positions)
    cos_sin = load_cos_sin(freqs, (position,), is_valid_position, offs_rope, ROPE_DIM)
    pool, pool_slots = _select_stage(pools, stage), _select_stage(num_slots, stage)
    rows = get_page_rows(pool, pool_slots, PAGE_SIZE, slot, is_valid_position)

    inverse_rms = compute_inverse_rms(
        _sum_squares_in_order(x.to(tl.float32), SEGMENT_SIZE, BUTTERFLY_BITS), eps, HEAD_DIM
    )
    x = round_normalized(
        x.to(tl.float32) * inverse_rms * row_weight.to(tl.float32), x.dtype, ROUNDING
    )
    groups, exponents = split_groups(tl.where(offs_d < NOPE_DIM, x, 0.0), GROUP_SIZE)
    fp8_values = encode_fp8(groups * exponent_to_scale(254 - exponents)[:, :, None], NATIVE_FP8)
    tl.store(
        rows.pointers[:, None] + offs_d,
        tl.reshape(fp8_values, x.shape),
        rows.mask[:, None] & (offs_d < NOPE_DIM),
    )
    offs_scale = tl.arange(0, SCALE_BYTES)
    scale_pointers = rows.exponents.to(tl.pointer_type(tl.uint8))[:, None] + offs_scale
    is_used = offs_scale < NOPE_DIM // GROUP_SIZE
    # vLLM zeroes the unused scale byte, and SGLang does not write it.
    store_mask = is_used | (ROUNDING == "v4")
    tl.store(
        scale_pointers,
        tl.where(is_used, exponents, 0).to(tl.uint8),
        rows.mask[:, None] & store_mask,
    )
    x_rope = round_normalized(
        x_rope.to(tl.float32) * inverse_rms * rope_weight.to(tl.float32), x_rope.dtype, ROUNDING
    )
    store_tile(get_rope_rows(rows), offs_rope, ROPE_DIM, apply_rope(x_rope, cos_sin))


def plan_write_pages(
    target: TargetInfo,
    kv: list[torch.Tensor],
    norm_weight: list[torch.Tensor],
    freqs: torch.Tensor,
    positions: torch.Tensor,
    slots: list[torch.Tensor],
    pages: list[torch.Tensor],
    page_size: int,
    eps: float,
    round_norm: bool,
) -> Launch:
    segment_size, butterfly_bits = VLLM_REDUCTION_ORDER if round_norm else SGLANG_REDUCTION_ORDER
    arguments = dict(
        kv=list(map(make_aligned_arg, kv)),
        norm_weight=list(map(make_aligned_arg, norm_weight)),
        freqs=freqs,
        positions=positions,
        slots=slots,
        pools=list(map(make_pool_arg, pages)),
        num_slots=[len(pool) * page_size for pool in pages],
        num_positions=len(freqs),
        eps=eps,
        PAGE_SIZE=page_size,
        ROUNDING="v4" if round_norm else "pages",
        SEGMENT_SIZE=segment_size,
        BUTTERFLY_BITS=butterfly_bits,
        NATIVE_FP8=target.has_fp8,
    )
    launch = Launch(
        write_pages_kernel, lambda num_tokens: num_tokens * len(kv), arguments, dict(num_warps=1)
    )
    return launch.enable_pdl(target)
