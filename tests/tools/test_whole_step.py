"""The whole-step suite times the example's step, and its checks can fail."""

import pytest
import torch
from test_bench import fake_flashmla  # noqa: F401

from bench.engines import flashmla
from bench.results import Problem, RowKey
from bench.suites import whole_step
from dspark import Config
from dspark.testing import Latency
from examples import draft_step

pytestmark = pytest.mark.host_logic

SIZES = draft_step.SMALL._replace(
    config=Config(n_heads=16, n_stages=1, window_size=16, max_position=64), moe_intermediate_size=64
)
KEYS = [
    RowKey(Problem("whole_step", op, 2, width=304, rank=16, ranks=2), impl)
    for impl in ("flashmla-chain+pytorch", "ours")
    for op in ("step_greedy", "step_sampled")
]


@pytest.fixture
def measure_rows(monkeypatch, fake_flashmla):  # noqa: F811
    def measure_graph_latencies(variants, num_samples, replays_per_sample):
        variants[KEYS[1]][0]()
        return {key: Latency(10 + i, 0, 0) for i, key in enumerate(variants)}

    monkeypatch.setattr(whole_step, "measure_graph_latencies", measure_graph_latencies)
    monkeypatch.setattr(whole_step, "COMPILED_METHODS", {})
    monkeypatch.setattr(whole_step, "ModelConfig", lambda: SIZES)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", lambda precision: None)
    return lambda keys: list(whole_step.measure_rows(None, keys))


def test_whole_step_passes_and_splits_latency_into_components(measure_rows):
    rows = measure_rows(KEYS)
    assert [(row.key, row.status) for row in rows] == [(key, "ok") for key in KEYS]
    parts = [[row.metrics[f"{part}_us"] for part in ("rest", "attention", "head")] for row in rows]
    assert parts == [[10, 1, 1], [10, 1, 2], [10, 4, 1], [10, 4, 2]]


def test_whole_step_detects_wrong_baseline(measure_rows, monkeypatch):
    monkeypatch.setattr(flashmla, "run_chain", lambda q, *_: q)
    assert [row.status == "ok" for row in measure_rows(KEYS[1:3])] == [False, True]


def test_fused_sinkhorn_matches_example(device):
    scores = 3 * torch.randn(7, 24, device=device)[:, 8:].unflatten(1, (4, 4))
    torch.testing.assert_close(whole_step.apply_fused_sinkhorn(scores), draft_step.sinkhorn(scores))
