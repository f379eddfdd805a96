"""The plug-ins on the engines' real classes: `pytest tests/engines --engine vllm`, or `sglang`.

dspark and the engine must be installed. On a GPU the engine runs its own kernels. Without one, its
Triton kernels run in the interpreter, and `reference_kernels.py` replaces its CUDA kernels.
"""

import importlib
import logging
import os
from unittest import mock

import pytest
import torch

ENGINES = "vllm", "sglang"
SPIED_OPS = "paged_window_attention paged_window_attention_fp8 write_pages markov_draft"
MAX_INTERPRETED_TOKENS = 40


def pytest_addoption(parser):
    parser.addoption("--engine", choices=ENGINES, help="the engine that tests/engines runs on")


@pytest.hookimpl(trylast=True)
def pytest_configure(config):
    if not config.getoption("--engine"):
        raise pytest.UsageError(f"tests/engines needs --engine, one of {', '.join(ENGINES)}")
    os.environ.update(HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo")
    os.environ.update(VLLM_HOST_IP="127.0.0.1", SGLANG_HOST_IP="127.0.0.1")
    os.environ.update(DSPARK_FORCE="all")  # only the tests of the start-up check pay for it


def pytest_ignore_collect(collection_path, config):
    """One process can hold only one engine."""
    others = set(ENGINES) - {config.getoption("--engine")}
    return any(name in collection_path.name for name in others) or None


@pytest.fixture(scope="session")
def engine(pytestconfig):
    """The module that builds and drives this engine's drafters."""
    return importlib.import_module(f"{pytestconfig.getoption('--engine')}_harness")


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture
def pop_op_calls():
    """A function that returns the names of the ops that were called since its last call."""
    from dspark import ops, reference

    def write_pages(kv, *args, run_op=ops.write_pages, **kwargs):
        """The interpreter takes 0.2 s a token, so the reference fills long windows on a CPU."""
        is_slow = not kv[0].is_cuda and len(kv[0]) > MAX_INTERPRETED_TOKENS
        return (reference.write_pages if is_slow else run_op)(kv, *args, **kwargs)

    spies = {name: mock.Mock(wraps=getattr(ops, name)) for name in SPIED_OPS.split()}
    spies["write_pages"] = mock.Mock(wraps=write_pages)

    def pop_calls():
        called = [name for name, spy in spies.items() for _ in spy.mock_calls]
        for spy in spies.values():
            spy.reset_mock()
        return called

    with mock.patch.multiple(ops, **spies):
        yield pop_calls


@pytest.fixture
def log_lines():
    """The lines that dspark logs. A status is logged even if the last test had the same one."""
    lines, handler = [], logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logging.getLogger("dspark").addHandler(handler)
    with mock.patch.dict("dspark.patching.components._last_status", clear=True):
        yield lines
    logging.getLogger("dspark").removeHandler(handler)
