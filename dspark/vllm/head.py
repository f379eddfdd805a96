"""The Markov head of any DSpark drafter in vLLM, through the hook that its speculator offers."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.model_executor.layers.vocab_parallel_embedding import UnquantizedEmbeddingMethod
from vllm.model_executor.models.qwen3_dspark import DSparkMarkovHead

from dspark import ops
from dspark.patching import PatchTarget, heads, import_owner, require
from dspark.patching.introspection import get_referenced_names
from dspark.vllm import rules
from dspark.vllm.backend import require_default_backend

# All that a model's `markov_embed` and `markov_bias` may refer to.
_PLAIN_NAMES = {
    "model",
    "markov_head",
    "embed",
    "bias",
    "logits_processor",
    "markov_logits_processor",
}


def get_targets(speculator: Any) -> list[PatchTarget]:
    model = speculator.model
    require_default_backend(speculator.vllm_config)
    _require_plain_head(model)
    _require_plain_sampling(speculator)
    sampler = getattr(model, "sample_sequential", None)
    is_replaceable = sampler is None or type(sampler).__name__ == "FusedMarkovSampler"  # V4.1's
    has_custom_sampler = not is_replaceable or hasattr(model, "sample_markov_chain")
    rules.require_no_custom_sampler(type(model).__name__, has_custom_sampler)
    markov, processor = model.model.markov_head, _get_logits_processor(model)
    head = heads.EngineHead(
        model,
        _get_weights,
        bias_transform=_get_bias_transform(processor),
        scatter_scores=speculator._d2t_scatter_index is not None,
    )
    worker = import_owner("vllm.v1.worker.gpu_worker", "Worker")
    targets = [
        PatchTarget(
            model,
            "sample_markov_chain",
            functools.partial(_draft, head),
            default=lambda *_, **__: None,  # vLLM then runs its own loop
            bypassed=[
                *((speculator, name) for name in ("_markov_step", "_sample_logits")),
                *((model, name) for name in ("markov_embed", "markov_bias", "map_draft_to_target")),
                (markov, "bias"),
                (markov.markov_w1, "forward"),
                (markov.markov_w2.quant_method, "apply"),
                (processor, "forward"),
            ],
            callers=[(speculator, "_sample_markov_chain")],
            variables=dict(speculator=speculator, cache=speculator.draft_logits),
        ),
        heads.make_step_hook(speculator, "propose", head),
        # A sleep needs no hook: vLLM keeps or restores all memory but the reloaded parameters.
        heads.make_reload_hook(worker, "reload_weights"),
        heads.make_reload_hook(worker, "finish_weight_update"),
    ]
    if sampler is not None:  # it is slower, and False makes vLLM call `sample_markov_chain` instead
        target = PatchTarget(model, "sample_sequential", lambda *_, **__: False)
        targets.append(target._replace(rows_per_request=speculator.num_query_per_req))
    return targets


def _require_plain_head(model: Any) -> None:
    markov = getattr(model.model, "markov_head", None)
    is_plain = (
        type(markov) is DSparkMarkovHead
        and not getattr(model, "has_recurrent_markov_head", False)
        and all(
            get_referenced_names(f) <= _PLAIN_NAMES for f in (model.markov_embed, model.markov_bias)
        )
    )
    rules.require_plain_head(type(model).__name__, is_plain)
    w1, w2 = model.model.markov_head.markov_w1, model.model.markov_head.markov_w2
    is_unquantized = isinstance(
        w2.quant_method, (UnquantizedEmbeddingMethod, UnquantizedLinearMethod)
    )
    rules.require_unquantized_w2(None if is_unquantized else type(w2.quant_method).__name__)
    heads.require_plain_weights(w1, w2)
    processor = _get_logits_processor(model)
    rules.require_untransformed_scores(hasattr(model, "apply_output_logit_transform"))
    require(not processor.logits_as_input, "logits_as_input is set")
    require(
        processor.head_dtype in (None, w2.weight.dtype),
        f"head_dtype: expected the weights' {w2.weight.dtype}, got {processor.head_dtype}",
    )


def _require_plain_sampling(speculator: Any) -> None:
    require(not speculator.context_kv_only, "prefill_context_kv_only is set")
    rules.require_no_draft_topk(speculator._draft_topk)
    require(
        "_sample_markov_chain" in get_referenced_names(speculator._sample_sequential),
        f"{type(speculator).__name__}._sample_sequential does not call _sample_markov_chain",
    )
    if speculator.draft_logits is not None:
        require(speculator.draft_watermarker is None, "drafts are watermarked")
        require(not speculator.use_fp64_gumbel, "use_fp64_gumbel is set")
        w1, w2, *_ = _get_weights(speculator.model)
        vocab_size = len(w2 if speculator._d2t_scatter_index is None else w1)
        width = speculator.draft_logits.values.shape[2]
        require(width == vocab_size, f"draft_logits: expected {vocab_size} columns, got {width}")


def _get_logits_processor(model: Any) -> Any:
    return getattr(model, "markov_logits_processor", model.logits_processor)


def _get_bias_transform(processor: Any) -> Callable[[Tensor], Tensor] | None:
    """Return vLLM's own soft cap and scale, so that the bias has each of their roundings."""
    if processor.scale == 1 and processor.soft_cap is None:
        return None
    processor = copy.copy(processor)
    processor.logits_as_input = True  # skip the product with the weights
    return functools.partial(processor.forward, None)


def _get_weights(model: Any) -> list[Tensor]:
    w1, w2 = model.model.markov_head.markov_w1, model.model.markov_head.markov_w2
    offsets = getattr(model, "draft_id_to_target_id", None)
    return [w1.weight, w2.weight[: w2.org_vocab_size], *([] if offsets is None else [offsets])]


def _draft(
    head: heads.EngineHead,
    model: Any,
    speculator: Any,
    base_logits: Tensor,
    prev: Tensor,
    idx_map: Tensor,
    sample_pos: Tensor,
    out_tokens: Tensor,
    *,
    prev_indices: Tensor | None,
) -> Tensor:
    """Write `out_tokens`. Return each position's embedding, which only a confidence head reads."""
    cache = speculator.draft_logits
    anchors = prev if prev_indices is None else prev[prev_indices]
    if cache is None:
        tokens = head.draft(base_logits, anchors)
    else:
        states = idx_map[:, 0]  # -1 for padding, which is sampled with the last request's settings
        settings = speculator.temperature[states], speculator.seeds[states], sample_pos[:, 0]
        mapping = cache.row_mapping
        rows = states if mapping is None else mapping[states].where(states >= 0, -1)
        tokens = head.draft(base_logits, anchors, *settings, cache.values, rows)
    out_tokens.copy_(tokens)
    if speculator.acceptance_estimator is not None:  # it reads the scores in batch order
        scores = torch.empty_like(base_logits)
        ops.markov_scores(
            base_logits, anchors, tokens, head.w1, head.w2, scores, bias_lut=head.bias_lut
        )
        for step, step_scores in enumerate(scores.unbind(1)):
            speculator._maybe_predict_acceptance(
                step_scores, idx_map[:, step], speculator._step_cols[step]
            )
    if not speculator.use_confidence_head:
        return head.w1[:0]
    return head.w1[torch.cat([anchors[:, None], tokens[:, :-1]], 1)]
