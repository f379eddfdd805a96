"""Regression tests for bugs reported against inference engines, each reduced to a minimal case."""

import dataclasses

import pytest
import torch
from cases import assert_accurate, assert_same_bits, select_by_device
from worker_harness import TINY_CONFIG, StepRunner, WorkerHarness, parametrize_configs

from dspark import Worker, reference
from dspark.oracle import Oracle


def _commit_and_attend(worker, commit_inputs, attend_inputs, rows=slice(None)):
    worker.commit(*(tensor[rows] for tensor in commit_inputs))
    return worker.attend(0, *(tensor[rows] for tensor in attend_inputs))


@parametrize_configs
def test_decode_only_requests_match_single_request_runs(device, config):
    """TensorRT-LLM 16767: requests without a local prefill shared a slot."""
    batched, *single_harnesses = (WorkerHarness(device, config) for _ in range(3))
    batched.prepare(["a", "b"])
    for accepted, positions in (([2, 6], [1000, 37]), ([1, 3], None), ([5, 1], None)):
        commit_inputs = batched.make_commit_inputs(accepted, positions)
        attend_inputs = batched.make_attend_inputs(2)
        out = _commit_and_attend(batched.worker, commit_inputs, attend_inputs)
        batched.oracle.commit(*commit_inputs)
        assert batched.matches_oracle(out, 0, attend_inputs)
        for row, single in enumerate(single_harnesses):
            single.prepare(["only"])
            assert_same_bits(
                _commit_and_attend(single.worker, commit_inputs, attend_inputs, [row]), out[[row]]
            )


@parametrize_configs
def test_commit_ignores_nan_padding_rows(device, config):
    """TensorRT-LLM 16548: graph padding mapped to slot 0."""
    padded, unpadded = WorkerHarness(device, config), WorkerHarness(device, config)
    commit_inputs = padded.make_commit_inputs([3, 6, 6, 6], [9, 0, 0, 0])
    attend_inputs = padded.make_attend_inputs(4)
    for tensor in (commit_inputs[0], *attend_inputs):
        tensor[1:] = torch.nan
    padded.prepare(["a"], pad_to=4)
    unpadded.prepare(["a"])
    out = _commit_and_attend(padded.worker, commit_inputs, attend_inputs)
    assert_same_bits(
        out[:1], _commit_and_attend(unpadded.worker, commit_inputs, attend_inputs, [0])
    )
    assert out[0].isfinite().all() and not out[1:].any()
    states = [(p.worker.state.kv_windows, p.worker.state.counters) for p in (padded, unpadded)]
    assert_same_bits(*states)


def test_replay_preserves_state_when_all_rows_are_padding(device):
    """TensorRT-LLM 19320: the scratch slot's position grew past the RoPE table."""
    harness = WorkerHarness(device, dataclasses.replace(TINY_CONFIG, max_position=52))
    assert len(harness.worker.state.freqs) == 64
    runner = StepRunner(harness, 1)
    harness.prefill(["waiting"], [0], [3])
    harness.prepare([], pad_to=1)
    assert_unchanged = harness.take_snapshot()
    runner.load_inputs([6], [40])
    for _ in range(select_by_device(1000, 12)):  # 12 steps also exceed the table
        runner.run()
    assert_unchanged()
    assert not runner.out.any() and not harness.worker.faults.any()


@parametrize_configs
def test_attend_masks_unwritten_rows_of_new_slot(device, config):
    """TensorRT-LLM 17619: the mask exposed rows never written."""
    harness = WorkerHarness(device, config)
    harness.prepare(["a"])
    harness.run_step([2], [1000])
    assert harness.get_counters("a") == ([1002], [2])
    written = harness.worker.state.kv_windows[0, 0, :, 0].isfinite().nonzero().flatten()
    assert written.tolist() == [
        rope_position % config.window_size for rope_position in (1001, 1002)
    ]


@parametrize_configs
def test_release_frees_slots_on_preemption(device, config):
    """vllm-tt-plugin 35: preemption never freed slots."""
    harness = WorkerHarness(device, config, max_requests=2)
    harness.prefill(["A", "B"], [0, 0], [7, 2])
    harness.release(["A"])
    harness.prepare(["C", "B"])
    harness.run_step([1, 1], [7, 2])
    harness.release(["B"])
    harness.prefill(["A"], [3], [2])  # where "B" ended
    harness.prepare(["A", "C"])
    harness.run_step([1, 1])
    assert harness.get_counters("A", "C") == ([6, 9], [3, 2])


@parametrize_configs
@pytest.mark.parametrize("is_reused", [False, True])
def test_prefill_restarts_window_after_prefix_cache_hit(device, config, is_reused):
    """vLLM 47926: prefix-cache hits left unwritten rows in the window."""
    harness = WorkerHarness(device, config, max_requests=1)
    if is_reused:
        harness.prefill(["old"], [0], [21])
        harness.release(["old"])
    harness.prefill(["a"], [0], [5])
    harness.prefill(["a"], [21], [3])
    assert harness.get_counters("a") == ([24], [3])
    harness.prepare(["a"])
    harness.run_step([1])


@parametrize_configs
def test_commit_stores_every_accepted_row(device, config):
    """ATOM 1700: only the last accepted row was stored."""
    harness = WorkerHarness(device, config)
    tokens = harness.make_kv(26)
    harness.worker.prefill(["a"], [0], [10], tokens[:10])
    harness.worker.prepare(["a"])
    for position, accepted in [(10, 3), (13, 1), (14, 6)]:
        _, *counts = harness.make_commit_inputs([accepted], [position])
        harness.worker.commit(tokens[None, position : position + 6], *counts)
    kept_positions = torch.arange(max(0, 20 - config.window_size), 20, device=device)
    normed = (
        reference.apply_rms_norm(tokens[kept_positions].double(), config.eps) * harness.weights[0]
    )
    expected = reference.apply_rope(normed, config.phases(kept_positions + 1)[:, None])
    stored = harness.worker.state.kv_windows[0].transpose(0, 1)[
        (kept_positions + 1) % config.window_size
    ]
    assert_accurate(stored.flatten(1), expected.flatten(1))
    assert harness.get_counters("a") == ([20], [len(kept_positions)])


