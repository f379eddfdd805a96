"""The Markov head: its weights, and the table by which the ops prune the vocabulary."""

import logging
import statistics
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from dspark import ops
from dspark.head_counters import CounterTracker, HeadCounters
from dspark.kernels.runtime.errors import ArgumentValueError
from dspark.kernels.runtime.interpreter import INTERPRETED
from dspark.ops.checks import ArgumentChecker
from dspark.ops.markov import (
    LUT_SIZE,
    check_bias_lut,
    check_vocabulary_sizes,
    check_weights,
    compute_checksums,
    count_work,
)

TABLE_WIDTH = 128  # biases that the table keeps for each token
WORKSPACE_BYTES = 2**24  # of the biases that a rebuild computes at once
CHECK_INTERVAL = 64  # calls of `refresh_if_stale` between two checksums or counter snapshots

logger = logging.getLogger("dspark")


class Pruning(NamedTuple):
    """How many tokens a position scored besides those of the table."""

    median: int  # over the positions that were pruned; 32 is the minimum
    most: int
    unproven: float  # the fraction of the requests that needed the dense fallback


class MarkovHead:
    """Selects the tokens of a draft block, with the result of the dense computation.

    `w1` [targets, rank] embeds the previous token, and `w2` [V, rank] turns that into a bias for
    each column of the logits. `draft_to_target` [V] gives each column's token, if the vocabulary is
    reduced. All three are held by reference. With `fp32_sum`, base plus bias is not rounded.

    `bias_transform` is an elementwise function of the rounded bias, such as a soft cap. It needs
    16-bit weights. With `scatter_scores`, `logits_out` has a column for each row of `w1`.
    """

    @torch.inference_mode(False)  # or the table could be rebuilt only in inference mode
    def __init__(
        self,
        w1: Tensor,
        w2: Tensor,
        draft_to_target: Tensor | None = None,
        *,
        fp32_sum: bool = False,
        bias_transform: Callable[[Tensor], Tensor] | None = None,
        scatter_scores: bool = False,
    ) -> None:
        checker = ArgumentChecker()
        check_weights(checker, w1, w2)
        check_vocabulary_sizes(checker, draft_to_target, scatter_scores)
        self.w1, self.w2, self.draft_to_target, self.fp32_sum = w1, w2, draft_to_target, fp32_sum
        self._bias_transform, self.scatter_scores = bias_transform, scatter_scores
        self.bias_lut = None if bias_transform is None else _tabulate_transform(bias_transform, w2)
        self._update_weights()
        self.top_tokens, self.top_biases = allocate_table(w1, w2)
        self._uses_table = w2.is_cuda or bool(INTERPRETED)  # the references prune nothing
        # Allocated once, so that a rebuild also succeeds when an engine has taken all free memory.
        self._workspace = allocate_workspace(w1 if self._uses_table else w1[:0], w2)
        self._counters = CounterTracker(w2.device, should_warn=self._uses_table)
        self._checksums: Tensor | None = None  # on the host, as of the last complete rebuild
        self._pending: tuple[Tensor | None, torch.cuda.Event | None] | None = None
        self._versions, self._num_calls = self._get_versions(), 0
        if self._uses_table:
            self._rebuild_table()

    def refresh(self) -> None:
        """Rebuild the table in place if it or the weights have changed. Graphs stay valid.

        It waits for the GPU, and brings `get_counters` up to date.
        """
        self._counters.take_snapshot(non_blocking=False)
        self._counters.add_snapshot()
        self._update_weights()
        try:
            if self.bias_lut is not None and self._bias_transform:  # a sleep may have discarded it
                self.bias_lut.copy_(_tabulate_transform(self._bias_transform, self.w2))
            if self._uses_table and not self._has_checksums(self._compute_checksums().cpu()):
                self._rebuild_table()
                self._counters.add_counts(HeadCounters(num_table_rebuilds=1))
        except torch.OutOfMemoryError:
            logger.warning("dspark has no memory to rebuild the Markov table, and prunes nothing")
            self.top_biases.fill_(torch.inf)
            self._checksums = None
        self._versions = self._get_versions()

    def refresh_if_stale(self) -> None:
        """Rebuild the table soon after any change. Call it between replays of a captured draft.

        An eager `draft` calls it itself. A write that PyTorch tracks takes effect at once. Any
        other takes effect within 128 calls: every 64th call starts a checksum, and reads the
        previous one. That fixed schedule makes all ranks rebuild in the same step.
        """
        if self.w2.is_cuda and torch.cuda.is_current_stream_capturing():
            return
        if self._versions != self._get_versions():
            self.refresh()
        self._num_calls += 1
        if self._num_calls % CHECK_INTERVAL:
            return
        if self._pending is not None:
            checksums, event = self._pending
            if event is not None:
                event.synchronize()  # recorded CHECK_INTERVAL calls ago
            self._counters.add_snapshot()
            if checksums is not None and not self._has_checksums(checksums):
                self.refresh()
        self._counters.take_snapshot(non_blocking=True)
        checksums = None
        if self._uses_table:
            checksums = self._compute_checksums().to("cpu", non_blocking=True)
        device = self.w2.device
        event = torch.cuda.current_stream(device).record_event() if self.w2.is_cuda else None
        self._pending = checksums, event

    def get_counters(self) -> HeadCounters:
        """Return the totals that have reached the host, without any call to the GPU.

        They lag by up to 128 calls of `refresh_if_stale`, and are current after `refresh`.
        """
        return self._counters.totals

    def reset_counters(self) -> None:
        """Count from zero. It waits for the GPU."""
        self._counters.reset_totals()

    def draft(
        self,
        logits: Tensor,
        anchors: Tensor,
        temperature: Tensor | None = None,
        seeds: Tensor | None = None,
        positions: Tensor | None = None,
        logits_out: Tensor | None = None,
        rows: Tensor | None = None,
    ) -> Tensor:
        """Return the int64 tokens [G, B] that follow `anchors` [G], from base `logits` [G, B, V].

        Requests whose `temperature` [G] is above 0 are sampled, with noise from their `seeds` and
        `positions` [G], or from PyTorch's generator if both are left out. `logits_out` [G, B, V]
        receives the scores before temperature for the verifier, and may be `logits` itself. With
        `rows` [G], request g's scores go to `logits_out[rows[g]]`.
        """
        if seeds is None and positions is None:
            seeds = positions = _generate_seeds(temperature)
        counters = self._counters.device_counters
        tokens, _ = self._select_tokens(logits, anchors, temperature, seeds, positions, counters)
        if logits_out is not None:
            arguments = logits, anchors, tokens, self.w1, self.w2, logits_out, self.fp32_sum, rows
            if temperature is None and not self.scatter_scores:
                ops.markov_scores(*arguments, self.bias_lut)
            else:
                table = self.top_tokens, self.top_biases, self.draft_to_target
                ops.markov_checked_scores(*arguments, self.bias_lut, *table, self.scatter_scores)
        return tokens

    def pruning(
        self, logits: Tensor, anchors: Tensor, temperature: Tensor | None = None
    ) -> Pruning:
        """Measure how well the weights prune on `logits`. Unlike `draft`, it waits for the GPU.

        For CPU tensors it returns the counts that the kernels would have on a GPU.
        """
        seeds = _generate_seeds(temperature)
        tokens, work = self._select_tokens(logits, anchors, temperature, seeds, seeds, None)
        if not self._uses_table:
            table_width = self.top_biases.shape[1]
            work = count_work(
                logits, anchors, tokens, self.w1, self.w2, table_width, temperature, seeds,
                self.fp32_sum, self.bias_lut,
            )  # fmt: skip
        counts = work[work >= 0].tolist() or [0]
        fallback_fraction = int((work < 0).any(1).sum()) / max(len(work), 1)
        return Pruning(statistics.median_low(counts), max(counts), fallback_fraction)

    def _select_tokens(
        self,
        logits: Tensor,
        anchors: Tensor,
        temperature: Tensor | None,
        seeds: Tensor | None,
        positions: Tensor | None,
        counters: Tensor | None,
    ) -> tuple[Tensor, Tensor]:
        if not torch.compiler.is_compiling():
            self.refresh_if_stale()
        return ops.markov_draft(
            logits, anchors, self.w1, self.w2, self.top_tokens, self.top_biases,
            self.draft_to_target, temperature, seeds, positions, self.fp32_sum, counters,
            self.bias_lut,
        )  # fmt: skip

    def _get_source_weights(self) -> list[Tensor]:
        """Return the tensors whose changes the head follows."""
        return [t for t in (self.w1, self.w2, self.draft_to_target) if t is not None]

    def _update_weights(self) -> None:
        """Prepare `w1`, `w2` and `draft_to_target` after the source weights may have changed."""
        check_target_ids(self.draft_to_target, len(self.w1), self.scatter_scores)

    def _get_tracked_tensors(self) -> list[Tensor]:
        lut = [] if self.bias_lut is None else [self.bias_lut]
        return [*self._get_source_weights(), *lut, self.top_tokens, self.top_biases]

    def _get_versions(self) -> list[tuple[int, int]]:
        tensors = self._get_tracked_tensors()
        return [(t.data_ptr(), 0 if t.is_inference() else t._version) for t in tensors]

    def _compute_checksums(self) -> Tensor:
        dtypes = {2: torch.int16, 4: torch.int32, 8: torch.int64}
        words = (t.detach().view(dtypes[t.itemsize]) for t in self._get_tracked_tensors())
        return torch.cat([compute_checksums(t if t.dim() == 2 else t[:, None]) for t in words])

    def _has_checksums(self, checksums: Tensor) -> bool:
        return self._checksums is not None and torch.equal(checksums, self._checksums)

    @torch.no_grad()
    def _rebuild_table(self) -> None:
        if self.w2.is_cuda:  # a draft on another stream must not see the table change
            torch.cuda.synchronize(self.w2.device)
        zeros = self.w2.new_full((len(self.w2),), -0.0)  # unlike +0, -0 keeps the sign of a zero
        for start in range(0, len(self.w1), len(self._workspace)):
            biases = self._workspace[: len(self.w1) - start]
            end = start + len(biases)
            previous = torch.arange(start, end, device=biases.device)
            ops.markov_scores(
                zeros.expand_as(biases), previous, previous[:, None], self.w1, self.w2, biases,
                bias_lut=self.bias_lut,
            )  # fmt: skip
            biases.nan_to_num_(-torch.inf, torch.inf, -torch.inf)
            top = biases[:, 0].topk(self.top_biases.shape[1])
            self.top_biases[start:end], self.top_tokens[start:end] = top
        self._checksums, self._versions = self._compute_checksums().cpu(), self._get_versions()


