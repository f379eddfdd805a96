"""A fake of `tensorrt_llm._torch.speculative.dspark`."""

import dataclasses
from collections import deque
from typing import Any

import torch
from torch import Tensor

from dspark.testing import baseline

_NEUTRAL_CONFIDENCE_LOGIT = 30.0  # of a slot that has not drafted yet


@dataclasses.dataclass
class DSparkSpecMetadata:
    max_num_requests: int
    request_ids: list[int] = dataclasses.field(default_factory=list)
    num_generations: int = 0
    captured_hidden_states: Any = None
    context_capture_lens: tuple[int, ...] | None = None
    _dspark_worker: Any = None

    def get_hidden_states(self, num_tokens: int) -> Any:
        captured = self.captured_hidden_states
        return None if captured is None else captured[:num_tokens]

    def prepare(self) -> None:
        self.context_capture_lens = None
        worker, ids = self._dspark_worker, self.request_ids
        if worker is None or not worker._win_inited:
            return
        for request in [req_id for req_id in worker._req_to_slot if req_id not in ids]:
            worker._release_slot(request)
        for request in ids[len(ids) - self.num_generations :]:
            if request != 0 and request < worker._graph_dummy_id_floor:
                worker._assign_slot(request, reset=False)
        baseline.clear_slot(worker._scratch_slot, *worker._get_counters())
        slots = [worker._req_to_slot.get(request, worker._scratch_slot) for request in ids]
        host_slots = torch.tensor(slots, dtype=torch.int64, pin_memory=worker._ctx_len.is_cuda)
        worker._batch_to_slot[: len(ids)].copy_(host_slots, non_blocking=True)


class DSv4DSparkWorker:
    def __init__(self, return_confidence: bool = False) -> None:
        self.return_confidence, self._win_inited = return_confidence, False

    def _lazy_init(self, draft_model: Any, spec_metadata: Any, attn_metadata: Any) -> None:
        config, block = draft_model.shape.config, draft_model.block_size
        max_seq_len = max(attn_metadata.max_seq_len, draft_model._freqs_cap - block - 2)
        length = max(draft_model._runtime_position_ceiling, max_seq_len + 2 * block + 3)
        draft_model._runtime_position_ceiling, self._position_cap = length, length - 1 - block
        spec_metadata._dspark_worker = self
        if self._win_inited:
            return
        num_slots, zeros = spec_metadata.max_num_requests, draft_model.embedding.new_zeros
        self._win_inited, self._win, self._scratch_slot = True, config.window_size, num_slots
        self._graph_dummy_id_floor = 2**64 - 2 * (block + 1)
        self._req_to_slot: dict[int, int] = {}
        self._free_slots = deque(range(num_slots))
        self._kv_windows = zeros(num_slots + 1, config.n_stages, self._win, config.head_dim)
        self._ctx_len = zeros(num_slots + 1, dtype=torch.int64)
        self._valid_len = zeros(num_slots + 1, dtype=torch.int64)
        self._position_initialized = zeros(num_slots + 1, dtype=torch.bool)
        self._batch_to_slot = zeros(num_slots, dtype=torch.int64) + num_slots
        scores = zeros(num_slots + 2, block, dtype=torch.float32) + _NEUTRAL_CONFIDENCE_LOGIT
        self._confidence_logits = scores if self.return_confidence else None

    def _get_counters(self) -> tuple[Tensor, Tensor, Tensor]:
        return self._ctx_len, self._valid_len, self._position_initialized

    def _release_slot(self, request: int) -> None:
        self._free_slots.append(self._req_to_slot.pop(request))
        baseline.clear_slot(self._free_slots[-1], *self._get_counters(), self._kv_windows)

    def _assign_slot(self, req_id: int, reset: bool) -> int:
        if reset and req_id in self._req_to_slot:
            self._release_slot(req_id)
        if req_id not in self._req_to_slot:
            if not self._free_slots:
                raise RuntimeError("no free rolling-window slots")
            slot = self._req_to_slot[req_id] = self._free_slots.popleft()
            baseline.clear_slot(slot, *self._get_counters(), self._kv_windows)
            if self._confidence_logits is not None:
                self._confidence_logits[slot].fill_(_NEUTRAL_CONFIDENCE_LOGIT)
        return self._req_to_slot[req_id]

    def _seed_context_windows(
        self,
        draft_model: Any,
        spec_metadata: DSparkSpecMetadata,
        attn_metadata: Any,
        position_ids: Tensor,
        total_target_tokens: int,
    ) -> None:
        captured, end = spec_metadata.get_hidden_states(total_target_tokens), 0
        lengths = attn_metadata._seq_lens[: attn_metadata.num_contexts].tolist()
        capture_lens = spec_metadata.context_capture_lens or lengths
        for request, length, capture_len in zip(
            spec_metadata.request_ids, lengths, capture_lens, strict=False
        ):
            if capture_len > length:
                raise ValueError(
                    f"context_capture_lens: expected at most {length}, got {capture_len}"
                )
            if not length:
                continue
            end += length
            rope_positions = position_ids.flatten()[end - length : end].long() + 1
            slot = self._assign_slot(request, reset=rope_positions[0].item() == 1)
            self._ctx_len[slot], self._position_initialized[slot] = rope_positions[-1], True
            if captured is not None and (num_kept := min(capture_len, self._win)):
                self._valid_len[slot] = (self._valid_len[slot] + capture_len).clamp(max=self._win)
                rows = captured[end - num_kept : end]
                draft_model.write_context_windows(
                    rows, rope_positions[-num_kept:], self._kv_windows[slot]
                )

    def _advance_generation_state(
        self, slots: Tensor, num_accepted_tokens: Tensor, input_positions: Tensor
    ) -> tuple[Tensor, Tensor]:
        step_inputs = slots, num_accepted_tokens, input_positions
        return baseline.advance_slots(
            *step_inputs, *self._get_counters(), self._win, self._position_cap
        )[:2]

    def _draft_gen_block_batched(
        self,
        draft_model: Any,
        spec_metadata: DSparkSpecMetadata,
        attn_metadata: Any,
        accepted_tokens: Tensor,
        num_accepted_tokens: Tensor,
        position_ids: Tensor,
    ) -> Tensor:
        """Draft the generation rows, which follow the context rows, and return [G, B, hidden]."""
        captured, device = spec_metadata.captured_hidden_states, accepted_tokens.device
        num_requests, width = accepted_tokens.shape
        slots = self._batch_to_slot[attn_metadata.num_contexts :][:num_requests]
        is_active, last_index = slots != self._scratch_slot, num_accepted_tokens - 1
        base = (
            attn_metadata.num_ctx_tokens + width * torch.arange(num_requests, device=device)
        ) * is_active
        old_pos, start_pos = self._advance_generation_state(
            slots, num_accepted_tokens, position_ids.flatten()[base].long()
        )
        offsets = torch.arange(draft_model.block_size, device=device)
        context_hidden = captured[(base[:, None] + offsets).clamp(max=len(captured) - 1)]
        draft_model.write_context_windows_batched(
            context_hidden,
            old_pos[:, None] + 1 + offsets,
            slots,
            offsets < last_index[:, None],
            self._kv_windows,
        )
        drafts = draft_model.forward_batched(
            captured[(base + last_index) * is_active],
            accepted_tokens.gather(1, last_index[:, None])[:, 0],
            start_pos,
            kv_windows=self._kv_windows,
            slots=slots,
            valid_len=self._valid_len[slots],
        )
        if self._confidence_logits is not None:
            self._confidence_logits[slots] = drafts[:, :, 0].float()
        return drafts
