"""The counters of this process as plain data."""

from typing import TypedDict

from dspark import metrics
from dspark.head import HeadCounters
from dspark.patching.heads import get_heads


class Counters(TypedDict):
    status: dict[str, str]  # by component: "ours" or "stock"
    calls: dict[str, int]  # by component
    fallbacks: dict[str, dict[str, int]]  # by component, then by reason
    head: dict[str, int]  # the fields of `HeadCounters`, summed over the adapters' heads


def get_counters() -> Counters:
    """Return a copy of what the adapters have counted in this process. It does not use the GPU."""
    heads = [head.get_counters() for head in get_heads()]
    # Each dict is copied before it is iterated, since another thread may add a key.
    return Counters(
        status=dict(metrics.statuses),
        calls=dict(metrics.calls),
        fallbacks={name: dict(counts) for name, counts in dict(metrics.fallbacks).items()},
        head={name: sum(getattr(head, name) for head in heads) for name in HeadCounters._fields},
    )
