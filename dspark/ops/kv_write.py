"""The RMSNorm and RoPE ops. Those named `cute_dsl_*` have TensorRT-LLM's schemas.

Each computes in fp32 and rounds once.
"""

import math

import torch
from torch import Tensor

from dspark.constants import DRAFT_BLOCK_ALIGNMENT
from dspark.kernels.kv_write.backfill import plan_backfill
from dspark.kernels.kv_write.norm_rope_rows import (
    plan_cache_write,
    plan_draft_block,
    plan_rmsnorm_rope,
)
from dspark.kernels.kv_write.windows import plan_write_windows
from dspark.kernels.runtime.errors import ArgumentValueError, UnsupportedValueError
from dspark.ops.checks import (
    FLOAT_DTYPES,
    INDEX_DTYPES,
    ArgumentChecker,
    allocate_contiguous_like,
    check_finite,
    check_rounding,
)
from dspark.ops.registry import define_op
from dspark.reference import kv_write as reference

MAX_CHANNELS = 8192  # a program holds a whole row in registers


@define_op(
    plan_write_windows,
    reference.write_windows,
    mutates=["kv_windows"],
    token_params=["kv", "slots", "frames"],
)
def write_windows(
    kv: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    slots: Tensor,
    frames: Tensor,
    kv_windows: Tensor,
    eps: float,
    kv_rounding: str | None = None,
) -> None:
    """Apply RMSNorm and RoPE to `kv` [T, S, D], and store it in `kv_windows` [N, S, W, D].

    Row t is stored in column `frames[t] mod W` of slot `slots[t]`, unless either is out of range.
    Two rows must not have the same slot and column. `kv_rounding`, "v4" or "v41", rounds the rows
    through FP8 as that model's reference code does.
    """
    checker = ArgumentChecker()
    checker.check_kv_windows(norm_weight, freqs, kv_windows)
    checker.check_tensor("kv", kv, "T S D", [kv_windows.dtype])
    checker.check_tensor("slots", slots, "T", INDEX_DTYPES)
    checker.check_tensor("frames", frames, "T", INDEX_DTYPES)
    check_rounding(kv_rounding)
    check_finite("eps", eps)


@define_op(
    plan_backfill,
    reference.cute_dsl_dspark_backfill,
    mutates=["windows"],
    token_params=["kv", "mask", "positions", "slots"],
)
def cute_dsl_dspark_backfill(
    kv: Tensor,
    weight: Tensor,
    freqs: Tensor,
    mask: Tensor,
    positions: Tensor,
    slots: Tensor,
    windows: Tensor,
    eps: float,
) -> None:
    """Apply `write_windows` to the tokens of `kv` [G, m, S*D] that `mask` [G, m] selects.

    `positions` [G, m] are the tokens' RoPE positions, and `slots` [G] has one slot per batch row.
    """
    checker = ArgumentChecker()
    checker.check_kv_windows(weight, freqs, windows, names=("weight", "windows"))
    checker.check_size("windows", "S*D", checker["S"] * checker["D"])
    checker.check_tensor("kv", kv, "requests m S*D", [windows.dtype])
    checker.check_tensor("mask", mask, "requests m", [torch.bool])
    checker.check_tensor("positions", positions, "requests m", INDEX_DTYPES)
    checker.check_tensor("slots", slots, "requests", INDEX_DTYPES)
    check_finite("eps", eps)


