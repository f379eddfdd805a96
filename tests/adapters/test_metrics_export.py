"""The files that carry a worker's counters, and the thread that writes them."""

import errno
import os
import sys
from unittest import mock

import pytest
from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

import dspark
from dspark.metrics import export
from dspark.patching.patch import warn_once

pytestmark = pytest.mark.host_logic

REASON = 'layout: expected "a\\b", got é'
COUNTERS = dict(
    status=dict(attention="stock", head="ours"),
    calls=dict(head=7),
    fallbacks=dict(head={REASON: 2}),
    head=dict.fromkeys(dspark.get_counters()["head"], 2**40 + 1),
)


@pytest.fixture(autouse=True)
def thread_class(monkeypatch):
    """It replaces `Thread`, so that a test runs the loop itself and leaves no thread."""
    warn_once.cache_clear()
    monkeypatch.delenv("PROMETHEUS_MULTIPROC_DIR", raising=False)
    with mock.patch.object(export, "threading") as threading:
        yield threading.Thread


def open_collector(directory):
    collector = export.FileCollector()
    collector.open_files(sorted(directory.glob("*.db")))
    return collector


def open_library_collector(directory):
    return MultiProcessCollector(None, str(directory))


def scrape_samples(collector):
    (registry := CollectorRegistry()).register(collector)
    families = text_string_to_metric_families(generate_latest(registry).decode())
    return {
        (sample.name, *(value for _, value in sorted(sample.labels.items()))): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize("open_files", [open_collector, open_library_collector])
def test_collector_sums_processes_of_equal_rank(tmp_path, open_files):
    for pid, rank in enumerate([0, 1, 1]):
        writer = export.FileWriter(tmp_path, pid, rank)
        writer.write_counters(COUNTERS | dict(status=dict(head="stock"), calls=dict(head=5)))
        writer.write_counters(COUNTERS)
    expected = {}
    for rank, num_processes in ("0", 1), ("1", 2):
        samples = {
            ("dspark:component_status", "attention", rank, "ours"): 0,
            ("dspark:component_status", "attention", rank, "stock"): 1,
            ("dspark:component_status", "head", rank, "ours"): 1,
            ("dspark:component_status", "head", rank, "stock"): 0,
            ("dspark:calls_total", "attention", rank): 0,
            ("dspark:calls_total", "head", rank): 7,
            ("dspark:fallbacks_total", "head", rank, REASON): 2,
        }
        for name in "drafts", "requests", "candidates", "unpruned_requests", "table_rebuilds":
            samples[f"dspark:head_{name}_total", rank] = 2**40 + 1
        expected |= {key: value * num_processes for key, value in samples.items()}
    assert scrape_samples(open_files(tmp_path)) == expected


def test_collector_reads_updates_to_unlinked_files(tmp_path):
    writer, collector = export.FileWriter(tmp_path, 1, 0), open_collector(tmp_path)
    for path in list(tmp_path.iterdir()):
        path.unlink()
    assert scrape_samples(collector) == {}
    writer.write_counters(COUNTERS)
    assert scrape_samples(collector)["dspark:calls_total", "head", "0"] == 7


def test_collector_skips_corrupt_file(tmp_path, caplog):
    export.FileWriter(tmp_path, 1, 0).write_counters(COUNTERS)
    expected = scrape_samples(open_collector(tmp_path))
    (tmp_path / "counter_1.db").write_bytes(b"\x7f")
    collector = open_collector(tmp_path)
    assert scrape_samples(collector) == scrape_samples(collector) == expected
    assert caplog.text.count("dspark cannot export its counters") == 1


def test_start_export_imports_nothing_without_directory(thread_class, caplog):
    with mock.patch.dict(sys.modules, {"prometheus_client.mmap_dict": None}):
        export.start_export()
    assert not thread_class.called and not caplog.text


def test_start_export_logs_missing_directory(tmp_path, monkeypatch, thread_class, caplog):
    """As in a Ray worker on another node."""
    monkeypatch.setenv(export.DIRECTORY_VARIABLE, str(tmp_path / "missing"))
    export.start_export()
    assert not thread_class.called and "counters: FileNotFoundError" in caplog.text


def test_start_export_hides_empty_file_on_full_disk(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    with mock.patch.object(os, "posix_fallocate", side_effect=OSError(errno.ENOSPC, "full")):
        export.start_export()
    assert not list(tmp_path.glob("*.db")) and "[Errno 28] full" in caplog.text


def test_start_export_starts_one_thread_that_survives_errors(tmp_path, monkeypatch, thread_class):
    monkeypatch.setenv("PROMETHEUS_MULTIPROC_DIR", str(tmp_path))
    export.start_export()
    export.start_export()
    thread_class.assert_called_once()
    results = [RuntimeError("Set changed size during iteration"), COUNTERS, SystemExit]
    monkeypatch.setattr(export, "get_counters", mock.Mock(side_effect=results))
    monkeypatch.setattr(export, "INTERVAL_SECONDS", 0)
    with pytest.raises(SystemExit):
        thread_class.call_args.kwargs["target"]()
    assert scrape_samples(open_library_collector(tmp_path))["dspark:calls_total", "head", "0"] == 7
