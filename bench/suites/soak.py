"""Run a seeded trace of heavy churn, check every draft against the oracle, and monitor memory.

The host runs a round of steps ahead without waiting, and each round is then checked as one batch.
On a GPU every step is a replay of one of four CUDA graphs.
"""

import argparse
import bisect
import itertools
import random
import resource
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from tqdm import tqdm

import dspark
from bench.case import DEVICE, BenchmarkGroup
from bench.models.drafter_file import DrafterFile
from bench.results import OK, Problem, Row, RowKey
from dspark.oracle import History, compute_draft_attention
from dspark.testing import capture_graph


class SoakSetup(NamedTuple):
    config: dspark.Config
    dtype: torch.dtype
    tolerance: float
    steps_per_round: int


SETUPS = {
    # A short window wraps often, and in float32 one wrong row is far above the tolerance.
    "small": SoakSetup(dspark.Config(4, 64, 16, window_size=16), torch.float32, 1e-5, 250),
    "v4-flash": SoakSetup(dspark.Config.v4_flash(), torch.bfloat16, 4e-3, 20),
}
PADDED_BATCH_SIZES = (2, 4, 8, 12)
MAX_BATCH_SIZE = PADDED_BATCH_SIZES[-1]
NUM_POOL_TOKENS = 8192  # a token's id is its index in a pool of random keys
MAX_HOST_GROWTH_MIB = 16


class TraceStep(NamedTuple):
    released: list[int]
    admitted: list[int]
    chunks: tuple[list[int], list[int], list[int]]
    batch: list[int] | None  # None: replay without `prepare`
    padded_size: int
    first_token: int  # in the pool, where the chunks' tokens follow the commit's


