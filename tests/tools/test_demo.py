import os
import subprocess
import sys

import pytest
import torch
from cases import ROOT

from dspark import Config, MarkovHead, Worker
from dspark.__main__ import main
from dspark.demo.head import run_head_demo
from dspark.demo.trace import make_trace


@pytest.mark.parametrize(("num_slots", "num_steps"), [(2, 12), (4, 12), (16, 32)])
def test_make_trace_covers_all_events_within_num_slots(num_slots, num_steps):
    trace, event_counts = make_trace(Config(), num_slots, num_steps, seed=0)
    assert trace == make_trace(Config(), num_slots, num_steps, seed=0)[0]
    assert len(event_counts) == 7
    assert min(event_counts.values()) > 0
    active_ids = set()
    for step in trace:
        active_ids |= {*step.prefill_ids, *step.decode_ids}
        assert len(step.decode_ids) <= step.padded_batch_size <= num_slots
        assert len(active_ids) <= num_slots
        active_ids -= set(step.finished_ids)
    assert not active_ids


def test_demo_uses_interpreter_and_reports_no_latency_without_gpu():
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    process = subprocess.run(
        [sys.executable, "-m", "dspark", "demo", "--batch", "1"],
        cwd=ROOT,
        env=environment | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    assert process.returncode == 0, process.stdout + process.stderr
    assert "Triton's interpreter" in process.stdout
    assert "max error" in process.stdout and "5 of 5 greedy tokens" in process.stdout
    assert "microseconds" not in process.stdout


@pytest.mark.host_logic
def test_demo_reports_mismatch_when_rejected_token_is_committed(monkeypatch, capsys):
    commit = Worker.commit

    def commit_rejected_token(worker, kv, num_accepted, positions):
        commit(worker, kv, torch.clamp(num_accepted + 1, max=kv.shape[1]), positions)

    monkeypatch.setattr(Worker, "commit", commit_rejected_token)
    assert main(["demo", "--batch", "1"]) == 1
    report = capsys.readouterr().out
    assert "MISMATCH: the error of dspark" in report
    assert "error of PyTorch" not in report


def test_head_demo_reports_mismatch_when_bias_is_ignored(monkeypatch, capsys):
    monkeypatch.setattr(MarkovHead, "draft", lambda self, logits, anchors: logits.argmax(2))
    assert not run_head_demo(4, 5, on_gpu=False)
    assert "MISMATCH" in capsys.readouterr().out


def test_demo_rejects_batch_out_of_range(capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["demo", "--batch", "0"])
    assert "--batch: expected 1 to" in capsys.readouterr().err


@pytest.mark.gpu
def test_demo_measures_both_workers_on_gpu(capsys):
    assert main(["demo", "--batch", "4"]) == 0
    lines = capsys.readouterr().out.splitlines()
    table = {line[:24].strip(): line[24:].split() for line in lines}
    dspark_count, pytorch_count = map(float, table["launches per step"])
    assert 0 < 10 * dspark_count < pytorch_count
    dspark_count, pytorch_count = map(float, table["host syncs per step"])
    assert dspark_count == 0 < pytorch_count
    assert len(table["microseconds per step"]) == 2
