"""The suite `stage`: what a stage's attention adds between its projections, with cold caches."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.case import (
    BASELINE_TOLERANCE,
    CONFIG,
    DSPARK_TOLERANCE,
    BenchmarkGroup,
    D,
    S,
    W,
    randn,
)
from bench.cold_timer import ColdRegion, measure_added_latencies
from bench.engines.stages import SglangKernels, VllmKernels, VllmV41Kernels
from bench.models.drafter_file import DrafterFile
from bench.results import Problem, Row, RowKey, get_status, make_latency_metrics
from bench.suites.attention import with_target
from bench.suites.page_inputs import PageInputs
from bench.suites.pages import FP8_TOLERANCE, DsparkKernels
from bench.suites.window_inputs import WindowInputs
from dspark import Worker
from dspark.oracle import Oracle
from dspark.testing import Call, compute_relative_error

HEAD_COUNTS, BLOCK_SIZES, BATCH_SIZES = (8, 16, 64), (5, 7), (1, 4, 16, 64)
LORA_RANK, HEADS_PER_GROUP = 1024, 8  # of V4-Flash's projections


class StageCase(NamedTuple):
    q: Tensor  # the projection overwrites it
    block_kv: Tensor
    attend: Call
    error: float
    tolerance: float


def _build_paged_case(
    make_kernels: Callable[[PageInputs], Any], page_size: int, tolerance: float, problem: Problem
) -> StageCase:
    inputs = PageInputs(problem._replace(width=page_size), max_sets=S)
    kernels, stage = make_kernels(inputs), inputs.stages[0]
    attend = functools.partial(kernels.attend, stage)
    unmodified = stage._replace(q=stage.q.clone())
    error = inputs.compute_attention_error(unmodified, kernels.weight, attend(), kernels.q_norm)
    return StageCase(stage.q, stage.block_kv, attend, error, tolerance)


def _build_window_case(problem: Problem) -> StageCase:
    inputs = WindowInputs(problem, max_sets=1)
    (attend,) = inputs.bind_calls(torch.ops.dspark.window_attention)
    error = inputs.make_error_function(inputs.compute_expected())(attend())
    return StageCase(inputs.q, inputs.block_kv, attend, error, DSPARK_TOLERANCE)


def _build_worker_case(problem: Problem) -> StageCase:
    """The worker has no fence, whose wait and record a real step has only once."""
    inputs, ids = WindowInputs(problem, max_sets=1), list(range(problem.batch))
    config = dataclasses.replace(CONFIG, n_heads=problem.heads, block_size=problem.block)
    weights = inputs.weight.repeat(S, 1), inputs.sink.repeat(S, 1)
    worker, oracle = Worker(config, *weights, len(ids), fence=None), Oracle(config, *weights)
    prompts, arguments = randn(problem, len(ids) * W, S, D), (0, inputs.q[0], inputs.block_kv[0])
    for model in worker, oracle:
        model.prefill(ids, [0] * len(ids), [W] * len(ids), prompts)
        model.prepare(ids)
    attend = functools.partial(worker.attend, *arguments)
    error = compute_relative_error(attend(), oracle.attend(*arguments))
    return StageCase(inputs.q, inputs.block_kv, attend, error, DSPARK_TOLERANCE)


def _build_floor_case(problem: Problem) -> StageCase:
    inputs = WindowInputs(problem, max_sets=1)
    error = compute_relative_error(inputs.q.neg()[0], -inputs.q[0].double())
    return StageCase(inputs.q, inputs.block_kv, inputs.q.neg, error, 0)


def _make_builders() -> dict[tuple[str, str], Callable[[Problem], StageCase]]:
    """Return the builders by op and implementation. Each has its engine's page size."""
    fp8 = functools.partial(DsparkKernels, fp8=True)
    on_sm_120 = functools.partial(fp8, wrap=functools.partial(with_target, "sm_120"))
    forms: dict[str, tuple[Any, ...]] = {
        "ours": (DsparkKernels, 256, DSPARK_TOLERANCE),
        "ours-fp8": (fp8, 64, FP8_TOLERANCE),
        "ours-v41": (functools.partial(fp8, q_norm=False), 32, FP8_TOLERANCE),
        "ours-sm_120": (on_sm_120, 64, FP8_TOLERANCE),
        "sglang": (SglangKernels, 256, BASELINE_TOLERANCE),
        "vllm": (VllmKernels, 64, FP8_TOLERANCE),
        "vllm-v41": (VllmV41Kernels, 32, FP8_TOLERANCE),
    }
    return {
        **{
            ("paged_stage", impl): functools.partial(_build_paged_case, *form)
            for impl, form in forms.items()
        },
        ("paged_stage", "floor"): _build_floor_case,
        ("window_attention", "ours"): _build_window_case,
        ("attend", "ours"): _build_worker_case,
    }


BUILDERS = _make_builders()


def measure_rows(keys: Sequence[RowKey]) -> Iterator[Row]:
    """Measure `keys`, which have the same sizes, in alternation."""
    problem = keys[0].problem
    num_tokens, num_groups = problem.batch * problem.block, problem.heads // HEADS_PER_GROUP
    q_lora = randn(problem, num_tokens, LORA_RANK) * LORA_RANK**-0.5
    wq_b = randn(problem, problem.heads * D, LORA_RANK)
    wo_a = randn(problem, num_groups, LORA_RANK, HEADS_PER_GROUP * D)
    attended = randn(problem, num_groups, num_tokens, HEADS_PER_GROUP * D)

    def run_stages(case: StageCase, time_region: ColdRegion) -> None:
        for _ in range(S):
            with time_region():
                case.block_kv.mul_(1)  # in a real step, a projection has just written it
                torch.mm(q_lora, wq_b.T, out=case.q.view(num_tokens, -1))
                case.attend()
                torch.bmm(attended, wo_a.mT)

    torch.manual_seed(0)
    cases = {key: BUILDERS[key.problem.op, key.impl](key.problem) for key in keys}
    baseline = functools.partial(run_stages, cases[keys[0]]._replace(attend=lambda: None))
    steps = {key: functools.partial(run_stages, case) for key, case in cases.items()}
    for key, latency in measure_added_latencies(baseline, steps).items():
        metrics = make_latency_metrics(latency) | dict(error=cases[key].error)
        yield Row(*key, metrics, get_status(cases[key].error, cases[key].tolerance))


def generate_groups(
    suite: str, options: argparse.Namespace, drafter_file: DrafterFile | None
) -> Iterator[BenchmarkGroup]:
    if any(heads < 1 or heads % HEADS_PER_GROUP for heads in options.heads or ()):
        raise ValueError(
            f"--heads: expected multiples of {HEADS_PER_GROUP} for --suite {suite}, "
            f"got {options.heads}"
        )
    sizes = options.heads or HEAD_COUNTS, options.block or BLOCK_SIZES, options.batch or BATCH_SIZES
    for heads, block, batch in itertools.product(*sizes):
        keys = [RowKey(Problem(suite, op, batch, heads, block), impl) for op, impl in BUILDERS]
        yield BenchmarkGroup(keys, measure_rows)
