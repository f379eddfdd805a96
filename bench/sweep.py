"""Turn the command line's options into jobs, run them, and write their rows."""

import argparse
import importlib
import importlib.util
import itertools
import sys
from collections.abc import Sequence

import torch

from bench import runner
from bench.case import BenchmarkGroup, BenchmarkJob, get_unique_values
from bench.engines import flashmla
from bench.models.drafter_file import DrafterFile, inspect_drafter_file
from bench.results import KERNEL_SUITES, RowKey, open_result_writer
from bench.selection import DRAFTER, ENGINES, FILTERS, FLASHMLA, get_dependencies, is_selected
from bench.suites import attention, dropin, head, pages, small_ops, sparse, worker

# The module in `bench.suites` of each integration suite. It is imported only if the suite runs.
INTEGRATION_MODULES = dict(
    stage="stage",
    whole_step="whole_step",
    vllm="engine_step",
    sglang="engine_step",
    trtllm="layer",
    tokenspeed="layer",
    overlap="overlap",
    soak="soak",
)


def list_jobs(drafter_file: DrafterFile | None = None) -> list[BenchmarkJob]:
    jobs = itertools.chain(
        *(module.generate_jobs() for module in (attention, sparse, dropin, small_ops, worker)),
        head.generate_jobs(drafter_file),
        pages.generate_jobs(),
    )
    return sorted(jobs, key=lambda job: job.problem.suite == "large")


def list_groups(
    options: argparse.Namespace, drafter_file: DrafterFile | None = None
) -> list[BenchmarkGroup]:
    groups: list[BenchmarkGroup] = []
    for suite, module_name in INTEGRATION_MODULES.items():
        if suite in (options.suite or ()):
            module = importlib.import_module(f"bench.suites.{module_name}")
            groups += module.generate_groups(suite, options, drafter_file)
    return groups


def _check_filter_values(keys: Sequence[RowKey], options: argparse.Namespace) -> None:
    """Reject a value that no benchmark has, which the other values of its filter would hide."""
    for name in FILTERS:
        values = [value for value in get_unique_values(keys, name) if value != ""]
        for value in getattr(options, name) or ():
            if value not in values:
                choices = ", ".join(map(str, sorted(values)))
                raise ValueError(f"--{name}: expected one of [{choices}], got {value}")


def _find_dependencies(options: argparse.Namespace) -> set[str]:
    available = {name for module, name in ENGINES.items() if importlib.util.find_spec(module)}
    if not importlib.util.find_spec("tokenspeed_kernel"):
        available.discard(ENGINES["tokenspeed"])
    paths = {FLASHMLA: options.flashmla, DRAFTER: options.drafter}
    return available | {name for name, path in paths.items() if path}


def select_benchmarks(
    options: argparse.Namespace,
) -> tuple[list[BenchmarkJob], list[BenchmarkGroup]]:
    """Return the jobs and groups that pass the filters and can run. Say which rows cannot."""
    drafter_file = inspect_drafter_file(options.drafter) if options.drafter else None
    quick_block_sizes = {5, drafter_file.block_size if drafter_file else 5}
    available, messages = _find_dependencies(options), set()

    def is_runnable(key: RowKey, filters: argparse.Namespace = options) -> bool:
        if not is_selected(key, filters, quick_block_sizes):
            return False
        dependencies = get_dependencies([key])
        reasons = [f"{name} is not available" for name in dependencies - available]
        if (
            drafter_file
            and DRAFTER in dependencies
            and key.problem.batch > drafter_file.num_requests
        ):
            reasons.append(f"A batch exceeds the {drafter_file.num_requests} requests of --drafter")
        messages.update(reasons)
        return not reasons

    jobs, groups = list_jobs(drafter_file), list_groups(options, drafter_file)
    keys = [job.key for job in jobs + runner.make_launch_count_jobs(jobs)]
    _check_filter_values(keys + [key for group in groups for key in group.keys], options)

    # Launches are counted at the first problem that passes the filters other than --mode.
    any_mode = argparse.Namespace(**vars(options) | dict(mode=None))
    jobs = [job for job in jobs if is_runnable(job.key, any_mode)]
    jobs = [job for job in jobs + runner.make_launch_count_jobs(jobs) if is_runnable(job.key)]
    groups = [group._replace(keys=list(filter(is_runnable, group.keys))) for group in groups]
    for message in sorted(messages):
        print(f"{message}, so its rows are skipped.", file=sys.stderr)
    return jobs, [group for group in groups if group.keys]


def run_sweep(options: argparse.Namespace) -> None:
    if not torch.cuda.is_available() and set(options.suite or KERNEL_SUITES) != {"soak"}:
        raise ValueError("timing needs a CUDA device; --summary and --compare work without one")
    if not options.suite or {*KERNEL_SUITES, "whole_step"} & set(options.suite):
        options.flashmla = options.flashmla or flashmla.find_installed_library()
    jobs, groups = select_benchmarks(options)
    if not jobs and not groups:
        raise ValueError("no benchmark passes all of the filters")
    if options.flashmla:
        torch.ops.load_library(str(options.flashmla))  # fails here, before any time is spent
    with open_result_writer(options.out, runner.get_environment()) as write_row:
        for row in runner.run_jobs(jobs, options.flashmla, warm_up=not options.no_warm_up):
            write_row(row)
        for row in runner.run_groups(groups, options.flashmla):
            write_row(row)
