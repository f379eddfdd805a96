"""The jobs that a suite gives to the runner, and the helpers with which suites build them."""

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.results import Problem, Row, RowKey
from dspark import Config
from dspark.testing import BF16_TOLERANCE, Call

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")  # the tests use the CPU
CONFIG = Config(max_position=2**18)
D, R, W, S = CONFIG.head_dim, CONFIG.rope_head_dim, CONFIG.window_size, CONFIG.n_stages

BATCH_SIZES = (1, 2, 3, 4, 7, 8, 12, 16, 21, 27, 32, 48, 64, 100, 128, 200, 256)
COARSE_BATCH_SIZES = (1, 4, 16, 64, 256)
MAX_GRAPH_CALLS = 100
REDUCED_INPUT_SETS = 8  # for implementations that are not memory-bound

# Relative errors against float64. The baselines round to bf16 between their kernels.
DSPARK_TOLERANCE, BASELINE_TOLERANCE = BF16_TOLERANCE, 2e-2


class BenchmarkCase(NamedTuple):
    calls: Sequence[Call]  # one for each input set
    compute_error: Callable[[Any], float]  # takes the result of the very first call
    tolerance: float = DSPARK_TOLERANCE
    cold_l2: bool = False  # whether L2 is flushed before each call in a graph


CaseBuilder = Callable[[Problem], BenchmarkCase]


class BenchmarkJob(NamedTuple):
    """One row of a kernel suite, which the runner checks and times."""

    problem: Problem
    impl: str
    build_case: CaseBuilder  # must be picklable
    mode: str = "graph"

    @property
    def key(self) -> RowKey:
        return RowKey(self.problem, self.impl, self.mode)

    @property
    def compile_key(self) -> tuple[Any, ...]:
        """Equal for jobs that run the same compiled code."""
        batch = self.problem.batch if "compiled" in self.impl else 0
        return self.impl, self.problem._replace(suite="", batch=batch, fill=0)


class BenchmarkGroup(NamedTuple):
    """Rows of an integration suite that share a model, and are therefore measured together."""

    keys: Sequence[RowKey]
    # Takes the keys that pass the filters, and yields at least their rows. Must be picklable.
    measure_rows: Callable[[Sequence[RowKey]], Iterator[Row]]


def make_grid(suite: str, op: str, **axes: Any) -> list[Problem]:
    """Return a problem for each combination of the values of `axes`."""
    combinations = itertools.product(*axes.values())
    return [Problem(suite, op, **dict(zip(axes, values, strict=True))) for values in combinations]


def make_jobs(
    problems: Iterable[Problem], builders: Mapping[str, Any], *modes: str
) -> Iterator[BenchmarkJob]:
    """Yield a job for each problem, mode and implementation in `builders`."""
    for problem, mode, impl in itertools.product(problems, modes or ["graph"], builders):
        yield BenchmarkJob(problem, impl, builders[impl], mode)


def get_unique_values(keys: Iterable[RowKey], name: str) -> list[Any]:
    """Return the values of the column `name`, in order of first appearance."""
    return list(dict.fromkeys(key.to_dict()[name] for key in keys))


def count_input_sets(bytes_per_set: int, max_sets: int = MAX_GRAPH_CALLS) -> int:
    """Return how many input sets to rotate through, so that L2 evicts each before its reuse."""
    return min(max_sets, max(3, 200_000_000 // bytes_per_set))


def randn(problem: Problem, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=getattr(torch, problem.dtype), device=DEVICE)


def make_permutations(*shape: int) -> Tensor:
    return torch.rand(shape, device=DEVICE).argsort(-1)


def get_checked_rows(problem: Problem) -> slice:
    """Select the first, middle and last request: float64 for all would dominate the run time."""
    return slice(0, problem.batch, max(1, (problem.batch - 1) // 2))


def bind_input_sets(function: Callable[..., Any], *arguments: Any) -> list[Call]:
    """Return a call for each input set. An argument that is a tuple has one value per set."""
    num_sets = max(len(argument) for argument in arguments if isinstance(argument, tuple))
    columns = [a if isinstance(a, tuple) else (a,) * num_sets for a in arguments]
    return [functools.partial(function, *row) for row in zip(*columns, strict=True)]


@functools.cache
def get_rope_table() -> Tensor:
    return CONFIG.phases(torch.arange(CONFIG.max_position, device=DEVICE))


def compile_static(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile `function` for static shapes, which is Inductor's best case."""
    # Block sizes that are autotuned while the warm-up processes share the GPU must not be cached.
    options: dict[str, Any] = {"autotune_local_cache": False, "compile_threads": 1}
    torch.compiler.reset()  # many shapes of one function would exceed the recompilation limit
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)
