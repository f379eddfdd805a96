"""The ops on FP8 pages. `dspark.kernels.common.page_layout` describes the format.

A pool is uint8 [N, bytes] or [N, page_size, 584], and slot s is row `s % page_size` of page
`s // page_size`.
"""

import math

import torch
from torch import Tensor

from dspark.kernels.common.page_layout import ROW_BYTES, SCALE_BYTES
from dspark.kernels.kv_write.pages import plan_write_pages
from dspark.kernels.runtime.errors import ArgumentValueError
from dspark.kernels.window_attention.output import OUTPUT_GROUP_SIZE
from dspark.kernels.window_attention.plan_paged import (
    plan_paged_attention,
    plan_paged_attention_fp8,
)
from dspark.ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    ArgumentChecker,
    allocate_contiguous_like,
    check_finite,
)
from dspark.ops.registry import define_op
from dspark.reference import pages as reference


@define_op(plan_paged_attention, reference.paged_window_attention)
def paged_window_attention(
    q: Tensor,
    block_kv: Tensor,
    pages: Tensor,
    page_size: int,
    indices: Tensor,
    lengths: Tensor | None,
    positions: Tensor,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor | None,
    softmax_scale: float,
    eps: float,
    q_norm: bool = True,
    round_block: bool = True,
    inverse_rope: bool = True,
    window_size: int = 128,
) -> Tensor:
    """Attend from `q` [G, B, H, 512] to rows of `pages` and to `block_kv` [G, B, 512].

    `q` and `block_kv` are projection outputs, before RMSNorm and RoPE. With `kv_norm_weight=None`,
    `block_kv` is already normalized. Request g attends to the first `lengths[g] - B` slots of
    `indices[g]`, or to all of them with `lengths=None`. Negative slots are masked. Block rows are
    rotated by `freqs[positions]`, and with `round_block` are rounded as if stored in a page.

    A length of 0 or less gives zeros. A slot outside the pool, a position outside `freqs`, or
    `lengths[g] - B` above `window_size` or the width of `indices`, gives NaN.
    """
    checker = ArgumentChecker()
    checker.check_tensor("q", q, "G B H 512", FLOAT_DTYPES)
    checker.check_tensor("block_kv", block_kv, "G B 512", [q.dtype])
    _check_pool(checker, "pages", pages, page_size)
    checker.check_tensor("indices", indices, "G K", INDEX_DTYPES)
    checker.check_optional("lengths", lengths, "G", INDEX_DTYPES)
    checker.check_tensor("positions", positions, "G B", INDEX_DTYPES)
    checker.check_softmax(attn_sink, softmax_scale)
    checker.check_tensor("freqs", freqs, "positions 32 2", [torch.float32])
    checker.check_optional("kv_norm_weight", kv_norm_weight, "512", FLOAT_DTYPES)
    check_finite("eps", eps)
    checker.check_size("window_size", "W", window_size)
    if lengths is None:
        ArgumentChecker().check_size("indices", "W", max(checker["K"], 1))
    return allocate_contiguous_like(q)


@define_op(plan_paged_attention_fp8, reference.paged_window_attention_fp8)
def paged_window_attention_fp8(
    q: Tensor,
    block_kv: Tensor,
    pages: Tensor,
    page_size: int,
    indices: Tensor,
    lengths: Tensor | None,
    positions: Tensor,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor | None,
    softmax_scale: float,
    eps: float,
    groups: int,
    q_norm: bool = True,
    round_block: bool = True,
    window_size: int = 128,
) -> tuple[Tensor, Tensor]:
    """Compute `paged_window_attention`, quantized for an FP8 projection over `groups` of heads.

    Return e4m3 values [G, B, groups, C], where C = 512·H / groups, and an fp32 power-of-two scale
    per 128 values, [G, B, groups, C / 128]. With T = G·B, the memory layout of the values is
    [groups, T, C], and that of the scales is [groups, C / 128, T rounded up to a multiple of 4].
    """
    index_arguments = (indices, lengths, positions)
    weight_arguments = (attn_sink, freqs, kv_norm_weight)
    paged_window_attention.__wrapped__(  # type: ignore[attr-defined]
        q,
        block_kv,
        pages,
        page_size,
        *index_arguments,
        *weight_arguments,
        softmax_scale,
        eps,
        window_size=window_size,
    )
    num_requests, block_size, num_heads, head_dim = q.shape
    if groups < 1 or num_heads % groups:
        raise ArgumentValueError(
            f"groups: expected a divisor of the {num_heads} heads of q, got {groups}"
        )
    group_channels = num_heads // groups * head_dim
    padded_tokens = (num_requests * block_size + 3) // 4 * 4
    num_scales = group_channels // OUTPUT_GROUP_SIZE.value
    fp8_values = q.new_empty(
        (groups, num_requests, block_size, group_channels), dtype=torch.float8_e4m3fn
    )
    strides = block_size, 1, num_scales * padded_tokens, padded_tokens
    scales = attn_sink.new_empty_strided((num_requests, block_size, groups, num_scales), strides)
    return fp8_values.permute(1, 2, 0, 3), scales


