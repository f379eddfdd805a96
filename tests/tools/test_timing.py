"""The graph timer's schedule and arithmetic, on a simulated GPU clock."""

from types import SimpleNamespace

import pytest
import torch

from dspark.testing import measure_graph_latencies, measure_graph_latency, timing


@pytest.fixture
def make_kernel(monkeypatch):
    """Return a function of a name and microseconds. Its `log` lists the kernels that ran."""
    log = []

    class Event:
        def __init__(self, enable_timing):
            self.time_ms = None

        def record(self):
            self.time_ms = sum(duration_us for _, duration_us in log) / 1000

        def elapsed_time(self, end):
            return end.time_ms - self.time_ms

    def make_kernel(name, duration_us):
        return lambda: log.append((name, duration_us))

    def capture_graph(calls):
        return SimpleNamespace(replay=lambda: [call() for call in calls]), []

    monkeypatch.setattr(torch.cuda, "Event", Event)
    monkeypatch.setattr(torch.cuda, "synchronize", lambda: None)
    monkeypatch.setattr(timing, "capture_graph", capture_graph)
    monkeypatch.setattr(timing, "_make_l2_flush", lambda: make_kernel("F", 40))
    make_kernel.log = log
    return make_kernel


def test_measure_graph_latencies_alternates_variants(make_kernel):
    variants = dict(a=[make_kernel("a", 3), make_kernel("A", 5)], b=[make_kernel("b", 7)])
    latencies = measure_graph_latencies(variants, 3, replays_per_sample=1)
    assert latencies == dict(a=pytest.approx((4, 4, 4)), b=pytest.approx((7, 7, 7)))
    assert "".join(name for name, _ in make_kernel.log) == "ab" + "aAb" * 4


def test_measure_graph_latency_subtracts_flush_before_every_call(make_kernel):
    calls = [make_kernel("a", 3), make_kernel("b", 5)]
    assert measure_graph_latency(calls, 2, cold_l2=True) == pytest.approx((4, 4, 4))
    assert "".join(name for name, _ in make_kernel.log).lstrip("F") == "a" + "FaFb" * 6
