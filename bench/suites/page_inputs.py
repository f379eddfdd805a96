"""Input sets of the ops on FP8 pages, in the engines' layout."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.case import (
    CONFIG,
    DEVICE,
    MAX_GRAPH_CALLS,
    D,
    S,
    W,
    count_input_sets,
    get_checked_rows,
    get_rope_table,
    make_permutations,
    randn,
)
from bench.results import Problem
from dspark import reference
from dspark.testing import compute_relative_error

INDICES_PER_QUERY = 192
ROW_BYTES = 584


class StageInputs(NamedTuple):
    """One stage of one step. Every tensor has a row for each token."""

    q: Tensor
    block_kv: Tensor  # already normalized, with a weight of 1, so that both engines can use it
    indices: Tensor
    positions: Tensor
    block_slots: Tensor
    context: Tensor  # raw rows of the B + 1 tokens before the block, which the step stores
    context_positions: Tensor
    context_slots: Tensor


def count_memory_traffic(problem: Problem) -> tuple[int, int]:
    """Return the minimum bytes that one stage's attention reads and writes."""
    query_bytes = 2 * D * problem.block * problem.heads
    return problem.batch * (
        query_bytes + W * ROW_BYTES + 2 * D * problem.block
    ), problem.batch * query_bytes


class PageInputs:
    """One pool, in which each request of each set owns shuffled pages."""

    def __init__(self, problem: Problem, max_sets: int = MAX_GRAPH_CALLS) -> None:
        self.problem, self.page_size, block = problem, problem.width, problem.block
        num_sets = count_input_sets(sum(count_memory_traffic(problem)), max_sets)
        batch_shape = num_sets // S * S, problem.batch
        page_tables = make_permutations(
            batch_shape[0] * batch_shape[1] * ((W + block) // self.page_size + 2)
        )
        page_bytes = -(-self.page_size * ROW_BYTES // 576) * 576
        self.pages = torch.zeros(len(page_tables), page_bytes, dtype=torch.uint8, device=DEVICE)
        self.sink = torch.randn(problem.heads, device=DEVICE)
        self.weight = torch.ones(D, dtype=torch.bfloat16, device=DEVICE)

        start_pos = torch.randint(CONFIG.max_position - 2 * W, (*batch_shape, 1), device=DEVICE)
        positions = start_pos + torch.arange(W + block, device=DEVICE)
        page = page_tables.view(*batch_shape, -1).gather(
            2, positions // problem.width - start_pos // problem.width
        )
        slots = page * self.page_size + positions % self.page_size
        rows = randn(problem, *batch_shape, W + block, D)
        tokens = rows.view(-1, D), positions.flatten(), slots.flatten()
        self.write_pages([tokens[0]], tokens[1], [tokens[2]], get_rope_table())
        self.lengths = slots.new_full((problem.batch * block,), W + block, dtype=torch.int32)
        indices = torch.nn.functional.pad(slots.int(), (0, INDICES_PER_QUERY - W - block), value=-1)
        block_rows, context_rows = slice(W, None), slice(W - block - 1, W)
        fields = (
            randn(problem, *batch_shape, block, max(problem.heads, 1), D),
            reference.apply_rms_norm(rows[:, :, block_rows], CONFIG.eps).to(rows.dtype),
            indices[:, :, None].expand(-1, -1, block, -1),
            *(tensor[:, :, block_rows] for tensor in (positions, slots)),
            *(tensor[:, :, context_rows] for tensor in (rows, positions, slots)),
        )
        per_set_fields = ([tensor.flatten(0, 1).clone() for tensor in field] for field in fields)
        self.stages = [StageInputs(*stage) for stage in zip(*per_set_fields, strict=True)]

    def write_pages(
        self, kv: list[Tensor], positions: Tensor, slots: list[Tensor], *rest: Any
    ) -> None:
        freqs, *round_norm = rest
        weights, pools = [self.weight] * len(kv), [self.pages] * len(kv)
        write = torch.ops.dspark.write_pages if DEVICE.type == "cuda" else reference.write_pages
        write(kv, weights, freqs, positions, slots, pools, self.page_size, CONFIG.eps, *round_norm)

    def get_attention_arguments(
        self, stage: StageInputs, freqs: Tensor, weight: Tensor | None
    ) -> tuple[Any, ...]:
        """Return the arguments of `paged_window_attention`, without copying a tensor."""
        block = self.problem.block
        q, kv, positions = (
            tensor.unflatten(0, (-1, block))
            for tensor in (stage.q, stage.block_kv, stage.positions)
        )
        metadata = stage.indices[::block], self.lengths[::block], positions
        softmax_arguments = self.sink, freqs, weight, CONFIG.softmax_scale, CONFIG.eps
        return q, kv, self.pages, self.page_size, *metadata, *softmax_arguments

    def compute_attention_error(
        self, stage: StageInputs, weight: Tensor | None, out: Any, q_norm: bool = True
    ) -> float:
        """Compare with float64 on the current pool. `out` may be FP8 values and their scales."""
        rows = get_checked_rows(self.problem)
        q, kv, pages, page_size, *rest = self.get_attention_arguments(
            stage, get_rope_table(), weight
        )
        expected = reference.paged_window_attention(
            q[rows].double(),
            kv[rows].double(),
            pages,
            page_size,
            *(x[rows] for x in rest[:3]),
            *(*rest[3:], q_norm),
        )
        if isinstance(out, tuple):
            out = out[0].float() * out[1].repeat_interleave(128, -1)
        return compute_relative_error(out.reshape(q.shape)[rows], expected)

    def compute_write_error(self, stage: StageInputs, positions: Tensor) -> float:
        keys = reference.apply_rms_norm(stage.context.double(), CONFIG.eps)
        actual = reference.read_pages(self.pages, self.page_size, stage.context_slots)
        return compute_relative_error(
            actual, reference.apply_rope(keys, get_rope_table()[positions])
        )