def allocate_table(w1: Tensor, w2: Tensor) -> tuple[Tensor, Tensor]:
    """Return `top_tokens` and `top_biases`. Their bound of +inf is correct for any weights."""
    top_biases = w2.new_full((len(w1), min(TABLE_WIDTH, len(w2))), torch.inf)
    return torch.zeros_like(top_biases, dtype=torch.int32), top_biases


def allocate_workspace(w1: Tensor, w2: Tensor) -> Tensor:
    """Return the buffer [rows, 1, V] for the biases that a rebuild computes at once."""
    return w2.new_empty(min(len(w1), WORKSPACE_BYTES // (len(w2) * w2.itemsize)), 1, len(w2))


@torch.no_grad()
def _tabulate_transform(transform: Callable[[Tensor], Tensor], w2: Tensor) -> Tensor:
    """Return `transform` of every value of `w2`'s dtype, indexed by the value's bits."""
    bits = torch.arange(LUT_SIZE, dtype=torch.int32, device=w2.device).short()
    lut = transform(bits.view(w2.dtype))
    (checker := ArgumentChecker()).check_device("w2", w2)
    checker.check_device("bias_transform", lut)
    check_bias_lut(checker, "bias_transform", lut, w2)
    return lut


def _generate_seeds(temperature: Tensor | None) -> Tensor | None:
    if temperature is None:
        return None
    ArgumentChecker().check_device("temperature", temperature)
    return torch.randint(2**62, temperature.shape, device=temperature.device)


def check_target_ids(ids: Tensor | None, num_targets: int, scatter_scores: bool) -> None:
    if ids is None:
        return
    ids = ids.cpu()
    low, high = int(ids.min()), int(ids.max())
    if low < 0 or high >= num_targets:
        raise ArgumentValueError(
            f"draft_to_target: expected ids from 0 to {num_targets - 1}, the rows of w1, "
            f"got {low} to {high}"
        )
    if len(ids) > 1 and int(ids.diff().min()) == 0 and high + len(ids) <= num_targets:
        raise ArgumentValueError(
            "draft_to_target: expected ids, got ascending values with repeats, which are offsets; "
            f"add torch.arange({len(ids)})"
        )
    if scatter_scores and (num_distinct := len(ids.unique())) < len(ids):
        raise ArgumentValueError(
            f"draft_to_target: expected {len(ids)} distinct ids with scatter_scores, "
            f"got {num_distinct}"
        )
