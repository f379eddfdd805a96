"""Targets, parametrizations and helpers shared by the tests of several op families."""

import os
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch

from cases import attention, kv_write, markov, pages, scheduling, slots, worker  # noqa: F401  they fill OP_DB
from cases.batch import FLASH, TINY
from cases.table import OP_DB, make_case
from dspark import reference
from dspark.kernels.runtime.launch import Launch
from dspark.kernels.runtime.target import TARGETS, TargetInfo
from dspark.testing import profile_launches

ROOT = Path(__file__).parents[2]

H100 = TARGETS["sm_90"]
SMALL_TARGET = TargetInfo(89, 132, 101376)  # 99 KB of shared memory, and no Hopper kernel

# The launches of window attention.
HOPPER_KERNELS = ["window_attention_hopper"]
PORTABLE_KERNELS = ["window_attention_prepare", "window_attention_portable"]
SPLIT_KERNELS = ["window_attention_prepare", "window_attention_scores", "window_attention_output"]


class UncachedTarget(TargetInfo):
    """A target that equals only itself, so that it misses the plans cached by other tests."""

    __eq__, __hash__ = object.__eq__, object.__hash__


_TINY_CASES = [make_case(op, "cpu") for op in OP_DB]


def select_by_device(gpu, cpu):
    """Return a size for this machine. The interpreter takes up to 0.2 s for one request."""
    return gpu if torch.cuda.is_available() else cpu


def select_ops(predicate):
    """Return the ops whose `Case` at the `TINY` geometry satisfies `predicate`."""
    ops = [case.op for case in _TINY_CASES if predicate(case)]
    assert ops
    return ops


def parametrize_ops(predicate):
    return pytest.mark.parametrize("op", select_ops(predicate))


def parametrize_kernels(predicate):
    """Parametrize over the selected ops at `TINY`, and on a GPU each kernel at `FLASH`."""
    params = []
    for op in select_ops(predicate):
        params.append(pytest.param(op, TINY, None, id=f"{op}-tiny"))
        for name, target in [("flash", None), *[("flash-99KB", SMALL_TARGET)] * OP_DB[op].tiled]:
            params.append(pytest.param(op, FLASH, target, id=f"{op}-{name}", marks=pytest.mark.gpu))
    return pytest.mark.parametrize(("op", "geometry", "target"), params)


kernel_and_reference = pytest.mark.parametrize(
    "ops", [torch.ops.dspark, reference], ids=["kernel", "reference"]
)
# On Hopper the last two run different window attention kernels.
both_kernels = pytest.mark.parametrize(
    ("geometry", "target"),
    [
        pytest.param(TINY, None, id="tiny"),
        pytest.param(FLASH, None, id="flash", marks=pytest.mark.gpu),
        pytest.param(FLASH, SMALL_TARGET, id="flash-99KB", marks=pytest.mark.gpu),
    ],
)
all_ops = parametrize_ops(lambda _: True)
all_kernels = parametrize_kernels(lambda _: True)


def list_compiled_launches(plan, aligned=True):
    """Return the launches that a first call compiles, including those for other batch sizes."""
    plans = (x if aligned else x.unaligned or x for x in (plan, *plan.alternatives))
    return [launch for x in plans for launch in x.launches]


def get_compile_key(launch, aligned=True):
    """Return a key that is equal for launches that compile to the same code on one target."""
    return launch.kernel.fn, str(launch.get_specialization(aligned)), str(launch.options)


def get_compile_keys(plan):
    return set(map(get_compile_key, list_compiled_launches(plan)))


def record_kernel_names(call, device):
    """Return the names of the kernels that `call` runs, from the profiler or the interpreter."""
    if device.type == "cuda":
        return profile_launches(call)
    with mock.patch.object(Launch, "interpret", autospec=True, side_effect=Launch.interpret) as spy:
        call()
    return [launch.kernel.__name__ for (launch, *_), _ in spy.call_args_list]


def run_python(*arguments):
    """Return the output of a new Python process that has neither Triton's interpreter nor a GPU."""
    paths = [str(ROOT / "tests"), str(ROOT), *filter(None, [os.environ.get("PYTHONPATH")])]
    overrides = dict(
        TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="", PYTHONPATH=os.pathsep.join(paths)
    )
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=os.environ | overrides, text=True)
