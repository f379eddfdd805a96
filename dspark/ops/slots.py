"""The ops that update the slots' counters, and derive masks and indices from them."""

import torch
from torch import Tensor

from dspark.kernels.runtime.errors import ArgumentValueError
from dspark.kernels.slots.advance_slots import plan_advance_slots
from dspark.kernels.slots.reset_slots import plan_reset_slots
from dspark.kernels.slots.topk_idxs import plan_topk_idxs
from dspark.kernels.slots.window_mask import plan_window_mask
from dspark.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, ArgumentChecker, check_finite
from dspark.ops.registry import define_op
from dspark.reference import slots as reference

_COUNTER_NAMES = ("ctx_len", "valid_len", "initialized")


@define_op(plan_reset_slots, reference.reset_slots, mutates=(*_COUNTER_NAMES, "kv_windows"))
def reset_slots(
    slots: Tensor,
    ctx_len: Tensor,
    valid_len: Tensor,
    initialized: Tensor,
    kv_windows: Tensor | None = None,
) -> None:
    """Zero the counters [N] of `slots`, and their windows [N, S, W, D] when given.

    `slots` has any length and may hold duplicates. An entry outside 0..N-1 clears nothing.
    """
    checker = ArgumentChecker()
    checker.check_tensor("slots", slots, "count", INDEX_DTYPES)
    _check_counters(checker, ctx_len, valid_len, initialized)
    checker.check_optional("kv_windows", kv_windows, "N S W D", FLOAT_DTYPES, mutated=True)


@define_op(plan_advance_slots, reference.advance_slots, mutates=(*_COUNTER_NAMES, "topk_out"))
def advance_slots(
    slots: Tensor,
    num_accepted: Tensor,
    input_positions: Tensor,
    ctx_len: Tensor,
    valid_len: Tensor,
    initialized: Tensor,
    window_size: int,
    position_cap: int | None = None,
    reset: Tensor | None = None,
    topk_out: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Advance each of `slots` [G] by `num_accepted`. Returns (old_pos, start_pos, valid).

    A slot that is not initialized, or is flagged in `reset`, starts at its input position. The
    results are int64 [G], and zero for a slot outside 0..N-1. Both positions are clamped to
    `position_cap`. `topk_out` [G, B, W+B] receives `topk_idxs(start_pos, valid, W, B)`.

    Every row reads the state from before the call. If rows share a slot, it is unspecified whose
    values the slot keeps.
    """
    checker = ArgumentChecker()
    checker.check_tensor("slots", slots, "G", INDEX_DTYPES)
    checker.check_tensor("num_accepted", num_accepted, "G", INDEX_DTYPES)
    checker.check_tensor("input_positions", input_positions, "G", INDEX_DTYPES)
    _check_counters(checker, ctx_len, valid_len, initialized)
    checker.check_size("window_size", "W", window_size)
    if position_cap is not None:
        check_finite("position_cap", position_cap)
    checker.check_optional("reset", reset, "G", [torch.bool])
    if topk_out is not None:
        checker.check_tensor("topk_out", topk_out, "G B W+B", INDEX_DTYPES, mutated=True)
        if checker["W+B"] != window_size + checker["B"]:
            raise ArgumentValueError(
                f"topk_out: expected W+B = {window_size + checker['B']} indices in a row, "
                f"got {checker['W+B']}"
            )
    old_pos, start_pos, valid = (slots.new_empty(slots.shape, dtype=torch.int64) for _ in range(3))
    return old_pos, start_pos, valid


@define_op(plan_window_mask, reference.window_mask)
def window_mask(start_pos: Tensor, valid_len: Tensor, window_size: int) -> Tensor:
    """Return bool [G, W]: the columns of the `valid_len` RoPE positions ending at `start_pos`."""
    checker = _check_window_extent(start_pos, valid_len, window_size)
    return start_pos.new_empty((checker["G"], window_size), dtype=torch.bool)


@define_op(plan_topk_idxs, reference.topk_idxs)
def topk_idxs(
    start_pos: Tensor, valid_len: Tensor | None, window_size: int, block_size: int
) -> Tensor:
    """Return int32 [G, B, W+B]: each visible column or -1, then W..W+B-1 for the block's rows.

    `window_mask` defines the visible columns. Without `valid_len`, they are 0..`start_pos`.
    """
    checker = _check_window_extent(start_pos, valid_len, window_size)
    checker.check_size("block_size", "B", block_size)
    shape = checker["G"], block_size, window_size + block_size
    return start_pos.new_empty(shape, dtype=torch.int32)


def _check_counters(
    checker: ArgumentChecker, ctx_len: Tensor, valid_len: Tensor, initialized: Tensor
) -> None:
    checker.check_tensor("ctx_len", ctx_len, "N", INDEX_DTYPES, mutated=True)
    checker.check_tensor("valid_len", valid_len, "N", INDEX_DTYPES, mutated=True)
    checker.check_tensor("initialized", initialized, "N", [torch.bool], mutated=True)


def _check_window_extent(
    start_pos: Tensor, valid_len: Tensor | None, window_size: int
) -> ArgumentChecker:
    checker = ArgumentChecker()
    checker.check_tensor("start_pos", start_pos, "G", INDEX_DTYPES)
    checker.check_optional("valid_len", valid_len, "G", INDEX_DTYPES)
    checker.check_size("window_size", "W", window_size)
    return checker
