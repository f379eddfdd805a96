"""The suite of `sparse_attn`. Each query lists its request's keys in a different order."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench.case import (
    BASELINE_TOLERANCE,
    COARSE_BATCH_SIZES,
    CONFIG,
    DEVICE,
    MAX_GRAPH_CALLS,
    REDUCED_INPUT_SETS,
    BenchmarkCase,
    BenchmarkJob,
    D,
    bind_input_sets,
    compile_static,
    count_input_sets,
    get_checked_rows,
    make_grid,
    make_jobs,
    make_permutations,
    randn,
)
from bench.engines import flashmla
from bench.results import Problem
from bench.suites.attention import build_floor
from bench.suites.window_inputs import count_memory_traffic
from dspark import reference, trtllm
from dspark.testing import baseline, compute_relative_error


class SparseInputs:
    def __init__(self, problem: Problem, max_sets: int = MAX_GRAPH_CALLS) -> None:
        batch_shape = count_input_sets(sum(count_memory_traffic(problem)), max_sets), problem.batch
        self.q = randn(problem, *batch_shape, problem.block, problem.heads, D)
        self.kv = randn(problem, *batch_shape, problem.width, D)
        self.sink = torch.randn(problem.heads, device=DEVICE)
        self.indices = make_permutations(*batch_shape, problem.block, problem.width).int()
        self._checked_rows = get_checked_rows(problem)

    def make_case(self, function: Callable[..., Tensor]) -> BenchmarkCase:
        # Aligned, since Inductor copies an input that is not.
        indices = tuple(indices.clone() for indices in self.indices)
        operands = self.q.unbind(), self.kv.unbind(), self.sink, indices
        return BenchmarkCase(
            bind_input_sets(function, *operands, CONFIG.softmax_scale), self.compute_error
        )

    def compute_error(self, out: Tensor) -> float:
        q, kv = self.q[0, self._checked_rows].double(), self.kv[0, self._checked_rows].double()
        expected = reference.sparse_attn(
            q, kv, self.sink, self.indices[0, self._checked_rows], CONFIG.softmax_scale
        )
        return compute_relative_error(out[self._checked_rows], expected)


def build_dspark(
    problem: Problem, wrap: Callable[..., Any] = lambda function: function
) -> BenchmarkCase:
    return SparseInputs(problem).make_case(wrap(torch.ops.dspark.sparse_attn))


def build_drop_in(problem: Problem) -> BenchmarkCase:
    return SparseInputs(problem).make_case(trtllm.dspark_sparse_attn)


def build_pytorch(
    problem: Problem, wrap: Callable[..., Any] = lambda function: function
) -> BenchmarkCase:
    return SparseInputs(problem, REDUCED_INPUT_SETS).make_case(wrap(baseline.sparse_attn))


def build_flashmla(problem: Problem) -> BenchmarkCase:
    inputs = SparseInputs(problem)
    indices, lengths = flashmla.make_pool_indices(inputs.indices, problem.width)
    operands = inputs.q.unbind(), inputs.kv.unbind(), indices.unbind(), lengths, inputs.sink
    return BenchmarkCase(
        bind_input_sets(flashmla.run_sparse_attention, *operands),
        inputs.compute_error,
        BASELINE_TOLERANCE,
    )


def generate_jobs() -> Iterator[BenchmarkJob]:
    make_problems = functools.partial(make_grid, "sparse", "sparse_attn")
    yield from make_jobs(
        make_problems(heads=(64, 128, 32, 16, 8), width=(133, 192, 256), batch=COARSE_BATCH_SIZES),
        {"ours": build_dspark, "flashmla": build_flashmla},
    )
    yield from make_jobs(
        make_problems(heads=[64], width=[133], batch=COARSE_BATCH_SIZES),
        {"pytorch": build_pytorch, "floor": build_floor},
    )
    typical_problems = make_problems(heads=[64], width=[133], batch=[16])
    yield from make_jobs(
        typical_problems,
        {"pytorch-compiled": functools.partial(build_pytorch, wrap=compile_static)},
    )
    yield from make_jobs(
        typical_problems, {"ours-compiled": functools.partial(build_dspark, wrap=compile_static)}
    )
    yield from make_jobs(
        typical_problems, {"ours": build_dspark, "pytorch": build_pytorch}, "eager", "host"
    )
    yield from make_jobs(
        typical_problems, {"ours-function": build_drop_in}, "graph", "eager", "host"
    )
    yield from make_jobs(
        make_problems(heads=[64], width=[133], batch=[16], dtype=["float16"]),
        {"ours": build_dspark},
    )
    large_problems = make_grid("large", "sparse_attn", heads=[64], width=[133], batch=[2048])
    yield from make_jobs(
        large_problems, {"ours": build_dspark, "flashmla": build_flashmla, "floor": build_floor}
    )
