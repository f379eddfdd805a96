"""Tests of the worker's methods, one behavior each."""

import dataclasses

import numpy as np
import pytest
import torch
from cases import assert_accurate, make_misaligned, make_strided
from worker_harness import SCALARS, TINY_CONFIG, StepRunner, WorkerHarness, parametrize_configs

import dspark


@pytest.fixture
def harness(device):
    return WorkerHarness(device, scalars=SCALARS)


@parametrize_configs
def test_attend_matches_oracle_on_mixed_batch(device, config):
    harness = WorkerHarness(device, config)
    harness.prefill(["long", ("short", 2**64)], [0, 0], [config.window_size + 5, 2])
    harness.prepare([("short", 2**64), None, "long"], pad_to=4)
    for stage, accepted in enumerate([[1, 6, 3, 2], [6, 2, 1, 6], [4, 4, 5, 1]]):
        out = harness.run_step(
            accepted, None if stage else [2, 1000, config.window_size + 5, 7], stage
        )
        assert not out[3].any()


@pytest.mark.parametrize(
    "overrides",
    [
        dict(window_size=3, n_stages=2),  # a step accepts more tokens than the window holds
        dict(q_norm=False, eps=1e-20, rope_theta=500.0),
    ],
)
def test_attend_matches_oracle_with_config_overrides(device, overrides):
    harness = WorkerHarness(device, dataclasses.replace(TINY_CONFIG, **overrides))
    harness.prefill(["a"], [0], [7])
    harness.prepare(["a"])
    harness.run_step([6])
    harness.run_step([1])


def test_commit_stores_more_tokens_than_one_tile(device):
    harness = WorkerHarness(device, dataclasses.replace(TINY_CONFIG, block_size=11, window_size=16))
    harness.prepare(["a", "b"])
    harness.run_step([12, 9], [3, 40])
    harness.run_step([8, 12], stage=2)


def test_worker_supports_float32_weights_with_bfloat16_data(harness):
    weight, sink = (torch.nn.Parameter(tensor) for tensor in harness.weights)
    with torch.inference_mode():
        worker = dspark.Worker(TINY_CONFIG, weight, sink, dtype=torch.bfloat16)
    kv, *index_tensors = harness.make_commit_inputs([3])
    attend_inputs = [tensor.bfloat16() for tensor in harness.make_attend_inputs(1)]
    for implementation in (worker, harness.oracle):
        implementation.prepare(["a"])
        implementation.commit(kv.bfloat16(), *index_tensors)
    out = worker.attend(0, *attend_inputs)
    assert out.dtype == torch.bfloat16 and not out.requires_grad
    assert_accurate(out, harness.oracle.attend(0, *attend_inputs))


def test_prefill_counters_match_upstream_seeding(harness):
    harness.prefill([7], [0], [3])
    assert harness.get_counters(7) == ([3], [3])
    harness.prefill([7], [3], [2])
    assert harness.get_counters(7) == ([5], [5])
    written = harness.worker.state.kv_windows[0, 0, :, 0].isfinite()
    assert written.nonzero().flatten().tolist() == [1, 2, 3, 4, 5]


def test_commit_counters_match_upstream_bootstrap(harness):
    harness.prepare([1000, 1001])
    harness.run_step([1, 2], [4016, 87], width=2)
    assert harness.get_counters(1000, 1001) == ([4017, 89], [1, 2])
    harness.run_step([2, 3])
    assert harness.get_counters(1000, 1001) == ([4019, 92], [3, 5])


def test_prefill_extends_committed_tokens(harness):
    harness.prepare(["a"])
    harness.commit([3], [20])
    harness.prefill(["a"], [23], [2])
    assert harness.get_counters("a") == ([25], [5])
    harness.run_step([1])