@define_op(plan_rmsnorm_rope, reference.cute_dsl_dspark_rmsnorm_rope)
def cute_dsl_dspark_rmsnorm_rope(
    x: Tensor,
    weight: Tensor | None,
    freqs: Tensor,
    num_heads: int,
    rope_dim: int,
    eps: float,
    apply_weight: bool,
    apply_rmsnorm: bool,
    inverse_rope: bool,
    norm_dim: int | None = None,
) -> Tensor:
    """Normalize and scale the first `norm_dim` channels of a row, and rotate the last `rope_dim`.

    `x` has 2 to 4 axes, and its row r uses the cos/sin values `freqs[r // num_heads]`.
    """
    if not 2 <= x.dim() <= 4 or not 1 <= x.shape[-1] <= MAX_CHANNELS:
        raise UnsupportedValueError(
            f"x: expected 2 to 4 axes and rows of 1 to {MAX_CHANNELS} channels, got {list(x.shape)}"
        )
    checker = ArgumentChecker()
    checker.check_tensor(
        "x", x, " ".join(["outer", "middle", "inner", "d"][-x.dim() :]), FLOAT_DTYPES
    )
    num_rows, dim = math.prod(x.shape[:-1]), checker["d"]
    if not 0 <= rope_dim <= dim or rope_dim % 2 or (rope_dim and dim % 2):
        raise ArgumentValueError(
            f"rope_dim: expected an even value from 0 to d = {dim}, and 0 if d is odd, "
            f"got {rope_dim}"
        )
    if norm_dim not in (None, dim, dim - rope_dim) or norm_dim == 0:
        raise ArgumentValueError(
            f"norm_dim: expected a positive value of d = {dim} or d - rope_dim = {dim - rope_dim}, "
            f"got {norm_dim}"
        )
    if num_heads < 1 or num_rows % num_heads:
        raise ArgumentValueError(
            f"num_heads: expected a divisor of the {num_rows} rows of x, got {num_heads}"
        )
    if apply_weight:
        if weight is None:
            raise ArgumentValueError(
                "weight: expected a tensor since apply_weight is set, got None"
            )
        checker.check_size("x", "norm_dim", norm_dim or dim)
        checker.check_tensor("weight", weight, "norm_dim", FLOAT_DTYPES)
    checker.check_size("x", "rows/num_heads", num_rows // num_heads)
    checker.check_tensor("freqs", freqs, "rows/num_heads pairs 2", [torch.float32])
    if 2 * checker["pairs"] < rope_dim:
        raise ArgumentValueError(
            f"freqs: expected at least {rope_dim // 2} pairs, got {checker['pairs']}"
        )
    if rope_dim and num_rows and not freqs[0].is_contiguous():
        raise ArgumentValueError(f"freqs: expected contiguous rows, got strides {freqs.stride()}")
    check_finite("eps", eps)
    return allocate_contiguous_like(x)


@define_op(plan_draft_block, reference.cute_dsl_dspark_rmsnorm_rope_draft_block)
def cute_dsl_dspark_rmsnorm_rope_draft_block(
    x: Tensor, weight: Tensor, freqs: Tensor, eps: float
) -> Tensor:
    """Return RMSNorm and RoPE of `x` [G, B, D], with B zero-padded to a multiple of 8.

    `freqs` [G*B, R/2, 2] has each row's cos/sin values.
    """
    _check_norm_rope_arguments(x, weight, freqs, eps)
    num_requests, block_size, dim = x.shape
    return x.new_empty((num_requests, block_size + -block_size % DRAFT_BLOCK_ALIGNMENT, dim))


@define_op(
    plan_cache_write, reference.cute_dsl_dspark_rmsnorm_rope_cache_write, mutates=["kv_cache"]
)
def cute_dsl_dspark_rmsnorm_rope_cache_write(
    x: Tensor,
    weight: Tensor,
    freqs: Tensor,
    kv_cache: Tensor,
    slots: Tensor,
    start_pos: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Store RMSNorm and RoPE of `x` [G, 1, D] in `kv_cache[slots, start_pos mod W]`.

    Returns `slots` and `start_pos` as int32. A row with an out-of-range slot or a negative position
    writes nothing.
    """
    _check_norm_rope_arguments(x, weight, freqs, eps)
    checker = ArgumentChecker()
    checker.check_tensor("x", x, "G 1 D", FLOAT_DTYPES)
    checker.check_tensor("kv_cache", kv_cache, "N W D", [x.dtype], mutated=True)
    checker.check_tensor("slots", slots, "G", INDEX_DTYPES)
    checker.check_tensor("start_pos", start_pos, "G", INDEX_DTYPES)
    slots_i32 = slots.new_empty(slots.shape, dtype=torch.int32)
    return slots_i32, allocate_contiguous_like(slots_i32)


def _check_norm_rope_arguments(x: Tensor, weight: Tensor, freqs: Tensor, eps: float) -> None:
    checker = ArgumentChecker()
    checker.check_tensor("x", x, "G B D", FLOAT_DTYPES)
    checker.check_tensor("weight", weight, "D", FLOAT_DTYPES)
    checker.check_size("x", "G*B", checker["G"] * checker["B"])
    checker.check_cos_sin("freqs", freqs, "G*B")
    check_finite("eps", eps)
