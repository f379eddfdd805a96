"""The workers' counters, read over HTTP from SGLang's own `/metrics` route."""

import contextlib
import os
from unittest import mock

import sglang_harness
from fastapi import FastAPI
from metrics_harness import check_exported_counters, load_drafter, serve_app, start_workers
from sglang.srt.entrypoints import server_utils


def test_metrics_route_has_counters_of_each_rank():
    @contextlib.asynccontextmanager
    async def close_renderer(_):
        yield
        await renderer.aclose()

    with start_workers(sglang_harness) as call_workers, mock.patch.dict(os.environ):
        server_utils.set_prometheus_multiproc_dir()  # as with --enable-metrics
        renderer = server_utils.add_prometheus_middleware(app := FastAPI(lifespan=close_renderer))
        with server_utils.prometheus_multiproc_dir, serve_app(app) as scrape_metrics:
            assert scrape_metrics() == []
            call_workers(load_drafter, dict(os.environ))
            check_exported_counters(scrape_metrics, call_workers)
