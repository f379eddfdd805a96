"""Tests of the worker with the host far ahead of the GPU, and on two streams.

As a negative control, each race also runs without its synchronization, and must then fail.
"""

import ctypes
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
import triton
from cases import TOLERANCE, UncachedTarget, make_misaligned
from worker_harness import (
    SCALARS,
    StepRunner,
    WorkerHarness,
    capture_calls,
    parametrize_configs,
    stall_stream,
)

from dspark import planning_for, testing
from dspark.kernels.runtime import launcher
from dspark.kernels.runtime.target import get_target
from dspark.worker import capture, pinned_pool

pytestmark = pytest.mark.gpu
parametrize_graph = pytest.mark.parametrize("use_graph", [False, True], ids=["eager", "graph"])


def _make_streams():
    """Synchronize the device, and return a forward stream and a scheduler stream."""
    torch.cuda.synchronize()
    return torch.cuda.Stream(), torch.cuda.Stream()


def test_worker_calls_do_not_synchronize(device):
    """TensorRT-LLM 20746: `tensor[i] = 0` synchronized the stream."""
    harness = WorkerHarness(device, scalars=SCALARS)
    worker = harness.worker
    kv = harness.make_kv(14)
    commit_inputs = harness.make_commit_inputs([2] * 4)
    packed = harness.pack_commit_inputs(commit_inputs, [2, 3, 4, 5])
    attend_inputs = harness.make_attend_inputs(4)
    worker.warm_up()
    calls = dict(
        admit=lambda: worker.admit(["a"], temperature=0.5),
        prefill=lambda: worker.prefill(["a", "b"], [0, 7], [11, 3], kv),
        fits=lambda: worker.fits([11, 10]),
        prepare=lambda: worker.prepare(["b", "c", "a"], pad_to=4, lengths=[10, 0, 11]),
        set_scalars=lambda: worker.set_scalars(["c"], seed=3),
        scalars=worker.scalars,
        slots=worker.slots,
        commit=lambda: worker.commit(*commit_inputs),
        packed=lambda: worker.commit(*packed),
        attend=lambda: worker.attend(0, *attend_inputs),
        fence=worker.fence.wait,
        handoff=lambda: worker.load(["d", "c"], worker.export(["a", "b"])),
        release=lambda: worker.release(["a", "b", "c", "d"]),
    )
    stall_done = stall_stream()
    for name, call in calls.items():
        assert testing.count_host_syncs(call) == 0, name
        assert not stall_done.query(), name
    assert not worker.fence.passed()
    torch.cuda.synchronize()
    assert worker.fence.passed()


def test_worker_calls_have_expected_launch_counts(device):
    harness = WorkerHarness(device, max_requests=32, scalars=SCALARS)
    worker, ids = harness.worker, list(range(32))
    kv = harness.make_kv(96)
    commit_inputs = harness.make_commit_inputs([2] * 32)
    attend_inputs = harness.make_attend_inputs(32)
    packed = harness.pack_commit_inputs(commit_inputs, [3] * 32)
    worker.warm_up()
    for expected, call in [  # a copy counts as one
        (2, lambda: worker.prefill(ids[:16], [0] * 16, [6] * 16, kv)),
        (1, lambda: worker.prepare(ids)),
        (0, lambda: worker.prepare(ids)),
        (1, lambda: worker.set_scalars(ids, seed=ids, temperature=0.5)),
        (1, worker.scalars),
        (1, worker.slots),
        (0, lambda: (worker.faults, worker.jumps)),
        (1, lambda: worker.commit(*commit_inputs)),
        (1, lambda: worker.commit(*packed)),
        (2, lambda: worker.attend(0, *attend_inputs)),  # the portable kernels
        (1, lambda: worker.prepare([*ids[16:], *range(32, 48)], release=ids[:16])),
        (1, lambda: worker.prepare(ids[16:])),
        (0, lambda: worker.release(range(32, 48))),
        (1, lambda: worker.release(ids)),
    ]:
        names = testing.profile_launches(call)
        assert len(names) == expected, names


