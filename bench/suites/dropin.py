"""The suite of `fused_dsv4_dspark_attention`, over a ring buffer and over pages."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench.case import (
    BASELINE_TOLERANCE,
    BATCH_SIZES,
    COARSE_BATCH_SIZES,
    CONFIG,
    DEVICE,
    REDUCED_INPUT_SETS,
    BenchmarkCase,
    BenchmarkJob,
    D,
    W,
    bind_input_sets,
    compile_static,
    get_checked_rows,
    make_grid,
    make_jobs,
)
from bench.results import Problem
from bench.suites.attention import build_flashmla, build_floor
from bench.suites.window_inputs import WindowInputs
from dspark import reference
from dspark.constants import DRAFT_BLOCK_ALIGNMENT
from dspark.testing import baseline

OP = "fused_dsv4_dspark_attention"


def _make_case(inputs: WindowInputs, overload: Any, *window: Any) -> BenchmarkCase:
    draft_block = torch.nn.functional.pad(
        inputs.block, (0, 0, 0, DRAFT_BLOCK_ALIGNMENT - inputs.problem.block)
    )
    per_set_arguments = map(tuple, (inputs.q, draft_block, *window))
    calls = bind_input_sets(
        overload, *per_set_arguments, inputs.sink, inputs.cos_sin.unbind(), CONFIG.softmax_scale
    )
    cos_sin = inputs.cos_sin[0, get_checked_rows(inputs.problem), :, None]
    expected = reference.apply_rope(inputs.compute_expected_prepared(), cos_sin, inverse=True)
    return BenchmarkCase(calls, inputs.make_error_function(expected))


def _attend_in_pytorch(q: Tensor, draft_block: Tensor, *rest: Any) -> Tensor:
    return baseline.attend_prepared(q, draft_block[:, : q.shape[1]], *rest)


def _make_ring_case(inputs: WindowInputs, function: Any) -> BenchmarkCase:
    # Separate tensors are aligned, and Inductor copies an input that is not.
    slots, start_pos = ([row.int() for row in rows] for rows in (inputs.slots, inputs.start_pos))
    return _make_case(inputs, function, inputs.window, slots, start_pos, inputs.valid_len)


def build_ring(
    problem: Problem, wrap: Callable[..., Any] = lambda function: function
) -> BenchmarkCase:
    return _make_ring_case(
        WindowInputs(problem), wrap(torch.ops.dspark.fused_dsv4_dspark_attention.default)
    )


def build_pytorch(
    problem: Problem, wrap: Callable[..., Any] = lambda function: function
) -> BenchmarkCase:
    return _make_ring_case(
        WindowInputs(problem, REDUCED_INPUT_SETS), wrap(_attend_in_pytorch)
    )._replace(tolerance=BASELINE_TOLERANCE)


def build_paged(problem: Problem, page_size: int) -> BenchmarkCase:
    """View the ring buffer as pages. A slot's pages are listed twice, since the window wraps."""
    inputs = WindowInputs(problem)
    # A page that is longer than the window holds two copies of it.
    pool = inputs.window.repeat(1, 1, max(1, page_size // W), 1)
    pages_per_slot = pool.shape[2] // page_size
    page_offsets = torch.arange(2 * pages_per_slot, device=DEVICE) % pages_per_slot
    page_tables = (inputs.slots[..., None] * pages_per_slot + page_offsets).int()
    positions = inputs.start_pos % W + W + 1
    pages = pool.view(inputs.num_sets, -1, page_size, D)
    window = pages, page_tables, positions, inputs.valid_len, torch.full_like(positions, 2 * W)
    return _make_case(inputs, torch.ops.dspark.fused_dsv4_dspark_attention.paged, *window)


def generate_jobs() -> Iterator[BenchmarkJob]:
    def make_paged_builders(*sizes: int) -> dict[str, Any]:
        return {f"paged-{size}": functools.partial(build_paged, page_size=size) for size in sizes}

    builders = {"ours": build_ring} | make_paged_builders(64)
    all_problems = make_grid("dropin", OP, heads=(64, 128), batch=BATCH_SIZES)
    yield from make_jobs(all_problems, builders | {"flashmla": build_flashmla})
    coarse_problems = make_grid("dropin", OP, heads=[64], batch=COARSE_BATCH_SIZES)
    yield from make_jobs(coarse_problems, make_paged_builders(16, 256) | {"floor": build_floor})
    typical_problems = make_grid("dropin", OP, heads=[64], batch=[16])
    yield from make_jobs(typical_problems, builders, "eager", "host")
    yield from make_jobs(typical_problems, {"pytorch": build_pytorch}, "graph", "eager", "host")
    for impl, build in ("ours", build_ring), ("pytorch", build_pytorch):
        yield from make_jobs(
            typical_problems, {f"{impl}-compiled": functools.partial(build, wrap=compile_static)}
        )