def test_worker_state_is_unchanged_by_empty_calls(harness):
    harness.prefill(["a"], [0], [3])
    assert_unchanged = harness.take_snapshot()
    harness.prefill(["a", "new"], [50, 0], [0, 0])
    harness.prefill([], [], [])
    harness.release(["never seen"])
    harness.worker.load([], harness.worker.export([]))
    harness.prepare([])
    assert harness.run_step([]).shape == (0, 5, 4, 8)
    assert_unchanged()


def test_window_persists_while_request_is_unscheduled_or_only_commits(harness):
    harness.prefill(["a", "empty", "b"], [0, 0, 0], [4, 0, 3])
    harness.prepare(["b"])
    harness.commit([2])
    harness.commit([1])
    harness.prepare(["b", "a"])
    harness.run_step([1, 1])
    assert harness.get_counters("a", "b") == ([5, 7], [5, 7])


def test_prefill_accepts_host_arrays(harness):
    kv = harness.make_kv(5)
    harness.worker.prefill(torch.tensor([4, 5]), np.array([0, 9]), list(torch.tensor([2, 3])), kv)
    assert harness.get_counters(4, 5) == ([2, 12], [2, 3])


def test_replay_matches_oracle_after_later_host_calls(harness):
    small, large = StepRunner(harness, 2), StepRunner(harness, 4)
    harness.prefill(["a"], [0], [5])
    harness.prepare(["a", "b"], 2)
    harness.prepare(["b", "a"], 2)
    small.run_step([2, 1], [300, 5])
    small.run_step([1, 3])  # no prepare: "b" is not cleared again
    harness.release(["b"])
    harness.prefill(["c", "d", "e"], [0, 0, 0], [2, 3, 4])  # one reuses the slot of "b"
    small.run_step([6, 1])  # no prepare: the released row is padding
    harness.worker.warm_up()
    harness.prepare(["e", "d", "c", "a"], 4)
    large.run_step([1, 1, 2, 2])
    assert harness.get_counters("e", "d", "c", "a") == ([5, 4, 4, 12], [5, 4, 4, 8])


def test_prepare_releases_before_allocating(device):
    harness = WorkerHarness(device, max_requests=3, scalars=SCALARS)
    harness.prefill(["a", "b", "idle"], [0, 0, 0], [5, 3, 2])
    harness.worker.set_scalars(["a", "b", "idle"], seed=7)
    harness.prepare(["a", "b"])
    harness.prepare(["a", "b"], release=["idle", "never seen"])
    assert list(harness.worker.requests) == ["a", "b"]
    harness.run_step([1, 1])
    harness.prepare(["c", "b", "d"], release=["a", "b", "a"])  # "b" gets an empty window
    harness.run_step([1, 2, 3], [6, 4, 2])
    assert harness.get_counters("c", "b", "d") == ([7, 6, 5], [1, 2, 3])
    assert harness.worker.scalars()["seed"].tolist() == [-1] * 3


def test_step_checks_and_supports_changed_layouts(harness):
    harness.prepare(["a", "b"])
    harness.run_step([2, 1])
    for transform in (make_strided, make_misaligned, torch.clone):
        harness.call_both("commit", *map(transform, harness.make_commit_inputs([1, 3])))
        attend_inputs = harness.make_attend_inputs(2)
        assert harness.matches_oracle(
            harness.worker.attend(1, *map(transform, attend_inputs)), 1, attend_inputs
        )
    with pytest.raises(TypeError, match="q: expected dtype"):
        harness.worker.attend(1, attend_inputs[0].half(), attend_inputs[1])
    with pytest.raises(TypeError, match="block_kv: expected a tensor"):
        harness.worker.attend(1, attend_inputs[0], np.zeros((2, 5, 8)))


