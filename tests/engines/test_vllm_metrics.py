"""The workers' counters, read over HTTP from vLLM's own `/metrics` route."""

import errno
import os
import tempfile
from unittest import mock

import pytest
import vllm_harness
from fastapi import FastAPI
from metrics_harness import (
    check_exported_counters,
    load_drafter,
    select_samples,
    serve_app,
    start_workers,
)
from small_drafter import SMALL
from vllm.entrypoints.serve.instrumentator.metrics import attach_router
from vllm.utils.import_utils import resolve_obj_by_qualname
from vllm.v1.engine import async_llm
from vllm.v1.metrics import prometheus
from vllm.v1.serial_utils import MsgpackDecoder, MsgpackEncoder, run_method

import dspark

pytestmark = pytest.mark.host_logic


@pytest.fixture(scope="module")
def config():
    return vllm_harness.load_drafter(SMALL, False).config


@pytest.fixture
def start_engine(config, tmp_path):
    """Construct the real `AsyncLLM`, which calls `start_core` in place of its engine core."""

    def start(start_core):
        def make_client(**_):
            start_core()
            return mock.Mock(engine_ranks_managed=[0])

        with (
            mock.patch.object(async_llm.EngineCoreClient, "make_async_mp_client", make_client),
            mock.patch.object(async_llm, "renderer_from_config"),
            mock.patch.object(async_llm, "InputProcessor"),
            mock.patch.object(tempfile, "tempdir", str(tmp_path)),
        ):
            return async_llm.AsyncLLM(config, None, log_stats=True)

    return start


def serve_metrics_route():
    attach_router(app := FastAPI())
    return serve_app(app)


def test_metrics_route_has_counters_of_each_rank(start_engine, tmp_path):
    def get_engine_samples():
        samples = select_samples(scrape_metrics(), "vllm:")
        return [sample for sample in samples if not sample.name.endswith("_created")]

    with start_workers(vllm_harness) as call_workers, serve_metrics_route() as scrape_metrics:
        start_engine(lambda: None)
        engine_samples, environment = get_engine_samples(), dict(os.environ)
        assert engine_samples and not select_samples(scrape_metrics(), "dspark:")
        start_engine(lambda: call_workers(load_drafter, dict(os.environ)))
        assert os.environ == environment and not list(tmp_path.iterdir())
        check_exported_counters(scrape_metrics, call_workers)
        assert get_engine_samples() == engine_samples


def test_metrics_route_has_counters_with_several_api_servers():
    with (
        start_workers(vllm_harness, world_size=1) as call_workers,
        mock.patch.dict(os.environ),
        mock.patch.object(prometheus, "_prometheus_multiproc_dir"),
    ):
        prometheus.setup_multiprocess_prometheus()
        with prometheus._prometheus_multiproc_dir, serve_metrics_route() as scrape_metrics:
            call_workers(load_drafter, dict(os.environ))
            check_exported_counters(scrape_metrics, call_workers)


def test_engine_starts_without_temporary_directory(start_engine, log_lines):
    start_core, error = mock.Mock(), OSError(errno.EROFS, "Read-only file system")
    with mock.patch.object(tempfile, "mkdtemp", side_effect=error):
        start_engine(start_core)
    assert start_core.call_count == 1
    assert log_lines == [f"dspark cannot export its counters: OSError: {error}"]


def test_engine_error_propagates_and_leaves_no_directory(start_engine, tmp_path):
    def start_core():
        assert len(list(tmp_path.iterdir())) == 1
        raise RuntimeError("out of memory")

    with pytest.raises(RuntimeError, match="out of memory"):
        start_engine(start_core)
    assert not list(tmp_path.iterdir()) and "DSPARK_METRICS_DIRECTORY" not in os.environ


@pytest.mark.usefixtures("config")
def test_worker_extension_returns_counters_without_pickle():
    worker = resolve_obj_by_qualname("dspark.vllm.metrics.WorkerExtension")()
    message = MsgpackEncoder().encode(run_method(worker, "get_dspark_counters", (), {}))
    actual = MsgpackDecoder().decode(message)
    assert actual["status"] and actual["calls"] == dspark.get_counters()["calls"]
