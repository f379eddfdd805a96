"""The batch metadata that the host uploads: each row's slot handle, slot and scalars."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dspark.constants import GENERATION_STRIDE
from dspark.worker.pinned_pool import PinnedBufferPool
from dspark.worker.scalars import RequestScalars


class BatchMetadata:
    def __init__(self, scalars: RequestScalars, max_rows: int, device: torch.device) -> None:
        self._scalars = scalars
        self._host_buffer = np.zeros((2 + len(scalars), max_rows), np.int64)
        self._device_buffer = torch.empty(self._host_buffer.size, dtype=torch.int64, device=device)
        self.slot_handles = self._device_buffer[:max_rows]
        self.fields = self._device_buffer[max_rows:].view(-1, max_rows)
        self._pinned_pool = PinnedBufferPool(
            device, max_upload_size=max(4 * max_rows, self._host_buffer.size)
        )

    def upload_batch(self, batch_handles: list[int]) -> None:
        """Upload the metadata in one copy on the current stream. Later rows are padding."""
        slot_handles = self._host_buffer[0]
        slot_handles[: len(batch_handles)] = batch_handles
        slot_handles[len(batch_handles) :] = -1
        self._scalars.pack_values(
            np.fmod(slot_handles, GENERATION_STRIDE, out=self._host_buffer[1]),
            self._host_buffer[2:],
        )
        self._pinned_pool.upload(self._host_buffer.ravel(), self._device_buffer)

    def upload_values(self, values: Sequence[Any]) -> Tensor:
        """Upload `values`, at most four integers per batch row, to a new flat int64 tensor."""
        flat_values = np.array(values, np.int64).ravel()
        return self._pinned_pool.upload(
            flat_values, self._device_buffer.new_empty(len(flat_values))
        )
