"""What the adapters count on the host. `dspark.patching` imports this, so it imports no adapter.

A graph replay runs no Python, so `calls` and `fallbacks` count only eager calls and captures.
"""

import functools
import re
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Protocol

MAX_REASONS = 16  # for each component; further reasons count as OTHER_REASON
MAX_REASON_LENGTH = 120
OTHER_REASON = "other"

# Each is keyed by component.
statuses: dict[str, str] = {}
calls: Counter[str] = Counter()
fallbacks: defaultdict[str, Counter[str]] = defaultdict(Counter)


class PatchReport(Protocol):
    """The fields of `dspark.patching.Report` that `set_status` reads."""

    @property
    def ours(self) -> Sequence[str]: ...

    @property
    def left(self) -> Mapping[str, str]: ...


def set_status(report: PatchReport) -> None:
    """Record each component of `report` as "ours" or "stock"."""
    statuses.update(dict.fromkeys(report.ours, "ours") | dict.fromkeys(report.left, "stock"))


def count_call(component: str) -> None:
    """Count one call that the replacement of `component` completed."""
    calls[component] += 1


def count_fallback(component: str, reason: str) -> None:
    """Count one call that `component` passed to the engine's code. `reason` may be empty."""
    counts, label = fallbacks[component], _make_reason_label(reason)
    counts[label if label in counts or len(counts) < MAX_REASONS else OTHER_REASON] += 1


@functools.lru_cache(256)
def _make_reason_label(reason: str) -> str:
    """Replace each number by N, so that all sizes share a label. Names such as sm_90 stay."""
    return re.sub(r"\b\d+\b", "N", reason)[:MAX_REASON_LENGTH] or OTHER_REASON
