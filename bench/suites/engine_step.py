"""The suites `vllm` and `sglang`: the context write, attention and head of one draft step.

Each step runs through the engine's own classes in a CUDA graph, without and with the plug-in, and
L2 is flushed before it. The weights are random. Results are first compared with stock.
"""

import argparse
import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from bench.case import DEVICE, BenchmarkGroup, get_unique_values
from bench.cold_timer import ColdRegion, measure_added_latencies
from bench.engines.drafter import (
    BLOCK_SIZE,
    MAX_REQUESTS,
    BaseDrafter,
    DrafterShape,
    load_drafter,
    memoize_by_shape,
)
from bench.models.drafter_file import DrafterFile, HeadInputs, load_head_inputs
from bench.results import Problem, Row, RowKey, get_status, make_latency_metrics
from bench.suites.head import get_problem_fields
from dspark import ops
from dspark.testing import Call, Latency, compute_relative_error, measure_graph_latency

HEAD_COUNTS = [8, 16, 32, 64]
DEFAULT_HEAD_COUNTS, DEFAULT_BATCH_SIZES = (8, 16, 64), (1, 4, 16, 64)
CONTEXT_LENGTH = 300  # tokens before each block
ATTENTION_OPS = "paged_window_attention", "paged_window_attention_fp8"
HEAD_INPUT_SETS = 4  # per graph
TOLERANCE = 4e-2  # two independent roundings to FP8, before vLLM's `wo_a`, differ by 3.8%


@functools.lru_cache(1)
def _make_head_inputs(drafter_path: Path | None, vocab_size: int, rank: int) -> HeadInputs:
    if drafter_path:
        return load_head_inputs(drafter_path, DEVICE, vocab_size, rank, BLOCK_SIZE)
    num_requests = HEAD_INPUT_SETS * MAX_REQUESTS
    with DEVICE:
        return HeadInputs(
            w1=torch.randn(vocab_size, rank).bfloat16() * rank**-0.5,
            w2=torch.randn(vocab_size, rank).bfloat16(),
            logits=torch.randn(num_requests, BLOCK_SIZE, vocab_size).bfloat16(),
            anchors=torch.randint(vocab_size, (num_requests,)),
        )


def _start_batch(drafter: BaseDrafter, batch: int, temperature: float) -> tuple[Tensor, Tensor]:
    """Fill the windows, and return the hidden states of the verified tokens and of the block."""
    torch.manual_seed(batch)
    context, verified, block = (
        torch.randn(num_rows, drafter.layers[0].hidden_size, device=DEVICE).bfloat16()
        for num_rows in (CONTEXT_LENGTH, batch * (BLOCK_SIZE + 1), batch * BLOCK_SIZE)
    )
    drafter.start_batch([CONTEXT_LENGTH] * batch, [temperature] * batch)
    drafter.fill_windows(context)
    return verified, block


