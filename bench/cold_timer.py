"""Time regions of a CUDA graph with cold caches, as a stage of a real step has them."""

import contextlib
import functools
import statistics
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from dspark.testing import Call, Latency, capture_graph

Key = TypeVar("Key")
ColdRegion = Callable[[], contextlib.AbstractContextManager[None]]


@functools.cache
def _make_cache_flush() -> Call:
    """Return a call that evicts the instruction caches, and then L2."""
    num_rows = torch.cuda.get_device_properties().L2_cache_size * 5 // 2 // 8192
    weights = torch.randn(num_rows, 4096, dtype=torch.bfloat16, device="cuda")
    rows = torch.randn(640, 2048, device="cuda")

    def flush_caches() -> None:
        # Long kernels that run on every SM.
        rows.sort(), rows.softmax(1), rows.cumsum(1), rows.topk(6), rows.erfinv(), rows.lgamma()
        torch.mm(weights[:8], weights.T)

    return flush_caches


def _capture_regions(step: Callable[[ColdRegion], Any]) -> tuple[Any, list[list[Any]]]:
    """Return a graph of `step`, and the start and end events of each of its regions."""
    flush_caches, regions = _make_cache_flush(), []

    @contextlib.contextmanager
    def time_region() -> Iterator[None]:
        start, end = (torch.cuda.Event(enable_timing=True, external=True) for _ in range(2))
        regions.append([start, end])
        flush_caches()
        start.record()
        yield
        end.record()

    flush_caches()
    step(contextlib.nullcontext)
    graph, _ = capture_graph([functools.partial(step, time_region)])
    return graph, regions


def measure_added_latencies(
    baseline: Callable[[ColdRegion], Any],
    variants: Mapping[Key, Callable[[ColdRegion], Any]],
    num_samples: int = 21,
) -> dict[Key, Latency]:
    """Measure how much longer a region of each variant takes than one of `baseline`.

    Each is a function that takes a context manager, and enters it for each region. The caches are
    flushed before a region. A sample is the mean of one call's regions, and the graphs alternate.
    """
    captures = [_capture_regions(step) for step in (baseline, *variants.values())]
    samples_us: list[list[float]] = [[] for _ in captures]
    for _ in range(num_samples):
        for graph, _ in captures:
            graph.replay()
        torch.cuda.synchronize()
        for samples, (_, regions) in zip(samples_us, captures, strict=True):
            samples.append(statistics.mean(1000 * a.elapsed_time(b) for a, b in regions))
    baseline_us = statistics.median(samples_us[0])
    return {
        key: Latency.from_samples([sample - baseline_us for sample in samples])
        for key, samples in zip(variants, samples_us[1:], strict=True)
    }
