"""An overlap-scheduling loop at V4-Flash's size: TensorRT-LLM's slot management beside dspark's.

A step is one graph: a synthetic target of about 8 ms, the commit, then three stages, each after a
synthetic projection. The host updates the slots, spends 1 ms on other inputs, launches the step,
and only then waits for the previous step. The first 64 requests have full windows, and timed steps
repeat one position, which keeps them nearly full. New requests have no prefill, since that is not
part of the slot update. docs/benchmarks.md describes the cases and the metrics.
"""

import argparse
import itertools
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dspark
from bench.case import BASELINE_TOLERANCE, DSPARK_TOLERANCE, BenchmarkGroup
from bench.models.drafter_file import DrafterFile
from bench.results import Problem, Row, RowKey, get_status
from dspark import testing
from dspark.oracle import Oracle
from dspark.testing.baseline.worker import BaselineWorker

CONFIG = dspark.Config.v4_flash()
NUM_REQUESTS, NUM_CHURNED_REQUESTS, NUM_STEPS, POSITION = 64, 16, 40, 1000
TARGET_US, HOST_SECONDS, UPLOAD_BYTES = 8000, 1e-3, 2**24
S, B, H, D = CONFIG.n_stages, CONFIG.block_size, CONFIG.n_heads, CONFIG.head_dim
W = CONFIG.window_size


class SyntheticModel:
    """The GEMMs and the inputs, which all implementations share."""

    def __init__(self) -> None:
        randn = partial(torch.randn, dtype=torch.bfloat16, device="cuda")
        self.weight, self.sink = 1 + 0.2 * randn(S, D), randn(S, H).float()
        num_accepted = torch.randint(1, B + 2, (NUM_REQUESTS,), device="cuda")
        self.positions = torch.full_like(num_accepted, POSITION)
        self.commit_inputs = randn(NUM_REQUESTS, B + 1, S, D), num_accepted, self.positions
        self.prompts = randn(NUM_REQUESTS * W, S, D)
        self.blocks = [(randn(NUM_REQUESTS, B, H, D), randn(NUM_REQUESTS, B, D)) for _ in range(S)]
        self.gemm = partial(torch.mm, randn(4096, 4096), randn(4096, 4096), out=randn(4096, 4096))
        self.num_target_gemms = round(
            TARGET_US / testing.measure_graph_latency([self.gemm] * 20).median
        )
        source = torch.zeros(UPLOAD_BYTES, dtype=torch.uint8, pin_memory=True)
        self.upload = partial(source.to("cuda").copy_, source, non_blocking=True)

    def prefill_batch(self, worker: Any, request_ids: list[int]) -> None:
        worker.prefill(request_ids, [POSITION - W] * NUM_REQUESTS, [W] * NUM_REQUESTS, self.prompts)
        worker.prepare(request_ids)

    def forward(self, worker: Any, with_gemms: bool = False) -> list[Tensor]:
        for _ in range(self.num_target_gemms * with_gemms):
            self.gemm()
        worker.commit(*self.commit_inputs)
        outs = []
        for stage, block in enumerate(self.blocks):
            if with_gemms:
                self.gemm()
            outs.append(worker.attend(stage, *block))
        return outs


