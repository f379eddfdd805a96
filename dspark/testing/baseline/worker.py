"""TensorRT-LLM's slot management and the baseline ops, with the interface of `dspark.Worker`."""

from collections import deque
from collections.abc import Hashable, Sequence
from functools import partial

import torch
from torch import Tensor

from dspark.config import Config
from dspark.testing import baseline


class BaselineWorker:
    """A baseline worker. It validates nothing, and a request's chunks must be consecutive.

    `assign` selects how the host calls clear a slot, as in `baseline.clear_slot`.
    """

    def __init__(
        self,
        config: Config,
        kv_norm_weight: Tensor,
        attn_sink: Tensor,
        max_requests: int,
        assign: bool = False,
    ) -> None:
        self._config, self._kv_norm_weight, self._attn_sink = config, kv_norm_weight, attn_sink
        self._clear_slot = partial(baseline.clear_slot, assign=assign)
        self._scratch_slot, self._batch_size = max_requests, 0
        self._request_to_slot: dict[Hashable, int] = {}
        self._free_slots = deque(range(max_requests))
        zeros, num_slots = kv_norm_weight.new_zeros, max_requests + 1
        self._windows = zeros(num_slots, config.n_stages, config.window_size, config.head_dim)
        self._counters = (
            zeros(num_slots, dtype=torch.int64),
            zeros(num_slots, dtype=torch.int64),
            zeros(num_slots, dtype=torch.bool),
        )
        self._slots = zeros(max_requests, dtype=torch.int64)
        num_positions = config.max_position + 2 * config.block_size + 3
        self._freqs = config.phases(torch.arange(num_positions, device=kv_norm_weight.device))

    def _get_or_allocate_slot(self, request: Hashable) -> int:
        if request not in self._request_to_slot:
            self._request_to_slot[request] = self._free_slots.popleft()
            self._clear_slot(self._request_to_slot[request], *self._counters, self._windows)
        return self._request_to_slot[request]

    def prefill(
        self,
        request_ids: Sequence[Hashable],
        first_positions: Sequence[int],
        lengths: Sequence[int],
        kv: Tensor,
    ) -> None:
        ctx_len, valid_len, initialized = self._counters
        window_size, eps = self._config.window_size, self._config.eps
        chunks = kv.split(list(lengths))
        for request, start, chunk in zip(request_ids, first_positions, chunks, strict=True):
            positions = torch.arange(start, start + len(chunk), device=kv.device)
            # Upstream has the positions only on the device, so reading the first one syncs.
            if positions[0].item() == 0:
                self.release([request])
            slot = self._get_or_allocate_slot(request)
            rope_positions = positions[-window_size:] + 1
            ctx_len[slot].copy_(rope_positions[-1])
            valid_len[slot].add_(len(chunk)).clamp_(max=window_size)
            initialized[slot].fill_(True)
            destination = torch.full_like(rope_positions, slot), rope_positions, self._windows
            baseline.write_windows(
                chunk[-window_size:], self._kv_norm_weight, self._freqs, *destination, eps
            )

    def prepare(
        self,
        request_ids: Sequence[Hashable],
        pad_to: int | None = None,
        release: Sequence[Hashable] = (),
    ) -> None:
        self.release(release)
        slots = [self._get_or_allocate_slot(request) for request in request_ids]
        self._batch_size = pad_to or len(slots)
        slots += [self._scratch_slot] * (self._batch_size - len(slots))
        self._clear_slot(self._scratch_slot, *self._counters)
        host_slots = torch.tensor(slots, dtype=torch.int64, pin_memory=self._slots.is_cuda)
        self._slots[: self._batch_size].copy_(host_slots, non_blocking=True)

    def release(self, request_ids: Sequence[Hashable]) -> None:
        for request in request_ids:
            if request in self._request_to_slot:
                self._free_slots.append(self._request_to_slot.pop(request))
                self._clear_slot(self._free_slots[-1], *self._counters, self._windows)

    def commit(self, kv: Tensor, num_accepted: Tensor, input_positions: Tensor) -> None:
        batch = self._slots[: self._batch_size], num_accepted, input_positions
        state = *self._counters, self._windows
        self._window_range = baseline.commit(
            kv, self._kv_norm_weight, self._freqs, *batch, *state, self._config.eps
        )

    def attend(self, stage: int, q: Tensor, block_kv: Tensor) -> Tensor:
        config, slots = self._config, self._slots[: self._batch_size]
        return baseline.window_attention(
            q, block_kv, self._windows[:, stage], slots, *self._window_range,
            self._attn_sink[stage], self._freqs, self._kv_norm_weight[stage],
            config.softmax_scale, config.eps, config.q_norm,
        )  # fmt: skip
