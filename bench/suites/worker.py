"""The suite of the worker: a decode step of all stages, its calls alone, and a long prefill."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from bench.case import (
    BASELINE_TOLERANCE,
    COARSE_BATCH_SIZES,
    CONFIG,
    DEVICE,
    DSPARK_TOLERANCE,
    REDUCED_INPUT_SETS,
    BenchmarkCase,
    BenchmarkJob,
    D,
    S,
    W,
    bind_input_sets,
    compile_static,
    count_input_sets,
    get_checked_rows,
    make_grid,
    make_jobs,
    randn,
)
from bench.results import Problem
from bench.suites.window_inputs import count_memory_traffic
from dspark import Worker
from dspark.oracle import Oracle
from dspark.testing import compute_relative_error
from dspark.testing.baseline.worker import BaselineWorker

WORKERS: dict[str, Any] = {
    "ours": Worker,
    "ours-unfenced": functools.partial(Worker, fence=None),
    "pytorch": BaselineWorker,
}


def _run_step(
    worker: Any, kv: Tensor, num_accepted: Tensor, positions: Tensor, *blocks: Tensor
) -> list[Tensor]:
    """Commit and attend. `blocks` has `q` and `block_kv` of stage 0, then of stage 1, and so on."""
    worker.commit(kv, num_accepted, positions)
    return [worker.attend(stage, *blocks[2 * stage : 2 * stage + 2]) for stage in range(S)]


def build_case(problem: Problem, impl: str) -> BenchmarkCase:
    """Check every op by the first step after a prefill. The worker has 2·G slots.

    Timed steps repeat that position, so a window lacks at most B rows.
    """
    config = dataclasses.replace(CONFIG, n_heads=problem.heads, block_size=problem.block)
    weights = 1 + 0.1 * randn(problem, S, D), torch.randn(S, problem.heads, device=DEVICE)
    worker = WORKERS[impl.removesuffix("-compiled")](config, *weights, 2 * problem.batch)
    oracle = Oracle(config, *weights)
    step_bytes = S * sum(count_memory_traffic(problem._replace(width=0)))
    batch_shape = count_input_sets(step_bytes, REDUCED_INPUT_SETS), problem.batch
    kv = randn(problem, *batch_shape, problem.block + 1, S, D)
    num_accepted = [torch.randint(1, problem.block + 2, batch_shape[1:], device=DEVICE) for _ in kv]
    shapes = [(problem.block, problem.heads, D), (problem.block, D)] * S
    blocks = [randn(problem, *batch_shape, *shape).unbind() for shape in shapes]
    prompt_length, rows = problem.width or W, get_checked_rows(problem)
    positions = tuple(torch.full_like(counts, prompt_length) for counts in num_accepted)
    inputs = [kv.unbind(), tuple(num_accepted), positions, *blocks]

    prompts = randn(problem, problem.batch, prompt_length, S, D)
    request_ids = list(range(problem.batch))

    def prefill(model: Any, rows: slice = slice(None)) -> None:
        num_requests = len(request_ids[rows])
        model.prefill(
            request_ids[rows],
            [0] * num_requests,
            [prompt_length] * num_requests,
            prompts[rows].flatten(0, 1),
        )

    prefill(oracle, rows)
    oracle.prepare(request_ids[rows])
    expected = _run_step(oracle, *(input_sets[0][rows] for input_sets in inputs))
    step = functools.partial(_run_step, worker)
    steps = bind_input_sets(
        compile_static(lambda *tensors: step(*tensors)) if "compiled" in impl else step, *inputs
    )

    def compute_step_error(outs: list[Tensor]) -> float:
        return max(map(compute_relative_error, (out[rows] for out in outs), expected))

    def compute_prefill_error(_: None) -> float:
        worker.prepare(request_ids)
        return compute_step_error(steps[0]())

    tolerance = BASELINE_TOLERANCE if impl.startswith("pytorch") else DSPARK_TOLERANCE
    if problem.op == "prefill":
        return BenchmarkCase([functools.partial(prefill, worker)], compute_prefill_error, tolerance)
    prefill(worker)
    worker.prepare(request_ids)
    if problem.op == "step":
        return BenchmarkCase(steps, compute_step_error, tolerance)
    commits = bind_input_sets(worker.commit, *inputs[:3])
    attends = bind_input_sets(worker.attend, 0, *inputs[3:5])
    if problem.op == "commit":
        return BenchmarkCase(commits, lambda _: compute_step_error([attends[0]()]), tolerance)
    commits[0]()
    return BenchmarkCase(attends, lambda out: compute_step_error([out]), tolerance)


def generate_jobs() -> Iterator[BenchmarkJob]:
    def get_builders(*impls: str) -> dict[str, Any]:
        return {impl: functools.partial(build_case, impl=impl) for impl in impls}

    make_flash_grid = functools.partial(make_grid, heads=[64])
    default_builders = get_builders("ours", "pytorch")
    all_builders = get_builders(*WORKERS)
    yield from make_jobs(make_flash_grid("worker", "step", batch=COARSE_BATCH_SIZES), all_builders)
    yield from make_jobs(
        make_grid("worker", "step", heads=[128], batch=(1, 16, 64)), default_builders
    )
    yield from make_jobs(
        make_flash_grid("worker", "step", batch=[7], block=[6], dtype=["float16"]), default_builders
    )
    typical_problems = make_flash_grid("worker", "step", batch=[16])
    yield from make_jobs(typical_problems, all_builders, "eager", "host")
    yield from make_jobs(
        typical_problems, get_builders("ours-compiled", "pytorch-compiled"), "graph", "eager"
    )
    for op in ("commit", "attend"):
        yield from make_jobs(
            make_flash_grid("worker", op, batch=[32]), all_builders, "graph", "host"
        )
    yield from make_jobs(
        make_flash_grid("worker", "prefill", batch=[4], width=[512]),
        default_builders,
        "eager",
        "host",
    )
    yield from make_jobs(make_flash_grid("large", "step", batch=[2048]), get_builders("ours"))
    yield from make_jobs(
        make_flash_grid("large", "commit", batch=[2048]), get_builders("ours-unfenced", "pytorch")
    )
    yield from make_jobs(
        make_flash_grid("large", "prefill", batch=[1], width=[2**17]), default_builders, "eager"
    )