def _has_per_step_metadata(device):
    harness = WorkerHarness(device, max_requests=64, scalars=SCALARS)
    worker, ids, runner = harness.worker, list(range(64)), StepRunner(harness, 2)
    worker.prefill(ids, [100 * i for i in ids], [1] * 64, harness.make_kv(64))
    actual = torch.zeros(64, 2, 2, dtype=torch.int64, device=device)
    actual[0, 1].copy_(worker.jumps)  # loads any kernel that the copy needs
    stall_stream()
    for step in ids:
        worker.prepare([step], pad_to=2)
        worker.set_scalars([step], seed=1000 + step)
        runner.run()
        actual[step, 0].copy_(runner.scalars["seed"])
        # position 0 minus the context length of this step's request
        actual[step, 1].copy_(worker.jumps)
    return actual[:, :, 0].tolist() == [[1000 + step, -1 - 100 * step] for step in ids]


@pytest.fixture
def small_buffers(monkeypatch):
    monkeypatch.setattr(pinned_pool, "MIN_BUFFER_ELEMENTS", 0)
    monkeypatch.setattr(pinned_pool, "MIN_UPLOADS_PER_BUFFER", 4)


def test_metadata_is_per_step_when_host_runs_ahead(device):
    """mstar 222: a pinned row was rewritten before its copy ran."""
    assert _has_per_step_metadata(device)


def test_pinned_pool_grows_when_host_runs_ahead(device, small_buffers):
    assert _has_per_step_metadata(device)


def test_pinned_pool_corrupts_metadata_without_reuse_check(device, small_buffers, monkeypatch):
    monkeypatch.setattr(
        pinned_pool.PinnedBufferPool, "_rotate_buffers", lambda self: setattr(self, "_offset", 0)
    )
    assert not _has_per_step_metadata(device)


def _prepare_step(device, use_graph, **options):
    """Return a harness and a runner with a step's inputs loaded, and all kernels warmed up."""
    harness = WorkerHarness(device, max_requests=2, scalars=SCALARS, **options)
    harness.worker.warm_up()
    runner = StepRunner(harness, 2, use_graph)
    harness.prefill(["a", "b"], [0, 0], [5, 3])
    harness.prepare(["a", "b"])
    runner.run_step([1, 1])
    runner.load_inputs([2, 3])
    return harness, runner


@parametrize_graph
@pytest.mark.parametrize(
    ("mode", "wait_for_fence"), [("step", True), ("reads", True), ("step", False)]
)
def test_fence_protects_commit_inputs(device, use_graph, mode, wait_for_fence):
    """SGLang 26380: the scheduler's stream overwrote data still being read."""
    harness, runner = _prepare_step(device, use_graph, fence=mode)
    next_inputs = harness.make_commit_inputs([6, 6])
    forward, scheduler = _make_streams()
    with torch.cuda.stream(forward):
        stall_stream()
        runner.run()
    with torch.cuda.stream(scheduler):
        if wait_for_fence:
            harness.worker.fence.wait()
        for buffer, values in zip(runner.commit_inputs, next_inputs, strict=True):
            buffer.copy_(values)
    torch.cuda.synchronize()
    assert runner.matches_oracle() == wait_for_fence


@pytest.mark.parametrize("wait_for_fence", [True, False])
def test_fence_protects_prefill_inputs(device, wait_for_fence):
    harness, runner = _prepare_step(device, use_graph=False, fence="reads")
    runner.run()
    kv, next_inputs = harness.make_kv(4), harness.make_kv(4)
    harness.oracle.prefill(["a"], [90], [4], kv)
    forward, scheduler = _make_streams()
    with torch.cuda.stream(forward):
        stall_stream()
        harness.worker.prefill(["a"], [90], [4], kv)
    if wait_for_fence:
        harness.worker.fence.wait(scheduler)
    with torch.cuda.stream(scheduler):
        kv.copy_(next_inputs)
    torch.cuda.synchronize()
    runner.load_inputs([1, 1])
    runner.run()
    assert runner.matches_oracle() == wait_for_fence


