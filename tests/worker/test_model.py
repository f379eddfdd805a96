"""Stateful tests: random call sequences, compared with an oracle without ring buffers or slots."""

import dataclasses
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from cases import run_python, select_by_device
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, rule, run_state_machine_as_test
from worker_harness import TINY_CONFIG, WorkerHarness

from bench.results import read_results
from bench.suites import soak
from dspark.worker import slot_allocator

CAPACITY = 3
request_id_lists = st.lists(st.sampled_from("abcd"), min_size=1, max_size=CAPACITY, unique=True)
per_row = partial(st.lists, min_size=CAPACITY, max_size=CAPACITY)
# (is_relative, offset). A position relative to the request's end continues, rolls back or skips.
# Absolute positions have a small range, so that a new request often starts inside the window of its
# slot's previous request.
seeks = st.just((1, 0)) | st.tuples(st.just(1), st.integers(-10, 2))
seeks |= st.tuples(st.just(0), st.integers(0, 12))


def apply_seeks(ends, seeks):
    return [
        max(0, is_relative * end + offset)
        for end, (is_relative, offset) in zip(ends, seeks, strict=False)
    ]


class WorkerStateMachine(RuleBasedStateMachine):
    def __init__(self, device):
        super().__init__()
        torch.manual_seed(0)
        self.harness = WorkerHarness(device, max_requests=CAPACITY, scalars={"seed": -1})
        self.histories = self.harness.oracle.histories
        self.seeds, self.batch = {}, []

    def check_overflow(self, ids, call, *arguments, released_ids=()):
        """Return whether `ids` need too many slots, and if so assert that `call` raises."""
        if len({*ids, *self.histories.keys() - set(released_ids)}) <= CAPACITY:
            return False
        with pytest.raises(RuntimeError, match="no free"):
            call(*arguments)
        return True

    @rule(ids=request_id_lists, seeks=per_row(seeks), lengths=per_row(st.integers(0, 10)))
    def prefill(self, ids, seeks, lengths):
        ends = [self.histories[i].end or 0 if i in self.histories else 0 for i in ids]
        chunks = ids, apply_seeks(ends, seeks), lengths[: len(ids)]
        admitted = [i for i, length in zip(ids, lengths, strict=False) if length]
        if not self.check_overflow(admitted, self.harness.prefill, *chunks):
            self.harness.prefill(*chunks)

    @rule(
        ids=st.none() | request_id_lists,
        released_ids=st.just([]) | request_id_lists,
        is_padded=st.booleans(),
        accepted=per_row(st.integers(0, 6)),
        seeks=per_row(seeks),
        is_packed=st.booleans(),
        num_repeats=st.integers(1, 2),
        stage=st.integers(0, 2),
    )
    def run_step(
        self, ids, released_ids, is_padded, accepted, seeks, is_packed, num_repeats, stage
    ):
        if ids and not self.check_overflow(
            ids, self.harness.prepare, ids, None, released_ids, released_ids=released_ids
        ):
            self.batch = ids + [None] * (CAPACITY - len(ids)) * is_padded
            self.harness.prepare(ids, len(self.batch), released_ids)
            self.seeds = {r: seed for r, seed in self.seeds.items() if r not in released_ids}
        num_rows = len(self.batch)
        accepted = accepted[:num_rows]
        positions = apply_seeks(self.harness.get_end_positions(num_rows), seeks)
        for _ in range(num_repeats):
            ends = [self.histories[r].end if r else None for r in self.batch]
            jumps = [0 if e is None else p - e for p, e in zip(positions, ends, strict=True)]
            commit_inputs = self.harness.make_commit_inputs(accepted, positions)
            inputs = (
                self.harness.pack_commit_inputs(commit_inputs, accepted)
                if is_packed and num_rows
                else commit_inputs
            )
            self.harness.call_both("commit", *inputs)
            assert self.harness.worker.jumps.tolist() == jumps
        self.harness.check_attend(num_rows, stage)

    @rule()
    def attend_without_commit(self):
        self.harness.check_attend(len(self.batch))

    @rule(request=st.sampled_from("abcd"))
    def release(self, request):
        self.harness.release([request])
        self.seeds.pop(request, None)
        self.batch = [None if row == request else row for row in self.batch]

    @rule(request=st.sampled_from("abcd"))
    def export_and_load(self, request):
        if history := self.histories.get(request):
            exported = self.harness.worker.export([request])
            self.release(request)
            self.harness.worker.load([request], exported)
            self.histories[request] = history

    @rule(seed=st.integers(0, 2**63 - 1), ids=request_id_lists)
    def set_seeds(self, seed, ids):
        known_ids = [request for request in ids if request in self.histories]
        self.harness.worker.set_scalars(known_ids, seed=seed)
        self.seeds |= dict.fromkeys(known_ids, seed)

    @invariant()
    def check_requests_and_scalars(self):
        assert set(self.harness.worker.requests) == set(self.histories)
        seeds = self.harness.worker.scalars()["seed"].tolist()
        assert seeds == [self.seeds.get(request, -1) for request in self.batch]


def test_worker_matches_oracle_on_random_call_sequences(device):
    run_settings = settings(
        max_examples=select_by_device(40, 3),
        stateful_step_count=30,
        derandomize=True,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )
    run_state_machine_as_test(lambda: WorkerStateMachine(device), settings=run_settings)


def test_soak_reports_no_mismatch_on_reference(monkeypatch, tmp_path):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    run_python("-m", "bench", "--suite", "soak", "--steps", "40", "--out", tmp_path / "soak.csv")
    assert read_results([tmp_path / "soak.csv"])[0].metrics["mismatches"] == 0


def test_soak_trace_covers_every_step_type():
    trace, step_counts = soak.Trace(TINY_CONFIG, seed=0), Counter()
    for _ in range(300):
        before = {
            r: (trace.last_start_positions.get(r), history.end)
            for r, history in trace.histories.items()
        }
        row_metadata = np.zeros((5, soak.MAX_BATCH_SIZE), np.int64)
        step = trace.generate_step(
            row_metadata, np.zeros((soak.MAX_BATCH_SIZE, TINY_CONFIG.window_size), np.int64)
        )
        for position, request in row_metadata[1:3].T.tolist():
            last_position, end = before.get(request, (None, None))
            if end is not None and request not in step.chunks[0]:
                step_type = "repeated" if position == last_position else np.sign(position - end)
                step_counts[step_type] += 1
    assert step_counts[0] > 1000
    assert min(step_counts["repeated"], step_counts[-1], step_counts[1]) > 20


@pytest.mark.gpu
def test_soak_detects_slot_reuse_without_new_generation(monkeypatch):
    setup = soak.SETUPS["small"]._replace(
        config=dataclasses.replace(TINY_CONFIG, max_position=2**20)
    )
    assert soak.SoakTest(setup, "cuda", seed=0).run_round(500)[1] == 0
    monkeypatch.setattr(slot_allocator, "_increment_generations", iter)
    assert soak.SoakTest(setup, "cuda", seed=0).run_round(500)[1] > 0
