"""The ops around attention: each one's arguments, PyTorch baseline and minimum memory traffic.

Their state has two slots per request of the batch.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.case import CONFIG, DEVICE, D, R, S, W, get_rope_table, make_permutations, randn
from bench.results import Problem
from dspark import reference
from dspark.constants import DRAFT_BLOCK_ALIGNMENT
from dspark.testing import baseline

ROW_BYTES = 2 * D
TOKEN_BYTES = S * ROW_BYTES
NORM_ROPE = "cute_dsl_dspark_rmsnorm_rope"


def _make_integers(low: int, high: int, size: int) -> Tensor:
    return torch.randint(low, high, (size,), device=DEVICE)


def _make_slots(problem: Problem) -> Tensor:
    return make_permutations(2 * problem.batch)[: problem.batch]


def _make_counters(problem: Problem) -> list[Tensor]:
    """Append an empty scratch slot, which only the PyTorch baseline writes."""
    ctx_len, valid_len, initialized = (
        torch.nn.functional.pad(_make_integers(0, high, 2 * problem.batch), (0, 1))
        for high in (9999, W, 4)
    )
    return [ctx_len, valid_len, initialized.bool()]


def _make_windows(problem: Problem) -> Tensor:
    return randn(problem, 2 * problem.batch + 1, S, W, D)


def _make_window_arguments(problem: Problem) -> list[Any]:
    return [_make_integers(0, 9999, problem.batch), _make_integers(0, W + 1, problem.batch), W]


def _make_advance_arguments(problem: Problem) -> list[Any]:
    step_inputs = (
        _make_integers(1, problem.block + 2, problem.batch),
        _make_integers(0, 9999, problem.batch),
    )
    return [_make_slots(problem), *step_inputs, *_make_counters(problem), W]


def _make_fused_advance_arguments(problem: Problem) -> list[Any]:
    topk_out = _make_integers(0, 1, problem.batch * problem.block * (W + problem.block)).int()
    reset = _make_integers(0, 4, problem.batch) == 0
    return [
        *_make_advance_arguments(problem),
        None,
        reset,
        topk_out.view(problem.batch, problem.block, -1),
    ]


def _make_write_arguments(problem: Problem) -> list[Any]:
    kv, weight = randn(problem, problem.batch * problem.width, S, D), randn(problem, S, D)
    positions = _make_integers(0, 9999, problem.batch)[:, None] + torch.arange(
        problem.width, device=DEVICE
    )
    slots = _make_slots(problem).repeat_interleave(problem.width)
    return [
        kv,
        weight,
        get_rope_table(),
        slots,
        positions.flatten(),
        _make_windows(problem),
        CONFIG.eps,
    ]


def _make_verify_lens_arguments(problem: Problem) -> list[Any]:
    confidences = torch.rand(problem.batch, problem.block, device=DEVICE)
    return [confidences, torch.tensor(2 * problem.batch, device=DEVICE), _make_slots(problem)]


def _make_norm_arguments(problem: Problem, *shape: int) -> list[Any]:
    cos_sin = get_rope_table()[_make_integers(0, 9999, problem.batch * shape[0])]
    return [randn(problem, problem.batch, *shape, D), randn(problem, D), cos_sin]


def _make_head_norm_arguments(problem: Problem) -> list[Any]:
    q, _, cos_sin = _make_norm_arguments(problem, problem.block, problem.heads)
    return [q, None, cos_sin, problem.heads, R, CONFIG.eps, False, True, False]


def _make_cache_write_arguments(problem: Problem) -> list[Any]:
    destination = (
        _make_windows(problem)[:, 0],
        _make_slots(problem),
        _make_integers(0, 9999, problem.batch),
    )
    return [*_make_norm_arguments(problem, 1), *destination, CONFIG.eps]


def _make_backfill_arguments(problem: Problem) -> list[Any]:
    kv, weight, freqs, slots, positions, *rest = _make_write_arguments(problem)
    positions = positions.view(problem.batch, -1)
    indices = positions >= 0, positions, slots[:: problem.width].clone()
    return [kv.view(*positions.shape, -1), weight, freqs, *indices, *rest]


# TensorRT-LLM loops over slots and over stages. These do not, which is PyTorch's best case.
def _zero_slots(slots: Tensor, *state: Tensor) -> None:
    for tensor in state:
        tensor.index_fill_(0, slots, 0)


def _advance_slots_fused(*arguments: Any) -> tuple[Tensor, ...]:
    slots, _, _, *counters, window, _, reset, topk_out = arguments
    _zero_slots(slots.where(reset, len(counters[0]) - 1), *counters)
    old_lengths, start, valid = baseline.advance_slots(*arguments[:7])
    topk_out.copy_(baseline.topk_idxs(start, valid, window, topk_out.shape[1]))
    return old_lengths, start, valid


def _apply_norm_rope(x: Tensor, weight: Tensor, cos_sin: Tensor, eps: float) -> Tensor:
    return baseline.apply_rope(baseline.apply_rms_norm(x, weight, eps), cos_sin)


def _scatter_rows(*arguments: Any) -> None:
    kv, weight, freqs, slots, positions, windows, eps = arguments
    windows[slots, :, positions % W] = _apply_norm_rope(kv, weight, freqs[positions][:, None], eps)


def _apply_head_norm_rope(q: Tensor, _: None, cos_sin: Tensor, *options: Any) -> Tensor:
    return baseline.apply_rope(
        baseline.apply_head_norm(q, CONFIG.eps), cos_sin.view(*q.shape[:2], 1, -1, 2)
    )


def _make_padded_block(x: Tensor, weight: Tensor, cos_sin: Tensor, eps: float) -> Tensor:
    rows = _apply_norm_rope(x, weight, cos_sin.view(*x.shape[:2], -1, 2), eps)
    return torch.nn.functional.pad(rows, (0, 0, 0, -x.shape[1] % DRAFT_BLOCK_ALIGNMENT))


def _write_cache_rows(*arguments: Any) -> tuple[Tensor, Tensor]:
    x, weight, cos_sin, window, slots, positions, eps = arguments
    window[slots, positions % W] = _apply_norm_rope(x[:, 0], weight, cos_sin, eps)
    return slots.int(), positions.int()


def _backfill_windows(*arguments: Any) -> None:
    kv, weight, freqs, mask, positions, slots, windows, eps = arguments
    rows = _apply_norm_rope(kv.unflatten(2, (S, D)), weight, freqs[positions][:, :, None], eps)
    index = slots[:, None], slice(None), positions % W
    windows[index] = rows.where(mask[..., None, None], windows[index])


def _count_index_bytes(problem: Problem) -> int:
    return 4 * problem.block * (W + problem.block)


class SmallOpSpec(NamedTuple):
    name: str  # in `torch.ops.dspark`
    make_arguments: Callable[[Problem], list[Any]]
    baseline_function: Callable[..., Any]
    count_request_bytes: Callable[[Problem], tuple[int, int]]  # read and written
    heads: int = 0
    width: int = 0


OP_SPECS = {
    "reset_slots": SmallOpSpec(
        "reset_slots",
        lambda problem: [_make_slots(problem), *_make_counters(problem)],
        _zero_slots,
        lambda _: (8, 17),
    ),
    "reset_slots+windows": SmallOpSpec(
        "reset_slots",
        lambda problem: [_make_slots(problem), *_make_counters(problem), _make_windows(problem)],
        _zero_slots,
        lambda _: (0, W * TOKEN_BYTES),
    ),
    "window_mask": SmallOpSpec(
        "window_mask", _make_window_arguments, reference.window_mask, lambda _: (16, W)
    ),
    "topk_idxs": SmallOpSpec(
        "topk_idxs",
        lambda problem: [*_make_window_arguments(problem), problem.block],
        baseline.topk_idxs,
        lambda problem: (16, _count_index_bytes(problem)),
    ),
    "advance_slots": SmallOpSpec(
        "advance_slots", _make_advance_arguments, baseline.advance_slots, lambda _: (41, 41)
    ),
    "advance_slots+topk": SmallOpSpec(
        "advance_slots",
        _make_fused_advance_arguments,
        _advance_slots_fused,
        lambda problem: (42, _count_index_bytes(problem)),
    ),
    "write_windows": SmallOpSpec(
        "write_windows",
        _make_write_arguments,
        _scatter_rows,
        lambda problem: (problem.width * TOKEN_BYTES,) * 2,
        width=CONFIG.block_size + 1,
    ),
    "verify_lens": SmallOpSpec(
        "verify_lens",
        _make_verify_lens_arguments,
        reference.verify_lens,
        lambda problem: (4 * problem.block + 8, 4),
    ),
    "rmsnorm_rope": SmallOpSpec(
        NORM_ROPE,
        _make_head_norm_arguments,
        _apply_head_norm_rope,
        lambda problem: (problem.block * problem.heads * ROW_BYTES,) * 2,
        heads=CONFIG.n_heads,
    ),
    "draft_block": SmallOpSpec(
        f"{NORM_ROPE}_draft_block",
        lambda problem: [*_make_norm_arguments(problem, problem.block), CONFIG.eps],
        _make_padded_block,
        lambda problem: (problem.block * (ROW_BYTES + 4 * R), DRAFT_BLOCK_ALIGNMENT * ROW_BYTES),
    ),
    "cache_write": SmallOpSpec(
        f"{NORM_ROPE}_cache_write",
        _make_cache_write_arguments,
        _write_cache_rows,
        lambda _: (ROW_BYTES + 4 * R, ROW_BYTES),
    ),
    "backfill": SmallOpSpec(
        "cute_dsl_dspark_backfill",
        _make_backfill_arguments,
        _backfill_windows,
        lambda problem: (problem.width * TOKEN_BYTES,) * 2,
        width=CONFIG.block_size,
    ),
}
