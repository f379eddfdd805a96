"""The kernels run natively on a GPU, and otherwise in Triton's interpreter.

`--compiler` runs the tests with the `compiler` marker instead. They compile and need no GPU.
"""

import contextlib
import gc
import os

import pytest
import torch

HAS_GPU = torch.cuda.is_available()
torch.set_num_threads(1)  # the suite runs one process per core


def pytest_addoption(parser):
    parser.addoption("--chip", help="plan the launches for this target, such as sm_89")
    parser.addoption(
        "--compiler",
        action="store_true",
        help="instead of running the kernels, compile them for each target and a recording driver",
    )
    parser.addoption(
        "--ci-matrix",
        action="store_true",
        help="with --compiler, compile only CI's share for the installed Triton version",
    )


def pytest_configure(config):
    if not HAS_GPU:  # Triton reads this when it is first imported
        os.environ["TRITON_INTERPRET"] = str(int(not config.getoption("--compiler")))
    import dspark
    from dspark.kernels.runtime.interpreter import INTERPRETED

    if INTERPRETED:
        import interpreter_speedups

        interpreter_speedups.install_speedups()

    if name := config.getoption("--chip"):
        stack = contextlib.ExitStack()
        try:
            stack.enter_context(dspark.planning_for(name))
        except ValueError as error:
            raise pytest.UsageError(f"--{error}") from error
        config.add_cleanup(stack.close)


def pytest_collection_modifyitems(config, items):
    selected, deselected = [], []
    for item in items:
        is_selected = bool(item.get_closest_marker("compiler")) == config.getoption("--compiler")
        (selected if is_selected else deselected).append(item)
    items[:] = selected
    config.hook.pytest_deselected(items=deselected)


def pytest_collection_finish():
    gc.freeze()  # each full collection would otherwise traverse all of PyTorch's modules


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def device():
    return torch.device("cuda", 0) if HAS_GPU else torch.device("cpu")


@pytest.fixture
def hopper(device):
    from dspark.kernels.runtime.target import get_target

    if get_target(device.index).arch != 90:
        pytest.skip("needs a Hopper GPU")


@pytest.fixture(autouse=True)
def _run_references_for_host_logic(request, monkeypatch):
    """CPU tensors then go to the references, which check the same arguments and are far faster."""
    if request.node.get_closest_marker("host_logic"):
        monkeypatch.setattr("dspark.ops.registry.INTERPRETED", False)


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)
