"""DeepSeek's attention layer over a ring buffer, as TensorRT-LLM and TokenSpeed have it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from dspark import ops
from dspark.ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    ArgumentChecker,
    check_finite,
    engine_arguments,
)


@torch.no_grad()
def dspark_attention_forward_batched(
    x: Tensor,
    main_x: Tensor,
    start_pos: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    valid_len: Tensor | None = None,
    *,
    wq_a: Tensor,
    q_norm_w: Tensor,
    wq_b: Tensor,
    wkv: Tensor,
    kv_norm_w: Tensor,
    wo_a: Tensor,
    wo_b: Tensor,
    attn_sink: Tensor,
    n_heads: int,
    head_dim: int,
    rope_head_dim: int,
    n_groups: int,
    o_lora_rank: int,
    window_size: int,
    eps: float,
    softmax_scale: float,
    freqs_cis: Tensor,
    persist: bool = False,
    q_b_norm_enabled: bool = True,
    round_input: Callable[[Tensor], Tensor] = lambda x: x,
    kv_rounding: str | None = None,
) -> Tensor:
    """Run one stage's attention layer, from `x` [G, B, hidden] to the same shape.

    The key of `main_x` [G, 1, hidden] goes to position `start_pos` of the window `kv_cache[slots]`,
    on a copy unless `persist`. Around its six GEMMs the layer takes three launches. For an
    engine that simulates FP8, `round_input` is applied to the input of each GEMM but `wo_a`'s.
    """
    # All checks come first: the window is written before the attention and the last GEMMs.
    checker = ArgumentChecker()
    with engine_arguments():
        checker.check_size("n_heads", "H", n_heads)
        checker.check_size("head_dim", "D", head_dim)
        checker.check_size("window_size", "W", window_size)
        checker.check_size("rope_head_dim", "R/2", rope_head_dim // 2)
        checker.check_size("n_groups * o_lora_rank", "o_rank", n_groups * o_lora_rank)
        checker.check_tensor("x", x, "G B hidden", FLOAT_DTYPES)
        checker.check_tensor("main_x", main_x, "G 1 hidden", [x.dtype])
        checker.check_tensor("kv_cache", kv_cache, "N W D", [x.dtype])
        checker.check_tensor("start_pos", start_pos, "G", INDEX_DTYPES)
        checker.check_tensor("slots", slots, "G", INDEX_DTYPES)
        checker.check_optional("valid_len", valid_len, "G", INDEX_DTYPES)
        checker.check_tensor("attn_sink", attn_sink, "H", [*FLOAT_DTYPES, torch.float64])
        checker.check_tensor("freqs_cis", freqs_cis, "positions R/2", [torch.complex64])
        checker.check_tensor("wo_a", wo_a, "o_rank group_width", [x.dtype])
        checker.check_tensor("wo_b", wo_b, "out o_rank", [x.dtype])
        checker.check_size("wo_a and n_groups", "H*D", n_groups * checker["group_width"])
        checker.check_size("n_heads and head_dim", "H*D", n_heads * head_dim)
        checker.check_tensor("wq_a", wq_a, "q_rank hidden", [x.dtype])
        checker.check_tensor("q_norm_w", q_norm_w, "q_rank", FLOAT_DTYPES)
        checker.check_tensor("wq_b", wq_b, "H*D q_rank", [x.dtype])
        checker.check_tensor("wkv", wkv, "D hidden", [x.dtype])
        checker.check_tensor("kv_norm_w", kv_norm_w, "D", FLOAT_DTYPES)
        check_finite("softmax_scale", softmax_scale)

    num_requests, block_size, _ = x.shape
    num_tokens, freqs = num_requests * block_size, torch.view_as_real(freqs_cis)
    x, main_x = round_input(x), round_input(main_x)
    empty_freqs = freqs.as_strided((num_tokens, 0, 2), (0, 2, 1))
    q_lora = ops.cute_dsl_dspark_rmsnorm_rope(
        linear(x, wq_a), q_norm_w, empty_freqs, 1, 0, eps, True, True, False
    )
    q = linear(round_input(q_lora), wq_b).view(num_requests, block_size, n_heads, head_dim)
    block_kv, context_kv = linear(x, wkv), linear(main_x, wkv)
    window = kv_cache if persist else kv_cache.clone()
    ops.write_windows(
        context_kv, kv_norm_w[None], freqs, slots, start_pos, window[:, None], eps, kv_rounding
    )
    attn_out = ops.window_attention(
        q, block_kv, window, slots, start_pos, valid_len, attn_sink.float(), freqs, kv_norm_w,
        softmax_scale, eps, q_b_norm_enabled, kv_rounding,
    )  # fmt: skip
    # The grouped GEMM reads and writes token-major memory through its strides, with no copy.
    o_lora = x.new_empty(num_tokens, n_groups, o_lora_rank)
    torch.bmm(
        attn_out.view(num_tokens, n_groups, checker["group_width"]).transpose(0, 1),
        wo_a.view(n_groups, o_lora_rank, -1).mT,
        out=o_lora.transpose(0, 1),
    )
    return linear(round_input(o_lora.view(num_requests, block_size, n_groups * o_lora_rank)), wo_b)


def project_stages(main_x: Tensor, stages: Sequence[Any]) -> tuple[Tensor, Tensor]:
    """Return the raw keys [T, S, D] of `main_x` [T, hidden], and the stages' norm weights [S, D].

    Nothing is kept between calls, since the engines replace these weights when they reload.
    """
    layers, checker = [stage._dspark_attn for stage in stages], ArgumentChecker()
    with engine_arguments():
        for weights in layers:
            checker.check_tensor("wkv", weights["wkv"], "D hidden", [main_x.dtype])
            checker.check_tensor("kv_norm_w", weights["kv_norm_w"], "D", FLOAT_DTYPES)
    kv = main_x.new_empty(len(main_x), len(layers), checker["D"])
    for weights, rows in zip(layers, kv.unbind(1), strict=True):
        torch.mm(main_x, weights["wkv"].T, out=rows)
    return kv, torch.stack([weights["kv_norm_w"] for weights in layers])
