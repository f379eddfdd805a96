"""The layout of a pool of FP8 pages.

A page holds PAGE_SIZE rows of 576 bytes, then 8 scale bytes per row. A row is 448 e4m3 values and
64 bf16 RoPE channels. Its scale bytes are the exponents of its seven groups, and one unused byte.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import RowPointers, get_pointer, is_in_range, load_tile
from dspark.kernels.common.fp8 import GROUP_SIZE, decode_fp8, exponent_to_scale
from dspark.kernels.runtime.launch import TensorArg, WordTensorArg

HEAD_DIM, ROPE_DIM, NOPE_DIM = tl.constexpr(512), tl.constexpr(64), tl.constexpr(448)
ROW_BYTES, SCALE_BYTES = tl.constexpr(576), tl.constexpr(8)


def make_pool_arg(pages: torch.Tensor) -> WordTensorArg:
    """View each page as 8-byte words, so that one load reads all exponents of a row."""
    words = pages.as_strided((len(pages), SCALE_BYTES.value), (pages.stride(0), 1))
    return WordTensorArg(words.view(torch.int64), (pages.stride(0) // SCALE_BYTES.value, 1))


class PageRowPointers(NamedTuple):
    pointers: tl.tensor  # to each row's first FP8 value
    exponents: tl.tensor  # pointers to each row's 8-byte word of exponents
    mask: tl.tensor


@triton.jit
def get_page_rows(
    pool: TensorArg, num_slots: tl.tensor, PAGE_SIZE: tl.constexpr, slot: tl.tensor, mask: tl.tensor
) -> PageRowPointers:
    """Return pointers to the rows at `slot`. A slot outside [0, num_slots) is masked."""
    in_bounds = mask & is_in_range(slot, num_slots)
    slot = slot.to(tl.uint32 if slot.dtype == tl.int32 else tl.uint64)  # for cheaper division
    page, row = get_pointer(pool, (slot // PAGE_SIZE,)), (slot % PAGE_SIZE).to(tl.int32)
    WORDS_PER_ROW: tl.constexpr = ROW_BYTES // SCALE_BYTES
    pointers = (page + row * WORDS_PER_ROW).to(tl.pointer_type(tl.uint8))
    return PageRowPointers(pointers, page + PAGE_SIZE * WORDS_PER_ROW + row, in_bounds != 0)


@triton.jit
def get_fp8_rows(rows: PageRowPointers) -> RowPointers:
    return RowPointers(rows.pointers, 1, rows.mask)


@triton.jit
def get_rope_rows(rows: PageRowPointers) -> RowPointers:
    return RowPointers((rows.pointers + NOPE_DIM).to(tl.pointer_type(tl.bfloat16)), 1, rows.mask)


@triton.jit
def load_exponents(rows: PageRowPointers) -> tl.tensor:
    return tl.load(rows.exponents, rows.mask, other=0)


@triton.jit
def load_fp8_values(rows: PageRowPointers, offs_d: tl.tensor) -> tl.tensor:
    return load_tile(get_fp8_rows(rows), offs_d, NOPE_DIM)


@triton.jit
def _get_group_scale(exponents: tl.tensor, group: tl.tensor) -> tl.tensor:
    return exponent_to_scale((exponents >> group * 8).to(tl.int32) & 0xFF)


@triton.jit
def load_dequantized_rows(rows: PageRowPointers, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Load fp32 [rows, HEAD_DIM], of which the first NOPE_DIM channels are valid."""
    NUM_GROUPS: tl.constexpr = HEAD_DIM // GROUP_SIZE
    scales = _get_group_scale(load_exponents(rows)[:, None], tl.arange(0, NUM_GROUPS)[None, :])
    offs_d = tl.max_contiguous(tl.arange(0, HEAD_DIM), 8)  # the layout of a 16-bit store
    values = decode_fp8(load_fp8_values(rows, offs_d), NATIVE_FP8)
    groups = tl.reshape(values, (values.shape[0], NUM_GROUPS, GROUP_SIZE))
    return tl.reshape(groups * scales[:, :, None], values.shape)


@triton.jit
def dequantize_group(fp8_values: tl.tensor, exponents: tl.tensor, group: tl.tensor) -> tl.tensor:
    """Dequantize the `fp8_values` [rows, channels] of one `group` to bf16, exactly, on Hopper."""
    # e4m3 fits in the upper 16 bits of an fp32, and bf16 multiplies are packed in pairs.
    upper_bits = (decode_fp8(fp8_values, True).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)
    scale = _get_group_scale(exponents, group)[:, None]
    return upper_bits.to(tl.bfloat16, bitcast=True) * scale.to(tl.bfloat16)
