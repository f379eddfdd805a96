"""Tests of `reset_slots` and `advance_slots`. Literal values also check the reference."""

import random

import pytest
import torch
from cases import FLASH, NUM_ROW_KINDS, ODD, TINY, kernel_and_reference, make_case


class SlotsHarness:
    """Slot counters, with methods that take and return Python lists."""

    def __init__(self, ops, device, num_slots=4):
        self.ops, self.device = ops, device
        dtypes = (torch.int64, torch.int64, torch.bool)
        self.counters = [torch.zeros(num_slots, dtype=dtype, device=device) for dtype in dtypes]

    def advance_slots(self, slots, accepted, positions, window=8, cap=None, reset=None):
        rows = torch.tensor([slots, accepted, positions], device=self.device)
        flags = reset and torch.tensor(reset, device=self.device)
        return [
            t.tolist() for t in self.ops.advance_slots(*rows, *self.counters, window, cap, flags)
        ]

    def reset_slots(self, slots):
        self.ops.reset_slots(torch.tensor(slots, device=self.device), *self.counters)

    def get_state(self):
        """Return (ctx_len, valid_len, initialized) for each slot."""
        return list(zip(*(counter.tolist() for counter in self.counters), strict=True))


CLEARED_STATE = (0, 0, False)


@pytest.mark.parametrize(
    "geometry",
    [
        TINY._replace(dim=2, window=1, stages=1),  # the smallest
        ODD,  # stages share a tile, which ends inside the next slot
        FLASH._replace(window=16, stages=1),  # exactly one tile
        FLASH._replace(window=17, stages=1),  # and one row more
        FLASH,
    ],
    ids=str,
)
def test_reset_slots_zeroes_whole_windows(device, geometry):
    make_case("reset_slots", device, 3, geometry).check()


def test_reset_slots_accepts_duplicates(device):
    make_case("reset_slots", device).take_rows([0, 1, 0, 0]).check()


def test_reset_slots_zeroes_counters_without_windows(device):
    make_case("reset_slots", device, NUM_ROW_KINDS, mixed=True).replace(kv_windows=None).check()


@kernel_and_reference
def test_reset_slots_preserves_other_slots(device, ops):
    harness = SlotsHarness(ops, device)
    harness.advance_slots([0, 2, 3], [5, 1, 8], [12, 40, 4088])
    windows = torch.ones(4, 3, 8, 8, device=device)
    ops.reset_slots(torch.tensor([3, -2, 4], device=device), *harness.counters, windows)
    assert harness.get_state() == [(17, 5, True), CLEARED_STATE, (41, 1, True), CLEARED_STATE]
    assert windows.sum((1, 2, 3)).tolist() == [192, 192, 192, 0]


# A program scans 256 rows at a time, and keeps only the last of those tiles in registers.
@pytest.mark.parametrize("num_rows", [1, 256, 257, 513])
def test_advance_slots_matches_reference_at_tile_boundaries(device, num_rows):
    make_case("advance_slots", device, num_rows, mixed=True).replace(topk_out=None).check()


def test_advance_slots_stores_indices_past_first_tile(device):
    make_case("advance_slots", device, 257, TINY._replace(block=1), mixed=True).check()


@pytest.mark.parametrize("omitted", ["position_cap", "reset"])
def test_advance_slots_matches_reference_without_optional_argument(device, omitted):
    make_case("advance_slots", device, NUM_ROW_KINDS, mixed=True).replace(**{omitted: None}).check()


@kernel_and_reference
def test_advance_slots_uses_input_position_only_when_uninitialized(device, ops):
    harness = SlotsHarness(ops, device)
    assert harness.advance_slots([0, 1], [1, 2], [4016, 87]) == [[4016, 87], [4017, 89], [1, 2]]
    assert harness.advance_slots([0, 1], [2, 3], [4016, 87]) == [[4017, 89], [4019, 92], [3, 5]]
    assert harness.get_state() == [(4019, 3, True), (92, 5, True), CLEARED_STATE, CLEARED_STATE]


@kernel_and_reference
def test_advance_slots_grows_empty_window_without_prefill(device, ops):
    harness = SlotsHarness(ops, device)
    assert harness.advance_slots([2, 0], [1, 1], [4016, 87])[1:] == [[4017, 88], [1, 1]]
    assert harness.advance_slots([2, 0], [2, 3], [4017, 88])[1:] == [[4019, 91], [3, 4]]


@kernel_and_reference
def test_advance_slots_does_not_accumulate_when_reset_every_step(device, ops):
    harness = SlotsHarness(ops, device)
    for accepted, expected in [(1, (4017, 1)), (1, (4017, 1)), (2, (4018, 2))]:
        harness.advance_slots([3], [accepted], [4016], reset=[True])
        assert harness.get_state()[3] == (*expected, True)


@kernel_and_reference
def test_advance_slots_clamps_to_position_cap(device, ops):
    harness = SlotsHarness(ops, device)
    steps = [harness.advance_slots([0], [6], [68], cap=71) for _ in range(5)]
    assert steps == [[[68], [71], [6]], *[[[71], [71], [8]]] * 4]
    assert harness.advance_slots([1], [1], [90], cap=71) == [[71], [71], [1]]


@kernel_and_reference
def test_advance_slots_supports_64_bit_positions(device, ops):
    assert SlotsHarness(ops, device).advance_slots([1], [3], [2**40]) == [[2**40], [2**40 + 3], [3]]


@kernel_and_reference
@pytest.mark.parametrize("num_rows", [3, 300])  # within a tile, and across tiles and programs
def test_advance_slots_reads_previous_state_when_rows_share_slot(device, ops, num_rows):
    harness = SlotsHarness(ops, device)
    harness.advance_slots([2], [1], [99])
    results = harness.advance_slots([2] * num_rows, [3] * num_rows, [0] * num_rows)
    assert results == [[100] * num_rows, [103] * num_rows, [4] * num_rows]
    assert harness.get_state() == [CLEARED_STATE, CLEARED_STATE, (103, 4, True), CLEARED_STATE]


@kernel_and_reference
@pytest.mark.parametrize("seed", range(3))
def test_slot_ops_match_model_on_random_call_sequences(device, ops, seed):
    rng, window, cap = random.Random(seed), 11, 60
    harness, model = SlotsHarness(ops, device, num_slots=6), [CLEARED_STATE] * 6
    for _ in range(20):
        slot_indices = rng.sample(range(-2, 8), rng.randint(1, 6))
        if rng.random() < 0.2:
            harness.reset_slots(slot_indices)
            model = [
                CLEARED_STATE if slot in slot_indices else state for slot, state in enumerate(model)
            ]
        else:
            rows = [
                (s, rng.randint(1, 6), rng.randint(0, 64), rng.random() < 0.1) for s in slot_indices
            ]
            expected = []
            for slot, accepted, position, reset in rows:
                if slot not in range(6):
                    expected.append((0, 0, 0))
                    continue
                ctx_len, valid, is_initialized = CLEARED_STATE if reset else model[slot]
                old_pos = ctx_len if is_initialized else position
                model[slot] = (min(old_pos + accepted, cap), min(valid + accepted, window), True)
                expected.append((min(old_pos, cap), *model[slot][:2]))
            *columns, resets = zip(*rows, strict=True)
            results = harness.advance_slots(*columns, window, cap, resets)
            assert list(zip(*results, strict=True)) == expected
        assert harness.get_state() == model
