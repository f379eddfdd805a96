"""The private ops of `dspark.Worker`. `dspark.kernels.common.slot_state` describes their state.

Error messages name the worker's own arguments. `slot_handles` has one slot handle per batch row.
"""

import torch
from torch import Tensor

from dspark.kernels.kv_write.commit import plan_commit
from dspark.kernels.kv_write.prefill import plan_prefill
from dspark.kernels.runtime.errors import ArgumentValueError
from dspark.kernels.window_attention.plan_worker import plan_worker_attention
from dspark.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, ArgumentChecker, allocate_contiguous_like
from dspark.ops.registry import define_op
from dspark.reference import worker as reference

_INT64 = [torch.int64]
_COMMIT_MUTATES = ["report", "counters", "kv_windows"]


@define_op(
    plan_prefill,
    reference.prefill,
    mutates=_COMMIT_MUTATES[1:],
    token_params=["kv"],
    name="_prefill",
)
def prefill(
    kv: Tensor,
    chunks: Tensor,
    counters: Tensor,
    kv_windows: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    eps: float,
    kv_rounding: str | None,
) -> None:
    """Append each chunk's last W tokens to the valid rows that directly precede the chunk.

    A row of `chunks` is (slot handle, first position, length, exclusive end offset in `kv`).
    """
    checker = _check_state(counters, kv_windows, norm_weight, freqs)
    checker.check_tensor("kv", kv, "T S D", [kv_windows.dtype])
    checker.check_tensor("chunks", chunks, "G 4", _INT64)


@define_op(
    plan_commit,
    reference.commit,
    mutates=_COMMIT_MUTATES,
    token_params=["kv"],
    name="_commit.packed",
)
@define_op(plan_commit, reference.commit, mutates=_COMMIT_MUTATES, name="_commit")
def commit(
    kv: Tensor,
    offsets: Tensor | None,
    num_accepted: Tensor,
    input_positions: Tensor,
    report: Tensor,
    slot_handles: Tensor,
    counters: Tensor,
    kv_windows: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    eps: float,
    kv_rounding: str | None,
    block_size: int,
    max_position: int,
) -> None:
    """Append each batch row's accepted tokens to the valid rows that directly precede them.

    `kv` is [rows, at most B+1, S, D], or for `_commit.packed` [T, S, D] with `offsets` [rows + 1].
    Each row of `report` receives (fault, position minus the previous ctx_len). A row with a fault
    stores nothing, and its attention output is NaN until its next commit or prefill.
    """
    checker = _check_state(counters, kv_windows, norm_weight, freqs)
    _check_batch(checker, slot_handles)
    checker.check_tensor("report", report, "rows 2", _INT64, mutated=True)
    if offsets is None:
        checker.check_tensor("kv", kv, "rows tokens S D", [kv_windows.dtype])
        if not 1 <= checker["tokens"] <= block_size + 1:
            raise ArgumentValueError(
                f"kv: expected 1 to B+1 = {block_size + 1} tokens in a row, got {checker['tokens']}"
            )
    else:
        checker.check_tensor("kv", kv, "T S D", [kv_windows.dtype])
        checker.check_size("the prepared batch", "rows+1", checker["rows"] + 1)
        checker.check_tensor("offsets", offsets, "rows+1", INDEX_DTYPES)
    checker.check_tensor("num_accepted", num_accepted, "rows", INDEX_DTYPES)
    checker.check_tensor("input_positions", input_positions, "rows", INDEX_DTYPES)


@define_op(plan_worker_attention, reference.attend, name="_attend")
def attend(
    q: Tensor,
    block_kv: Tensor,
    stage: int,
    attn_sink: Tensor,
    softmax_scale: float,
    q_norm: bool,
    slot_handles: Tensor,
    counters: Tensor,
    kv_windows: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    eps: float,
    kv_rounding: str | None,
    block_size: int,
) -> Tensor:
    """Run `window_attention` for one stage, with each row's window extent read from `counters`.

    A padding row returns zeros. A slot handle without counters has no position, and returns NaN.
    """
    checker = _check_state(counters, kv_windows, norm_weight, freqs)
    _check_batch(checker, slot_handles)
    checker.check_tensor("attn_sink", attn_sink, "S H", FLOAT_DTYPES)
    if not 0 <= stage < checker["S"]:
        raise ArgumentValueError(f"stage: expected 0 to {checker['S'] - 1}, got {stage}")
    checker.check_tensor("q", q, "rows B H D", [kv_windows.dtype])
    checker.check_tensor("block_kv", block_kv, "rows B D", [q.dtype])
    if checker["B"] > block_size:
        raise ArgumentValueError(
            f"q: expected B from 1 to block_size = {block_size}, got {checker['B']}"
        )
    return allocate_contiguous_like(q)


def _check_state(
    counters: Tensor, kv_windows: Tensor, norm_weight: Tensor, freqs: Tensor
) -> ArgumentChecker:
    checker = ArgumentChecker()
    checker.check_kv_windows(norm_weight, freqs, kv_windows)
    checker.check_tensor("counters", counters, "N S 4", _INT64, mutated=True)
    return checker


def _check_batch(checker: ArgumentChecker, slot_handles: Tensor) -> None:
    checker.check_size("the prepared batch", "rows", slot_handles.numel())
    checker.check_tensor("slot_handles", slot_handles, "rows", _INT64)
