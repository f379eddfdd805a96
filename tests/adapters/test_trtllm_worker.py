"""Upstream's worker scenarios on the fake engine, whose own results are checked too."""

import dataclasses
import functools
from types import SimpleNamespace

import pytest
import torch
from adapter_harness import NARROW_FLASH, TINY_SHAPE, FakeExecutor, OpRecorder, parametrize_shapes
from cases import select_by_device

from bench.models import fake_engines
from bench.suites import layer
from dspark import trtllm
from dspark.testing import Latency, capture_graph, compute_relative_error, count_host_syncs

PADDING_ID = 2**64 - 6


@pytest.fixture(autouse=True)
def _assert_no_fallback(caplog):
    """Any call that falls back would make a comparison vacuous."""
    with fake_engines.install_modules():
        yield
    messages = [record.message for record in caplog.get_records("call")]
    assert [message for message in messages if message.startswith("dspark falls back")] == []


@pytest.fixture(params=[trtllm.unpatch, trtllm.patch], ids=["unpatched", "patched"])
def engine(request, _assert_no_fallback, device):
    request.param()
    return FakeExecutor(device)


def fill_slot(engine, slot, position=17, valid=5):
    for counter, value in zip(engine.worker._get_counters(), (position, valid, True), strict=True):
        counter[slot] = value
    engine.worker._kv_windows[slot] = 1
    engine.worker._confidence_logits[slot] = -2


def get_written_columns(engine, request):
    window = engine.worker._kv_windows[engine.worker._req_to_slot[request]]
    return window.any(-1).all(0).nonzero()[:, 0].tolist()


def test_assign_slot_clears_and_moves_slot_on_reset(engine):
    worker = engine.worker
    assert worker._assign_slot(7, reset=False) == 0
    fill_slot(engine, 0)
    fill_slot(engine, 1)
    assert worker._assign_slot(7, reset=False) == 0
    assert engine.get_counters(0) == (17, 5, True)
    assert worker._assign_slot(7, reset=True) == 1
    assert list(worker._free_slots) == [2, 3, 0]
    assert engine.get_counters(0) == engine.get_counters(1) == (0, 0, False)
    assert not worker._kv_windows.any()
    assert worker._confidence_logits[:, 0].tolist() == [-2, 30, 30, 30, 30, 30]


def test_assign_slot_keeps_active_slots_on_exhaustion(engine):
    engine.prepare([1, 2, 3, 4], 4)
    fill_slot(engine, 0)
    with pytest.raises(RuntimeError, match="no free rolling-window slots"):
        engine.worker._assign_slot(5, reset=True)
    assert engine.get_counters(0) == (17, 5, True)
    assert engine.worker._req_to_slot == {1: 0, 2: 1, 3: 2, 4: 3}
    assert engine.prepare([1, 5, 3, 4], 4).tolist() == [0, 1, 2, 3]


def test_seeding_appends_second_chunk(engine):
    engine.run_step({100: range(3)})
    assert (engine.get_lengths(100), get_written_columns(engine, 100)) == ([(3, 3)], [1, 2, 3])
    engine.run_step({100: range(3, 5)})
    assert (engine.get_lengths(100), get_written_columns(engine, 100)) == (
        [(5, 5)],
        [1, 2, 3, 4, 5],
    )


def test_seeding_restarts_request_at_position_zero(engine):
    engine.run_step({100: range(20), 101: range(4)})
    engine.worker._confidence_logits[:4] = -2
    engine.run_step({100: range(2), 101: range(4, 6)})
    assert (engine.get_lengths(100, 101), get_written_columns(engine, 100)) == (
        [(2, 2), (6, 6)],
        [1, 2],
    )
    assert [state[-1][0] for state in map(engine.copy_state().get, (100, 101))] == [30, -2]


def test_seeding_keeps_only_captured_suffix(engine):
    engine.run_step({1: range(6), 2: [], 3: range(4)}, capture_lens=(2, 0, 0))
    assert list(engine.worker._req_to_slot) == [1, 3]
    assert engine.get_lengths(1, 3) == [(6, 2), (4, 0)]
    assert (get_written_columns(engine, 1), get_written_columns(engine, 3)) == ([5, 6], [])


def test_seeding_sets_only_position_without_captured_states(engine):
    engine.load_batch({1: range(6)})
    engine.metadata.captured_hidden_states = None
    engine.run_batch()
    assert (engine.get_counters(0), get_written_columns(engine, 1)) == ((6, 0, True), [])


def test_prepare_maps_unknown_context_ids_to_scratch(engine):
    engine.worker._assign_slot(100, reset=True)
    engine.metadata.context_capture_lens = (1,)
    assert engine.prepare([100, 999], 0).tolist() == [0, 4]
    assert list(engine.worker._free_slots) == [1, 2, 3]
    assert engine.metadata.context_capture_lens is None
    assert engine.metadata._dspark_worker is engine.worker


