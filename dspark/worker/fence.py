"""Ordering of the worker's calls across streams, and an event for the end of its input reads.

Each call waits for an event and then records it, so calls execute in the order in which the host
issued them. The event is external: a CUDA graph waits for it at its start and records it after its
last call, so every replay is ordered in the same way.
"""

from collections.abc import Callable
from typing import Any, Literal

import torch

from dspark.kernels.runtime.triton_compat import get_stream_getter
from dspark.worker.capture import CapturedEvent

FenceMode = Literal["step", "reads"] | None


class Fence:
    """Signaled once the worker has read the inputs of every call and replay enqueued so far."""

    def __init__(self, device: torch.device, mode: FenceMode) -> None:
        if mode not in ("step", "reads", None):
            raise ValueError(f"fence: expected 'step', 'reads' or None, got {mode!r}")
        self._mode, self._device_index = mode, device.index if device.type == "cuda" else None
        self._is_enabled = mode is not None and self._device_index is not None
        # Cached by handle, since constructing a `Stream` is slow.
        self._streams: dict[int, torch.cuda.Stream] = {}
        if self._is_enabled:
            self._call_done = torch.cuda.Event(external=True)
            self._inputs_read = (
                torch.cuda.Event(external=True) if mode == "reads" else self._call_done
            )
            self._captured_event = CapturedEvent(self._call_done)
            # Waiting for an event that was never recorded adds no node to a graph.
            for event in (self._call_done, self._inputs_read):
                event.record(self._get_current_stream())

    def wait(self, stream: torch.cuda.Stream | None = None) -> None:
        """Make `stream`, by default the current stream, wait until the fence is signaled."""
        if self._check_enabled():
            self._inputs_read.wait(self._get_current_stream() if stream is None else stream)

    def passed(self) -> bool:
        return not self._check_enabled() or self._inputs_read.query()

    def is_capturing(self) -> bool:
        return self._device_index is not None and torch.cuda.is_current_stream_capturing()

    def run_ordered(
        self, function: Callable[..., Any], *arguments: Any, reads_shared_inputs: bool = False
    ) -> Any:
        """Run `function`, which launches on the current stream, after all earlier calls.

        Set `reads_shared_inputs` if it reads tensors that a scheduler's stream may overwrite.
        """
        if not self._is_enabled:
            return function(*arguments)
        stream = self._get_current_stream()
        # On ROCm, each captured call keeps the wait and record nodes that PyTorch adds.
        use_graph_nodes = self.is_capturing() and not torch.version.hip
        (self._captured_event.begin_call if use_graph_nodes else self._call_done.wait)(stream)
        try:
            return function(*arguments)
        finally:
            if reads_shared_inputs and self._inputs_read is not self._call_done:
                self._inputs_read.record(stream)
            (self._captured_event.end_call if use_graph_nodes else self._call_done.record)(stream)

    def _check_enabled(self) -> bool:
        """Return whether the fence has events, as on a GPU. Raise if `fence=None` disabled it."""
        if self._mode is None:
            raise RuntimeError(
                "fence: expected a worker built with 'step' or 'reads', got fence=None"
            )
        return self._is_enabled

    def _get_current_stream(self) -> torch.cuda.Stream:
        handle = get_stream_getter()(self._device_index)
        if handle not in self._streams:
            self._streams[handle] = torch.cuda.current_stream(self._device_index)
        return self._streams[handle]
