"""The start-up check: run a component beside the engine's own code, compare them and time them."""

import contextlib
import functools
import gc
import hashlib
import json
import textwrap
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol
from unittest import mock

import filelock
import torch
import triton

import dspark
from dspark import metrics
from dspark.kernels.runtime.errors import UnsupportedError
from dspark.kernels.runtime.target import get_target
from dspark.patching.dispatch import Timings
from dspark.patching.envs import require
from dspark.patching.patch import PatchTarget, logger, patch_temporarily
from dspark.testing.timing import measure_queued_latencies

MIN_SPEEDUP = 1.03  # so that timing noise does not decide
MAX_SMALL_BATCH_SIZE = 128


class Trial(Protocol):
    """Calls one component through the engine's own callers, on scratch inputs and buffers."""

    device: torch.device
    geometry: object  # its `repr` has all that the speed depends on, besides the GPU and versions

    def start_batch(self, num_requests: int) -> None: ...

    def compute_result(self) -> Any:
        """Run the batch from its initial state."""

    def run_step(self) -> None:
        """Run only what a draft step runs, after `compute_result`."""

    def find_difference(self, actual: Any, expected: Any) -> str:
        """Describe how two results differ by more than rounding, or return an empty string."""


class _UnsupportedCallError(Exception):
    """Unlike an `UnsupportedError`, it does not make the patch fall back."""


class _Switch:
    """Selects between the replacements and the originals, and records which replacements ran."""

    def __init__(self, targets: Sequence[PatchTarget]) -> None:
        self.targets, self.is_patched, self.called = targets, False, set[int]()

    def wrap_target(self, target: PatchTarget) -> PatchTarget:
        @functools.wraps(target.replacement)
        def replacement(*args: Any, **kwargs: Any) -> Any:
            try:
                result = target.replacement(*args, **kwargs) if self.is_patched else NotImplemented
            except UnsupportedError as error:
                raise _UnsupportedCallError(f"{target.label}: {error}") from error
            if result is not NotImplemented:
                self.called.add(id(target))
            return result

        return target._replace(replacement=replacement)

    def run_call(self, is_patched: bool, function: Callable[[], Any]) -> Any:
        self.is_patched = is_patched
        return function()


def run_startup_check(
    engine: str,
    engine_version: str,
    component: str,
    targets: Sequence[PatchTarget],
    open_trial: Callable[[], contextlib.AbstractContextManager[Trial]],
    batch_sizes: Sequence[int],
) -> Timings:
    """Raise unless `targets` run and agree with the engine at `batch_sizes`, and win at one.

    The engine is unpatched again on return. In Triton's interpreter nothing is timed.
    """
    switch = _Switch([target for target in targets if not target.wraps_original])
    batch_sizes = _select_batch_sizes(batch_sizes)
    try:
        with contextlib.ExitStack() as stack:
            stack.enter_context(mock.patch.dict(metrics.calls))
            for target in switch.targets:
                stack.enter_context(
                    patch_temporarily(engine, component, switch.wrap_target(target))
                )
            return _run_trial(switch, open_trial, batch_sizes, engine_version)
    except Exception as error:
        is_ours = isinstance(error, UnsupportedError | _UnsupportedCallError)
        cause = str(error) if is_ours else f"{type(error).__name__}: {error}"
        logger.debug("dspark's start-up check failed", exc_info=error)
    finally:
        gc.collect()  # the scratch memory must be free before the engine sizes its cache
    # A compile error quotes the kernel's source.
    raise UnsupportedError(f"start-up check: {textwrap.shorten(cause, 400)}")


def _select_batch_sizes(sizes: Sequence[int]) -> list[int]:
    """Return `sizes` in descending order. Of the large ones, keep the largest for each power of 2.

    While it loads, vLLM's allocator splits no large block, so each size reserves its own logits.
    """
    large = {(size - 1).bit_length(): size for size in sorted(sizes) if size > MAX_SMALL_BATCH_SIZE}
    small = {size for size in sizes if size <= MAX_SMALL_BATCH_SIZE}
    return sorted([*small, *large.values()], reverse=True)


@torch.no_grad()
def _run_trial(
    switch: _Switch,
    open_trial: Callable[[], contextlib.AbstractContextManager[Trial]],
    batch_sizes: Sequence[int],
    engine_version: str,
) -> Timings:
    with open_trial() as trial:
        for size in batch_sizes:
            _compare_results(switch, trial, size)
        if (gpu := _describe_gpu(trial.device)) is None:
            return []
        versions = engine_version, torch.__version__, triton.__version__, _read_kernel_sources()
        names = [target.qualified_name for target in switch.targets]
        speedups = _load_speedups(
            switch, trial, batch_sizes, (gpu, versions, names, trial.geometry)
        )
    best = max(speedups)
    require(
        best >= MIN_SPEEDUP, f"speedup: expected at least {MIN_SPEEDUP}, got at most {best:.2f}"
    )
    return [(size, x >= MIN_SPEEDUP) for size, x in zip(batch_sizes, speedups, strict=True)]


def _compare_results(switch: _Switch, trial: Trial, batch_size: int) -> None:
    trial.start_batch(batch_size)
    switch.called.clear()
    actual = switch.run_call(True, trial.compute_result)
    for target in switch.targets:
        require(id(target) in switch.called, f"the engine did not call our {target.label}")
    difference = trial.find_difference(actual, switch.run_call(False, trial.compute_result))
    require(not difference, f"at batch size {batch_size}, {difference}")


def _describe_gpu(device: torch.device) -> object:
    if device.type != "cuda":
        return None
    return torch.cuda.get_device_name(device), get_target(device.index)


def _read_kernel_sources() -> list[bytes]:
    """Unlike dspark's version, they also differ between the commits that a user may install."""
    directory = Path(dspark.__file__).with_name("kernels")
    return [path.read_bytes() for path in sorted(directory.rglob("*.py"))]


def _get_cache_directory() -> Path:
    return Path(triton.knobs.cache.dir, "dspark-timings")


def _load_speedups(
    switch: _Switch, trial: Trial, batch_sizes: Sequence[int], key: object
) -> list[float]:
    """Measure once for each `key`. Other ranks of this node and later starts read the result."""
    name = hashlib.sha256(repr((key, batch_sizes)).encode()).hexdigest()
    path = _get_cache_directory() / f"{name}.json"
    path.parent.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(path.with_suffix(".lock")):
        try:
            speedups = json.loads(path.read_bytes())
        except (FileNotFoundError, ValueError):  # a truncated file is replaced
            speedups = {size: _measure_speedup(switch, trial, size) for size in batch_sizes}
            path.write_text(json.dumps(speedups))
    return list(speedups.values())


def _measure_speedup(switch: _Switch, trial: Trial, batch_size: int) -> float:
    trial.start_batch(batch_size)
    switch.run_call(False, trial.compute_result)
    steps = {
        side: functools.partial(switch.run_call, side, trial.run_step) for side in (True, False)
    }
    latencies = measure_queued_latencies(steps)
    return latencies[False].median / latencies[True].median
