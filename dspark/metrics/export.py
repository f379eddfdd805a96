"""Pass a worker's counters to the process that serves `/metrics`, in prometheus_client's files.

The library's `Counter` can write only to `PROMETHEUS_MULTIPROC_DIR`, and setting that variable
would change vLLM's own metrics. So this module uses the library's file class directly.
"""

import contextlib
import functools
import json
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import torch

from dspark.metrics.snapshot import Counters, get_counters
from dspark.patching.patch import warn_once

# SGLang must set PROMETHEUS_MULTIPROC_DIR before the first import of prometheus_client.
if TYPE_CHECKING:
    from prometheus_client import Metric

DIRECTORY_VARIABLE = "DSPARK_METRICS_DIRECTORY"  # vLLM's API server sets it for its workers
INTERVAL_SECONDS = 5.0
FILE_BYTES = 2**16  # enough for the maximum number of fallback reasons
PID_LIMIT = 2**22  # Linux's PID_MAX_LIMIT

METRICS = {  # the type and the help text, by name
    "dspark:component_status": ("gauge", "Workers in which the component has this status."),
    "dspark:calls": ("counter", "Eager calls and graph captures that ran dspark's code."),
    "dspark:fallbacks": ("counter", "Eager calls and graph captures that fell back to the engine."),
    "dspark:head_drafts": ("counter", "Batches that the Markov head drafted, with graph replays."),
    "dspark:head_requests": ("counter", "Requests in those batches."),
    "dspark:head_candidates": ("counter", "Candidate tokens that the Markov head scored."),
    "dspark:head_unpruned_requests": ("counter", "Requests that scored the whole vocabulary."),
    "dspark:head_table_rebuilds": ("counter", "Rebuilds of the Markov head's pruning table."),
}


@contextlib.contextmanager
def log_export_errors() -> Iterator[None]:
    """Log each distinct error once. The export must not fail a start-up or a scrape."""
    try:
        yield
    except Exception as error:
        warn_once(f"dspark cannot export its counters: {type(error).__name__}: {error}")


@log_export_errors()
def start_export() -> None:
    """Export this process's counters from now on, if its server collects them. Idempotent."""
    directory = os.environ.get("PROMETHEUS_MULTIPROC_DIR") or os.environ.get(DIRECTORY_VARIABLE)
    if directory:
        _start_writer_thread(directory, os.getpid())


@functools.cache
def _start_writer_thread(directory: str, pid: int) -> None:
    """Unlike a step hook, a thread adds nothing to a step, and also writes after the last one."""
    rank = torch.distributed.get_rank() if torch.distributed.is_initialized() else 0
    writer = FileWriter(Path(directory), pid, rank)

    def write_periodically() -> None:
        while True:
            with log_export_errors():
                writer.write_counters(get_counters())
            time.sleep(INTERVAL_SECONDS)

    threading.Thread(target=write_periodically, name="dspark-metrics", daemon=True).start()


class FileWriter:
    """Writes one process's samples to files in `directory` that `MultiProcessCollector` reads."""

    def __init__(self, directory: Path, pid: int, rank: int) -> None:
        from prometheus_client.mmap_dict import MmapedDict

        self._rank, self._files = rank, {}
        for metric_type, prefix in dict(counter="counter", gauge="gauge_sum").items():
            path = directory / f"{prefix}_{PID_LIMIT + pid}.db"  # the engine's files have the pid
            # On a full disk this raises, whereas a write to a sparse mapping causes SIGBUS. The
            # engine must not see the empty file, which older readers cannot parse.
            with path.with_suffix(".tmp").open("wb") as file:
                os.posix_fallocate(file.fileno(), 0, FILE_BYTES)
            os.replace(file.name, path)
            self._files[metric_type] = MmapedDict(str(path))

    def write_counters(self, counters: Counters) -> None:
        for component, actual in counters["status"].items():
            for status in "ours", "stock":
                self._write(
                    "component_status", status == actual, component=component, status=status
                )
        for component, count in (dict.fromkeys(counters["status"], 0) | counters["calls"]).items():
            self._write("calls", count, component=component)
        for component, counts in counters["fallbacks"].items():
            for reason, count in counts.items():
                self._write("fallbacks", count, component=component, reason=reason)
        for field, count in counters["head"].items():
            self._write(f"head_{field.removeprefix('num_')}", count)

    def _write(self, short_name: str, value: int, **labels: str) -> None:
        from prometheus_client.mmap_dict import mmap_key

        name, labels["rank"] = f"dspark:{short_name}", str(self._rank)
        metric_type, help_text = METRICS[name]
        sample_name = f"{name}_total" if metric_type == "counter" else name
        key = mmap_key(name, sample_name, list(labels), list(labels.values()), help_text)
        self._files[metric_type].write_value(key, value, 0.0)


class FileCollector:
    """A collector for the files of `FileWriter` that also works after they have been unlinked."""

    def __init__(self) -> None:
        self._files: list[BinaryIO] = []

    def open_files(self, paths: list[Path]) -> None:
        self._files += [path.open("rb") for path in paths]

    def collect(self) -> list["Metric"]:
        from prometheus_client import Metric
        from prometheus_client.mmap_dict import MmapedDict

        totals: Counter[str] = Counter()  # data-parallel replicas can have the same rank
        for file in self._files:
            with log_export_errors():
                path = f"/proc/self/fd/{file.fileno()}"
                for key, value, *_ in MmapedDict.read_all_values_from_file(path):
                    totals[key] += value
        families = {name: Metric(name, text, kind) for name, (kind, text) in METRICS.items()}
        for key, value in totals.items():
            with log_export_errors():
                name, sample_name, labels, _ = json.loads(key)
                families[name].add_sample(sample_name, labels, value)
        return list(families.values())
