"""The sequential sampling of vLLM's speculator, on scratch buffers."""

import copy
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from dspark.patching.head_trial import Draft, HeadTrial, open_head_trial


def open_trial(speculator: Any, max_requests: int) -> AbstractContextManager[HeadTrial]:
    has_estimator = speculator.acceptance_estimator is not None
    settings = speculator.draft_logits is None, has_estimator, speculator.use_confidence_head
    bind_draft = functools.partial(_bind_draft, speculator)
    return open_head_trial(speculator.model, speculator.num_speculative_steps, settings, bind_draft)


def _bind_draft(
    original: Any, logits: Tensor, anchors: Tensor, temperatures: Tensor
) -> Callable[[], Draft]:
    num_requests, block_size, _ = logits.shape
    speculator, states = _copy_speculator(original), torch.arange(num_requests).to(anchors)
    speculator.temperature[:num_requests] = temperatures
    speculator.sample_idx_mapping[: num_requests * block_size] = states.repeat_interleave(
        block_size
    )
    speculator.sample_pos.fill_(1)
    speculator.input_buffers = copy.copy(original.input_buffers)
    input_ids = anchors.repeat_interleave(speculator.num_query_per_req)
    speculator.input_buffers.input_ids = input_ids.to(original.input_buffers.input_ids.dtype)
    if cache := copy.copy(original.draft_logits):
        cache.values, speculator.draft_logits = cache.values[:1].repeat(num_requests, 1, 1), cache
        if cache.row_mapping is not None:
            cache.row_mapping = states.to(cache.row_mapping.dtype)
    hidden = logits.new_zeros(len(input_ids), speculator.draft_model_config.get_hidden_size())

    def get_logits(hidden_states: Tensor) -> Tensor:
        """Replace the LM head and its gather."""
        return logits.flatten(0, 1)

    def draft() -> Draft:
        with mock.patch.object(original.model, "compute_draft_logits", get_logits):
            speculator._sample_sequential(num_requests, hidden)
        return speculator.draft_tokens[:num_requests], cache and cache.values

    return draft


def _copy_speculator(original: Any) -> Any:
    """Return a speculator with the same model, and with buffers of its own."""
    speculator = copy.copy(original)
    buffers = {name: x.clone() for name, x in vars(original).items() if isinstance(x, Tensor)}
    vars(speculator).update(buffers)
    speculator.acceptance_estimator = copy.deepcopy(original.acceptance_estimator)
    return speculator
