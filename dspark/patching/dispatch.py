"""Pass a call to the engine at the batch sizes where the start-up check found it faster."""

import bisect
import functools
from typing import Any

from dspark import metrics
from dspark.patching.patch import PatchTarget, find_tensor

# A batch size, and whether the replacement was faster there, for each size and each rank.
Timings = list[tuple[int, bool]]


def get_slower_sizes(timings: Timings) -> list[int]:
    return sorted({size for size, is_faster in timings if not is_faster})


def skip_slower_sizes(component: str, target: PatchTarget, timings: Timings) -> PatchTarget:
    """A batch size that was not timed counts as the next larger one, or else as the largest."""
    sizes, slower_sizes = sorted({size for size, _ in timings}), get_slower_sizes(timings)
    if target.wraps_original or not slower_sizes:
        return target

    @functools.wraps(target.replacement)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        tensor = find_tensor(*args, *kwargs.values())
        batch_size = (0 if tensor is None else len(tensor)) / target.rows_per_request
        if sizes[bisect.bisect_left(sizes, batch_size, hi=len(sizes) - 1)] not in slower_sizes:
            return target.replacement(*args, **kwargs)
        metrics.count_fallback(component, "slower at this batch size")
        return NotImplemented

    return target._replace(replacement=replacement)
