"""Tests of rollbacks, gaps, faults and packed tokens in `prefill` and `commit`. W is 8."""

import pytest
import torch
from cases import assert_accurate, assert_same_bits
from worker_harness import TINY_CONFIG, WorkerHarness, parametrize_configs

from dspark import Fault
from dspark.ops.registry import OPS
from dspark.oracle import History


def make_prefilled_harness(device, ids, config=TINY_CONFIG):
    """Return a harness whose batch is `ids`, with 20 tokens each."""
    harness = WorkerHarness(device, config, max_requests=len(ids))
    harness.prefill(ids, [0] * len(ids), [20] * len(ids))
    harness.prepare(ids)
    return harness


@pytest.mark.parametrize("method", ["prefill", "commit"])
@pytest.mark.parametrize(
    ("num_prefilled", "expected_valid"),
    [(20, [8, 8, 7, 3, 2, 2, 2, 2, 2]), (3, [5, 4, 2, 2, 2, 2, 2, 2, 2])],
    ids=["full", "3 rows"],
)
def test_write_keeps_valid_rows_preceding_position(device, method, num_prefilled, expected_valid):
    positions = [20, 19, 17, 13, 12, 11, 0, 21, 500]
    ids, harness = range(9), WorkerHarness(device, max_requests=9)
    harness.prefill(ids, [20 - num_prefilled] * 9, [num_prefilled] * 9)
    harness.prepare(ids)
    if method == "prefill":
        harness.prefill(ids, positions, [2] * 9)
    else:
        harness.commit([2] * 9, positions)
        assert harness.worker.jumps.tolist() == [0, -1, -3, -7, -8, -9, -20, 1, 480]
    assert harness.get_counters(*ids) == ([position + 2 for position in positions], expected_valid)
    harness.check_attend(9)


def test_history_matches_ring_buffer_of_labeled_tokens():
    history, ring, end = History(4), [None] * 4, 0
    for step, (jump, length) in enumerate(torch.randint(7, (2000, 2)).tolist()):
        position = max(0, end + jump - 5)
        valid_positions = range(position) if position <= end else ()
        ring = [token if token and token[0] in valid_positions else None for token in ring]
        end = position + length
        tokens = [(index, step) for index in range(position, end)]
        for token in tokens:
            ring[token[0] % 4] = token
        history.extend(position, tokens)
        assert (history.end, history.tokens) == (end, sorted(filter(None, ring)))


@parametrize_configs
def test_commit_drops_rolled_back_tokens(device, config):
    """vLLM 49250: the tokens of a step that was rolled back stayed in the window."""
    harness = make_prefilled_harness(device, ["a"], config)
    harness.commit([4], [20])
    harness.run_step([2], [20])
    assert harness.get_counters("a") == ([22], [6 if config is TINY_CONFIG else 22])
    assert (harness.worker.jumps.tolist(), harness.worker.faults.tolist()) == ([-4], [0])


@parametrize_configs
def test_commit_restarts_window_after_skipped_steps(device, config):
    """vllm-metal 716: the drafter resumed from its own stale position after a pause."""
    harness = make_prefilled_harness(device, ["a"], config)
    harness.run_step([2], [27])
    assert harness.get_counters("a") == ([29], [2])
    assert (harness.worker.jumps.tolist(), harness.worker.faults.tolist()) == ([7], [0])


def test_commit_is_idempotent(device):
    harness = make_prefilled_harness(device, ["a"])
    commit_inputs = harness.make_commit_inputs([3])
    harness.call_both("commit", *commit_inputs)
    assert_unchanged = harness.take_snapshot()
    harness.worker.commit(*commit_inputs)
    assert_unchanged()
    assert harness.worker.jumps.tolist() == [-3]


def test_jumps_are_zero_for_first_commit_and_padding(device):
    harness = make_prefilled_harness(device, ["old", "gone"])
    harness.prepare(["new"], pad_to=2, release=["old", "gone"])
    harness.run_step([1, 99], [25, -9])
    assert harness.worker.jumps.tolist() == harness.worker.faults.tolist() == [0, 0]


def test_commit_only_moves_position_with_zero_accepted(device):
    harness = make_prefilled_harness(device, ["a", "b", "c"])
    harness.run_step([0, 0, 0], [20, 17, 21])
    assert harness.get_counters("a", "b", "c") == ([20, 17, 21], [8, 5, 0])