def _bind_steps(
    drafter: BaseDrafter, head: HeadInputs, batch: int, temperature: float
) -> list[Call]:
    """Like a captured step, each call writes a whole block as context."""
    verified, block = _start_batch(drafter, batch, temperature)
    last_positions = torch.arange(CONTEXT_LENGTH - BLOCK_SIZE - 1, CONTEXT_LENGTH, device=DEVICE)
    positions, slots = last_positions.repeat(batch), drafter.slots[:, last_positions].flatten()

    def run_step(logits: Tensor, tokens: Tensor) -> tuple[list[Tensor], Tensor]:
        drafter.write_context(verified, positions, slots)
        return drafter.attend(block), drafter.draft(logits, tokens)

    tokens = head.anchors[:, None].repeat(1, BLOCK_SIZE)
    num_sets = min(HEAD_INPUT_SETS, len(tokens) // batch)
    input_sets = zip(head.logits.split(batch)[:num_sets], tokens.split(batch), strict=False)
    return [functools.partial(run_step, *inputs) for inputs in input_sets]


def _collect_results(drafter: BaseDrafter, step: Call, is_sampled: bool) -> list[Tensor]:
    """Return a sampled head's first scores, since its noise differs from the stock engine's."""
    outputs, tokens = step()
    return [torch.cat(outputs), (drafter.get_scores()[:, 0] if is_sampled else tokens).clone()]


def _compute_error(actual: list[Tensor], expected: list[Tensor]) -> float:
    (outputs, head), (expected_outputs, expected_head) = actual, expected
    if head.is_floating_point():
        head_error = compute_relative_error(head, expected_head)
    else:
        head_error = (head != expected_head).float().mean().item()
    return max(compute_relative_error(outputs, expected_outputs), head_error)


def _load_drafters(
    engine: str, shape: DrafterShape, is_sampled: bool, fp8: bool
) -> dict[str, BaseDrafter]:
    options: dict[str, Any] = dict(fp8=fp8) if engine == "vllm" else {}
    drafters = dict(
        stock=load_drafter(engine, shape, is_sampled, "all", **options),
        plugged=load_drafter(engine, shape, is_sampled, **options),
    )
    if not any("forward" in vars(layer) for layer in drafters["plugged"].layers):
        raise RuntimeError(
            f"{engine}: expected attention layers patched by the plug-in, got none. "
            "Install dspark, and see the status line that it logs"
        )
    return drafters


def _make_row(key: RowKey, latency: Latency, stock_us: float, error: float) -> Row:
    metrics = make_latency_metrics(latency) | dict(
        speedup=stock_us / latency.median, saved_us=stock_us - latency.median, error=error
    )
    return Row(*key, metrics, get_status(error, TOLERANCE))


def _attend_in_regions(drafter: BaseDrafter, block: Tensor, time_region: ColdRegion) -> Tensor:
    """Run each stage's attention layer in a region of its own."""
    with contextlib.ExitStack() as hooks, contextlib.ExitStack() as region:
        for layer in drafter.layers:  # a wrapper of `forward` would switch the plug-in off
            start = layer.register_forward_pre_hook(lambda *_: region.enter_context(time_region()))
            hooks.enter_context(start)
            hooks.enter_context(layer.register_forward_hook(lambda *_: region.close()))
        return torch.cat(drafter.attend(block))


@torch.no_grad()
def measure_stage_rows(base_shape: DrafterShape, keys: Sequence[RowKey]) -> Iterator[Row]:
    """Measure what attention adds to a patched layer whose attention op launches nothing."""
    problem = keys[0].problem
    shape = base_shape._replace(num_heads=problem.heads, vocab_size=1024)
    drafters = _load_drafters(problem.suite, shape, is_sampled=False, fp8=True)
    for batch in get_unique_values(keys, "batch"):
        steps = {
            impl: functools.partial(
                _attend_in_regions, drafter, _start_batch(drafter, batch, 0.0)[1]
            )
            for impl, drafter in drafters.items()
        }
        outputs = {impl: step(contextlib.nullcontext) for impl, step in steps.items()}
        memoized: Any = {name: memoize_by_shape(getattr(ops, name)) for name in ATTENTION_OPS}
        with drafters["stock"].memoize_gemms(emulated_only=True):
            baseline = mock.patch.multiple(ops, **memoized)(steps["plugged"])
            latencies = measure_added_latencies(baseline, steps)
        for impl, latency in latencies.items():
            error = compute_relative_error(outputs[impl], outputs["stock"])
            key = RowKey(problem._replace(batch=batch), impl)
            yield _make_row(key, latency, latencies["stock"].median, error)


@torch.no_grad()
def measure_rows(
    drafter_path: Path | None, base_shape: DrafterShape, keys: Sequence[RowKey]
) -> Iterator[Row]:
    """Measure `keys`, which differ only in their batch size and implementation."""
    problem = keys[0].problem
    engine, is_sampled = problem.suite, problem.op == "step_sampled"
    shape = base_shape._replace(
        num_heads=problem.heads, vocab_size=problem.width, markov_rank=problem.rank
    )
    head = _make_head_inputs(drafter_path, problem.width, problem.rank)
    drafters = _load_drafters(engine, shape, is_sampled, fp8=not problem.gemms)
    for drafter in drafters.values():  # the plug-in detects these writes, and rebuilds its table
        drafter.w1.copy_(head.w1[: problem.width])
        drafter.w2.copy_(head.w2)
    batch_sizes = get_unique_values(keys, "batch")
    for batch, (impl, drafter) in itertools.product(batch_sizes, drafters.items()):
        calls = _bind_steps(drafter, head, batch, float(is_sampled))
        actual = _collect_results(drafter, calls[0], is_sampled)
        with contextlib.nullcontext() if problem.gemms else drafter.memoize_gemms():
            latency = measure_graph_latency(calls, cold_l2=True)
        if impl == "stock":
            expected, unpatched_us = actual, latency.median
        key = RowKey(problem._replace(batch=batch), impl)
        yield _make_row(key, latency, unpatched_us, _compute_error(actual, expected))


def generate_groups(
    suite: str, options: argparse.Namespace, drafter_file: DrafterFile | None
) -> Iterator[BenchmarkGroup]:
    batch_sizes = options.batch or DEFAULT_BATCH_SIZES
    if max(batch_sizes) > MAX_REQUESTS:
        raise ValueError(
            f"--batch: expected at most {MAX_REQUESTS} for --suite {suite}, got {max(batch_sizes)}"
        )
    head_counts = options.heads or DEFAULT_HEAD_COUNTS
    if not set(head_counts) <= set(HEAD_COUNTS):
        raise ValueError(
            f"--heads: expected some of {HEAD_COUNTS} for --suite {suite}, got {head_counts}"
        )
    # The engines' drafters are built for one block size.
    fields = get_problem_fields(drafter_file)
    fields.update(block=BLOCK_SIZE, gemms=options.gemms)
    drafter_path = drafter_file.path if drafter_file else None
    for op, heads in itertools.product(("step_greedy", "step_sampled"), head_counts):
        keys = [
            RowKey(Problem(suite, op, batch, heads, **fields), impl)
            for batch, impl in itertools.product(batch_sizes, ("stock", "plugged"))
        ]
        yield BenchmarkGroup(keys, functools.partial(measure_rows, drafter_path, DrafterShape()))
    for heads in head_counts:
        keys = [
            RowKey(Problem(suite, "paged_stage", batch, heads, BLOCK_SIZE), impl)
            for batch, impl in itertools.product(batch_sizes, ("stock", "plugged"))
        ]
        yield BenchmarkGroup(keys, functools.partial(measure_stage_rows, DrafterShape()))
