"""Input sets of window attention, in the layout that each implementation takes."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from bench.case import (
    CONFIG,
    DEVICE,
    MAX_GRAPH_CALLS,
    D,
    W,
    bind_input_sets,
    count_input_sets,
    get_checked_rows,
    get_rope_table,
    make_permutations,
    randn,
)
from bench.engines import flashmla
from bench.results import Problem
from dspark import reference
from dspark.testing import baseline, compute_relative_error


def count_memory_traffic(problem: Problem) -> tuple[int, int]:
    """Return the minimum bytes that attention reads and writes."""
    num_query_rows = problem.block * problem.heads
    num_keys = problem.width or problem.fill + problem.block
    return 2 * D * problem.batch * (
        num_query_rows + num_keys
    ), 2 * D * problem.batch * num_query_rows


class WindowInputs:
    """Axis 0 of every tensor, except for the weights, is the input set."""

    def __init__(self, problem: Problem, max_sets: int = MAX_GRAPH_CALLS) -> None:
        self.problem = problem
        self.num_sets = count_input_sets(sum(count_memory_traffic(problem)), max_sets)
        batch_shape = self.num_sets, problem.batch
        self.q = randn(problem, *batch_shape, problem.block, problem.heads, D)
        self.block_kv = randn(problem, *batch_shape, problem.block, D)
        self.window = randn(problem, *batch_shape, W, D)
        self.sink = torch.randn(problem.heads, device=DEVICE)
        self.weight = 1 + 0.1 * randn(problem, D)
        # Padded, since Inductor copies an input that is not aligned.
        metadata = self.q.new_empty(
            3, self.num_sets, problem.batch + problem.batch % 2, dtype=torch.int64
        )
        self.slots, self.start_pos, self.valid_len = metadata[..., : problem.batch]
        self.slots.copy_(make_permutations(*batch_shape))
        self.start_pos.random_(W, CONFIG.max_position - W)
        self.valid_len.fill_(problem.fill)

    def bind_calls(self, function: Callable[..., Tensor]) -> list[Any]:
        """Bind each input set to `function`, which has the signature of `window_attention`."""
        rotating = self.q, self.block_kv, self.window, self.slots, self.start_pos, self.valid_len
        shared = self.sink, get_rope_table(), self.weight, CONFIG.softmax_scale, CONFIG.eps
        return bind_input_sets(function, *(tensor.unbind() for tensor in rotating), *shared)

    def make_error_function(self, expected: Tensor) -> Callable[[Tensor], float]:
        return lambda out: compute_relative_error(out[get_checked_rows(self.problem)], expected)

    def compute_expected(self) -> Tensor:
        """Compute `window_attention` in float64 for the checked requests of the first set."""
        rows = get_checked_rows(self.problem)
        return reference.window_attention(
            self.q[0, rows].double(), self.block_kv[0, rows].double(), self.window[0],
            self.slots[0, rows], self.start_pos[0, rows], self.valid_len[0, rows],
            self.sink, get_rope_table(), self.weight, CONFIG.softmax_scale, CONFIG.eps,
        )  # fmt: skip

    def compute_expected_prepared(self) -> Tensor:
        """Like `compute_expected`, but without the norm and RoPE of `q` and the inverse RoPE."""
        rows = get_checked_rows(self.problem)
        q, keys = self.q[0, rows].double(), self.keys[0, rows].double()
        return reference.sparse_attn(
            q, keys, self.sink, self.key_indices[0, rows], CONFIG.softmax_scale
        )

    @cached_property
    def cos_sin(self) -> Tensor:
        offset = torch.arange(1, self.problem.block + 1, device=DEVICE)
        return get_rope_table()[self.start_pos[..., None] + offset]

    @cached_property
    def block(self) -> Tensor:
        return baseline.apply_rope(
            baseline.apply_rms_norm(self.block_kv, self.weight, CONFIG.eps), self.cos_sin
        )

    @cached_property
    def keys(self) -> Tensor:
        """Each request's window, followed by its draft block."""
        window = self.window[torch.arange(self.num_sets, device=DEVICE)[:, None], self.slots]
        return torch.cat([window, self.block], 2)

    @cached_property
    def key_indices(self) -> Tensor:
        """The indices into `keys` of each query, oldest first."""
        age = torch.arange(self.problem.fill - 1, -1, -1, device=DEVICE)
        block = torch.arange(W, W + self.problem.block, device=DEVICE).expand(
            *self.start_pos.shape, -1
        )
        keys = torch.cat([(self.start_pos[..., None] - age) % W, block], -1)
        return keys[:, :, None].expand(-1, -1, self.problem.block, -1)

    def make_flashmla_operands(self) -> tuple[Any, ...]:
        indices, lengths = flashmla.make_pool_indices(self.key_indices, W + self.problem.block)
        return self.keys.unbind(), indices.unbind(), lengths, self.sink
