"""Run benchmarks in a child process, so that a crash or a lost CUDA context stays contained."""

import itertools
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from typing import Any

import torch
import triton
from tqdm import tqdm

from bench.case import DEVICE, BenchmarkCase, BenchmarkGroup, BenchmarkJob
from bench.results import Environment, Row, get_status, make_latency_metrics
from dspark.testing import (
    Latency,
    measure_eager_latency,
    measure_graph_latency,
    measure_peak_memory,
    profile_launches,
)

MAX_COMPILE_PROCESSES = 16
SKIPPED = "skipped after a failure"


def get_environment() -> Environment:
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
    commit = os.environ.get("DSPARK_COMMIT") or _get_git_commit()
    return Environment(gpu_name, torch.__version__, triton.__version__, commit)


def _get_git_commit() -> str:
    command = ["git", "describe", "--always", "--dirty"]
    try:
        result = subprocess.run(command, cwd=Path(__file__).parent, capture_output=True, text=True)
    except FileNotFoundError:  # git is not installed
        return "unknown"
    return result.stdout.strip() or "unknown"


def _measure_latency(case: BenchmarkCase, mode: str) -> Latency:
    if mode == "graph":
        return measure_graph_latency(case.calls, cold_l2=case.cold_l2)
    # Samples of about 3 ms: the first launch on an idle GPU is slow, and must not dominate.
    call_us = measure_eager_latency(case.calls[0], calls_per_sample=1, num_samples=3).median
    return measure_eager_latency(case.calls[0], mode == "eager", max(10, round(3000 / call_us)))


def make_launch_count_jobs(jobs: Sequence[BenchmarkJob]) -> list[BenchmarkJob]:
    """Return a profiled call of each op's uncompiled implementations, to run after all timing."""
    first_jobs: dict[tuple[str, str], BenchmarkJob] = {}
    for job in jobs:
        if job.problem.suite != "gemm" and job.impl != "floor" and "compiled" not in job.impl:
            first_jobs.setdefault((job.problem.op, job.impl), job._replace(mode="launches"))
    return list(first_jobs.values())


def measure_job(job: BenchmarkJob) -> Row:
    # A destroyed graph's memory is freed only by `empty_cache`, which cannot run during a capture.
    if torch.cuda.memory_reserved() > torch.cuda.get_device_properties().total_memory // 4:
        torch.cuda.empty_cache()
    torch.manual_seed(0)
    case = job.build_case(job.problem)
    error = case.compute_error(case.calls[0]())
    metrics = dict(error=error, extra_bytes=measure_peak_memory(case.calls[0]))
    if job.mode == "launches":
        metrics["launches"] = len(profile_launches(case.calls[0]))
    else:
        metrics |= make_latency_metrics(_measure_latency(case, job.mode))
    return Row(*job.key, metrics, get_status(error, case.tolerance))


def _run_task(task: Callable[..., Any], *arguments: Any) -> Any:
    """Re-raise a failure as text, since many compiler exceptions cannot be pickled."""
    try:
        return task(*arguments)
    except Exception as error:
        raise RuntimeError(" ".join(f"{type(error).__name__}: {error}".split())) from error


def _report_failure(description: str, error: RuntimeError) -> str:
    """Print the child's traceback, and return the status of the affected rows."""
    tqdm.write(f"{description}: {error.__cause__ or error}", sys.stderr)
    return f"failed: {str(error)[:300]}"


def _compile_job(job: BenchmarkJob) -> None:
    job.build_case(job.problem).calls[0]()


def _check_cuda_context() -> None:
    """Raise after a memory fault, or after a failed capture left the generator in capture mode."""
    torch.rand(1, device=DEVICE).item()


def _initialize_process(flashmla_library: Path | None, is_single_threaded: bool) -> None:
    if is_single_threaded:
        torch.set_num_threads(1)
    if flashmla_library:
        torch.ops.load_library(str(flashmla_library))