class Trace:
    """Arrivals, chunks, pauses, jumps and completions, with each row's expected context."""

    def __init__(self, config: dspark.Config, seed: int) -> None:
        self.config, self.random = config, random.Random(seed)
        self.histories: dict[int, History] = {}
        self.request_ids = itertools.count(1)
        self.batch: list[int] = []
        self.padded_size = 0
        self.last_start_positions: dict[
            int, int
        ] = {}  # the start position of each request's last chunk or step

    def extend_request(self, request: int, tokens: range, append_probability: float) -> int:
        """Append `tokens` with `append_probability`, or else jump. Return their position."""
        history = self.histories[request]
        randrange = self.random.randrange
        window = self.config.window_size
        if history.end is None:
            # Few distinct positions, so that a request often starts inside its slot's last window.
            position = 1_000_000 * randrange(2) + randrange(8 * window)
        elif self.random.random() < append_probability:
            position = history.end
        else:
            rolled_back = max(0, history.end - randrange(1, 2 * window))
            skipped, repeated = (
                history.end + randrange(1, window),
                self.last_start_positions[request],
            )
            position = self.random.choice((rolled_back, skipped, repeated))
        history.extend(position, tokens)
        self.last_start_positions[request] = position
        return position

    def generate_step(self, metadata: np.ndarray, context: np.ndarray) -> TraceStep:
        """Generate a step, and fill `context` with each row's tokens.

        `metadata` [5, MAX_BATCH_SIZE] receives num_accepted, position, request id, num_tokens
        and end.
        """
        uniform, randrange = self.random.random, self.random.randrange
        window, tokens_per_row = self.config.window_size, self.config.block_size + 1
        first_token = randrange(NUM_POOL_TOKENS // 2)
        released = [request for request in self.histories if uniform() < 0.04]
        for request in released:
            del self.histories[request]
            self.last_start_positions.pop(request, None)
        admitted = [
            next(self.request_ids)
            for _ in range(MAX_BATCH_SIZE - len(self.histories))
            if uniform() < 0.15
        ]
        self.histories |= {request: History(window) for request in admitted}

        ids = [r for r in self.histories if uniform() < (0.6 if r in admitted else 0.01)][:3]
        start_positions, lengths = [], [randrange(1, 2 * window) for _ in ids]
        cursor = first_token + MAX_BATCH_SIZE * tokens_per_row
        for request, length in zip(ids, lengths, strict=True):
            start_positions.append(
                self.extend_request(request, range(cursor, cursor + length), append_probability=0.5)
            )
            cursor += length

        is_prepared = not self.padded_size or uniform() < 0.7
        if is_prepared:
            self.batch = [request for request in self.histories if uniform() < 0.85]
            self.random.shuffle(self.batch)
            self.padded_size = PADDED_BATCH_SIZES[
                bisect.bisect_left(PADDED_BATCH_SIZES, len(self.batch))
            ]
        for row, request in enumerate(self.batch):
            if history := self.histories.get(request):
                num_accepted = randrange(1, tokens_per_row + 1)
                first = first_token + row * tokens_per_row
                position = self.extend_request(
                    request, range(first, first + num_accepted), append_probability=0.9
                )
                num_tokens = len(history.tokens)
                end = position + num_accepted
                metadata[:, row] = num_accepted, position, request, num_tokens, end
                context[row, window - num_tokens :] = history.tokens
        batch = self.batch if is_prepared else None
        chunks = ids, start_positions, lengths
        return TraceStep(released, admitted, chunks, batch, self.padded_size, first_token)


class SoakTest:
    def __init__(self, setup: SoakSetup, device: str, seed: int) -> None:
        torch.manual_seed(seed)
        self.setup, config = setup, setup.config
        self.trace = Trace(config, seed)
        self.randn = partial(torch.randn, dtype=setup.dtype, device=device)
        num_stages, block, dim = config.n_stages, config.block_size, config.head_dim
        self.weight = 1 + 0.2 * self.randn(num_stages, dim)
        self.sink = self.randn(num_stages, config.n_heads)
        self.worker = dspark.Worker(
            config, self.weight, self.sink, MAX_BATCH_SIZE, scalars={"seed": 0}
        )
        self.pool = self.randn(NUM_POOL_TOKENS, num_stages, dim)
        # What the graphs read and write. Head 0 of `projected` is the block's row.
        self.kv = self.randn(MAX_BATCH_SIZE * (block + 1), num_stages, dim)
        self.projected = self.randn(num_stages, MAX_BATCH_SIZE, block, 1 + config.n_heads, dim)
        self.commit_inputs = torch.zeros(2, MAX_BATCH_SIZE, dtype=torch.int64, device=device)
        self.out = self.randn(num_stages, MAX_BATCH_SIZE, block, config.n_heads, dim)
        self.seeds = torch.zeros_like(self.commit_inputs[0])
        self.worker.warm_up()
        self.replays: dict[int, Callable[[], None]] = {}
        for padded_size in PADDED_BATCH_SIZES:
            self.worker.prepare([], pad_to=padded_size)
            forward = partial(self.forward, padded_size)
            forward()
            self.replays[padded_size] = (
                capture_graph([forward])[0].replay if self.out.is_cuda else forward
            )

    def forward(self, padded_size: int) -> None:
        self.out.zero_()
        self.seeds.zero_()
        self.seeds[:padded_size] = self.worker.scalars()["seed"]
        self.worker.commit(
            self.kv.unflatten(0, (MAX_BATCH_SIZE, -1))[:padded_size],
            *self.commit_inputs[:, :padded_size],
        )
        for stage, rows in enumerate(self.projected[:, :padded_size]):
            self.out[stage, :padded_size] = self.worker.attend(stage, rows[:, :, 1:], rows[:, :, 0])

    def schedule_step(self, step: TraceStep) -> None:
        self.worker.release(step.released)
        if step.admitted:
            self.worker.admit(step.admitted, seed=step.admitted)
        if num_tokens := sum(step.chunks[2]):
            self.worker.prefill(
                *step.chunks, self.pool[step.first_token + len(self.kv) :][:num_tokens]
            )
        if step.batch is not None:
            self.worker.prepare(step.batch, pad_to=step.padded_size)

    def run_round(self, num_steps: int) -> tuple[int, int, float]:
        """Run `num_steps`. Return the numbers of active and mismatched rows, and the max error."""
        config = self.setup.config
        host_metadata = np.zeros((num_steps, 5, MAX_BATCH_SIZE), np.int64)
        tokens = np.zeros((num_steps, MAX_BATCH_SIZE, config.window_size), np.int64)
        steps = list(map(self.trace.generate_step, host_metadata, tokens))
        metadata, context = (
            torch.from_numpy(a).to(self.out.device) for a in (host_metadata, tokens)
        )
        projected = self.randn(num_steps, *self.projected.shape)
        outs = self.out.new_empty(num_steps, *self.out.shape)
        seeds = self.seeds.new_empty(num_steps, MAX_BATCH_SIZE)
        for index, step in enumerate(steps):
            self.schedule_step(step)
            self.kv.copy_(self.pool[step.first_token : step.first_token + len(self.kv)])
            self.commit_inputs.copy_(metadata[index, :2])
            self.projected.copy_(projected[index])
            self.replays[step.padded_size]()
            outs[index].copy_(self.out)
            seeds[index].copy_(self.seeds)

        _, _, ids, num_tokens, end = metadata.transpose(0, 1).flatten(1)
        errors = torch.zeros_like(ids, dtype=torch.float64)
        for stage in range(config.n_stages):
            rows, keys = projected[:, stage].flatten(0, 1), self.pool[context.flatten(0, 1), stage]
            inputs = keys, num_tokens, end, rows[:, :, 1:], rows[:, :, 0]
            expected = compute_draft_attention(
                config, self.weight[stage], self.sink[stage], *inputs
            ).flatten(1)
            expected[ids == 0] = 0
            distance = (outs[:, stage].reshape(expected.shape) - expected).norm(dim=1)
            errors = errors.maximum(torch.where(distance == 0, 0, distance / expected.norm(dim=1)))
        is_correct = (errors <= self.setup.tolerance) & (seeds.flatten() == ids)
        return (
            int((ids > 0).sum()),
            int((~is_correct).sum()),
            float(errors.nan_to_num(torch.inf).max()),
        )


def get_memory_usage() -> tuple[float, float]:
    """Return the MiB resident on the host, and the MiB allocated on the device."""
    num_pages = int(Path("/proc/self/statm").read_text().split()[1])
    return num_pages * resource.getpagesize() / 2**20, torch.cuda.memory_allocated() / 2**20


def measure_rows(seed: int, keys: Sequence[RowKey]) -> Iterator[Row]:
    (key,) = keys
    setup, num_steps = SETUPS[key.problem.model], key.problem.steps
    soak = SoakTest(setup, DEVICE.type, seed)
    start_time, rounds, memory_usage = time.perf_counter(), [], []
    for first_step in tqdm(range(0, num_steps, setup.steps_per_round), unit="round", disable=None):
        rounds.append(soak.run_round(min(setup.steps_per_round, num_steps - first_step)))
        memory_usage.append(get_memory_usage())
    row_counts, mismatch_counts, errors = zip(*rounds, strict=True)
    # Caches fill during the first fifth.
    initial, final = memory_usage[len(memory_usage) // 5], memory_usage[-1]
    metrics = dict(
        requests=next(soak.trace.request_ids) - 1,
        rows=sum(row_counts),
        mismatches=sum(mismatch_counts),
        error=max(errors),
        host_mib=final[0],
        host_growth_mib=final[0] - initial[0],
        device_mib=final[1],
        device_growth_mib=final[1] - initial[1],
        seconds=time.perf_counter() - start_time,
    )
    status = OK
    if metrics["mismatches"]:
        status = f"wrong: {metrics['mismatches']} rows differ from the oracle"
    elif metrics["host_growth_mib"] > MAX_HOST_GROWTH_MIB or metrics["device_growth_mib"] > 0:
        growth = "{host_growth_mib:g} MiB on the host, {device_growth_mib:g} MiB on the device"
        status = f"failed: memory grew by {growth.format(**metrics)}"
    yield Row(*key, metrics, status)


def generate_groups(
    suite: str, options: argparse.Namespace, drafter_file: DrafterFile | None
) -> Iterator[BenchmarkGroup]:
    for model, setup in SETUPS.items():
        if model in (options.model or ["small"]):
            dtype, num_steps = str(setup.dtype).removeprefix("torch."), options.steps or 100_000
            problem = Problem(suite, "step", 0, dtype=dtype, model=model, steps=num_steps)
            keys = [RowKey(problem, "ours", "loop")]
            yield BenchmarkGroup(keys, partial(measure_rows, options.seed))