def _make_delayed_step(harness, runner, use_graph):
    """Return `runner`'s step with a delay of about 0.5 s between `commit` and `attend`."""

    def forward():
        harness.worker.commit(*runner.commit_inputs)
        torch.cuda._sleep(10**9)
        runner.out = harness.worker.attend(1, *runner.attend_inputs)

    torch.cuda._sleep(1)
    return capture_calls(forward).replay if use_graph else forward


@parametrize_graph
@pytest.mark.parametrize("mode", ["reads", "step"])
def test_fence_waits_for_attend_only_in_step_mode(device, use_graph, mode):
    harness, runner = _prepare_step(device, use_graph, fence=mode)
    run = _make_delayed_step(harness, runner, use_graph)
    forward, scheduler = _make_streams()
    step_done, fence_passed = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    with torch.cuda.stream(forward):
        run()
        step_done.record()
    with torch.cuda.stream(scheduler):
        harness.worker.fence.wait()
        fence_passed.record()
        harness.worker.prepare(["b", "a"])  # in either mode, this waits for attention
    torch.cuda.synchronize()
    assert (fence_passed.elapsed_time(step_done) > 100) == (mode == "reads")
    assert runner.matches_oracle()


@parametrize_graph
@pytest.mark.parametrize("fence", ["step", None])
def test_scheduler_calls_wait_for_step_in_flight(device, use_graph, fence):
    harness, runner = _prepare_step(device, use_graph, fence=fence)
    run, kv = _make_delayed_step(harness, runner, use_graph), harness.make_kv(8)
    forward, scheduler = _make_streams()
    with torch.cuda.stream(forward):
        run()
    with torch.cuda.stream(scheduler):
        harness.worker.release(["a"])
        harness.worker.prefill(["successor"], [0], [8], kv)
        harness.worker.prepare(["b", "successor"])
    torch.cuda.synchronize()
    assert runner.matches_oracle() == bool(fence)


@parametrize_graph
@pytest.mark.parametrize("fence", ["step", None])
def test_step_waits_for_scheduler_calls(device, use_graph, fence):
    harness, runner = _prepare_step(device, use_graph, fence=fence)
    runner.run()
    harness.oracle.prepare(["b", "a"])
    runner.load_inputs([4, 1])
    forward, scheduler = _make_streams()
    with torch.cuda.stream(scheduler):
        stall_stream()
        harness.worker.prepare(["b", "a"])
    with torch.cuda.stream(forward):
        runner.run()
    torch.cuda.synchronize()
    assert runner.matches_oracle() == bool(fence)


def _run_as_rocm(call):
    """Run `call` as on ROCm, where the fence cannot query a capture through the CUDA driver."""
    with (
        mock.patch.object(torch.version, "hip", "7.0"),
        mock.patch.object(capture, "call_driver", side_effect=AssertionError("called the driver")),
    ):
        call()


def _wrap_eager(call):
    return call


def _wrap_graph(call):
    return capture_calls(call).replay


def _wrap_rocm_graph(call):
    return _wrap_graph(partial(_run_as_rocm, call))


# Calls 0 to 2 are a step's commit and two of its stages, and 3 to 5 those of the next step. A race
# is (setup calls, segments after a stall on the first stream, segments on the second stream).
RACES = {
    "two steps": ([], [[0, 1, 2]], [[3, 4, 5]]),
    "a commit, then a stage": ([], [[0]], [[1]]),
    "a stage, then a commit": ([0], [[1]], [[3]]),
    "piecewise": ([], [[0, 1], [2]], [[3], [4, 5]]),
}


