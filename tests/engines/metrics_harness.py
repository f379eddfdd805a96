"""Worker processes that load real drafters, and a client for an engine's `/metrics` route."""

import contextlib
import http.client
import multiprocessing
import os
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from rank_processes import run_ranks
from small_drafter import SMALL, make_head_inputs

import dspark
from dspark.head import CHECK_INTERVAL
from dspark.metrics import export

NUM_REQUESTS = 3
TIMEOUT_SECONDS = 120


@contextlib.contextmanager
def start_workers(engine, world_size=2):
    """Yield `call_workers(command, *arguments)`, which returns each rank's result."""
    connections, rank_connections = zip(
        *(multiprocessing.Pipe() for _ in range(world_size)), strict=True
    )

    def receive_result(connection):
        while not connection.poll(0.1):
            assert not ranks.done(), ranks.result()
        return connection.recv()

    def call_workers(*command):
        for connection in connections:
            connection.send(command)
        return list(map(receive_result, connections))

    with ThreadPoolExecutor(1) as pool:
        ranks = pool.submit(run_ranks, engine, world_size, run_commands, rank_connections)
        try:
            call_workers(get_counters)  # returns once the ranks have started
            yield call_workers
        finally:
            for connection in connections:
                connection.send(())
        ranks.result()


def run_commands(engine, rank, connections):
    drafters = []
    while command := connections[rank].recv():
        function, *arguments = command
        connections[rank].send(function(engine, drafters, *arguments))


def get_counters(engine, drafters):
    return dspark.get_counters()


def load_drafter(engine, drafters, environment):
    """The ranks come from a fork server, so they get the server's `environment` as an argument."""
    os.environ.update(environment, SGLANG_DSPARK_OPT_MARKOV_W2_TP_SHARD="0")
    export.INTERVAL_SECONDS = 0.1
    drafters.append(engine.load_drafter(SMALL._replace(num_heads=16), False, "attention"))


def run_steps(engine, drafters):
    """Draft once, fall back once, and run the steps after which the head's counters are current."""
    (drafter,), inputs = drafters, make_head_inputs(NUM_REQUESTS)
    drafter.start_batch([9] * NUM_REQUESTS, [0.0] * NUM_REQUESTS)
    drafter.draft(*inputs)
    with mock.patch("dspark.patching.envs.INTERPRETED", False):
        drafter.draft(*inputs)
    for _ in range(2 * CHECK_INTERVAL):
        engine.run_step_hook(drafter)
    return dspark.get_counters()


@contextlib.contextmanager
def serve_app(app):
    """Serve `app` on loopback, and yield a function that returns the samples of `/metrics`."""

    def scrape_metrics():
        client = http.client.HTTPConnection(*listener.getsockname())
        with contextlib.closing(client):
            client.request("GET", "/metrics")
            response = client.getresponse()
            text = response.read().decode()
        assert response.status == 200, text
        return [s for family in text_string_to_metric_families(text) for s in family.samples]

    server = uvicorn.Server(uvicorn.Config(app, loop="asyncio", ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield scrape_metrics
        finally:
            server.should_exit = True
            thread.join()


def select_samples(samples, prefix):
    return [sample for sample in samples if sample.name.startswith(prefix)]


def check_exported_counters(scrape_metrics, call_workers):
    """Run steps in the workers, and wait until `/metrics` has exactly their counters."""
    expected = []
    for rank, counters in enumerate(call_workers(run_steps)):
        assert counters["calls"]["head"] > 0 and counters["head"]["num_requests"] >= NUM_REQUESTS
        rows = [
            ("component_status", dict(component="attention", status="ours"), 0),
            ("component_status", dict(component="attention", status="stock"), 1),
            ("component_status", dict(component="head", status="ours"), 1),
            ("component_status", dict(component="head", status="stock"), 0),
            ("fallbacks_total", dict(component="head", reason="device: expected cuda, got cpu"), 1),
        ]
        calls = dict(attention=0) | counters["calls"]
        rows += [("calls_total", dict(component=name), count) for name, count in calls.items()]
        rows += [(f"head_{name[4:]}_total", {}, count) for name, count in counters["head"].items()]
        expected += [(f"dspark:{n}", labels | dict(rank=str(rank)), v) for n, labels, v in rows]

    deadline = time.monotonic() + TIMEOUT_SECONDS
    while True:
        actual = [sample[:3] for sample in select_samples(scrape_metrics(), "dspark:")]
        if not (missing := [sample for sample in expected if sample not in actual]):
            break
        assert time.monotonic() < deadline, missing
        time.sleep(0.1)
    assert len(actual) == len(expected), actual
