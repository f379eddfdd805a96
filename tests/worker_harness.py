"""A harness that makes the same calls on a `Worker` and on an `Oracle`."""

import gc

import pytest
import torch
from cases import TOLERANCE, assert_accurate, assert_same_bits

import dspark
from dspark.oracle import Oracle
from dspark.testing import capture_graph, compute_relative_error

TINY_CONFIG = dspark.Config(
    n_heads=4, head_dim=8, rope_head_dim=4, window_size=8, max_position=8192
)
FLASH_CONFIG = dspark.Config.v4_flash(max_position=8192)
SCALARS = dict(temperature=1.0, top_k=0, seed=-1, greedy=False)

parametrize_configs = pytest.mark.parametrize(
    "config",
    [
        pytest.param(TINY_CONFIG, id="tiny"),
        pytest.param(FLASH_CONFIG, id="flash", marks=pytest.mark.gpu),
    ],
)


class WorkerHarness:
    """A worker and an oracle. Windows start as NaN, so that reading a masked row fails a test.

    The dtype is bfloat16 at V4-Flash's head dimension, and float32 otherwise.
    """

    def __init__(self, device, config=TINY_CONFIG, max_requests=4, **options):
        self.device, self.config = device, config
        self.dtype = torch.bfloat16 if config.head_dim == FLASH_CONFIG.head_dim else torch.float32
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(1)  # every harness has the same weights
            weight = 1 + 0.2 * self.randn(config.n_stages, config.head_dim)
            self.weights = weight, self.randn(config.n_stages, config.n_heads)
        self.worker = dspark.Worker(config, *self.weights, max_requests, **options)
        self.worker.state.kv_windows.fill_(torch.nan)
        self.oracle = Oracle(config, *self.weights)

    def randn(self, *shape):
        return torch.randn(shape).to(self.device, self.dtype)

    def make_kv(self, *shape):
        return self.randn(*shape, self.config.n_stages, self.config.head_dim)

    def get_end_positions(self, num_rows):
        """Return each row's context length in the oracle, or 0 if it has none."""
        ends = [(history and history.end) or 0 for history in self.oracle.batch]
        return (ends + [0] * num_rows)[:num_rows]

    def make_commit_inputs(self, accepted, positions=None, width=None):
        """Return (kv, num_accepted, input_positions), with NaN in the rejected tokens.

        `positions` defaults to the oracle's context lengths.
        """
        index_tensors = torch.tensor(
            [accepted, positions or self.get_end_positions(len(accepted))], dtype=torch.int64
        )
        kv = self.make_kv(len(accepted), width or self.config.block_size + 1)
        for row, count in enumerate(accepted):
            kv[row, max(count, 0) :] = torch.nan
        return kv, *index_tensors.to(self.device)

    def pack_commit_inputs(self, commit_inputs, widths):
        """Truncate each row of `kv` to its entry in `widths`, concatenate, and add `offsets`."""
        kv, *index_tensors = commit_inputs
        offsets = torch.tensor([0, *widths]).cumsum(0).to(self.device)
        return (
            torch.cat([row[:n] for row, n in zip(kv, widths, strict=True)]),
            *index_tensors,
            offsets,
        )

    def make_attend_inputs(self, num_rows, block_size=None):
        """Return (q, block_kv)."""
        config, block_size = self.config, block_size or self.config.block_size
        q = self.randn(num_rows, block_size, config.n_heads, config.head_dim)
        return q, self.randn(num_rows, block_size, config.head_dim)

    def call_both(self, method, *arguments, **options):
        for implementation in (self.worker, self.oracle):
            getattr(implementation, method)(*arguments, **options)

    def prefill(self, ids, first_positions, lengths):
        self.call_both("prefill", ids, first_positions, lengths, self.make_kv(sum(lengths)))

    def prepare(self, ids, pad_to=None, release=()):
        self.call_both("prepare", ids, pad_to, release=release)

    def release(self, ids):
        self.call_both("release", ids)

    def commit(self, *arguments, **options):
        self.call_both("commit", *self.make_commit_inputs(*arguments, **options))

    def matches_oracle(self, out, stage, attend_inputs):
        return (
            compute_relative_error(out, self.oracle.attend(stage, *attend_inputs))
            <= TOLERANCE[self.dtype]
        )

    def check_attend(self, num_rows, stage=1, block_size=None):
        """Run one stage's `attend`, compare it with the oracle's, and return it."""
        attend_inputs = self.make_attend_inputs(num_rows, block_size)
        out = self.worker.attend(stage, *attend_inputs)
        assert_accurate(out, self.oracle.attend(stage, *attend_inputs))
        return out

    def run_step(self, accepted, positions=None, stage=1, width=None):
        self.commit(accepted, positions, width)
        return self.check_attend(len(accepted), stage)

    def get_counters(self, *ids):
        exported = self.worker.export(ids)
        return exported.ctx_len.tolist(), exported.valid_len.tolist()

    def take_snapshot(self):
        """Return a function that asserts that the worker's state has not changed."""
        worker = self.worker

        def get_state():
            return worker.state.kv_windows, worker.state.counters, *worker.scalars().values()

        requests, before = list(worker.requests), [tensor.clone() for tensor in get_state()]

        def assert_unchanged():
            assert list(worker.requests) == requests
            assert_same_bits(get_state(), before)

        return assert_unchanged


class StepRunner:
    """A step of one padded batch size on static input buffers, as a CUDA graph or eager calls."""

    def __init__(self, harness, num_rows, use_graph=True):
        self.harness, self.graph = harness, None
        self.commit_inputs = harness.make_commit_inputs([1] * num_rows)
        self.attend_inputs = harness.make_attend_inputs(num_rows)
        if use_graph and harness.device.type == "cuda":
            harness.worker.warm_up()
            harness.prepare([], num_rows)
            self.graph = capture_calls(self.forward)

    def run(self):
        (self.graph.replay if self.graph else self.forward)()

    def forward(self):
        self.scalars = self.harness.worker.scalars()
        self.harness.worker.commit(*self.commit_inputs)
        self.out = self.harness.worker.attend(1, *self.attend_inputs)

    def load_inputs(self, accepted, positions=None):
        """Copy new inputs into the static buffers, and commit them to the oracle."""
        for buffer, values in zip(
            self.commit_inputs, self.harness.make_commit_inputs(accepted, positions), strict=True
        ):
            buffer.copy_(values)
        self.harness.oracle.commit(*self.commit_inputs)

    def matches_oracle(self):
        return self.harness.matches_oracle(self.out, 1, self.attend_inputs)

    def run_step(self, accepted, positions=None):
        self.load_inputs(accepted, positions)
        self.run()
        assert self.matches_oracle()


def capture_calls(*calls):
    gc.collect()  # an earlier test's graph must not be freed during the capture
    return capture_graph(calls)[0]


def stall_stream():
    """Enqueue about 0.5 s of work on the current stream, and return an event recorded after it."""
    gc.collect()  # freeing an earlier test's graph or memory may synchronize
    torch.cuda._sleep(10**9)
    return torch.cuda.current_stream().record_event()
