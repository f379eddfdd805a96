"""Timing, profiling and comparison for the demo, the benchmarks and the tests."""

from dspark.testing.comparison import BF16_TOLERANCE, compute_relative_error
from dspark.testing.profiling import count_host_syncs, measure_peak_memory, profile_launches
from dspark.testing.timing import (
    Call,
    Latency,
    capture_graph,
    measure_eager_latency,
    measure_graph_latencies,
    measure_graph_latency,
)

__all__ = [
    "BF16_TOLERANCE",
    "Call",
    "Latency",
    "capture_graph",
    "compute_relative_error",
    "count_host_syncs",
    "measure_eager_latency",
    "measure_graph_latencies",
    "measure_graph_latency",
    "measure_peak_memory",
    "profile_launches",
]