@define_op(
    plan_write_pages,
    reference.write_pages,
    mutates=["pages"],
    token_params=["kv", "positions", "slots"],
)
def write_pages(
    kv: list[Tensor],
    norm_weight: list[Tensor],
    freqs: Tensor,
    positions: Tensor,
    slots: list[Tensor],
    pages: list[Tensor],
    page_size: int,
    eps: float,
    round_norm: bool = False,
) -> None:
    """Normalize, rotate, quantize and store `kv[s]` [T, 512] in `slots[s]` [T] of `pages[s]`.

    Each list has one entry per stage. A row whose slot is outside the pool, or whose position is
    outside `freqs`, is skipped. Slots must be unique. The bytes match SGLang's. With `round_norm`,
    which rounds to the dtype of `kv` after RMSNorm, they match vLLM's.
    """
    checker = ArgumentChecker()
    for name, items in dict(kv=kv, norm_weight=norm_weight, slots=slots, pages=pages).items():
        checker.check_size(name, "S", len(items))
    for name, tensors, shape, dtypes in [
        ("kv", kv, "T 512", FLOAT_DTYPES),
        ("norm_weight", norm_weight, "512", FLOAT_DTYPES),
        ("slots", slots, "T", INDEX_DTYPES),
    ]:
        for stage, tensor in enumerate(tensors):
            checker.check_tensor(
                f"{name}[{stage}]", tensor, shape, [tensors[0].dtype] if stage else dtypes
            )
    checker.check_tensor("freqs", freqs, "positions 32 2", [torch.float32])
    checker.check_tensor("positions", positions, "T", INDEX_DTYPES)
    for stage, pool in enumerate(pages):
        _check_pool(checker, f"pages[{stage}]", pool, page_size, mutated=True)
    check_finite("eps", eps)


def _check_pool(
    checker: ArgumentChecker, name: str, pages: Tensor, page_size: int, mutated: bool = False
) -> None:
    checker.check_size("page_size", "P", page_size)
    row_bytes, word_bytes = ROW_BYTES.value + SCALE_BYTES.value, SCALE_BYTES.value
    pool_checker = ArgumentChecker()  # N and bytes may differ between pools
    checker.check_device(name, pages)
    shape = f"N {page_size} {row_bytes}" if pages.dim() == 3 else "N bytes"
    pool_checker.check_tensor(name, pages, shape, [torch.uint8], mutated)
    min_page_bytes, page_bytes = page_size * row_bytes, math.prod(pages.shape[1:])
    # The upper bound rejects a pool with a larger page_size, whose scales are at other offsets.
    if not min_page_bytes <= page_bytes < min_page_bytes + ROW_BYTES.value:
        raise ArgumentValueError(
            f"{name}: expected {min_page_bytes} bytes in a page of {page_size} rows, and less than "
            f"{ROW_BYTES.value} of padding, got {page_bytes}"
        )
    is_page_contiguous = pages.stride(-1) == 1 and (
        pages.shape[1] == 1 or pages.stride(1) in (1, row_bytes)
    )
    if not is_page_contiguous or pages.stride(0) % word_bytes or pages.stride(0) < min_page_bytes:
        raise ArgumentValueError(
            f"{name}: expected contiguous pages, a multiple of {word_bytes} bytes apart and not "
            f"overlapping, got strides {pages.stride()}"
        )
