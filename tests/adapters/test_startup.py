"""The start-up check's decisions, on a toy engine. `tests/engines` runs it on the real ones."""

import contextlib
import functools
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import triton

from dspark import metrics, patching
from dspark.patching import PatchTarget, startup
from dspark.testing import Latency
from dspark.vllm import PLUGIN

BATCH_SIZES = [1, 4, 16]


class ToyTrial:
    """A call's result is its time in microseconds, and the engine's takes 100."""

    geometry, device = "toy", torch.device("cpu")

    def __init__(self, engine):
        self.engine = engine

    def start_batch(self, num_requests):
        self.run_step = self.compute_result = functools.partial(self.engine.run_step, num_requests)

    def find_difference(self, actual, expected):
        return ""


@pytest.fixture
def engine(monkeypatch, tmp_path, device):
    module = types.ModuleType("toy.model")
    module.make_rows = lambda num_requests: torch.empty(2 * num_requests, device=device)
    exec("def attend(x): return 100\ndef run_step(n): return attend(make_rows(n))", vars(module))
    monkeypatch.setitem(sys.modules, "toy.model", module)
    monkeypatch.setattr("dspark.patching.components._last_status", {})
    monkeypatch.setattr(startup, "_describe_gpu", lambda _: "toy")
    monkeypatch.setattr(
        startup,
        "measure_queued_latencies",
        lambda calls: {key: Latency(*[call()] * 3) for key, call in calls.items()},
    )
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    yield module
    patching.restore_originals("Toy")


def apply_checked(engine, get_time, version="1.0", sizes=BATCH_SIZES):
    target = PatchTarget(engine, "attend", lambda x: get_time(len(x) // 2), rows_per_request=2)
    open_trial = functools.partial(contextlib.nullcontext, ToyTrial(engine))
    return patching.apply_patches(
        "Toy",
        "toy",
        dict(attention=lambda: [target]),
        run_trial=lambda name, targets: startup.run_startup_check(
            "Toy", version, name, targets, open_trial, sizes
        ),
    )


def get_patched_sizes(engine):
    return [size for size in range(1, 21) if engine.run_step(size) != 100]


@pytest.mark.parametrize(
    ("times", "expected"),
    [
        ({1: 90, 4: 90, 16: 90}, [*range(1, 21)]),
        ({1: 90, 4: 98, 16: 90}, [1, *range(5, 21)]),
        ({1: 97, 4: 97, 16: 150}, [1, 2, 3, 4]),
        ({1: 98, 4: 99, 16: 150}, []),
    ],
)
def test_patch_runs_only_at_sizes_where_it_wins_by_the_margin(engine, times, expected):
    report = apply_checked(engine, lambda size: times.get(size, 1))
    assert get_patched_sizes(engine) == expected
    assert expected or report.left["attention"].endswith("at least 1.03, got at most 1.02")


def test_check_runs_one_large_size_for_each_power_of_two(engine):
    sizes = set()
    apply_checked(engine, lambda size: sizes.add(size) or 50, sizes=[3, 3, *range(96, 700, 32)])
    assert sorted(sizes) == [3, 96, 128, 256, 512, 672]


def test_check_restores_the_engine_and_counts_no_call(engine):
    original, calls = engine.attend, metrics.calls.copy()
    report = apply_checked(engine, lambda size: patching.require(size > 1, "x: too short") or 50)
    assert report.left == dict(attention="start-up check: attend: x: too short")
    assert engine.attend is original and metrics.calls == calls


def test_check_compares_with_the_engine_and_not_with_an_earlier_patch(engine):
    apply_checked(engine, lambda _: 50)
    assert apply_checked(engine, lambda _: 60, "1.1").ours and engine.run_step(1) == 60
    assert not apply_checked(engine, lambda _: 200, "1.2").ours and engine.run_step(1) == 60


def test_decision_is_reused_until_its_key_changes_or_its_file_is_truncated(engine, tmp_path):
    assert apply_checked(engine, lambda _: 96).ours
    assert apply_checked(engine, lambda _: 99).ours
    (path,) = tmp_path.glob("dspark-timings/*.json")
    assert not apply_checked(engine, lambda _: 99, "1.1").ours
    assert not apply_checked(engine, lambda _: 99, sizes=[1, 4]).ours
    path.write_text(path.read_text()[:9])
    assert not apply_checked(engine, lambda _: 99).ours


def test_ranks_run_only_common_trials_and_share_their_results(engine, monkeypatch, caplog):
    """Rank 1 cannot patch the head, and skips its trial of attention as if it were forced."""
    store, trials = dist.HashStore(), []
    timings = [(1, True), (4, False), (16, True)], [], [(1, False), (4, True), (16, True)]
    monkeypatch.setattr("dspark.patching.components._last_status", mock.MagicMock())  # log each

    def start_rank(rank):
        components = dict(attention=list, head=lambda: patching.require(rank != 1, "full") or [])
        group = dist.ProcessGroup(store, rank, 3)
        run_trial = lambda name, _: trials.append(name) or timings[rank]  # noqa: E731
        patching.apply_patches("Toy", "toy", components, False, lambda: group, run_trial)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(start_rank, range(3)))
    assert trials == ["attention"] * 3
    assert caplog.text.count("attention: ours (stock at batch sizes 1, 4); head: stock") == 3


@pytest.mark.parametrize(
    ("engine_version", "triton_version", "expected"),
    [
        ("0.35.2", "3.9.0+git1", []),
        ("0.37.0", "3.8.0", ["vLLM 0.37.0"]),
        ("0.37.0rc1", "3.7.1", ["vLLM 0.37.0rc1", "Triton 3.7.1"]),
        ("0.36.0", "3.10.0", ["Triton 3.10.0"]),
    ],
)
def test_plugin_names_untested_versions(monkeypatch, engine_version, triton_version, expected):
    monkeypatch.setattr("importlib.metadata.version", lambda _: engine_version)
    monkeypatch.setattr(triton, "__version__", triton_version)
    PLUGIN.require_version("head")
    assert PLUGIN.get_untested_versions("head") == expected
