"""The steps and the check of the suites `vllm` and `sglang`, with nothing timed."""

import contextlib
from unittest import mock

import pytest
import torch
from small_drafter import ATTENTION_OPS, HEAD_OPS, SMALL

from bench.results import Problem, RowKey
from bench.suites import engine_step
from dspark import ops
from dspark.testing import Latency

pytestmark = pytest.mark.host_logic


@pytest.fixture
def measure_passes(engine, pytestconfig):
    """Return a function that yields whether the unpatched row and the patched row pass."""

    def run_second_call(calls, cold_l2):
        calls[1]()
        return Latency(1, 1, 1)

    def measure_passes(op, drafter_path=None, width=SMALL.vocab_size, rank=SMALL.markov_rank):
        suite = pytestconfig.getoption("--engine")
        problem = Problem(suite, op, 1, SMALL.num_heads, width=width, rank=rank)
        keys = [RowKey(problem, impl) for impl in ("stock", "plugged")]
        rows = list(engine_step.measure_rows(drafter_path, SMALL, keys))
        assert [row.key for row in rows] == keys
        return [row.status == "ok" for row in rows]

    with mock.patch.multiple(engine_step, measure_graph_latency=run_second_call, CONTEXT_LENGTH=9):
        yield measure_passes


@pytest.mark.parametrize("op", ["step_greedy", "step_sampled"])
def test_engine_step_passes_and_calls_dspark_only_when_patched(measure_passes, op, pop_op_calls):
    assert measure_passes(op) == [True, True]
    names = [name.removesuffix("_fp8") for name in pop_op_calls()]
    assert names == 2 * ATTENTION_OPS + 3 * ["write_pages"] + 2 * HEAD_OPS


def test_engine_step_detects_missing_context_write(measure_passes):
    with mock.patch.object(ops, "write_pages"):
        assert measure_passes("step_greedy") == [True, False]


def test_engine_step_loads_drafter_file_of_other_sizes(measure_passes, tmp_path):
    w1, w2 = torch.randint(-1, 2, (2, 640, 512)).bfloat16()  # every sum is exact
    logits, anchors = torch.randn(2, 7, 640).bfloat16(), torch.tensor([639, 0])
    torch.save(dict(w1=w1, w2=w2, logits=logits, anchors=anchors), tmp_path / "drafter.pt")
    assert measure_passes("step_greedy", tmp_path / "drafter.pt", 640, 512) == [True, True]


def test_stage_rows_time_each_layer_against_a_baseline_without_attention(
    engine, pytestconfig, pop_op_calls
):
    calls = {}

    def run_steps(baseline, steps):
        for name, step in dict(steps, baseline=baseline).items():
            step(contextlib.nullcontext)
            pop_op_calls()
            step(time_region := mock.Mock(wraps=contextlib.nullcontext))
            calls[name] = time_region.call_count, len(pop_op_calls())
        return dict.fromkeys(steps, Latency(1, 1, 1))

    problem = Problem(pytestconfig.getoption("--engine"), "paged_stage", 1, SMALL.num_heads)
    keys = [RowKey(problem, impl) for impl in ("stock", "plugged")]
    with mock.patch.multiple(engine_step, measure_added_latencies=run_steps, CONTEXT_LENGTH=9):
        rows = list(engine_step.measure_stage_rows(SMALL, keys))
    assert [(row.key, row.status) for row in rows] == [(key, "ok") for key in keys]
    assert calls == dict(stock=(3, 0), plugged=(3, 3), baseline=(3, 0))
