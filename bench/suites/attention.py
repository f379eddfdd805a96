"""The suites of `window_attention`: alone, with partly filled windows, and after the q GEMM."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from bench.case import (
    BASELINE_TOLERANCE,
    BATCH_SIZES,
    COARSE_BATCH_SIZES,
    REDUCED_INPUT_SETS,
    BenchmarkCase,
    BenchmarkJob,
    S,
    bind_input_sets,
    compile_static,
    count_input_sets,
    get_checked_rows,
    make_grid,
    make_jobs,
    randn,
)
from bench.engines import flashmla
from bench.results import Problem
from bench.suites.floor import make_floor_case
from bench.suites.window_inputs import WindowInputs, count_memory_traffic
from dspark import planning_for
from dspark.kernels.runtime.target import TARGETS, get_target
from dspark.ops.registry import OPS
from dspark.testing import Call, baseline, compute_relative_error

Q_LORA_RANKS = {64: 1024, 128: 1536}  # V4-Flash and V4-Pro
GEMM_INPUT_SETS = 12


def _make_case(inputs: WindowInputs, function: Callable[..., Tensor]) -> BenchmarkCase:
    return BenchmarkCase(
        inputs.bind_calls(function), inputs.make_error_function(inputs.compute_expected())
    )


def _make_dspark_case(inputs: WindowInputs) -> BenchmarkCase:
    return _make_case(inputs, torch.ops.dspark.window_attention)


def _make_chain_case(inputs: WindowInputs) -> BenchmarkCase:
    operands = inputs.q.unbind(), inputs.cos_sin.unbind(), *inputs.make_flashmla_operands()
    calls = bind_input_sets(flashmla.run_chain, *operands)
    return BenchmarkCase(
        calls, inputs.make_error_function(inputs.compute_expected()), BASELINE_TOLERANCE
    )


def build_dspark(problem: Problem) -> BenchmarkCase:
    return _make_dspark_case(WindowInputs(problem))


def build_dspark_compiled(problem: Problem) -> BenchmarkCase:
    return _make_case(WindowInputs(problem), compile_static(torch.ops.dspark.window_attention))


def with_target(target_name: str, op: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `op` to run the launches of another GPU architecture, with this GPU's `num_sms`."""

    def call(*arguments: Any) -> Any:
        num_sms = get_target(arguments[0].get_device()).num_sms
        with planning_for(TARGETS[target_name]._replace(num_sms=num_sms)):
            return op(*arguments)

    return call


def _call_with_cold_plan_cache(*arguments: Any) -> Tensor:
    OPS["window_attention"].plan_cache.clear()
    return torch.ops.dspark.window_attention(*arguments)


def build_new_layout(problem: Problem) -> BenchmarkCase:
    return _make_case(WindowInputs(problem), _call_with_cold_plan_cache)


def build_portable(target_name: str, problem: Problem) -> BenchmarkCase:
    return _make_case(
        WindowInputs(problem), with_target(target_name, torch.ops.dspark.window_attention)
    )


def build_pytorch(
    problem: Problem, wrap: Callable[..., Any] = lambda function: function
) -> BenchmarkCase:
    case = _make_case(WindowInputs(problem, REDUCED_INPUT_SETS), wrap(baseline.window_attention))
    return case._replace(tolerance=BASELINE_TOLERANCE)


def build_chain(problem: Problem) -> BenchmarkCase:
    return _make_chain_case(WindowInputs(problem))


def build_flashmla(problem: Problem) -> BenchmarkCase:
    inputs = WindowInputs(problem)
    calls = bind_input_sets(
        flashmla.run_sparse_attention, inputs.q.unbind(), *inputs.make_flashmla_operands()
    )
    return BenchmarkCase(
        calls, inputs.make_error_function(inputs.compute_expected_prepared()), BASELINE_TOLERANCE
    )


def build_floor(problem: Problem) -> BenchmarkCase:
    read_bytes, written_bytes = count_memory_traffic(problem)
    return make_floor_case(read_bytes, written_bytes, count_input_sets(read_bytes + written_bytes))


