"""The attention functions of TensorRT-LLM's `modeling_dspark`, with its signatures."""

import torch
from torch import Tensor

from dspark import ops
from dspark.kernels.runtime.errors import ArgumentValueError
from dspark.patching.layer import dspark_attention_forward_batched


class PositionError(ArgumentValueError, AssertionError):
    """An invalid position, which upstream reports with `assert`."""


def get_dspark_topk_idxs(
    window_size: int, bsz: int, block_size: int, start_pos: int, device: torch.device | str = "cpu"
) -> Tensor:
    """Return int32 [bsz, B, min(W, start_pos + 1) + B]: filled columns, then block rows."""
    _require_generation(start_pos)
    indices = torch.arange(window_size + block_size, dtype=torch.int32, device=device)
    num_filled = min(window_size, start_pos + 1)
    return torch.cat([indices[:num_filled], indices[window_size:]]).repeat(bsz, block_size, 1)


def get_dspark_topk_idxs_batched(
    window_size: int, block_size: int, start_pos: Tensor, valid_len: Tensor | None = None
) -> Tensor:
    """Return int32 [G, B, W + B]: each visible column or -1, then the block's rows."""
    return ops.topk_idxs(start_pos, valid_len, window_size, block_size)


def dspark_sparse_attn(
    q: Tensor, kv: Tensor, attn_sink: Tensor, topk_idxs: Tensor, softmax_scale: float
) -> Tensor:
    """Attend from `q` [b, m, h, d] to the rows of `kv` [b, n, d] that `topk_idxs` names."""
    return ops.sparse_attn(q, kv, attn_sink.float(), topk_idxs, softmax_scale)


def dspark_attention_forward(
    x: Tensor,
    main_x: Tensor,
    start_pos: int,
    kv_cache: Tensor,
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
) -> Tensor:
    """Run `dspark_attention_forward_batched` at one position, with `kv_cache[b]` for request b."""
    _require_generation(start_pos)
    if start_pos + x.shape[1] >= len(freqs_cis):
        raise PositionError(
            f"freqs_cis: expected more than {start_pos + x.shape[1]} rows for a block at "
            f"start_pos {start_pos}, got {len(freqs_cis)}"
        )
    if len(kv_cache) != len(x):
        raise ArgumentValueError(
            f"kv_cache: expected {len(x)} windows as in x, got {len(kv_cache)}"
        )
    slots = torch.arange(len(x), device=x.device)
    positions = torch.full_like(slots, start_pos)
    return dspark_attention_forward_batched(
        x, main_x, positions, kv_cache, slots, wq_a=wq_a, q_norm_w=q_norm_w, wq_b=wq_b, wkv=wkv,
        kv_norm_w=kv_norm_w, wo_a=wo_a, wo_b=wo_b, attn_sink=attn_sink, n_heads=n_heads,
        head_dim=head_dim, rope_head_dim=rope_head_dim, n_groups=n_groups, o_lora_rank=o_lora_rank,
        window_size=window_size, eps=eps, softmax_scale=softmax_scale, freqs_cis=freqs_cis,
        persist=persist, q_b_norm_enabled=q_b_norm_enabled,
    )  # fmt: skip


def _require_generation(start_pos: int) -> None:
    if start_pos <= 0:
        raise PositionError(f"start_pos: expected a position after the prompt, got {start_pos}")
