"""Tests of steps that use the dispatcher: under `torch.compile`, or on tensor subclasses."""

from unittest import mock

import pytest
import torch
from cases import assert_same_bits
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.profiler import ProfilerActivity, profile
from worker_harness import SCALARS, TINY_CONFIG, WorkerHarness

import dspark

pytestmark = pytest.mark.host_logic


@pytest.fixture
def harness(device):
    harness = WorkerHarness(device, scalars=SCALARS)
    harness.prefill(["a", "b"], [0, 0], [20, 3])
    harness.prepare(["a", "b"])
    torch.compiler.reset()
    with torch._inductor.config.patch(force_disable_caches=True, compile_threads=1):
        yield harness
    torch.compiler.reset()


def test_step_compiles_with_fullgraph(harness):
    worker = harness.worker

    @torch.compile(fullgraph=True)
    def run_step(commit_inputs, attend_inputs):
        worker.commit(*commit_inputs)
        return worker.attend(2, *attend_inputs), worker.scalars()["temperature"], worker.slots()

    worker.set_scalars(["a"], temperature=0.5)
    for batch, widths in ((["a", "b"], [3, 1]), (["b", "a"], [2, 6])):
        harness.prepare(batch)
        commit_inputs = harness.pack_commit_inputs(harness.make_commit_inputs([2, 1]), widths)
        attend_inputs = harness.make_attend_inputs(2)
        out, temperature, slots = run_step(commit_inputs, attend_inputs)
        harness.oracle.commit(*commit_inputs)
        assert harness.matches_oracle(out, 2, attend_inputs)
        assert temperature[batch.index("a")] == 0.5 and slots[batch.index("b")] == 1


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
def test_compiled_step_reads_faults_and_jumps_in_order(harness, backend):
    worker = harness.worker

    @torch.compile(fullgraph=True, backend=backend)
    def run_step(kv, accepted, positions):
        previous_faults = worker.faults.clone()
        worker.commit(kv, accepted, positions)
        return previous_faults, torch.where(worker.faults == 0, accepted, -1), worker.jumps.clone()

    for accepted, positions, expected in [
        ([7, 2], [20, 3], [[0, 0], [-1, 2], [0, 0]]),
        ([1, 9], [18, 6], [[2, 0], [1, -1], [-2, 1]]),
    ]:
        results = run_step(*harness.make_commit_inputs(accepted, positions))
        assert [result.tolist() for result in results] == expected
    assert worker.faults.tolist() == [0, 2]


@pytest.mark.gpu
def test_compiled_step_is_one_graph_launch_with_reduce_overhead(harness):
    worker = harness.worker

    @torch.compile(fullgraph=True, mode="reduce-overhead")
    def forward(commit_inputs, attend_inputs):
        worker.commit(*commit_inputs)
        return worker.attend(0, *attend_inputs), worker.attend(2, *attend_inputs), worker.faults + 1

    def run_step(batch, accepted):
        harness.prepare(batch)
        commit_inputs = harness.make_commit_inputs(accepted)
        attend_inputs = harness.make_attend_inputs(2)
        torch.compiler.cudagraph_mark_step_begin()
        with torch.no_grad():
            first, last, faults = forward(commit_inputs, attend_inputs)
        harness.oracle.commit(*commit_inputs)
        assert harness.matches_oracle(first, 0, attend_inputs)
        assert harness.matches_oracle(last, 2, attend_inputs)
        assert faults.tolist() == [1, 1]

    worker.warm_up()
    for num_accepted in (1, 2, 3):  # PyTorch warms up, records and replays
        run_step(["a", "b"], [num_accepted, 1])
    with (
        mock.patch.object(worker.state, "commit", side_effect=AssertionError("ran eagerly")),
        profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler,
    ):
        run_step(["b", "a"], [6, 2])
        run_step(["c", "b"], [2, 3])
    assert sum(event.name.startswith("cudaGraphLaunch") for event in profiler.events()) == 2
    assert harness.get_counters("a", "b", "c") == ([28, 15, 2], [8, 8, 2])


@pytest.mark.parametrize("wrapped_index", range(7))
def test_step_accepts_async_collective_tensor_as_any_input(harness, wrapped_index):
    """An `AsyncCollectiveTensor` wraps another tensor, and has no storage of its own."""
    plain = (
        harness.make_kv(2),
        *harness.pack_commit_inputs(harness.make_commit_inputs([2, 1], [22, 3]), [3, 1]),
        *harness.make_attend_inputs(2),
    )
    inputs = [AsyncCollectiveTensor(t) if i == wrapped_index else t for i, t in enumerate(plain)]
    for implementation, tensors in ((harness.oracle, plain), (harness.worker, inputs)):
        implementation.prefill(["a"], [20], [2], tensors[0])
        implementation.commit(*tensors[1:5])
    out = harness.worker.attend(1, *inputs[5:])
    assert harness.matches_oracle(out, 1, plain[5:])
    assert_same_bits(out, harness.worker.attend(1, *plain[5:]))


@pytest.mark.parametrize("name", ["kv_norm_weight", "attn_sink", "freqs"])
def test_constructor_rejects_wrapper_subclass(harness, name):
    weight, sink = harness.weights
    tensors_by_name = dict(kv_norm_weight=weight, attn_sink=sink, freqs=harness.worker.state.freqs)
    with pytest.raises(TypeError, match=f"{name}: expected a plain tensor"):
        dspark.Worker(
            TINY_CONFIG, **tensors_by_name | {name: AsyncCollectiveTensor(tensors_by_name[name])}
        )