@pytest.mark.parametrize(
    ("accepted", "position", "fault", "expected_valid"),
    [
        (-1, 20, Fault.NUM_ACCEPTED, 8),
        (3, 20, Fault.NUM_ACCEPTED, 8),
        (2**32 + 1, 20, Fault.NUM_ACCEPTED, 8),
        (1, -1, Fault.POSITION, 1),
        (1, 2**32 + 20, Fault.POSITION, 1),
    ],
)
def test_commit_fault_affects_one_row_for_one_step(
    device, accepted, position, fault, expected_valid
):
    harness = make_prefilled_harness(device, ["a", "b"])
    harness.worker.commit(*harness.make_commit_inputs([accepted, 2], [position, 20], width=2))
    out = harness.worker.attend(0, *harness.make_attend_inputs(2))
    assert out[0].isnan().all() and out[1].isfinite().all()
    assert harness.worker.faults.tolist() == [fault, Fault.NONE]
    harness.prepare(["a"])
    if fault is Fault.POSITION:
        harness.oracle.histories["a"].tokens.clear()
    assert harness.run_step([1], [20]).isfinite().all()
    assert harness.get_counters("a") == (
        [21],
        [expected_valid],
    ) and harness.worker.faults.tolist() == [Fault.NONE]


@parametrize_configs
def test_packed_commit_matches_padded_commit_bitwise(device, config):
    ids = ["a", "b", "c", "gone"]
    ragged, padded = (WorkerHarness(device, config) for _ in range(2))
    commit_inputs = ragged.make_commit_inputs([6, 0, 2, 1], [20, 9, 1000, 3])
    for harness, arguments in (
        (ragged, ragged.pack_commit_inputs(commit_inputs, [6, 0, 4, 1])),
        (padded, commit_inputs),
    ):
        harness.prepare(ids)
        harness.release(["gone"])
        harness.call_both("commit", *arguments)
    assert ragged.get_counters("a", "b", "c") == ([26, 9, 1002], [6, 0, 2])
    assert_same_bits(ragged.worker.state.kv_windows, padded.worker.state.kv_windows)
    ragged.check_attend(4)


@pytest.mark.parametrize(
    ("offsets", "accepted", "has_fault"),
    [
        ([0, 2, 4], [3, 2], [True, False]),  # row 0 would read a token of row 1
        ([-1, 2, 4], [1, 2], [True, False]),
        ([0, 2, 10], [2, 1], [False, True]),  # past the end of `kv`
        ([3, 2, 4], [0, 2], [True, False]),
        ([0, 2, -(2**63)], [2, 1], [False, True]),  # the width overflows
        ([0, 2**32 + 2, 4], [2, 1], [True, True]),
        ([0, 7, 9], [7, 2], [True, False]),  # more than B+1
        ([0, 7, 9], [6, 2], [False, False]),
    ],
    ids=str,
)
@pytest.mark.parametrize(
    "use_kernel",
    [True, pytest.param(False, marks=pytest.mark.host_logic)],
    ids=["kernel", "reference"],
)
def test_commit_faults_and_stores_nothing_on_invalid_offsets(
    device, offsets, accepted, has_fault, use_kernel
):
    device = device if use_kernel else torch.device("cpu")
    harness = make_prefilled_harness(device, ["a", "b"])
    kv, (_, *index_tensors) = harness.make_kv(9), harness.make_commit_inputs(accepted)
    harness.worker.commit(kv, *index_tensors, torch.tensor(offsets, device=device))
    assert harness.worker.faults.tolist() == [
        Fault.NUM_ACCEPTED * is_faulty for is_faulty in has_fault
    ]
    for request, offset, count, is_faulty in zip("ab", offsets, accepted, has_fault, strict=False):
        if not is_faulty:
            harness.oracle.prefill([request], [20], [count], kv[offset : offset + count])
    attend_inputs = harness.make_attend_inputs(2)
    expected = harness.oracle.attend(0, *attend_inputs)
    expected[has_fault] = torch.nan
    assert_accurate(harness.worker.attend(0, *attend_inputs), expected)
    harness.run_step([1, 1])


def test_packed_commit_reuses_cached_launch_across_token_counts(device, monkeypatch):
    monkeypatch.setattr(OPS["_commit.packed"], "plan_cache", {})
    harness = make_prefilled_harness(device, ["a", "b"])
    for widths in ([1, 0], [6, 6], [0, 0], [2, 5]):
        harness.call_both(
            "commit", *harness.pack_commit_inputs(harness.make_commit_inputs(widths), widths)
        )
        harness.check_attend(2)
    assert len(OPS["_commit.packed"].plan_cache) == 1