@pytest.mark.parametrize("ids", [(1000, 1001), (1, 2), (2**63, 2**64 - 13)])
def test_prepare_keeps_generation_slots_and_assigns_none_to_padding(engine, ids):
    assert engine.prepare([*ids, 0, PADDING_ID], 4).tolist() == [0, 1, 4, 4]
    assert engine.prepare([2**64 - 12, *ids[::-1]], 3).tolist() == [4, 1, 0]
    assert list(engine.worker._free_slots) == [2, 3]


def test_prepare_clears_absent_ids_and_scratch_counters(engine):
    engine.prepare([1, 2], 2)
    fill_slot(engine, 0)
    fill_slot(engine, 1)
    fill_slot(engine, 4, 4096, 8)
    engine.prepare([2], 1)
    assert list(map(engine.get_counters, (0, 1, 4))) == [
        (0, 0, False),
        (17, 5, True),
        (0, 0, False),
    ]
    assert engine.worker._kv_windows.flatten(1).any(1).tolist() == [False, True, False, False, True]
    assert list(engine.worker._free_slots) == [2, 3, 0]


def test_step_initializes_positions_without_prefill(engine):
    engine.run_step(decodes={1: (4016, 1), 2: (87, 2)})
    assert engine.get_lengths(1, 2) == [(4017, 1), (89, 2)]
    engine.run_step(decodes={1: (0, 2), 2: (0, 3)})
    assert engine.get_lengths(1, 2) == [(4019, 3), (92, 5)]
    assert get_written_columns(engine, 1) == [1, 2, 3]


def test_step_initializes_positions_at_width_one(engine):
    engine.run_step(decodes={1: (4016, 1), 2: (87, 1)}, width=1)
    engine.run_step(decodes={1: (4017, 2), 2: (88, 3)})
    assert engine.get_lengths(1, 2) == [(4019, 3), (91, 4)]


def advance_slots(engine, slots, accepted, positions):
    steps = map(engine.make_tensor, (slots, accepted, positions))
    return [result.tolist() for result in engine.worker._advance_generation_state(*steps)]


def test_advance_does_not_accumulate_in_scratch_slot(engine):
    for accepted in (1, 1, 2):
        assert advance_slots(engine, [4], [accepted], [4016]) == [[4016], [4016 + accepted]]
        assert engine.get_counters(4) == (4016 + accepted, accepted, True)
    assert advance_slots(engine, [4, 0, 4], [1, 2, 3], [10, 20, 30]) == [[10, 20, 30], [11, 22, 33]]
    advance_slots(engine, [0], [1], [0])
    assert engine.get_counters(4) == (0, 0, False)


def test_step_clamps_position_until_rope_table_grows(engine, device):
    engine = FakeExecutor(device, max_seq_len=64)
    for _ in range(3):
        assert engine.run_step(decodes={1: (68, 6)}).isfinite().all()
        assert engine.get_lengths(1)[0][0] == 71
    engine.attention.max_seq_len = 4096
    assert engine.run_step(decodes={1: (0, 6)}).isfinite().all()
    assert (engine.get_lengths(1), len(engine.model._dspark_freqs_table(device))) == (
        [(77, 8)],
        4109,
    )


BATCHES = [
    dict(chunks={1: range(150), 2: range(3)}),
    dict(chunks={2: range(3, 7), 3: range(40, 44)}, decodes={1: (150, 3)}),
    dict(decodes={3: (44, 6), 1: (153, 1), 9: (1000, 2), PADDING_ID: (5, 4)}),  # 2 is released
    dict(chunks={1: range(5), 4: range(9)}, decodes={9: (1002, 5)}, capture_lens=(5, 2)),
    dict(decodes={4: (9, 2), 1: (5, 4), 0: (0, 1), PADDING_ID: (7, 6)}),
]


def assert_same_step_result(patched, unpatched, tolerance):
    """Each is (drafts of the active rows, state by request)."""
    if unpatched[0] is not None:
        assert compute_relative_error(patched[0], unpatched[0]) < tolerance
    assert patched[1].keys() == unpatched[1].keys()
    for request, (*counters, windows, confidence) in unpatched[1].items():
        assert patched[1][request][:3] == counters
        assert (
            compute_relative_error(patched[1][request][3].flatten(0, 1), windows.flatten(0, 1))
            < tolerance
        )
        torch.testing.assert_close(patched[1][request][4], confidence, rtol=0, atol=3 * tolerance)


def get_active_drafts(drafts, decodes):
    return (
        None if drafts is None else drafts[: sum(0 < request < PADDING_ID for request in decodes)]
    )


@parametrize_shapes
def test_step_matches_unpatched(device, shape, dtype, tolerance):
    def run_batches():
        engine = FakeExecutor(device, shape, dtype)
        return [
            (get_active_drafts(engine.run_step(**batch), engine.decodes), engine.copy_state())
            for batch in BATCHES
        ]

    expected = run_batches()
    trtllm.patch()
    for patched, unpatched in zip(run_batches(), expected, strict=True):
        assert_same_step_result(patched, unpatched, tolerance)


