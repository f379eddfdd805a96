"""Latency of calls, eager and replayed from a CUDA graph."""

import itertools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import torch

Call = Callable[[], Any]
Key = TypeVar("Key")


class Latency(NamedTuple):
    """The median and the 10th and 90th percentiles, in microseconds."""

    median: float
    p10: float
    p90: float

    @classmethod
    def from_samples(cls, samples_us: Sequence[float]) -> "Latency":
        deciles = statistics.quantiles(samples_us, n=10, method="inclusive")
        return cls(deciles[4], deciles[0], deciles[8])


def capture_graph(calls: Sequence[Call]) -> tuple[torch.cuda.CUDAGraph, list[Any]]:
    """Capture `calls`, which must be warmed up, in one graph. Return it and their results."""
    graph = torch.cuda.CUDAGraph()
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    # Not `torch.cuda.graph`: its garbage collection and cache flush dominate a sweep's run time.
    with torch.cuda.stream(stream):
        graph.capture_begin()
        try:
            results = [call() for call in calls]
        finally:
            graph.capture_end()
    torch.cuda.current_stream().wait_stream(stream)
    return graph, results


def measure_graph_latencies(
    variants: Mapping[Key, Sequence[Call]],
    num_samples: int = 9,
    *,
    replays_per_sample: int = 2,
    cold_l2: bool = False,
) -> dict[Key, Latency]:
    """Measure the GPU time per call of each variant, whose calls are replayed from one graph.

    The first call of each variant runs once eagerly. The graphs alternate, one sample each, so
    that clock drift affects all variants equally. Results stay alive, so each call writes its own
    memory. With `cold_l2`, L2 is flushed before every call and the flush's time is subtracted.
    """
    flush_us = 0.0
    if cold_l2:
        flush = _make_l2_flush()
        flushes = [flush] * max(map(len, variants.values()))
        flush_us = measure_graph_latency(flushes, num_samples).median
        variants = {
            key: [lambda call=call: (flush(), call()) for call in calls]
            for key, calls in variants.items()
        }
    for calls in variants.values():
        calls[0]()
    captures = [capture_graph(calls) for calls in variants.values()]
    schedule = captures * (num_samples + 1)  # the first round is a warm-up
    events = [torch.cuda.Event(enable_timing=True) for _ in schedule]
    for (graph, _), event in zip(schedule, events, strict=True):
        for _ in range(replays_per_sample):
            graph.replay()
        event.record()
    torch.cuda.synchronize()
    intervals = itertools.pairwise(events[len(variants) - 1 :])
    replays_us = [1000 * start.elapsed_time(end) / replays_per_sample for start, end in intervals]
    return {
        key: Latency.from_samples(
            [replay_us / len(calls) - flush_us for replay_us in replays_us[index :: len(variants)]]
        )
        for index, (key, calls) in enumerate(variants.items())
    }


def measure_graph_latency(
    calls: Sequence[Call], num_samples: int = 9, *, cold_l2: bool = False
) -> Latency:
    """Run `measure_graph_latencies` on a single variant.

    Without `cold_l2`, inputs are cold only if each call has its own, several times L2 in total.
    """
    return measure_graph_latencies({0: calls}, num_samples, cold_l2=cold_l2)[0]


def measure_queued_latencies(
    variants: Mapping[Key, Call], num_samples: int = 7
) -> dict[Key, Latency]:
    """Measure the GPU time of each eager call with a cold L2, without the host's time.

    The GPU spins while the host queues a call's launches. Unlike a capture, that leaves no memory
    pool or cuBLAS workspace in the process, and cannot fail. The variants alternate.
    """
    flush, spin_cycles = _make_l2_flush(), {}
    for key, call in variants.items():
        call()
        start_ns = time.perf_counter_ns()
        call()
        spin_cycles[key] = 3 * (time.perf_counter_ns() - start_ns)  # 1.5 times as long at 2 GHz
    events: dict[Key, list[Any]] = {key: [] for key in variants}
    for _, (key, call) in itertools.product(range(num_samples), variants.items()):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        torch.cuda._sleep(spin_cycles[key])
        flush()
        start.record()
        call()
        end.record()
        events[key].append((start, end))
    torch.cuda.synchronize()
    return {
        key: Latency.from_samples([1000 * start.elapsed_time(end) for start, end in pairs])
        for key, pairs in events.items()
    }


def _make_l2_flush() -> Call:
    """Return a call that reads 2.5 times the size of L2.

    A write would leave dirty lines, whose write-back would count toward the timed call.
    """
    num_floats = torch.cuda.get_device_properties().L2_cache_size * 5 // 8
    return torch.ones(num_floats, device="cuda").sum


def measure_eager_latency(
    call: Call, wait: bool = True, calls_per_sample: int = 30, num_samples: int = 9
) -> Latency:
    """Measure the wall time per eager call, in `num_samples` samples of `calls_per_sample` calls.

    The time lasts until the GPU has finished, or with `wait=False` until the host has.
    """
    call()
    samples_us = []
    for _ in range(num_samples):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls_per_sample):
            call()
        if wait:
            torch.cuda.synchronize()
        samples_us.append(1e6 * (time.perf_counter() - start) / calls_per_sample)
    return Latency.from_samples(samples_us)