def test_scalars_follow_batch_order_and_reset_on_release(device):
    harness = WorkerHarness(device, max_requests=2, max_rows=3, scalars=SCALARS)
    runner, worker = StepRunner(harness, 3), harness.worker

    def read_scalars():
        runner.run()
        return {name: values.tolist() for name, values in runner.scalars.items()}

    worker.admit(["a", "b"], temperature=[0.5, 2], seed=[2**63 - 1, 7])
    worker.prepare(["b", "a"], pad_to=3)
    worker.set_scalars(["a", "b"], top_k=40, greedy=[True, False])
    assert read_scalars() == dict(
        temperature=[2, 0.5, 1], top_k=[40, 40, 0], seed=[7, 2**63 - 1, -1], greedy=[0, 1, 0]
    )
    worker.release(["a"])
    worker.prepare(["c", "b"], pad_to=3)
    assert read_scalars() == dict(
        temperature=[1, 2, 1], top_k=[0, 40, 0], seed=[-1, 7, -1], greedy=[0] * 3
    )


def test_commit_faults_only_the_request_past_max_position(harness):
    limit = TINY_CONFIG.max_position
    assert harness.worker.fits([5, limit]) and not harness.worker.fits([5, limit + 1])
    harness.prefill(["at_limit", "short"], [limit - 2, 0], [2, 3])
    harness.prepare(["at_limit", "short"])
    harness.run_step([1, 1])
    assert harness.worker.faults.tolist() == [0, 0]
    harness.commit([1, 1])
    attend_inputs = harness.make_attend_inputs(2)
    expected = harness.oracle.attend(0, *attend_inputs)
    expected[0] = torch.nan
    assert_accurate(harness.worker.attend(0, *attend_inputs), expected)
    assert harness.worker.faults.tolist() == [dspark.Fault.POSITION, dspark.Fault.NONE]


@parametrize_configs
def test_attend_supports_smaller_block_size(device, config):
    """vLLM 49164: a block of fewer rows than the checkpoint's raised an error."""
    harness = WorkerHarness(device, config)
    harness.prefill(["a"], [0], [20])
    harness.prepare(["a"])
    harness.commit([3])
    assert harness.check_attend(1, block_size=2).shape == (1, 2, config.n_heads, config.head_dim)


def test_attend_after_prefill_needs_no_commit(harness):
    harness.prefill(["a"], [0], [20])
    harness.prepare(["a", "no position yet"], pad_to=3)
    out = harness.check_attend(3)
    assert out[0].isfinite().all() and out[1].isnan().all() and not out[2].any()


def test_slots_exclude_padding_from_verify_budget(harness):
    harness.worker.admit(["a", "b"])
    harness.prepare(["b", "a"], pad_to=4)
    slots = harness.worker.slots()
    assert slots.tolist() == [1, 0, -1, -1]
    confidences = torch.tensor([[0.9] * 5] * 2 + [[1.0] * 5] * 2, device=harness.device)
    assert torch.ops.dspark.verify_lens(confidences, 6, slots).tolist() == [4, 4, 0, 0]
    harness.prepare(["c", "b"], pad_to=3, release=["a"])
    harness.release(["b"])
    assert harness.worker.slots().tolist() == [2, -1, -1]
    harness.prepare(["d", "e"])  # a slot's second handle differs from its index
    assert harness.worker.slots().tolist() == [3, 0] and slots.tolist() == [1, 0, -1, -1]


@pytest.mark.parametrize("convert", [torch.clone, torch.view_as_complex], ids=["real", "complex"])
def test_worker_uses_engine_rope_table_by_reference(device, convert):
    table = convert(TINY_CONFIG.phases(torch.arange(40, device=device)))
    harness = WorkerHarness(device, freqs=table)
    assert harness.worker.state.freqs.data_ptr() == table.data_ptr()
    assert harness.worker.fits([28]) and not harness.worker.fits([29])
    harness.prefill(["a", "b"], [0, 0], [28, 28])
    harness.prepare(["a", "b"])
    harness.run_step([6, 1])  # the block of "a" ends on the table's last row
    harness.worker.commit(*harness.make_commit_inputs([1, 1], [28, 29]))
    assert harness.worker.faults.tolist() == [dspark.Fault.NONE, dspark.Fault.POSITION]
    table.zero_()
    harness.worker.restore()
    assert not table.any()  # `restore` does not write the engine's table


