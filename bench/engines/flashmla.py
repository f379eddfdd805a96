"""FlashMLA's sparse kernel, and the chain of three launches that computes window attention."""

import importlib.util
from pathlib import Path

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.case import CONFIG, D, R
from dspark.kernels.common.norm_rope import apply_rope, compute_inverse_rms, sum_squares
from dspark.kernels.runtime.interpreter import round_to

INDEX_ALIGNMENT = 128  # FlashMLA needs a multiple of this many indices per query
QUERY_BLOCK_M, OUTPUT_BLOCK_M = 4, 8  # heads per program; both divide every head count


def find_installed_library() -> Path | None:
    """Find vLLM's build of FlashMLA, without importing vLLM."""
    spec = importlib.util.find_spec("vllm")
    return (
        next(Path(spec.origin).parent.glob("_flashmla_C*.so"), None)
        if spec and spec.origin
        else None
    )


def make_pool_indices(indices: Tensor, num_keys: int) -> tuple[Tensor, Tensor]:
    """Return FlashMLA's padded indices and lengths for unmasked `indices` [num_sets, G, M, k].

    They address the keys [G, num_keys, D] of a set as one pool.
    """
    num_sets, num_requests, num_queries, width = indices.shape
    first_key = num_keys * torch.arange(num_requests, device=indices.device)[:, None, None]
    padded = torch.nn.functional.pad(
        (indices + first_key).int(), (0, -width % INDEX_ALIGNMENT), value=-1
    )
    lengths = padded.new_full((num_requests * num_queries,), width)
    return padded.view(num_sets, num_requests * num_queries, 1, -1), lengths


def run_sparse_attention(
    q: Tensor, keys: Tensor, indices: Tensor, lengths: Tensor, sink: Tensor
) -> Tensor:
    out = torch.ops._flashmla_C.sparse_prefill_fwd(
        q.flatten(0, 1), keys.view(-1, 1, D), indices, CONFIG.softmax_scale, D, sink, lengths, None
    )[0]
    return out.view(q.shape)


@triton.jit
def _rope_kernel(
    x: tl.tensor,
    cos_sin: tl.tensor,
    eps: tl.tensor,
    H: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    BLOCK_M: tl.constexpr,
    IS_QUERY: tl.constexpr,
) -> None:
    """Apply, in place, the norm and RoPE to query heads, or the inverse RoPE to output heads."""
    row = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M))[:, None]
    row_pointers, offs_r = x + row.to(tl.int64) * D, tl.arange(0, R)[None, :]
    rope_values = tl.load(row_pointers + D - R + offs_r).to(tl.float32)
    rope_values = apply_rope(
        rope_values, tl.load(cos_sin + row // H * R + offs_r), INVERSE=not IS_QUERY
    )
    if IS_QUERY:
        offs_d = tl.arange(0, D)[None, :]
        values = tl.load(row_pointers + offs_d).to(tl.float32)
        inverse_rms = compute_inverse_rms(sum_squares(values), eps, D)[:, None]
        tl.store(
            row_pointers + offs_d,
            round_to(values * inverse_rms, x.dtype.element_ty),
            offs_d < D - R,
        )
        rope_values *= inverse_rms
    tl.store(row_pointers + D - R + offs_r, round_to(rope_values, x.dtype.element_ty))


def _apply_rope_(x: Tensor, cos_sin: Tensor, is_query: bool) -> Tensor:
    block_m = QUERY_BLOCK_M if is_query else OUTPUT_BLOCK_M
    grid = (x.numel() // D // block_m,)
    _rope_kernel[grid](x, cos_sin, CONFIG.eps, x.shape[2], D, R, BLOCK_M=block_m, IS_QUERY=is_query)
    return x


def run_chain(
    q: Tensor, cos_sin: Tensor, keys: Tensor, indices: Tensor, lengths: Tensor, sink: Tensor
) -> Tensor:
    """Attend, overwriting `q`. `cos_sin` is the block's, and `keys` has its rotated rows."""
    out = run_sparse_attention(
        _apply_rope_(q, cos_sin, is_query=True), keys, indices, lengths, sink
    )
    return _apply_rope_(out, cos_sin, is_query=False)