@pytest.mark.gpu
def test_step_graph_replay_matches_unpatched(device):
    batches = [
        {1: (4016, 1), 2: (87, 2), PADDING_ID: (3, 1)},
        {2: (89, 3), 1: (4017, 2), 5: (200, 6)},
        {5: (206, 4), 0: (9, 6), PADDING_ID: (3, 2)},
    ]
    unpatched = FakeExecutor(device, NARROW_FLASH, torch.bfloat16)
    expected = [
        (get_active_drafts(unpatched.run_step(decodes=batch), batch), unpatched.copy_state())
        for batch in batches
    ]
    trtllm.patch()
    engine = FakeExecutor(device, NARROW_FLASH, torch.bfloat16)
    engine.run_step(decodes={0: (1, 1), PADDING_ID: (1, 1), PADDING_ID + 1: (1, 1)})
    graph, (drafts,) = capture_graph([engine.forward])

    def get_inputs():
        captured = engine.metadata.captured_hidden_states
        return engine.positions, engine.num_accepted, engine.tokens, captured

    static_inputs = get_inputs()
    engine.generator.manual_seed(1)
    for batch, expected_result in zip(batches, expected, strict=True):
        engine.load_batch(decodes=batch)
        for target, values in zip(static_inputs, get_inputs(), strict=True):
            target.copy_(values)
        engine.prepare(batch, len(batch))
        graph.replay()
        assert_same_step_result(
            (get_active_drafts(drafts, batch), engine.copy_state()), expected_result, 2e-2
        )


def test_write_context_windows_matches_unpatched(device):
    model = FakeExecutor(device).model
    hidden, rope_positions = (
        torch.randn(3, 3 * TINY_SHAPE.hidden_size, device=device),
        torch.tensor([7, 8, 1001]),
    )
    unpatched, patched = torch.zeros(2, 3, 8, 8, device=device).add_(5)
    model.write_context_windows(hidden, rope_positions.to(device), unpatched)
    trtllm.patch()
    with OpRecorder() as recorder:
        model.write_context_windows(hidden, rope_positions, patched)
    assert recorder.op_names.count("dspark::cute_dsl_dspark_backfill") == 1
    assert compute_relative_error(patched.flatten(0, 1), unpatched.flatten(0, 1)) < 1e-5
    assert (patched != 5).any(-1).all(0).nonzero()[:, 0].tolist() == [0, 1, 7]


def test_seeding_writes_nothing_without_attention_weights(device):
    trtllm.patch()
    engine = FakeExecutor(device)
    engine.model.mtp_layers = [SimpleNamespace()]
    engine.run_step({1: range(3)})
    assert (engine.get_lengths(1), get_written_columns(engine, 1)) == ([(3, 3)], [])


def test_seeding_reads_no_position_and_has_constant_op_count(device):
    def record_ops(num_chunks):
        engine = FakeExecutor(device)
        engine.load_batch({request + 1: range(3) for request in range(num_chunks)})
        with OpRecorder() as recorder:
            engine.run_batch()
        return recorder.op_names

    assert "aten::_local_scalar_dense" in record_ops(1)
    trtllm.patch()
    record_ops(1)  # the first call may bind kernels
    assert "aten::_local_scalar_dense" not in record_ops(1)
    assert record_ops(4) == record_ops(1)


@pytest.mark.gpu
def test_step_does_not_synchronize_when_patched(device):
    def count_syncs():
        engine, counts = FakeExecutor(device), []
        engine.model._dspark_freqs_table(device)
        for batch in BATCHES:
            engine.load_batch(batch.get("chunks"), batch.get("decodes"))
            counts.append(count_host_syncs(engine.run_batch))
        return sum(counts) + count_host_syncs(lambda: engine.worker._assign_slot(1, reset=True))

    assert count_syncs() > 0
    trtllm.patch()
    assert count_syncs() == 0


def test_benchmark_checks_every_row(device, monkeypatch):
    monkeypatch.setattr(layer, "measure_graph_latency", lambda calls: Latency(1, 1, 1))
    monkeypatch.setattr(
        layer, "measure_eager_latency", lambda call, calls_per_sample: Latency(1, 1, 1)
    )
    small = dataclasses.replace(TINY_SHAPE, hidden_size=64, q_rank=32, o_rank=32)
    shape = select_by_device(NARROW_FLASH, small)
    engine = layer.ENGINES["trtllm"]
    measure = functools.partial(
        layer.measure_scopes, engine, shape, [1], device, list(engine.case_builders)
    )
    rows = list(measure())
    assert len({(row["scope"], row["mode"], row["impl"]) for row in rows}) == 12
    assert all(row["correct"] and (row["error"] > 0) == (row["scope"] != "head") for row in rows)
    monkeypatch.setattr("dspark.patching.layer.linear", lambda x, weight: x @ weight.T + 0.1)
    monkeypatch.setattr("dspark.MarkovHead.draft", lambda _, logits, *a, **k: logits.argmax(2))
    rows = list(measure())
    assert all(row["correct"] == (row["impl"] == "unpatched") for row in rows)
