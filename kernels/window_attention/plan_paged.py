"""The launch plans of window attention over FP8 pages."""

from typing import Any

import torch
from torch import Tensor

from dspark.kernels.common.page_layout import make_pool_arg
from dspark.kernels.common.tiling import get_mma_dim
from dspark.kernels.runtime.launch import Plan, make_aligned_arg, make_tensor_arg
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.window_attention.kv_cache import Fp8PagedCache, UnrotatedBlock
from dspark.kernels.window_attention.output import DenseOutput, Fp8Output, OutputArgs
from dspark.kernels.window_attention.plan import plan_attention


def plan_paged_attention(target: TargetInfo, *arguments: Any) -> Plan:
    *common_arguments, inverse_rope, window_size, out = arguments
    output = DenseOutput(make_aligned_arg(out), inverse_rope)
    return _plan_fp8_cache_attention(target, output, window_size, *common_arguments)


def plan_paged_attention_fp8(target: TargetInfo, q: Tensor, *arguments: Any) -> Plan:
    *common_arguments, window_size, fp8_values, scales = arguments
    num_groups = common_arguments.pop(-3)
    out = make_aligned_arg(fp8_values.view(torch.uint8))
    output = Fp8Output(out, make_tensor_arg(scales), q.shape[2] // num_groups, target.has_fp8)
    return _plan_fp8_cache_attention(target, output, window_size, q, *common_arguments)


def _plan_fp8_cache_attention(
    target: TargetInfo,
    output: OutputArgs,
    window_size: int,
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
    q_norm: bool,
    round_block: bool,
) -> Plan:
    num_indices = indices.shape[1]
    index_args = make_tensor_arg(indices), None if lengths is None else make_tensor_arg(lengths)
    if lengths is None:
        # W only sizes the key tile here. Rounding it up avoids a compile for each `num_indices`.
        window_size = get_mma_dim(max(window_size, num_indices))
    cache = Fp8PagedCache(
        make_pool_arg(pages),
        *index_args,
        len(pages) * page_size,
        num_indices,
        page_size,
        window_size,
        target.has_fp8,
    )
    norm_weight = None if kv_norm_weight is None else make_aligned_arg(kv_norm_weight)
    tensor_args = (
        make_aligned_arg(q),
        make_aligned_arg(block_kv),
        make_tensor_arg(freqs),
        make_tensor_arg(positions),
        norm_weight,
    )
    block = UnrotatedBlock(*tensor_args, len(freqs), eps, q_norm, "pages" if round_block else None)
    return plan_attention(target, cache, block, attn_sink, softmax_scale, output)