class SchedulerLoop:
    def __init__(self, model: SyntheticModel, worker: Any, case: str) -> None:
        self.model, self.worker, self.case = model, worker, case
        self.new_request_ids = itertools.count()
        self.request_ids = list(itertools.islice(self.new_request_ids, NUM_REQUESTS))
        model.prefill_batch(worker, self.request_ids)
        model.forward(worker)
        self.graph, (self.outs,) = testing.capture_graph(
            [lambda: model.forward(worker, with_gemms=True)]
        )

    def update_slots(self, *oracles: Oracle) -> None:
        finished = self.request_ids[:NUM_CHURNED_REQUESTS] if self.case.startswith("churn") else []
        if self.case == "reorder":
            self.request_ids = self.request_ids[::-1]
        elif finished:
            self.request_ids = [
                *self.request_ids[NUM_CHURNED_REQUESTS:],
                *itertools.islice(self.new_request_ids, NUM_CHURNED_REQUESTS),
            ]
        for worker in (self.worker, *oracles):
            if self.case == "churn in two calls":
                worker.release(finished)
                worker.prepare(self.request_ids)
            else:
                worker.prepare(self.request_ids, release=finished)

    def compute_error(self) -> float:
        oracle = Oracle(CONFIG, self.model.weight, self.model.sink)
        self.model.prefill_batch(oracle, self.request_ids)
        oracle.commit(*self.model.commit_inputs)  # the step before the capture
        for _ in range(2):
            self.update_slots(oracle)
            # The baseline counts positions itself, so all agree only on the true positions.
            ends = [oracle.histories[request].end or POSITION for request in self.request_ids]
            self.model.positions.copy_(torch.tensor(ends))
            self.graph.replay()
            oracle.commit(*self.model.commit_inputs)
        self.model.positions.fill_(POSITION)
        return testing.compute_relative_error(
            self.outs[-1], oracle.attend(S - 1, *self.model.blocks[-1])
        )

    def measure_steps(self) -> dict[str, float]:
        starts, ends = (
            [torch.cuda.Event(enable_timing=True) for _ in range(NUM_STEPS)] for _ in "se"
        )
        forward_stream, scheduler_stream = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()
        with torch.cuda.stream(forward_stream):
            for step in range(NUM_STEPS):
                if self.case == "two streams":
                    with torch.cuda.stream(scheduler_stream):
                        self.worker.fence.wait()
                        self.model.upload()
                    forward_stream.wait_stream(scheduler_stream)
                self.update_slots()
                deadline = time.perf_counter() + HOST_SECONDS
                while time.perf_counter() < deadline:
                    pass
                starts[step].record()
                self.graph.replay()
                ends[step].record()
                ends[step - 1].synchronize()  # at first an unrecorded event, which does not wait
        torch.cuda.synchronize()
        return dict(
            step_us=_get_median_interval_us(starts, starts[1:]),
            idle_us=_get_median_interval_us(ends, starts[1:]),
        )

    def run_eager_step(self) -> None:
        self.update_slots()
        self.model.forward(self.worker)

    def measure_metrics(self) -> dict[str, float]:
        return dict(
            error=self.compute_error(),
            **self.measure_steps(),
            host_us=testing.measure_eager_latency(self.update_slots, wait=False).median,
            update_us=testing.measure_eager_latency(self.update_slots).median,
            syncs=testing.count_host_syncs(self.run_eager_step),
        )


def _get_median_interval_us(
    start_events: list[torch.cuda.Event], end_events: list[torch.cuda.Event]
) -> float:
    return 1000 * statistics.median(
        a.elapsed_time(b) for a, b in zip(start_events, end_events, strict=False)
    )


SINGLE_STREAM_CASES = ("steady", "reorder", "churn")
# For each implementation, a function of (kv_norm_weight, attn_sink, max_requests) and its cases.
IMPLS: dict[str, tuple[Callable[[Tensor, Tensor, int], Any], tuple[str, ...]]] = {
    "assignment": (partial(BaselineWorker, CONFIG, assign=True), ("steady", "churn")),
    "zero_()": (partial(BaselineWorker, CONFIG), ("steady", "churn")),
    "ours": (
        partial(dspark.Worker, CONFIG),
        (*SINGLE_STREAM_CASES, "churn in two calls", "two streams"),
    ),
    "ours-fence-reads": (partial(dspark.Worker, CONFIG, fence="reads"), ("steady", "two streams")),
    "ours-unfenced": (partial(dspark.Worker, CONFIG, fence=None), SINGLE_STREAM_CASES),
}


def measure_rows(keys: Sequence[RowKey]) -> Iterator[Row]:
    torch.manual_seed(0)
    model = SyntheticModel()
    loops = {
        key: SchedulerLoop(
            model, IMPLS[key.impl][0](model.weight, model.sink, NUM_REQUESTS), key.problem.case
        )
        for key in keys
    }
    # All timing comes first, since launches stay slower once the profiler has been attached.
    timed = {key: loop.measure_metrics() for key, loop in loops.items()}
    for key, metrics in timed.items():
        metrics["launches"] = len(testing.profile_launches(loops[key].run_eager_step))
        tolerance = DSPARK_TOLERANCE if key.impl.startswith("ours") else BASELINE_TOLERANCE
        yield Row(*key, metrics, get_status(metrics["error"], tolerance))


def generate_groups(
    suite: str, options: argparse.Namespace, drafter_file: DrafterFile | None
) -> Iterator[BenchmarkGroup]:
    keys = [
        RowKey(Problem(suite, "step", NUM_REQUESTS, model="v4-flash", case=case), impl, "loop")
        for impl, (_, cases) in IMPLS.items()
        for case in cases
    ]
    yield BenchmarkGroup(keys, measure_rows)
