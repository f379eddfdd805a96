"""The totals of a Markov head on the host, from snapshots of the counters on the device."""

import logging
from typing import NamedTuple

import torch
from torch import Tensor

from dspark.ops.markov import NUM_COUNTERS

# An engine's warm-up, with a few drafts for each captured batch size, is a small part of a window.
WINDOW_DRAFTS = 2048
# At 1 and 64 requests, a greedy draft takes 22 and 90 µs if it prunes and 218 and 286 µs if it
# does not, where SGLang's takes 176 and 233 µs. So they break even at 79% and 73% of slow drafts.
MAX_SLOW_FRACTION = 0.75

logger = logging.getLogger("dspark")


class HeadCounters(NamedTuple):
    """A head's totals. The padding rows of a batch count as requests."""

    num_drafts: int = 0  # calls and graph replays with at least one request
    num_requests: int = 0
    num_candidates: int = 0  # tokens scored besides the table's, at the positions that were pruned
    num_unpruned_requests: int = 0  # for which the whole vocabulary was scored
    num_table_rebuilds: int = 0  # after the first build


class CounterTracker:
    """Adds the differences between snapshots, so that lost device memory cannot lower a total."""

    def __init__(self, device: torch.device, should_warn: bool) -> None:
        # No kernel writes the last element. It is a canary for memory that a sleep has overwritten.
        self._buffer = torch.zeros(NUM_COUNTERS + 1, dtype=torch.int64, device=device)
        self.device_counters = self._buffer[:NUM_COUNTERS]
        self.totals, self._should_warn = HeadCounters(), should_warn
        self._previous_snapshot = torch.zeros_like(self._buffer, device="cpu")
        self._snapshot: Tensor = self._previous_snapshot
        self._num_window_drafts = self._num_slow_drafts = 0

    def take_snapshot(self, non_blocking: bool) -> None:
        """Copy the counters to the host. This replaces a snapshot that has not been added."""
        self._snapshot = self._buffer.to("cpu", non_blocking=non_blocking, copy=True)

    def add_snapshot(self) -> None:
        """Add the last snapshot, whose copy must be complete, to `totals`."""
        *counts, num_slow_drafts, canary = (self._snapshot - self._previous_snapshot).tolist()
        self._previous_snapshot = self._snapshot
        if canary == 0 and min(*counts, num_slow_drafts) >= 0:
            self.add_counts(HeadCounters(*counts))
            self._update_window(counts[0], num_slow_drafts)

    def add_counts(self, counts: HeadCounters) -> None:
        # One assignment, so that another thread always reads consistent totals.
        self.totals = HeadCounters(*map(sum, zip(self.totals, counts, strict=True)))

    def reset_totals(self) -> None:
        """Wait for the current stream, and count from zero."""
        self.take_snapshot(non_blocking=False)
        self._previous_snapshot, self.totals = self._snapshot, HeadCounters()
        self._num_window_drafts = self._num_slow_drafts = 0

    def _update_window(self, num_drafts: int, num_slow_drafts: int) -> None:
        self._num_window_drafts += num_drafts
        self._num_slow_drafts += num_slow_drafts
        if self._num_window_drafts < WINDOW_DRAFTS:
            return
        is_slow = self._num_slow_drafts > MAX_SLOW_FRACTION * self._num_window_drafts
        if is_slow and self._should_warn:
            self._should_warn = False
            logger.warning(
                "dspark's Markov head scored the whole vocabulary in %d of the last %d drafts, so "
                "the engine's own head is probably faster; DSPARK_DISABLE=head selects it",
                self._num_slow_drafts,
                self._num_window_drafts,
            )
        self._num_window_drafts = self._num_slow_drafts = 0