@parametrize_configs
def test_attend_matches_oracle_at_max_position(device, config):
    """SGLang 33454: the last block read past the RoPE table."""
    harness = WorkerHarness(device, config)
    harness.prefill(["a"], [config.max_position - 9], [3])
    harness.prepare(["a"])
    harness.run_step([6])
    harness.run_step([6])


@parametrize_configs
@pytest.mark.parametrize("position", [3, 1_000_000])
def test_attend_rotates_block_from_position_after_context(device, config, position):
    """ik_llama.cpp 2296: the block was rotated one position early."""
    harness = WorkerHarness(device, dataclasses.replace(config, max_position=position + 1))
    harness.prefill(["a"], [position - 3], [3])
    harness.prepare(["a"])
    harness.commit([1])
    q, block_kv = harness.make_attend_inputs(1)
    out = harness.worker.attend(0, q, block_kv)
    # Four context rows and five block rows, at consecutive RoPE positions.
    history = harness.oracle.histories["a"]
    rope_positions = torch.arange(position - 2, position + 7, device=device)
    kv_rows = torch.cat([torch.stack(history.tokens)[:, 0], block_kv[0]]).double()
    cos_sin = config.phases(rope_positions).double()
    keys = reference.apply_rope(
        reference.apply_rms_norm(kv_rows, config.eps) * harness.weights[0][0], cos_sin
    )
    queries = reference.apply_rope(
        reference.apply_rms_norm(q[0].double(), config.eps), cos_sin[4:, None]
    )
    expected = reference.compute_attention(
        queries, keys, rope_positions > 0, harness.weights[1][0], config.softmax_scale
    )
    assert_accurate(out, reference.apply_rope(expected, cos_sin[4:, None], inverse=True)[None])


@pytest.mark.gpu
@parametrize_configs
def test_attend_is_batch_invariant(device, config):
    """TokenSpeed 904: attention changed with the batch size."""
    harness = WorkerHarness(device, config, max_requests=64)
    kv = harness.make_kv(200)
    commit_inputs = harness.make_commit_inputs([4] * 64, [200] * 64)
    attend_inputs = harness.make_attend_inputs(64)
    outs = []
    for batch_size in (1, 7, 64):
        harness.worker.prefill(["last"], [0], [200], kv)
        harness.worker.prepare([*range(batch_size - 1), "last"])
        outs.append(
            _commit_and_attend(
                harness.worker, commit_inputs, attend_inputs, slice(-batch_size, None)
            )[-1]
        )
    assert outs[0].isfinite().all()
    assert_same_bits(outs[1:], outs[:1] * 2)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_worker_uses_weights_reloaded_in_place(device, dtype):
    """vLLM 48251: a sink converted at load time kept its old values after a reload."""
    harness = WorkerHarness(device)
    weights = [torch.nn.Parameter(torch.zeros_like(w, dtype=dtype)) for w in harness.weights]
    harness.worker = Worker(TINY_CONFIG, *weights, dtype=harness.dtype)
    harness.oracle = Oracle(TINY_CONFIG, *weights)
    harness.prepare(["a"])
    harness.run_step([1])
    for weight, new_weight in zip(weights, harness.weights, strict=True):
        weight.data.copy_(new_weight)
    harness.prefill(["a"], [0], [20])
    assert harness.run_step([2]).any()


@pytest.mark.parametrize("fill_value", [0, 1], ids=["zeros", "ones"])
def test_restore_rebuilds_state_after_sleep(device, fill_value):
    """vLLM 49774: non-parameter tables were zeros after sleep mode."""
    harness = WorkerHarness(device, scalars={"seed": -1})
    worker, runner = harness.worker, StepRunner(harness, 3)
    harness.prefill(["a", "b"], [0, 0], [20, 1])
    worker.set_scalars(["b"], seed=7)
    harness.prepare(["b", "a"], pad_to=3)
    runner.run_step([1, 2, 1])
    for tensor in (*vars(worker.state).values(), *vars(worker._metadata).values()):
        if torch.is_tensor(tensor):
            tensor.fill_(fill_value)
    worker.restore()
    for history in harness.oracle.histories.values():
        history.tokens.clear()
    runner.run_step([3, 2, 1], [1, 22, 0])
    assert harness.get_counters("b", "a") == ([4, 24], [3, 2])
    assert runner.scalars["seed"].tolist() == [7, -1, -1]


def test_attend_uses_current_batch_without_commit(device):
    harness = WorkerHarness(device)
    runner = StepRunner(harness, 1)
    harness.prefill(["a", "b"], [0, 0], [20, 11])
    harness.prepare(["a"])
    runner.run_step([2])
    harness.prepare(["b"])
    assert harness.check_attend(1).isfinite().all()
    harness.prepare(["c", "d", "e"], release=["a"])  # "e" has the slot of "a"
    assert harness.check_attend(3).isnan().all()


def test_attend_returns_zeros_for_released_row_after_slot_reuse(device):
    harness = WorkerHarness(device, max_requests=2)
    harness.prefill(["a", "b"], [0, 0], [20, 20])
    harness.prepare(["a", "b"])
    harness.commit([2, 2])
    harness.release(["a"])
    harness.prefill(["successor"], [0], [22])
    out = harness.check_attend(2)
    assert not out[0].any() and out[1].any()
