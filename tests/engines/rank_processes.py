"""Run a function in the processes of an engine's own tensor-parallel group, always on the CPU."""

import importlib
import logging.handlers
import multiprocessing
import os
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch

TIMEOUT_SECONDS = 900


def run_ranks(engine, world_size, scenario, *arguments):
    """Return each rank's result of `scenario(engine, rank, *arguments)`, and its dspark log."""
    # The ranks are forked from one server process, which imports the engine once for all tests.
    multiprocessing.set_forkserver_preload([engine.__name__])
    environment = dict(
        CUDA_VISIBLE_DEVICES="", TRITON_INTERPRET="1", PYTHONPATH=os.pathsep.join(sys.path)
    )
    with tempfile.TemporaryDirectory() as directory, mock.patch.dict(os.environ, environment):
        rank_arguments = engine.__name__, world_size, Path(directory), scenario, arguments
        context = torch.multiprocessing.start_processes(
            _run_rank, rank_arguments, world_size, join=False, start_method="forkserver"
        )
        try:
            deadline = time.monotonic() + TIMEOUT_SECONDS
            while not context.join(timeout=1):
                assert time.monotonic() < deadline, f"no result within {TIMEOUT_SECONDS} s"
        finally:
            for process in context.processes:
                process.kill()
        return [torch.load(Path(directory, f"{rank}.pt")) for rank in range(world_size)]


def _run_rank(rank, harness, world_size, directory, scenario, arguments):
    engine, handler = importlib.import_module(harness), logging.handlers.BufferingHandler(1000)
    logging.getLogger("dspark").addHandler(handler)
    torch.set_num_threads(1)
    engine.init_tp_group(rank, world_size, directory / "store")
    torch.manual_seed(0)
    # The ops run their references, as in the tests marked `host_logic`.
    with torch.no_grad(), mock.patch("dspark.ops.registry.INTERPRETED", False):
        result = scenario(engine, rank, *arguments)
    log = "\n".join(record.getMessage() for record in handler.buffer)
    torch.save((result, log), directory / f"{rank}.pt")
    torch.distributed.barrier()  # a peer may still be reading from this rank's connection