def _start_pool(
    num_processes: int, flashmla_library: Path | None, is_single_threaded: bool = True
) -> ProcessPoolExecutor:
    context = multiprocessing.get_context("spawn")
    arguments = (flashmla_library, is_single_threaded)
    return ProcessPoolExecutor(num_processes, context, _initialize_process, arguments)


def _warm_up_caches(jobs: Sequence[BenchmarkJob], flashmla_library: Path | None) -> None:
    """Compile each variant into the disk caches. A failure recurs when its job is measured."""
    by_batch = sorted(jobs, key=lambda job: -job.problem.batch)
    variants = {job.compile_key: job for job in by_batch if job.impl != "flashmla"}.values()
    slowest_first = sorted(
        variants, key=lambda job: ("compiled" not in job.impl, not job.problem.heads)
    )
    num_processes = min(MAX_COMPILE_PROCESSES, len(os.sched_getaffinity(0)))
    with _start_pool(num_processes, flashmla_library) as pool:
        futures = [pool.submit(_run_task, _compile_job, job) for job in slowest_first]
        try:
            for _ in tqdm(as_completed(futures), "compiling", len(futures), disable=None):
                pass
        finally:
            pool.shutdown(cancel_futures=True)


def run_jobs(
    jobs: Sequence[BenchmarkJob],
    flashmla_library: Path | None,
    warm_up: bool = True,
    task: Callable[[BenchmarkJob], Row] = measure_job,
) -> Iterator[Row]:
    """Yield a row for each job. A job that would only repeat a failure is skipped."""
    if not jobs:
        return
    failed: set[tuple[Any, ...]] = set()
    child = _start_pool(1, flashmla_library)
    try:
        child.submit(_check_cuda_context)  # so that the process starts during the warm-up
        if warm_up:
            _warm_up_caches(jobs, flashmla_library)
        for job in tqdm(jobs, "timing", disable=None):
            row, implementation = Row(*job.key, {}, SKIPPED), (job.problem.op, job.impl)
            if failed.isdisjoint([job.compile_key, implementation]):
                try:
                    row = child.submit(_run_task, task, job).result()
                except RuntimeError as error:
                    row = row._replace(status=_report_failure(str(job.key), error))
                    failed.add(job.compile_key)
                    has_crashed = isinstance(error, BrokenProcessPool)
                    if has_crashed or child.submit(_check_cuda_context).exception():
                        failed.add(implementation)
                        child.shutdown()
                        child = _start_pool(1, flashmla_library)
            yield row
    finally:
        child.shutdown(cancel_futures=True)


_group_rows: Iterator[Row]  # in the child process, the generator of the current group


def _start_group(group: BenchmarkGroup) -> None:
    global _group_rows
    _group_rows = group.measure_rows(group.keys)


def _measure_next_row() -> Row | None:
    return next(_group_rows, None)


def run_groups(groups: Sequence[BenchmarkGroup], flashmla_library: Path | None) -> Iterator[Row]:
    """Yield a row for each key of each group, as soon as it is measured.

    Each suite gets a new process, since suites load engines and change global settings. So does
    the group after a failure.
    """
    for suite, suite_groups in itertools.groupby(groups, lambda group: group.keys[0].problem.suite):
        library = flashmla_library if suite == "whole_step" else None  # an engine loads its own
        child = _start_pool(1, library, is_single_threaded=False)
        try:
            for group in tqdm(list(suite_groups), suite, disable=None):
                remaining = list(group.keys)
                try:
                    child.submit(_run_task, _start_group, group).result()
                    while row := child.submit(_run_task, _measure_next_row).result():
                        if row.key in remaining:
                            remaining.remove(row.key)
                            yield row
                except RuntimeError as error:
                    status = _report_failure(suite, error)
                    for index, key in enumerate(remaining):
                        yield Row(*key, {}, SKIPPED if index else status)
                    child.shutdown()
                    child = _start_pool(1, library, is_single_threaded=False)
        finally:
            child.shutdown(cancel_futures=True)
