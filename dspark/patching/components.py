"""Check each component of a drafter, let the ranks agree, apply the patches and report them."""

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from dspark import metrics
from dspark.kernels.runtime.errors import UnsupportedError
from dspark.patching import ranks
from dspark.patching.compatibility import UnknownUpstreamError, check_compatibility
from dspark.patching.dispatch import Timings, get_slower_sizes, skip_slower_sizes
from dspark.patching.envs import get_required, is_disabled, is_forced, require
from dspark.patching.overrides import OverrideDetector
from dspark.patching.patch import (
    PatchTarget,
    RequiredComponentError,
    format_stock_statuses,
    install_patch,
    logger,
    warn_once,
)
from dspark.patching.ranks import Vote

# It returns the targets or raises `UnsupportedError`, and does not change the engine.
Component = Callable[[], Sequence[PatchTarget]]
# The start-up check of a component's targets. It raises `UnsupportedError` if they fail.
TrialRunner = Callable[[str, Sequence[PatchTarget]], Timings]
CheckedTargets = list[tuple[PatchTarget, OverrideDetector]]

_last_status: dict[str, str] = {}  # by engine


class Report(NamedTuple):
    replaced: tuple[str, ...]  # qualified names of functions
    left: dict[str, str]  # the components that stay the engine's, and why
    ours: tuple[str, ...]  # the other components


def apply_patches(
    engine: str,
    package: str,
    components: Mapping[str, Component],
    strict: bool = False,
    get_group: Callable[[], Any] = lambda: None,
    run_trial: TrialRunner | None = None,
) -> Report:
    """Patch each component that is enabled, supported and compatible on all ranks. Idempotent.

    `package` is the engine's top-level package. `get_group` returns the process group whose ranks
    must draft alike, or None for a single rank. `run_trial` gets each component that has passed
    the other checks on all ranks. A component's error only leaves it unpatched, unless `strict`:
    then all but an `UnsupportedError` are raised, before anything is patched. Every rank raises
    `RequiredComponentError` for a component that stays unpatched although `DSPARK_REQUIRE` lists it
    on some rank.
    """
    required = sorted(get_required(components))
    checked: dict[str, CheckedTargets] = {}
    reasons, unknown, group = dict.fromkeys(components, ""), [], None
    for name, component in components.items():
        try:
            checked[name] = _check_component(name, component, package)
        except UnsupportedError as error:
            reasons[name] = str(error)
        except UnknownUpstreamError as error:
            reasons[name] = f"unknown version: {error}"
            unknown.append(f"{name}: {error}")
        except Exception as error:
            if strict:
                raise
            reasons[name] = _describe_error(error)
    if strict and unknown:
        heading = f"dspark does not know this version of {engine}, and changed nothing."
        raise UnknownUpstreamError("\n  ".join([heading, *unknown]))
    try:
        group = get_group()
    except Exception as error:
        reasons = {name: reason or _describe_error(error) for name, reason in reasons.items()}
    vote = Vote(reasons, required, {name: [] for name in components})
    if group is not None:  # also on `required`, or a rank would raise and leave its peers waiting
        vote = ranks.agree_on_components(group, vote, ranks.LOAD_TIMEOUT)
    if run_trial is not None and not all(vote.reasons.values()):
        _add_trial_results(vote, checked, run_trial)
        if group is not None:
            vote = ranks.agree_on_components(group, vote, ranks.TRIAL_TIMEOUT)
    reasons, required, timings = vote
    left = {name: reason for name, reason in reasons.items() if reason}
    if missing := {name: reason for name, reason in left.items() if name in required}:
        raise RequiredComponentError.from_reasons(missing)

    patched, names = [name for name, reason in reasons.items() if not reason], []
    for name in patched:
        # If one rank fell back alone, its head would draft other tokens than those of its peers.
        check = _log_override if name == "head" and group is not None else _require_no_override
        for target, detector in checked[name]:
            target = skip_slower_sizes(name, target, timings[name])
            install_patch(
                engine, name, target, functools.partial(check, detector), name in required
            )
            names.append(target.qualified_name)
    report = Report(tuple(dict.fromkeys(names)), left, tuple(patched))
    metrics.set_status(report)
    _log_patch_status(engine, report, timings)
    return report


def _add_trial_results(
    vote: Vote, checked: Mapping[str, CheckedTargets], run_trial: TrialRunner
) -> None:
    for name in [name for name, reason in vote.reasons.items() if not reason]:
        try:
            vote.timings[name] = run_trial(name, [target for target, _ in checked[name]])
        except UnsupportedError as error:
            vote.reasons[name] = str(error)
        except Exception as error:
            vote.reasons[name] = _describe_error(error)


def _check_component(name: str, component: Component, package: str) -> CheckedTargets:
    require(not is_disabled(name), "switched off by DSPARK_DISABLE")
    is_forced(name)  # a misspelled value must raise now, and not in the middle of a step
    targets = component()
    detectors = [OverrideDetector.from_target(target, package) for target in targets]
    check_compatibility(targets)
    for detector in detectors:
        _require_no_override(detector)
    return list(zip(targets, detectors, strict=True))


def _require_no_override(detector: OverrideDetector) -> None:
    override = detector.get_override()
    require(not override, override)


def _log_override(detector: OverrideDetector) -> None:
    if override := detector.get_override():
        warn_once(f"dspark keeps the head that all ranks agreed on, although {override}")


def _describe_error(error: Exception) -> str:
    logger.debug("dspark failed to check a component", exc_info=error)
    return f"{type(error).__name__}: {error}"


def _log_patch_status(engine: str, report: Report, timings: Mapping[str, Timings]) -> None:
    statuses = []
    for name in report.ours:
        sizes = ", ".join(map(str, get_slower_sizes(timings[name])))
        statuses.append(f"{name}: ours" + f" (stock at batch sizes {sizes})" * bool(sizes))
    statuses += format_stock_statuses(report.left)
    line = " ".join(f"dspark in {engine} [pid {os.getpid()}] {'; '.join(statuses)}".split())
    if _last_status.get(engine) != line:
        _last_status[engine] = line
        logger.warning(line)  # engines configure only their own loggers, so a lower level is lost
