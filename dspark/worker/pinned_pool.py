"""Asynchronous host-to-device copies from a pool of pinned buffers.

A copy from pinned memory reads its source when the GPU executes it, which may be many steps after
it was enqueued. Every upload therefore uses a new range of a pinned buffer, and a buffer is reused
only after its last copy has completed. The pool owns the buffers because any graph capture may
empty PyTorch's pinned memory cache, and pinning memory again is slow.
"""

from collections import deque

import numpy as np
import torch

MIN_BUFFER_ELEMENTS = 2**17
MIN_UPLOADS_PER_BUFFER = 128


class _PinnedBuffer:
    def __init__(self, size: int) -> None:
        self.tensor = torch.empty(size, dtype=torch.int64, device="cpu", pin_memory=True)
        self.array = self.tensor.numpy()
        self.copy_done = torch.cuda.Event()


class PinnedBufferPool:
    """A queue of pinned buffers. One stream or the fence must order the uploads."""

    def __init__(self, device: torch.device, max_upload_size: int) -> None:
        self._device = device
        self._buffer_size = max(MIN_BUFFER_ELEMENTS, MIN_UPLOADS_PER_BUFFER * max_upload_size)
        self._offset = 0
        # The last buffer is being filled, and the first is the least recently used.
        self._buffers = deque(
            _PinnedBuffer(self._buffer_size) for _ in range(2 if device.type == "cuda" else 0)
        )

    def upload(self, values: np.ndarray, out: torch.Tensor) -> torch.Tensor:
        """Copy flat int64 `values` to `out` on the current stream. `values` may then be reused."""
        if not self._buffers:
            return out.copy_(torch.from_numpy(values))
        if self._offset + len(values) > self._buffer_size:
            self._rotate_buffers()
        buffer, span = self._buffers[-1], slice(self._offset, self._offset + len(values))
        self._offset = span.stop
        buffer.array[span] = values
        return out.copy_(buffer.tensor[span], non_blocking=True)

    def _rotate_buffers(self) -> None:
        self._buffers[-1].copy_done.record(torch.cuda.current_stream(self._device))
        is_reusable = self._buffers[0].copy_done.query()
        self._buffers.append(
            self._buffers.popleft() if is_reusable else _PinnedBuffer(self._buffer_size)
        )
        self._offset = 0
