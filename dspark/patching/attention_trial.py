"""The start-up check's trial of the context write and the attention, on a scratch cache."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dspark.testing.comparison import compute_relative_error

CONTEXT_LENGTH = 300  # the window is full, and spans the end of a page of 256 rows
MAX_WRITE_ROWS = 2048
# Independent roundings to FP8 before `wo_a` and `wo_b` differ by about 4% each. A causal block in
# place of a non-causal one differs by at least 22%.
TOLERANCE = 0.1


class ScratchCache(ABC):
    """Runs a drafter's attention layers on pages of its own, with the engine's own metadata."""

    layers: list[Any]  # the attention of each stage
    device: torch.device
    block_size: int  # query rows for each request
    max_position: int
    pages: list[Tensor]  # of each stage, [pages, bytes]
    slots: Tensor  # [requests, position]
    positions: Tensor  # of the batch's query rows

    @abstractmethod
    def allocate_pages(self, max_requests: int, max_length: int) -> None:
        """Set `pages` and `slots`, for up to `max_length` context tokens in each request."""

    @abstractmethod
    def build_metadata(self, lengths: Sequence[int]) -> None:
        """Start a batch with these context `lengths`. A length of 0 marks a padding request."""

    @abstractmethod
    def write_context(self, hidden: Tensor, positions: Tensor, slots: Tensor) -> None: ...

    @abstractmethod
    def attend(self, hidden: Tensor) -> list[Tensor]:
        """Return each stage's output for `hidden`, including the engine's planning for one step."""

    def find_last_rows(self, num_rows: int) -> tuple[Tensor, Tensor]:
        """Return the positions and slots of each request's last `num_rows` context tokens."""
        offsets = 1 + torch.arange(num_rows, device=self.device)
        positions = self.positions[:: self.block_size, None] - offsets
        requests, _ = (positions >= 0).nonzero().T
        positions = positions[positions >= 0]
        return positions, self.slots[requests, positions]

    def fill_windows(self, hidden: Tensor) -> None:
        """Write each request's visible context, with row p of `hidden` at position p."""
        rows = self.find_last_rows(self.layers[0].window_size)
        for positions, slots in zip(*(x.split(MAX_WRITE_ROWS) for x in rows), strict=True):
            self.write_context(hidden[positions], positions, slots)

    def make_shuffled_slots(
        self, num_requests: int, max_length: int, page_size: int, seed: int = 0
    ) -> Tensor:
        """Return [num_requests, at least `max_length` and a block]. Both engines reserve page 0."""
        num_pages = num_requests * -(-(max_length + self.block_size) // page_size)
        generator = torch.Generator(self.device).manual_seed(seed)
        pages = 1 + torch.randperm(num_pages, generator=generator, device=self.device)
        offsets = torch.arange(page_size, device=self.device)
        return (pages[:, None] * page_size + offsets).view(num_requests, -1)


class AttentionTrial:
    def __init__(self, cache: ScratchCache, max_requests: int, dtype: torch.dtype) -> None:
        self.cache, self.device, self._dtype = cache, cache.device, dtype
        weights = [(weight.shape, weight.dtype) for weight in cache.layers[0].parameters()]
        self.geometry: object = weights, len(cache.layers), cache.block_size
        self._generator = torch.Generator(self.device).manual_seed(0)
        self._length = min(CONTEXT_LENGTH, cache.max_position - cache.block_size)
        self._context = self._make_hidden_states(self._length)
        cache.allocate_pages(max_requests, self._length)

    def start_batch(self, num_requests: int) -> None:
        # Request 1 has a short window, in which the block's own keys have more weight.
        lengths = [2 if request == 1 else self._length for request in range(num_requests)]
        self.cache.build_metadata(lengths)
        positions, slots = self.cache.find_last_rows(self.cache.block_size + 1)
        self._verified = self._context[positions], positions, slots
        self._block = self._make_hidden_states(num_requests * self.cache.block_size)

    def compute_result(self) -> Tensor:
        """Return [stages * requests, block_size * hidden_size]."""
        for pages in self.cache.pages:
            pages.view(torch.uint8).zero_()
        self.cache.fill_windows(self._context)
        outputs = torch.cat(self.cache.attend(self._block))
        return outputs.view(-1, self.cache.block_size * outputs.shape[1])

    def run_step(self) -> None:
        self.cache.write_context(*self._verified)
        self.cache.attend(self._block)

    def find_difference(self, actual: Tensor, expected: Tensor) -> str:
        error = compute_relative_error(actual, expected)
        message = f"relative error of the output: expected at most {TOLERANCE}, got {error:.2g}"
        return message if error > TOLERANCE else ""

    def _make_hidden_states(self, num_rows: int) -> Tensor:
        shape = num_rows, self.cache.layers[0].hidden_size
        return torch.randn(shape, generator=self._generator, dtype=self._dtype, device=self.device)