def _call_in_order(first: Call, second: Call) -> Any:
    first()
    return second()


def build_after_gemm(
    problem: Problem, make_attention_case: Callable[[WindowInputs], BenchmarkCase] | None = None
) -> BenchmarkCase:
    """Run the q projection, with one weight per stage, and then attention on its output."""
    inputs, q_lora_rank = WindowInputs(problem, GEMM_INPUT_SETS), Q_LORA_RANKS[problem.heads]
    num_tokens = problem.batch * problem.block
    x = randn(problem, inputs.num_sets, num_tokens, q_lora_rank) * q_lora_rank**-0.5
    weights = randn(problem, S, inputs.q[0, 0, 0].numel(), q_lora_rank)
    gemms = tuple(
        functools.partial(torch.mm, x[i], weights[i % S].T, out=q.view(x.shape[1], -1))
        for i, q in enumerate(inputs.q)
    )
    if make_attention_case is None:
        rows = get_checked_rows(problem)
        expected = x[0, rows].double() @ weights[0].T.double()
        return BenchmarkCase(
            gemms, lambda out: compute_relative_error(out[rows], expected), BASELINE_TOLERANCE
        )
    gemms[0]()
    case = make_attention_case(inputs)
    return case._replace(calls=bind_input_sets(_call_in_order, gemms, tuple(case.calls)))


def generate_jobs() -> Iterator[BenchmarkJob]:
    make_problems = functools.partial(make_grid, op="window_attention")
    default_builders: dict[str, Any] = {
        "ours": build_dspark,
        "flashmla-chain": build_chain,
        "floor": build_floor,
    }
    yield from make_jobs(
        make_problems("attention", heads=(64, 128, 32, 16, 8), block=(5, 6), batch=BATCH_SIZES),
        default_builders,
    )
    yield from make_jobs(
        make_problems("attention", heads=(64, 128), batch=BATCH_SIZES),
        {
            "portable": functools.partial(build_portable, "sm_80"),
            "portable-99KB": functools.partial(build_portable, "sm_89"),
            "flashmla": build_flashmla,
        },
    )
    yield from make_jobs(
        make_problems("attention", heads=(64, 128), batch=COARSE_BATCH_SIZES),
        {"pytorch": build_pytorch},
    )
    yield from make_jobs(
        make_problems("attention", heads=[64], batch=(1, 16, 64)),
        {"pytorch-compiled": functools.partial(build_pytorch, wrap=compile_static)},
    )
    eager_builders: dict[str, Any] = {
        "ours": build_dspark,
        "flashmla-chain": build_chain,
        "pytorch": build_pytorch,
    }
    typical_problems = make_problems("attention", heads=[64], batch=[16])
    yield from make_jobs(typical_problems, eager_builders, "eager", "host")
    yield from make_jobs(typical_problems, {"ours-new-layout": build_new_layout}, "host")
    yield from make_jobs(
        typical_problems, {"ours-compiled": build_dspark_compiled}, "graph", "eager"
    )
    yield from make_jobs(
        make_problems("attention", dtype=["float16"], heads=[64], batch=COARSE_BATCH_SIZES),
        {"ours": build_dspark, "floor": build_floor},
    )
    yield from make_jobs(
        make_problems("attention", dtype=["float32"], heads=[64], batch=(1, 16)),
        {"ours": build_dspark, "pytorch": build_pytorch},
    )
    yield from make_jobs(
        make_problems("fill", heads=(64, 128), batch=COARSE_BATCH_SIZES, fill=(128, 64, 8)),
        {"ours": build_dspark, "flashmla-chain": build_chain},
    )
    yield from make_jobs(
        make_problems("gemm", heads=Q_LORA_RANKS, batch=(1, 4, 16, 32, 64)),
        {
            "gemm": build_after_gemm,
            "ours": functools.partial(build_after_gemm, make_attention_case=_make_dspark_case),
            "flashmla-chain": functools.partial(
                build_after_gemm, make_attention_case=_make_chain_case
            ),
        },
    )
    yield from make_jobs(make_problems("large", heads=(64, 128), batch=[2048]), default_builders)
