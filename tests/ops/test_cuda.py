"""Behavior that needs a GPU: CUDA graphs, streams, compilation, allocation and races."""

from unittest import mock

import pytest
import torch
import triton
from cases import (
    FLASH,
    NUM_ROW_KINDS,
    UncachedTarget,
    all_kernels,
    as_tuple,
    assert_same_bits,
    make_case,
    make_misaligned,
    view_as_bits,
)

from dspark.kernels.runtime.target import get_target
from dspark.testing import capture_graph, count_host_syncs

pytestmark = pytest.mark.gpu


@pytest.fixture
def compile_hook(monkeypatch):
    """A mock that every compile calls, with the cache of loaded kernels emptied."""
    hook = mock.Mock(return_value=None)
    monkeypatch.setattr(triton.knobs.runtime, "jit_post_compile_hook", hook)
    monkeypatch.setattr("dspark.kernels.runtime.launcher._loaded_kernels", {})
    return hook


@pytest.fixture
def make_cold_case(device, op, geometry, target, compile_hook):
    """A function that builds mixed batches. The first of them to run has to compile."""
    uncached_target = UncachedTarget(*(target or get_target(device.index)))
    return lambda rows: make_case(op, device, rows, geometry, mixed=True, target=uncached_target)


@all_kernels
def test_graph_replay_reads_current_inputs(device, op, geometry, target):
    captured = make_case(op, device, NUM_ROW_KINDS, geometry, target=target)
    captured()
    graph, (results,) = capture_graph([captured])
    for mixed in (True, False):
        new_case = make_case(op, device, NUM_ROW_KINDS, geometry, mixed=mixed, target=target)
        for name, tensor in captured.tensors.items():
            tensor.copy_(new_case[name])
        graph.replay()
        expected = (*as_tuple(new_case.check()), *new_case.mutated.values())
        assert_same_bits((*as_tuple(results), *captured.mutated.values()), expected)


@all_kernels
def test_op_does_not_compile_after_warm_up(make_cold_case, compile_hook, op):
    make_cold_case(3)()
    assert compile_hook.called
    compile_hook.reset_mock()
    pool = make_cold_case(17)
    for rows in range(1, 301) if op == "write_windows" else (1, 2, 15, 16, 17, 300):
        case = pool.take_rows([row % 17 for row in range(rows)])
        case()
        case.map(make_misaligned, case.index_names & set(case.op_info.batched))()
    new_case = make_cold_case(17)  # the repeated rows above raced for the pool's state
    new_case.map(make_misaligned, new_case.index_names).check()
    assert not compile_hook.called


def assert_capture_matches_eager_call(case):
    eager = case.clone()
    graph, (results,) = capture_graph([case])
    graph.replay()
    expected = (*as_tuple(eager.check()), *eager.mutated.values())
    assert_same_bits((*as_tuple(results), *case.mutated.values()), expected)


@all_kernels
def test_op_supports_new_batch_size_during_capture(make_cold_case):
    make_cold_case(3)()
    assert_capture_matches_eager_call(make_cold_case(29))


@pytest.mark.parametrize(("op", "geometry", "target"), [("window_attention", FLASH, None)])
def test_op_compiles_unaligned_variant_during_capture(make_cold_case, compile_hook):
    case = make_cold_case(3)
    case()
    assert compile_hook.call_count == 2
    assert_capture_matches_eager_call(case.map(make_misaligned, ["q"]))
    assert compile_hook.call_count == 4


def test_advance_slots_runs_once_with_cold_cache(device, compile_hook, monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    case = make_case("advance_slots", device, 1, target=UncachedTarget(*get_target(device.index)))
    for name, value in dict(slots=1, ctx_len=100, num_accepted=3).items():
        case[name].fill_(value)
    case()
    assert compile_hook.called
    assert case["ctx_len"].tolist() == [100, 103, 100]


@all_kernels
def test_op_does_not_synchronize_with_host(make_cold_case):
    case = make_cold_case(NUM_ROW_KINDS)
    assert count_host_syncs(next(iter(case.tensors.values())).cpu) > 0
    assert [count_host_syncs(case), count_host_syncs(case)] == [0, 0]


@all_kernels
def test_op_runs_on_current_stream(device, op, geometry, target):
    source_case = make_case(op, device, 3, geometry, target=target)
    expected, case = source_case.run_copy(), source_case.clone()
    for tensor in case.tensors.values():
        tensor.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        for name, tensor in case.tensors.items():
            tensor.copy_(source_case[name])
        results = as_tuple(case())
    torch.cuda.synchronize()
    assert_same_bits((*results, *case.mutated.values()), expected)


@all_kernels
def test_op_allocates_only_results_and_declared_scratch(device, op, geometry, target):
    def get_requested_bytes():
        return torch.cuda.memory_stats()["requested_bytes.all.allocated"]

    case = make_case(op, device, NUM_ROW_KINDS, geometry, mixed=True, target=target)
    launches, scratch, *_ = case.plan(target or get_target(device.index))
    assert case.op_info.scratch or len(launches) > 1 or not scratch
    before = get_requested_bytes()
    results = as_tuple(case())
    sizes = (tensor.untyped_storage().nbytes() for tensor in (*results, *scratch))
    assert get_requested_bytes() - before == sum(sizes)


@all_kernels
@pytest.mark.parametrize("rows", [2, 60])  # idle SMs, and several tiles per SM
def test_op_is_bitwise_deterministic(device, op, geometry, target, rows):
    case = make_case(op, device, rows, geometry, mixed=True, target=target)
    first = case.run_copy()
    changed = [
        (view_as_bits(repeated) != view_as_bits(result)).any()
        for _ in range(100)
        for repeated, result in zip(case.run_copy(), first, strict=True)
    ]
    assert torch.stack(changed).sum() == 0
