"""SGLang's Markov block, with noise of its own and no collective."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.srt.speculative.dspark_components import dspark_draft_sampler
from sglang.srt.speculative.spec_tp_sync import SpecTpSync
from torch import Tensor

from dspark.patching.head_trial import Draft, HeadTrial, open_head_trial
from dspark.sglang.trials import enter_local_draft_scope


@contextlib.contextmanager
def open_trial(proposer: Any, max_requests: int) -> Iterator[HeadTrial]:
    markov = proposer.draft_model.markov_head
    bind_draft = functools.partial(_bind_draft, proposer)
    # A sharded head runs whole, since another rank could wait forever for its gathers.
    unsharded = dict.fromkeys(["vocab_shard", "_tp_shard", "_w2_rows"])
    with (
        enter_local_draft_scope(),
        mock.patch.multiple(markov, create=True, **unsharded),
        open_head_trial(markov, proposer.gamma, proposer._greedy_draft, bind_draft) as trial,
    ):
        yield trial


def _bind_draft(
    proposer: Any, logits: Tensor, anchors: Tensor, temperatures: Tensor
) -> Callable[[], Draft]:
    noise = type(proposer.noise)(key=0, offset=torch.zeros_like(proposer.noise.offset))
    tp_sync = SpecTpSync(SimpleNamespace(world_size=1))
    # Looked up in each call, under the name by which SGLang's graph calls it.
    return lambda: dspark_draft_sampler.draft_markov_block(
        markov_head=proposer.draft_model.markov_head, base_logits=logits, anchor_tokens=anchors,
        draft_hidden=None, step_temperatures=temperatures, noise=noise, tp_sync=tp_sync,
        greedy_draft=proposer._greedy_draft,
    )  # fmt: skip
