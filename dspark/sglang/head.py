"""The Markov head of any DSpark drafter in SGLang."""

from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.kernel_plugins.nvidia.binding import megakernel_draft_sampler
from sglang.srt.runtime_context import get_disagg
from sglang.srt.speculative.spec_tp_sync import SpecTpSyncSite
from torch import Tensor

from dspark.patching import PatchTarget, heads, import_owner, require
from dspark.patching.plugins import get_class_name
from dspark.sglang import PLUGIN, rules

_DRAFT = "sglang.srt.speculative.dspark_components.dspark_draft"
_UPDATER = "sglang.srt.model_executor.model_runner_components.weight_updater"
_PLAIN_HEADS = f"{rules.V4}.DSparkV4MarkovHead", "sglang.srt.models.dspark.VanillaMarkov"
_GATHERS = "NcclVocabGather", "LocalVocabGather"  # they take any dtype and any number of rows
# Every other kind of update is part of a session, which the last of these ends.
_RELOADS = "update_weights_from_disk", "update_weights_from_ipc", "end_weight_update"


def get_targets(proposer: Any) -> list[PatchTarget]:
    # SGLang frees a dense drafter's head there, which a patch would keep alive.
    require(get_disagg().disaggregation_mode != "prefill", "a prefill server drafts no tokens")
    markov = proposer.draft_model.markov_head
    _require_plain_head(markov)
    if markov.vocab_shard is not None:
        _require_supported_gather(proposer, _get_gather(markov.vocab_shard))
    rules.require_no_int8_walk(envs.SGLANG_DSPARK_OPT_INT8_MARKOV_WALK.get())
    require(
        megakernel_draft_sampler(proposer.draft_model) is None, "a megakernel samples the drafts"
    )
    draft, updater = import_owner(_DRAFT), import_owner(_UPDATER, "WeightUpdater")
    sampler = import_owner(f"{_DRAFT}_sampler", "DsparkDraftSampler")
    fp32_sum = markov.step_logits_dtype(markov.markov_w2.weight.dtype) == torch.float32
    return [
        PatchTarget(
            draft,
            "draft_markov_block",
            _draft,
            bypassed=[
                (markov, "step_bias"),
                (markov.markov_w1, "forward"),
                (markov.markov_w2, "forward"),
                (draft.MarkovSampleStep, "execute"),
            ],
            callers=[(draft, "sample_draft_block"), (sampler, "_markov_block")],
            variables=dict(markov_head=markov, noise=proposer.noise, tp_sync=proposer._tp_sync),
        ),
        heads.make_step_hook(proposer, "propose", heads.EngineHead(markov, _get_weights, fp32_sum)),
        *(heads.make_reload_hook(updater, method) for method in _RELOADS),
    ]


def _require_plain_head(markov: Any) -> None:
    require(markov is not None, "the drafter has no Markov head")
    is_plain = get_class_name(markov) in _PLAIN_HEADS or markov.greedy_w2_weight() is not None
    rules.require_plain_head(type(markov).__name__, is_plain)
    heads.require_plain_weights(markov.markov_w1, markov.markov_w2)
    for option in "step_logits_activation", "step_softcap", "step_vocab_limit":
        reason = f"{option} is set, which transforms the sum of base logits and bias"
        require(getattr(markov, option) is None, reason)


def _require_supported_gather(proposer: Any, gather: Any) -> None:
    name = type(gather).__name__
    require(name in _GATHERS, f"vocabulary gather: expected one of {_GATHERS}, got {name}")
    has_peers = name != "LocalVocabGather"
    rules.require_gatherable_logits(proposer._greedy_draft and has_peers, proposer._sharded_accept)
    if has_peers:  # a rank that has not agreed to the patch would issue other collectives
        ranks, agreeing_ranks = gather.group.ranks, PLUGIN.get_tp_group().ranks
        require(
            set(ranks) <= set(agreeing_ranks),
            f"vocabulary gather: expected ranks within {agreeing_ranks}, got {ranks}",
        )


def _get_gather(shard: Any) -> Any:
    """The buffers of SGLang's NVLink gather have the dtype and the rows of one step's scores."""
    return getattr(shard.gather, "fallback", shard.gather)


def _get_weights(markov: Any) -> list[Tensor]:
    return [markov.markov_w1.weight, markov.markov_w2.weight]


def _draft(
    *,
    markov_head: Any,
    base_logits: Tensor,
    anchor_tokens: Tensor,
    draft_hidden: Tensor | None,
    step_temperatures: Tensor,
    noise: Any,
    tp_sync: Any,
    logits_out: Tensor | None = None,
    greedy_draft: bool = False,
    sharded_accept: bool = False,
) -> Any:
    if (head := heads.find_head(markov_head)) is None:  # another drafter of this process
        return NotImplemented
    if markov_head.vocab_shard is not None:
        # Every rank stores all of w2. So one gather of the base logits replaces SGLang's gather of
        # each step's scores. The shards' padding is at the end.
        gathered = _get_gather(markov_head.vocab_shard)(base_logits.flatten(0, 1).contiguous())
        base_logits = gathered[:, : len(head.w2)].unflatten(0, base_logits.shape[:2])
    if greedy_draft:
        tokens = head.draft(base_logits, anchor_tokens)
        return tp_sync.sync(SpecTpSyncSite.DSPARK_DRAFT, tokens), None
    if logits_out is None:
        dtype = markov_head.step_logits_dtype(base_logits.dtype)
        logits_out = base_logits.new_empty(base_logits.shape, dtype=dtype)
    # As in SGLang, the noise follows from the server's seed, the row and a count of the steps.
    first_seed = noise.key % 2**32 * 2**16
    seeds = torch.arange(first_seed, first_seed + len(base_logits), device=base_logits.device)
    steps = noise.offset.expand_as(seeds)
    tokens = head.draft(base_logits, anchor_tokens, step_temperatures, seeds, steps, logits_out)
    noise.offset.add_(1)
    return tp_sync.sync(SpecTpSyncSite.DSPARK_DRAFT, tokens), logits_out
