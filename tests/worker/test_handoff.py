"""Tests of `export`, `load` and `blocks_to_transfer`."""

import dataclasses
import itertools
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from cases import ROOT, assert_same_bits, run_python
from worker_harness import TINY_CONFIG, WorkerHarness, parametrize_configs

from dspark import Config, Worker, blocks_to_transfer
from dspark.oracle import Oracle


@parametrize_configs
def test_attend_after_handoff_matches_source_worker(device, config):
    source, target = WorkerHarness(device, config), WorkerHarness(device, config, max_requests=5)
    source.prefill(["short", "long"], [0, 0], [3, config.window_size + 3])
    source.worker.admit(["empty"])
    target.prefill(["other", "short"], [0, 50], [2, 7])
    ids = ["long", "empty", "short"]
    target.worker.load(ids, list(source.worker.export(ids)))
    commit_inputs = source.make_commit_inputs([1, 2, 3], [config.window_size + 3, 77, 3])
    attend_inputs = source.make_attend_inputs(3)
    for implementation in (source.worker, source.oracle, target.worker):
        implementation.prepare(ids)
        implementation.commit(*commit_inputs)
    out = target.worker.attend(2, *attend_inputs)
    assert source.matches_oracle(out, 2, attend_inputs)
    assert_same_bits(out, source.worker.attend(2, *attend_inputs))
    assert target.get_counters("other") == ([2], [2])


def test_load_accepts_handoff_from_version_0_1_0(device):
    """Version 0.1.0 exported these values for "a", prefilled as below, and "b", only admitted."""
    rows = [
        [-0.8164963, 0.0, -1.7344151, 0.5702069],
        [0.6469966, 0.8626622, -1.5157756, -0.7345975],
        [0.0, 0.0, 0.0, 0.0],
        [-1.3608277, -1.0886621, -0.2579404, -0.9467998],
    ]
    geometry = torch.tensor([1, 4, 4, 2, 1e4, 1e-6], dtype=torch.float64)
    fields = [[rows], [[[0.0] * 4] * 4]], [9, 0], [3, 0], [True, False]
    config = Config(1, 4, 2, window_size=4, n_stages=1, max_position=64)
    weights = torch.ones(1, 4, device=device), torch.zeros(1, 1, device=device)
    harness = WorkerHarness(device, config)
    harness.worker, harness.oracle = Worker(config, *weights), Oracle(config, *weights)
    harness.worker.load(["a", "b"], [geometry, *(torch.tensor(f, device=device) for f in fields)])
    harness.oracle.prefill(["a"], [6], [3], torch.arange(-5.0, 7, device=device).view(3, 1, 4))
    harness.prepare(["a", "b"])
    assert harness.check_attend(2, stage=0)[1].isnan().all()
    harness.run_step([1, 2], [9, 30], stage=0)
    assert harness.get_counters("a", "b") == ([10, 32], [4, 2])


def test_export_copies_without_rows_of_previous_request(device):
    harness = WorkerHarness(device, max_requests=1)
    harness.prefill(["earlier"], [0], [8])
    harness.release(["earlier"])
    harness.prefill(["a"], [0], [2])
    exported = harness.worker.export(["a"])
    harness.prefill(["a"], [2], [4])
    assert exported.kv_windows[0].any(2).tolist() == [[c in (1, 2) for c in range(8)]] * 3
    assert all(tensor.is_contiguous() for tensor in exported)


@pytest.mark.parametrize(
    "overrides",
    [
        dict(window_size=16),
        dict(n_stages=2),
        dict(head_dim=16),
        dict(rope_head_dim=2),
        dict(rope_theta=5e5),
        dict(eps=1e-20),
    ],
)
def test_load_rejects_different_geometry(device, overrides):
    source = WorkerHarness(device)
    target = WorkerHarness(device, dataclasses.replace(TINY_CONFIG, **overrides))
    source.worker.admit(["a"])
    assert_unchanged = target.take_snapshot()
    with pytest.raises(ValueError, match=f"geometry: expected {next(iter(overrides))} ="):
        target.worker.load(["a"], source.worker.export(["a"]))
    assert_unchanged()


def test_load_rejects_malformed_handoff(device):
    harness = WorkerHarness(device)
    harness.prefill(["a"], [0], [3])
    valid, assert_unchanged = harness.worker.export(["a"]), harness.take_snapshot()
    for message, ids, handoff in [
        ("kv_windows: expected .* \\[2, ", ["b", "c"], valid),
        ("kv_windows: .*got torch.float16", ["b"], valid._replace(kv_windows=valid[1].half())),
        ("initialized: .*got torch.int64", ["b"], valid._replace(initialized=valid.ctx_len)),
        ("geometry: expected 6 values", ["b"], valid._replace(geometry=valid.geometry[:2])),
        ("geometry: .*got nan", ["b"], harness.worker.empty_handoff(1)),
    ]:
        with pytest.raises(ValueError, match=message):
            harness.worker.load(ids, handoff)
        assert_unchanged()


def test_handoff_example_runs_on_two_gloo_processes(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    environment = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="2")
    for name, value in (environment | dict(GLOO_SOCKET_IFNAME="lo")).items():
        monkeypatch.setenv(name, value)
    example = ROOT / "examples/handoff.py"

    def run_rank(rank):
        return run_python(
            "-c",
            f"import os, runpy, signal; os.environ['RANK'] = '{rank}'; signal.alarm(120); "
            f"runpy.run_path({str(example)!r}, run_name='__main__')",
        )

    with ThreadPoolExecutor(2) as pool:
        assert "equals a single worker's" in list(pool.map(run_rank, range(2)))[1]


def test_blocks_to_transfer_drops_speculative_blocks_before_stale_blocks():
    # 16 prompt tokens fill blocks 10 to 13, and the speculative tokens start block 14.
    assert blocks_to_transfer([10, 11, 12, 13, 14], 16, 4, 8, speculative_tokens=2) == [12, 13]
    assert blocks_to_transfer([12, 13, 14], 16, 4, 8, speculative_tokens=2) == [12, 13]


def test_blocks_to_transfer_covers_prompt_tokens_in_next_window():
    cases = itertools.product(range(20), [1, 4], [2, 4, 9, 64], range(7))
    for prompt_len, tokens_per_block, window, num_speculative in cases:
        allocated = sorted(
            {token // tokens_per_block for token in range(prompt_len + num_speculative)}
        )
        expected = sorted(
            {
                token // tokens_per_block
                for token in range(prompt_len)
                if prompt_len - token < window
            }
        )
        for num_evicted in range(min(expected, default=0) + 1):
            assert (
                blocks_to_transfer(
                    allocated[num_evicted:], prompt_len, tokens_per_block, window, num_speculative
                )
                == expected
            )


def test_blocks_to_transfer_rejects_invalid_arguments():
    assert blocks_to_transfer([0, 1], 6, 4, 8, speculative_tokens=2, beam_width=2) == [0, 1]
    with pytest.raises(ValueError, match="beam_width: expected 1"):
        blocks_to_transfer([0, 1, 2], 8, 4, 8, speculative_tokens=2, beam_width=2)
    for blocks in ([0], [0, 1, 2]):
        with pytest.raises(ValueError, match="block_ids: expected 2 to 2 blocks"):
            blocks_to_transfer(blocks, 8, 4, 8)
