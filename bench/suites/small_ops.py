"""The suite of the ops around attention."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from bench.case import (
    BASELINE_TOLERANCE,
    REDUCED_INPUT_SETS,
    BenchmarkCase,
    BenchmarkJob,
    W,
    compile_static,
    count_input_sets,
    get_rope_table,
    make_grid,
    make_jobs,
)
from bench.results import Problem
from bench.suites.floor import make_floor_case
from bench.suites.small_op_specs import OP_SPECS
from dspark import trtllm
from dspark.ops import registry
from dspark.testing import Call, compute_relative_error

SLOTS_PER_CHECK = 256  # bounds the memory of their float64 copies


def _compute_max_error(actual: Any, expected: Any) -> float:
    """Return the maximum error over the tensors of nested sequences. Integers must be equal."""
    if isinstance(expected, tuple | list):
        return max(map(_compute_max_error, actual, expected))
    if actual is expected:
        return 0.0
    if not expected.is_floating_point():
        return 0.0 if torch.equal(actual, expected) else torch.inf
    chunks = (torch.atleast_2d(tensor).split(SLOTS_PER_CHECK) for tensor in (actual, expected))
    return max(map(compute_relative_error, *chunks))


def _count_sets_and_calls(problem: Problem) -> tuple[int, int]:
    """Return the number of input sets, and the number of calls that cycle through them."""
    num_bytes = problem.batch * sum(OP_SPECS[problem.op].count_request_bytes(problem))
    return count_input_sets(num_bytes, REDUCED_INPUT_SETS), count_input_sets(num_bytes // 8 + 1)


def _cycle_calls(calls: Sequence[Call], num_calls: int) -> list[Call]:
    return list(itertools.islice(itertools.cycle(calls), num_calls))


def _make_case(problem: Problem, function: Callable[..., Any]) -> BenchmarkCase:
    op, (num_sets, num_calls) = OP_SPECS[problem.op], _count_sets_and_calls(problem)
    input_sets = [op.make_arguments(problem) for _ in range(num_sets)]
    copies = [
        a.clone() if isinstance(a, Tensor) and a is not get_rope_table() else a
        for a in input_sets[0]
    ]
    expected = registry.OPS[op.name].reference(*copies), copies
    calls = [functools.partial(function, *arguments) for arguments in input_sets]
    return BenchmarkCase(
        _cycle_calls(calls, num_calls),
        lambda result: _compute_max_error((result, input_sets[0]), expected),
    )


def build_dspark(
    problem: Problem, wrap: Callable[..., Any] = lambda function: function
) -> BenchmarkCase:
    return _make_case(problem, wrap(getattr(torch.ops.dspark, OP_SPECS[problem.op].name)))


def build_pytorch(
    problem: Problem, wrap: Callable[..., Any] = lambda function: function
) -> BenchmarkCase:
    return _make_case(problem, wrap(OP_SPECS[problem.op].baseline_function))._replace(
        tolerance=BASELINE_TOLERANCE
    )


def build_floor(problem: Problem) -> BenchmarkCase:
    read_bytes, written_bytes = (
        problem.batch * size for size in OP_SPECS[problem.op].count_request_bytes(problem)
    )
    num_sets, num_calls = _count_sets_and_calls(problem)
    case = make_floor_case(read_bytes, written_bytes, num_sets)
    return case._replace(calls=_cycle_calls(case.calls, num_calls))


def build_topk_drop_in(problem: Problem) -> BenchmarkCase:
    def function(start_pos: Tensor, valid_len: Tensor, window: int, block: int) -> Tensor:
        return trtllm.get_dspark_topk_idxs_batched(window, block, start_pos, valid_len)

    return _make_case(problem, function)


def generate_jobs() -> Iterator[BenchmarkJob]:
    eager_builders: dict[str, Any] = {"ours": build_dspark, "pytorch": build_pytorch}
    graph_builders = eager_builders | {"floor": build_floor}
    inductor_builders: dict[str, Any] = {
        "pytorch-compiled": functools.partial(build_pytorch, wrap=compile_static)
    }
    compiled_builders: dict[str, Any] = {
        "ours-compiled": functools.partial(build_dspark, wrap=compile_static)
    }
    for name, op in OP_SPECS.items():
        make_problems = functools.partial(make_grid, op=name, heads=[op.heads], width=[op.width])
        yield from make_jobs(make_problems("ops", batch=(1, 7, 32, 256)), graph_builders)
        typical_problems = make_problems("ops", batch=[32])
        yield from make_jobs(typical_problems, eager_builders, "eager", "host")
        yield from make_jobs(typical_problems, inductor_builders | compiled_builders)
        yield from make_jobs(
            make_problems("large", batch=[2048]), graph_builders | inductor_builders
        )
    typical_problems = make_grid("ops", "topk_idxs", batch=[32])
    yield from make_jobs(
        typical_problems, {"ours-function": build_topk_drop_in}, "graph", "eager", "host"
    )
    for name in ("topk_idxs", "advance_slots+topk", "verify_lens"):
        yield from make_jobs(make_grid("ops", name, batch=[32], block=[6]), graph_builders)
    yield from make_jobs(
        make_grid("ops", "write_windows", batch=[32], width=[6], dtype=["float16"]), graph_builders
    )
    long_write = make_grid("large", "write_windows", batch=[1024], width=[W])  # 128K tokens
    yield from make_jobs(long_write, graph_builders)
    yield from make_jobs(
        make_grid("large", "verify_lens", batch=[4096]), eager_builders | inductor_builders
    )
    yield from make_jobs(make_grid("large", "verify_lens", batch=(1024, 16384)), eager_builders)