def _make_device_tensor(harness, *values):
    return torch.tensor(values, device=harness.device if harness.device.type == "cuda" else "meta")


def _commit_with_transform(harness, index, transform):
    arguments = list(harness.make_commit_inputs([1, 1]))
    arguments[index] = transform(arguments[index])
    harness.worker.commit(*arguments)


def _make_packed_inputs(harness):
    return harness.pack_commit_inputs(harness.make_commit_inputs([1, 1]), [2, 1])


INVALID_CALLS = [
    (RuntimeError, "no free rolling-window slots", lambda h, w: w.prepare(["a", 1, 2, 3])),
    (RuntimeError, "no free", lambda h, w: w.prefill([1, 2, 3], [0] * 3, [1] * 3, h.make_kv(3))),
    (RuntimeError, "no free", lambda h, w: w.admit([1, 2, 3], top_k=5)),
    (
        RuntimeError,
        "at most 3 new .*got 4.*max_requests = 4",
        lambda h, w: w.prepare([1, 2, 3, 4], release=["a"]),
    ),
    (ValueError, "max_rows = 4", lambda h, w: w.prepare(["c"], pad_to=5, release=["a"])),
    (ValueError, "duplicate id 'c'", lambda h, w: w.prepare(["c", "a", "c"])),
    (
        ValueError,
        "duplicate id 'a'",
        lambda h, w: w.prefill(["a", "a"], [3, 4], [1, 1], h.make_kv(2)),
    ),
    (ValueError, "max_rows = 4, got 5", lambda h, w: w.prepare(["c"], pad_to=5)),
    (ValueError, "pad_to: expected at least 2", lambda h, w: w.prepare(["c", "a"], pad_to=1)),
    (ValueError, "'c'.*max_position", lambda h, w: w.prepare(["a", "c"], lengths=[3, 8193])),
    (ValueError, "'c'.*max_position", lambda h, w: w.prefill(["c"], [8191], [2], h.make_kv(2))),
    (ValueError, "kv: .*sum of lengths", lambda h, w: w.prefill(["c"], [0], [2], h.make_kv(3))),
    (ValueError, "lengths: expected 1 ", lambda h, w: w.prefill(["c"], [0], [1, 1], h.make_kv(2))),
    (ValueError, "first_positions: .* 0", lambda h, w: w.prefill(["c"], [-1], [1], h.make_kv(1))),
    (TypeError, "lengths: .*integer", lambda h, w: w.prefill(["c"], [0], [1.0], h.make_kv(1))),
    (TypeError, "request_ids: expected a sequence", lambda h, w: w.release("ab")),
    (TypeError, "unhashable", lambda h, w: w.release(["a", []])),
    (TypeError, "request_ids: .*host values", lambda h, w: w.prepare(_make_device_tensor(h, 1, 2))),
    (
        TypeError,
        "request_ids: .*host values",
        lambda h, w: w.release(list(_make_device_tensor(h, 1, 2))),
    ),
    (
        TypeError,
        "pad_to: .*host values",
        lambda h, w: w.prepare(["c"], _make_device_tensor(h, 2)[0]),
    ),
    (TypeError, "lengths: .*host values", lambda h, w: w.fits(_make_device_tensor(h, 1))),
    (
        TypeError,
        "top_k: .*host values",
        lambda h, w: w.admit(["c"], top_k=_make_device_tensor(h, 1)),
    ),
    (TypeError, "top_k: expected ints", lambda h, w: w.admit(["a"], seed=3, top_k=0.5)),
    (ValueError, "seed: .*int64", lambda h, w: w.admit(["c"], seed=2**63)),
    (ValueError, "top_p: .*declared", lambda h, w: w.set_scalars(["a"], top_k=3, top_p=0.9)),
    (ValueError, "unknown request 'c'", lambda h, w: w.set_scalars(["a", "c"], top_k=3)),
    (ValueError, "unknown request 'c'", lambda h, w: w.export(["c"])),
    (ValueError, "kv: .*prepared batch", lambda h, w: w.commit(*h.make_commit_inputs([1]))),
    (ValueError, "kv: .*B\\+1 = 6", lambda h, w: w.commit(*h.make_commit_inputs([1, 1], width=7))),
    (
        ValueError,
        "kv: expected D = 8",
        lambda h, w: _commit_with_transform(h, 0, lambda t: t[..., :4]),
    ),
    (TypeError, "kv: expected dtype", lambda h, w: _commit_with_transform(h, 0, torch.Tensor.half)),
    (
        TypeError,
        "num_accepted: .*tensor",
        lambda h, w: _commit_with_transform(h, 1, torch.Tensor.tolist),
    ),
    (
        ValueError,
        "input_positions: .*device",
        lambda h, w: _commit_with_transform(h, 2, lambda t: t.to("meta")),
    ),
    (ValueError, "stage: expected 0 to 2", lambda h, w: w.attend(3, *h.make_attend_inputs(2))),
    (
        ValueError,
        "q: expected B from 1 to .* 5",
        lambda h, w: w.attend(0, *h.make_attend_inputs(2, 6)),
    ),
    (
        ValueError,
        "block_kv: expected B",
        lambda h, w: w.attend(0, h.make_attend_inputs(2)[0], h.make_attend_inputs(2, 3)[1]),
    ),
    (ValueError, "q: .*prepared batch", lambda h, w: w.attend(0, *h.make_attend_inputs(3))),
    (ValueError, "block_sizes: expected 1 to B = 5", lambda h, w: w.warm_up([2, 6])),
    (ValueError, "block_sizes: expected 1 to B = 5", lambda h, w: w.warm_up([0])),
    (ValueError, "kv: expected shape", lambda h, w: w.commit(*_make_packed_inputs(h)[:3])),
    (
        ValueError,
        "offsets: .*= 3",
        lambda h, w: w.commit(*_make_packed_inputs(h)[:3], _make_packed_inputs(h)[3][1:]),
    ),
]