@pytest.mark.parametrize("fence", ["step", None])
@pytest.mark.parametrize(
    ("race", "wrap_first", "wrap_second"),
    [
        ("two steps", _wrap_eager, _wrap_graph),
        ("two steps", _wrap_graph, _wrap_eager),
        ("two steps", _wrap_rocm_graph, _wrap_rocm_graph),
        *((race, _wrap_graph, _wrap_graph) for race in RACES),
    ],
)
def test_fence_keeps_host_order_across_two_streams(device, race, wrap_first, wrap_second, fence):
    harness = WorkerHarness(device, max_requests=2, fence=fence)
    steps = harness.make_commit_inputs([2, 3], [5, 3]), harness.make_commit_inputs([4, 1], [7, 6])
    attend_inputs = harness.make_attend_inputs(2)
    setup_calls, first_segments, second_segments = RACES[race]
    outs, expected = {}, {}

    def run_calls(implementation, results, calls):
        for call in calls:
            if call % 3:
                results[call] = implementation.attend(call % 3, *attend_inputs)
            else:
                implementation.commit(*steps[call // 3])

    # Run on padding first, so that no capture or first launch happens during the race.
    harness.worker.warm_up()
    harness.prepare([], pad_to=2)
    queues = [
        [wrap(partial(run_calls, harness.worker, outs, segment)) for segment in segments]
        for wrap, segments in ((wrap_first, first_segments), (wrap_second, second_segments))
    ]
    for run in (*queues[0], *queues[1]):
        run()
    harness.prefill(["a", "b"], [0, 0], [5, 3])
    harness.prepare(["a", "b"])
    run_calls(harness.worker, outs, setup_calls)
    for stream, queue in zip(_make_streams(), queues, strict=True):
        with torch.cuda.stream(stream):
            if queue is queues[0]:
                stall_stream()
            for run in queue:
                run()
    torch.cuda.synchronize()
    for segment in (setup_calls, *first_segments, *second_segments):
        run_calls(harness.oracle, expected, segment)
    max_error = max(testing.compute_relative_error(outs[call], expected[call]) for call in expected)
    assert (max_error <= TOLERANCE[harness.dtype]) == bool(fence)


@pytest.mark.parametrize(
    ("fence", "is_rocm", "num_waits", "num_records"),
    [("step", False, 1, 1), ("reads", False, 1, 2), (None, False, 0, 0), ("step", True, 4, 4)],
)
def test_captured_step_has_expected_node_counts(device, fence, is_rocm, num_waits, num_records):
    harness = WorkerHarness(device, fence=fence)
    harness.prepare([], pad_to=2)
    commit_inputs = harness.make_commit_inputs([1, 1])
    attend_inputs = harness.make_attend_inputs(2)
    node_counts = Counter()

    def run_step():
        harness.worker.commit(*commit_inputs)
        return [harness.worker.attend(stage, *attend_inputs) for stage in range(3)]

    def count_nodes():
        graph = capture.get_capture_info(torch.cuda.current_stream()).graph
        nodes, num_nodes, node_type = (ctypes.c_void_p * 64)(), ctypes.c_size_t(64), ctypes.c_int()
        capture.call_driver("cuGraphGetNodes", graph, nodes, ctypes.byref(num_nodes))
        for node in nodes[: num_nodes.value]:
            capture.call_driver(
                "cuGraphNodeGetType", ctypes.c_void_p(node), ctypes.byref(node_type)
            )
            node_counts[node_type.value] += 1

    run_step()
    capture_calls(partial(_run_as_rocm, run_step) if is_rocm else run_step, count_nodes)
    kernel, wait, record = 0, 6, 7  # values of CUgraphNodeType
    assert node_counts == Counter({kernel: 1 + 3 * 2, wait: num_waits, record: num_records})


@pytest.mark.parametrize("fence", ["step", None])
def test_fence_orders_calls_on_two_graph_branches(device, fence):
    harness, runner = _prepare_step(device, use_graph=False, fence=fence)

    def forward():
        main, side = torch.cuda.current_stream(), torch.cuda.Stream()
        side.wait_stream(main)
        torch.cuda._sleep(10**8)
        harness.worker.commit(*runner.commit_inputs)
        with torch.cuda.stream(side):
            runner.out = harness.worker.attend(1, *runner.attend_inputs)
        main.wait_stream(side)

    torch.cuda._sleep(1)
    capture_calls(forward).replay()
    assert runner.matches_oracle() == bool(fence)


def test_fence_waits_for_replay_on_other_stream_after_eager_call(device):
    harness, runner = _prepare_step(device, use_graph=True)
    out = runner.out  # the graph's output buffer
    runner.forward()  # on this stream, like the `prepare` below
    runner.load_inputs([4, 1])
    forward, _ = _make_streams()
    with torch.cuda.stream(forward):
        stall_stream()
        runner.run()
    harness.worker.prepare(["b", "a"])
    torch.cuda.synchronize()
    assert harness.matches_oracle(out, 1, runner.attend_inputs)


def test_fence_orders_many_queued_steps_on_two_streams(device):
    harness, runner = _prepare_step(device, use_graph=True)
    outs = runner.out.new_empty(20, *runner.out.shape)
    runner.run()
    forward, scheduler = _make_streams()
    with torch.cuda.stream(forward):
        stall_stream()
    batches = [["a", "b"], ["b", "a"]] * 10
    for batch, out in zip(batches, outs, strict=True):
        with torch.cuda.stream(scheduler):
            harness.worker.prepare(batch)
        with torch.cuda.stream(forward):
            runner.run()
            out.copy_(runner.out)
    torch.cuda.synchronize()
    for batch, out in zip(batches, outs, strict=True):
        harness.oracle.prepare(batch)
        harness.oracle.commit(*runner.commit_inputs)
        assert harness.matches_oracle(out, 1, runner.attend_inputs)


def test_host_calls_raise_during_capture(device):
    harness, runner = _prepare_step(device, use_graph=False)
    assert_unchanged, kv = harness.take_snapshot(), harness.make_kv(1)

    def forward():
        runner.forward()
        for call in (
            lambda: harness.worker.prepare(["b"]),
            lambda: harness.worker.release(["a"]),
            harness.worker.restore,
            harness.worker.warm_up,
            lambda: harness.worker.prefill(["a"], [0], [1], kv),
        ):
            with pytest.raises(RuntimeError, match="can be captured"):
                call()

    capture_calls(forward)
    assert_unchanged()


@parametrize_configs
def test_warm_up_prevents_later_compilation(device, config, monkeypatch):
    """vLLM 41834 and 49349: serving kept compiling. Triton 10596: a mutation ran twice."""
    monkeypatch.setattr(launcher, "_loaded_kernels", {})
    harness = WorkerHarness(device, config, max_requests=17)
    kv = harness.make_kv(300)
    # A new target misses the ops' launch caches, so `warm_up` must load each kernel itself.
    uncached_target = UncachedTarget(*get_target(device.index))
    with planning_for(uncached_target):
        harness.worker.warm_up(block_sizes=[2])
        assert launcher._loaded_kernels
        monkeypatch.setattr(
            triton.knobs.runtime,
            "jit_cache_hook",
            mock.Mock(side_effect=AssertionError("compiled")),
        )
        for length in range(1, 301):
            harness.worker.prefill([0], [0], [length], kv[:length])
        harness.call_both("prefill", [0, 1], [0, 0], [3, 4], kv[1:8])
        for num_rows in (1, 2, 15, 16, 17):
            harness.prepare(range(num_rows))
            tokens, accepted, positions = harness.make_commit_inputs(
                [3] * num_rows, width=3 + num_rows % 4
            )
            accepted = accepted.int() if num_rows % 2 else accepted
            positions = positions.int() if num_rows > 15 else positions
            *packed, offsets = harness.pack_commit_inputs(
                (tokens, accepted, positions), [3] * num_rows
            )
            harness.call_both("commit", tokens, *map(make_misaligned, (accepted, positions)))
            harness.call_both("commit", *packed, offsets.int() if num_rows < 3 else offsets)
            attend_inputs = harness.make_attend_inputs(num_rows)
            assert harness.matches_oracle(
                harness.worker.attend(2, *attend_inputs), 2, attend_inputs
            )
            harness.check_attend(num_rows, block_size=2)
        harness.worker.load([1], harness.worker.export([0]))
        assert harness.get_counters(1)[0] == [3 + 5 * 3]
        harness.release(range(17))
        harness.prepare([], 7)
        commit_inputs = harness.make_commit_inputs([3] * 7)
        attend_inputs = harness.make_attend_inputs(7)
        graph = capture_calls(
            lambda: harness.worker.commit(*commit_inputs),
            lambda: harness.worker.attend(0, *attend_inputs),
        )
        harness.prepare(["unseen size"], 7)
        graph.replay()
        assert harness.get_counters("unseen size") == ([3], [3])
