"""The suite of the FP8 pages: one stage's attention, the context write, and a step of both.

A problem's `width` is its page size.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from bench.case import (
    BASELINE_TOLERANCE,
    COARSE_BATCH_SIZES,
    DSPARK_TOLERANCE,
    BenchmarkCase,
    BenchmarkJob,
    S,
    bind_input_sets,
    compile_static,
    count_input_sets,
    get_rope_table,
    make_grid,
    make_jobs,
)
from bench.engines.stages import SglangKernels, VllmKernels, make_planar_rope_table
from bench.results import Problem
from bench.suites.attention import with_target
from bench.suites.floor import make_floor_case
from bench.suites.page_inputs import PageInputs, StageInputs, count_memory_traffic

FP8_TOLERANCE = 4e-2  # e4m3 has four significant bits
HEAD_COUNTS, BATCH_SIZES = (8, 16, 64, 128), (1, 2, 4, 8, 16, 32, 64, 128, 256)


class DsparkKernels:
    """The calls of the SGLang plug-in or, with `fp8`, of the vLLM one, whose `wo_a` takes FP8."""

    def __init__(
        self,
        inputs: PageInputs,
        fp8: bool = False,
        wrap: Callable[..., Any] = lambda op: op,
        q_norm: bool = True,
    ) -> None:
        ops, self.inputs, self.fp8, self.q_norm = torch.ops.dspark, inputs, fp8, q_norm
        self.op = wrap(ops.paged_window_attention_fp8 if fp8 else ops.paged_window_attention)
        self.weight = None if fp8 else inputs.weight
        self.freqs = make_planar_rope_table().unflatten(1, (2, -1)).mT if fp8 else get_rope_table()
        options = (inputs.problem.heads // 8,) * fp8 + (q_norm,)
        self.arguments = {
            stage.q: inputs.get_attention_arguments(stage, self.freqs, self.weight) + options
            for stage in inputs.stages
        }

    def reset_plan(self) -> None:
        """Do nothing: these kernels have no planner."""

    def attend(self, stage: StageInputs) -> Any:
        return self.op(*self.arguments[stage.q])

    def write_context(self, stages: Sequence[StageInputs]) -> None:
        kv, slots = [x.context for x in stages], [x.context_slots for x in stages]
        self.inputs.write_pages(kv, stages[0].context_positions, slots, self.freqs, self.fp8)


def _run_step(kernels: Any, stages: Sequence[StageInputs]) -> Any:
    kernels.write_context(stages)
    kernels.reset_plan()
    return [kernels.attend(stage) for stage in stages][-1]


def build_case(
    make_kernels: Callable[[PageInputs], Any], tolerance: float, problem: Problem
) -> BenchmarkCase:
    inputs = PageInputs(problem)
    kernels, stages = make_kernels(inputs), inputs.stages
    steps = tuple(stages[first : first + S] for first in range(0, len(stages), S))
    checked_stage = steps[0][0 if problem.op == "paged_stage" else -1]
    if problem.op == "write_pages":
        # The pool holds these rows already, but rotated for their own positions.
        arguments = checked_stage, stages[0].context_positions
        return BenchmarkCase(
            bind_input_sets(kernels.write_context, steps),
            lambda _: inputs.compute_write_error(*arguments),
            FP8_TOLERANCE,
        )
    if problem.op == "paged_stage":
        calls = bind_input_sets(kernels.attend, tuple(stages))
    else:
        calls = bind_input_sets(_run_step, kernels, steps)
    compute_error = functools.partial(inputs.compute_attention_error, checked_stage, kernels.weight)
    return BenchmarkCase(calls, compute_error, tolerance)


def build_floor(problem: Problem) -> BenchmarkCase:
    read_bytes, written_bytes = count_memory_traffic(problem)
    return make_floor_case(read_bytes, written_bytes, count_input_sets(read_bytes + written_bytes))


def _make_dspark_builder(**options: Any) -> Callable[[Problem], BenchmarkCase]:
    tolerance = FP8_TOLERANCE if options.get("fp8") else DSPARK_TOLERANCE
    return functools.partial(build_case, functools.partial(DsparkKernels, **options), tolerance)


def generate_jobs() -> Iterator[BenchmarkJob]:
    ours, fp8 = {"ours": _make_dspark_builder()}, {"ours-fp8": _make_dspark_builder(fp8=True)}
    vllm = {"vllm": functools.partial(build_case, VllmKernels, FP8_TOLERANCE)}
    sglang = {"sglang": functools.partial(build_case, SglangKernels, BASELINE_TOLERANCE)}
    make_stage_grid = functools.partial(make_grid, "pages", "paged_stage")
    for op, heads, batch_sizes in [
        ("paged_stage", HEAD_COUNTS, BATCH_SIZES),
        ("paged_step", HEAD_COUNTS, COARSE_BATCH_SIZES),
        ("write_pages", [0], COARSE_BATCH_SIZES),
    ]:
        make_problems = functools.partial(make_grid, "pages", op, heads=heads, batch=batch_sizes)
        yield from make_jobs(make_problems(width=[256]), ours | sglang)
        yield from make_jobs(make_problems(width=[64]), fp8 | vllm)
    yield from make_jobs(
        make_stage_grid(heads=HEAD_COUNTS, batch=COARSE_BATCH_SIZES, width=[32]), ours | vllm
    )
    other_builders: dict[str, Any] = {
        "portable": _make_dspark_builder(wrap=functools.partial(with_target, "sm_80")),
        "floor": build_floor,
    }
    yield from make_jobs(
        make_stage_grid(heads=(16, 64), batch=COARSE_BATCH_SIZES, width=[256]), other_builders
    )
    typical_problems = make_stage_grid(heads=[16], batch=[16], width=[256])
    yield from make_jobs(typical_problems, ours | sglang, "eager", "host")
    yield from make_jobs(
        typical_problems, {"ours-compiled": _make_dspark_builder(wrap=compile_static)}
    )
    yield from make_jobs(
        make_grid("pages", "write_pages", batch=[16], width=[256]), ours | sglang, "host"
    )
    for op, heads in ("paged_stage", [16]), ("write_pages", [0]):
        yield from make_jobs(
            make_grid("large", op, heads=heads, batch=[2048], width=[256]), ours | sglang
        )