def test_worker_state_is_unchanged_by_invalid_calls(harness):
    harness.prefill(["a"], [0], [3])
    harness.prepare(["b", "a"])
    assert_unchanged = harness.take_snapshot()
    for error, message, call in INVALID_CALLS:
        with pytest.raises(error, match=message):
            call(harness, harness.worker)
        assert_unchanged()
    harness.run_step([2, 1], [40, 3])
    harness.prepare(["c", "a", "d", "b"])
    harness.run_step([1, 1, 1, 1])
    assert harness.worker.scalars()["seed"].tolist() == [-1] * 4


def test_constructor_rejects_invalid_arguments(harness):
    (weight, sink), freqs = harness.weights, harness.worker.state.freqs
    for message, arguments, options in [
        ("kv_norm_weight: expected S = 3", (weight[:2], sink), {}),
        ("attn_sink: expected H = 4", (weight, sink[:, :2]), {}),
        ("max_requests: expected at least 1", (weight, sink, 0), {}),
        ("dtype: expected", (weight, sink), dict(dtype=torch.float64)),
        ("freqs: expected more than 12 rows", (weight, sink), dict(freqs=freqs[:12])),
        ("freqs: expected R/2 = 2", (weight, sink), dict(freqs=freqs[:, :1])),
        ("freqs: expected dtype", (weight, sink), dict(freqs=freqs.bfloat16())),
        ("fence: expected", (weight, sink), dict(fence=True)),
        ("stop: expected a bool, int or float", (weight, sink), dict(scalars={"stop": "."})),
    ]:
        with pytest.raises((ValueError, TypeError), match=message):
            dspark.Worker(TINY_CONFIG, *arguments, **options)


def test_warm_up_preserves_state_during_step(harness):
    harness.prefill(["a"], [0], [3])
    harness.prepare(["a", "new"])
    harness.commit([2, 1], [3, 50])
    assert_unchanged = harness.take_snapshot()
    harness.worker.warm_up(block_sizes=[2])
    assert_unchanged()
    harness.check_attend(2)
