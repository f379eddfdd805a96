"""Replacements for the slot bookkeeping of `DSv4DSparkWorker`. None waits for the GPU.

Counters advance last and the rest can be repeated, so any call can fall back to the original.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dspark import ops
from dspark.patching import require, require_device

IDLE_REQUEST_ID = 0  # the dummy request of an attention-DP rank that has none


def advance_generation_state(
    worker: Any, slots: Tensor, num_accepted_tokens: Tensor, input_positions: Tensor
) -> tuple[Tensor, Tensor]:
    _clear_scratch_slot(worker)
    position_cap = getattr(worker, "_position_cap", None)
    old, start_pos, _ = ops.advance_slots(
        slots,
        num_accepted_tokens,
        input_positions,
        *_get_counters(worker),
        worker._win,
        position_cap,
    )
    return old, start_pos


def assign_slot(worker: Any, req_id: int, reset: bool) -> int:
    _require_supported_worker(worker)
    has_slot = req_id in worker._req_to_slot
    if reset or not has_slot:
        _reassign_slots(worker, released_ids=[req_id] if has_slot else [], new_ids=[req_id])
    return worker._req_to_slot[req_id]


def prepare(original: Callable[[Any], None], metadata: Any) -> None:
    worker = getattr(metadata, "_dspark_worker", None)
    if worker is None or not worker._win_inited:
        return original(metadata)
    _require_supported_worker(worker)
    metadata._dspark_worker = None  # the original then does everything but the slot work
    try:
        original(metadata)
    finally:
        metadata._dspark_worker = worker
    ids, request_slots = metadata.request_ids, worker._req_to_slot
    batch_ids, generation_ids = set(ids), ids[max(0, len(ids) - metadata.num_generations) :]
    new_ids = [
        request
        for request in dict.fromkeys(generation_ids)
        if request not in request_slots
        and request != IDLE_REQUEST_ID
        and request < worker._graph_dummy_id_floor
    ]
    _clear_scratch_slot(worker)
    _reassign_slots(
        worker, [request for request in request_slots if request not in batch_ids], new_ids
    )
    rows = _make_pinned_tensor(
        worker, [request_slots.get(request, worker._scratch_slot) for request in ids]
    )
    worker._batch_to_slot[: len(ids)].copy_(rows, non_blocking=True)


def seed_context_windows(
    worker: Any,
    draft_model: Any,
    spec_metadata: Any,
    attn_metadata: Any,
    position_ids: Tensor,
    total_target_tokens: int,
) -> None:
    """Seed all chunks at once. The device finds those that restart, and clears their slots."""
    _require_supported_worker(worker)
    captured = spec_metadata.get_hidden_states(total_target_tokens)
    chunks = _get_chunks(spec_metadata, attn_metadata, has_capture=captured is not None)
    if not chunks:
        return
    _reassign_slots(
        worker, [], [request for request in chunks if request not in worker._req_to_slot]
    )
    chunk_slots = [worker._req_to_slot[request] for request in chunks]
    firsts, lasts, counts = zip(*chunks.values(), strict=True)
    window_rows = [
        (row, slot)
        for slot, last, count in zip(chunk_slots, lasts, counts, strict=True)
        for row in range(last + 1 - min(count, worker._win), last + 1)
    ]
    slots, first, last, count = _upload_tensor(worker, [chunk_slots, firsts, lasts, counts])
    positions = position_ids.reshape(-1)
    restarts = positions[first] == 0
    ops.reset_slots(slots.masked_fill(~restarts, -1), *_get_counters(worker), worker._kv_windows)
    if (confidence := getattr(worker, "_confidence_logits", None)) is not None:
        confidence[slots] = torch.where(restarts[:, None], confidence[-1], confidence[slots])
    if window_rows:
        rows, row_slots = _upload_tensor(worker, window_rows).T
        rope_positions = positions[rows][:, None].long() + 1
        mask = torch.ones_like(rope_positions, dtype=torch.bool)
        draft_model.write_context_windows_batched(
            captured[rows][:, None], rope_positions, row_slots, mask, worker._kv_windows
        )
    worker._ctx_len[slots] = positions[last].long() + 1
    worker._valid_len[slots] = (worker._valid_len[slots] + count).clamp(max=worker._win)
    worker._position_initialized.index_fill_(0, slots, True)


def _get_chunks(
    spec_metadata: Any, attn_metadata: Any, has_capture: bool
) -> dict[int, tuple[int, int, int]]:
    """Map each request to its non-empty chunk's first row, last row and captured row count."""
    lengths = torch.as_tensor(attn_metadata._seq_lens[: attn_metadata.num_contexts]).tolist()
    counts = getattr(spec_metadata, "context_capture_lens", None)
    counts = lengths if counts is None else counts
    require(
        len(counts) == len(lengths),
        f"context_capture_lens: expected {len(lengths)} lengths, got {len(counts)}",
    )
    chunks, end = {}, 0
    for request, length, count in zip(spec_metadata.request_ids, lengths, counts, strict=False):
        require(0 <= count <= length, f"context_capture_lens: expected 0 to {length}, got {count}")
        require(
            request not in chunks,
            f"request_ids: expected one chunk for each, got two for {request}",
        )
        if length:
            chunks[request] = end, end + length - 1, count if has_capture else 0
        end += length
    return chunks


def _reassign_slots(worker: Any, released_ids: list[int], new_ids: list[int]) -> None:
    """Free the slots of `released_ids`, give the oldest free ones to `new_ids`, and clear both."""
    request_slots, free_slots = worker._req_to_slot, worker._free_slots
    released = [request_slots[request] for request in released_ids]
    allocated = list(itertools.islice(itertools.chain(free_slots, released), len(new_ids)))
    if len(allocated) < len(new_ids):
        raise RuntimeError(
            f"DSpark has no free rolling-window slots for request {new_ids[len(allocated)]}: "
            f"all {worker._scratch_slot} are in use, so raise the engine's batch size"
        )
    if not allocated and not released:
        return
    cleared = _upload_tensor(worker, allocated + released)
    ops.reset_slots(cleared, *_get_counters(worker), worker._kv_windows)
    confidence = getattr(worker, "_confidence_logits", None)
    if allocated and confidence is not None:
        # The engine keeps the last row neutral.
        confidence[cleared[: len(allocated)]] = confidence[-1].clone()
    free_slots.extend(request_slots.pop(request) for request in released_ids)
    request_slots.update((request, free_slots.popleft()) for request in new_ids)


def _clear_scratch_slot(worker: Any) -> None:
    scratch = worker._ctx_len.new_full((1,), worker._scratch_slot)
    ops.reset_slots(scratch, *_get_counters(worker))


def _get_counters(worker: Any) -> tuple[Tensor, Tensor, Tensor]:
    return worker._ctx_len, worker._valid_len, worker._position_initialized


def _require_supported_worker(worker: Any) -> None:
    is_parallel = getattr(getattr(worker, "_parallel", None), "enabled", False)
    require(not is_parallel, "parallel drafting keeps slot state of its own")
    require_device(worker._ctx_len.device)


def _make_pinned_tensor(worker: Any, values: Sequence[Any]) -> Tensor:
    """Allocate pinned memory, which PyTorch reuses only after the copy from it has run."""
    return torch.tensor(values, dtype=torch.int64, device="cpu", pin_memory=worker._ctx_len.is_cuda)


def _upload_tensor(worker: Any, values: Sequence[Any]) -> Tensor:
    return _make_pinned_tensor(worker, values).to(worker._ctx_len.device, non_blocking=True)
