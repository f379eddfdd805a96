"""Heads with a logit scale, a soft cap or a reduced vocabulary, against vLLM's own loop."""

from types import SimpleNamespace
from unittest import mock

import pytest
import qwen3
import torch
from small_drafter import HEAD_OPS, fill_head_weights, make_head_inputs
from vllm_harness import verify_drafts

# isort: split
from vllm.v1.worker.gpu.spec_decode.dspark import speculator as loading

from bench.engines.drafter import BLOCK_SIZE
from bench.engines.vllm import load_speculator
from dspark.patching import heads
from dspark.testing import capture_graph

NUM_REQUESTS, REDUCED_SIZE = 2, 200
GEMMA4 = dict(
    architectures=["Gemma4DSparkModel"], model_type="gemma4_text", final_logit_softcapping=7.0,
    layer_types=["full_attention"], attention_k_eq_v=True, global_head_dim=64,
    num_global_key_value_heads=1, hidden_size_per_layer_input=0, hidden_activation="silu",
)  # fmt: skip
REDUCED = dict(draft_vocab_size=REDUCED_SIZE)


def load_patched_speculator(fields, method):
    def load_and_fill(*arguments, original=loading.load_dspark_model):
        model = original(*arguments)
        fill_head_weights(*model.model.markov_head.parameters())
        if model.draft_id_to_target_id is not None:
            model.draft_id_to_target_id.data.copy_(3 * torch.arange(REDUCED_SIZE) + 2)
        return model

    options = dict(draft_sample_method=method, attention_backend="TRITON_ATTN")
    with mock.patch.object(loading, "load_dspark_model", load_and_fill):
        drafter = qwen3.DRAFTER_CONFIG | fields
        return load_speculator(qwen3.TARGET_CONFIG, drafter, speculative_config=options)


def draft_block(speculator, logits, tokens):
    """Request g has the state index g, and `tokens[g, 0]` as its anchor."""
    states = torch.arange(len(tokens), dtype=torch.int32, device=tokens.device)
    positions = speculator.sample_pos[: tokens.numel()].view_as(tokens)
    drafts, hidden = torch.empty_like(tokens), logits[..., :1].contiguous()
    states = states[:, None].repeat(1, BLOCK_SIZE)
    speculator._sample_markov_chain(logits, hidden, tokens[:, 0], states, positions, drafts)
    return drafts


@pytest.mark.parametrize(
    ("fields", "method"),
    [
        pytest.param(dict(logit_scale=0.3), "greedy", marks=pytest.mark.host_logic, id="scale"),
        pytest.param(GEMMA4, "probabilistic", marks=pytest.mark.host_logic, id="Gemma 4"),
        pytest.param(REDUCED | dict(logit_scale=0.3), "probabilistic", id="reduced and scaled"),
    ],
)
def test_tokens_and_scores_match_unpatched(fields, method, pop_op_calls, log_lines):
    """At temperature 0, a probabilistic draft also has the same tokens and scores."""
    speculator = load_patched_speculator(fields, method)
    head, cache, results = heads.find_head(speculator.model), speculator.draft_logits, []
    assert "head: ours" in log_lines[0] and head.bias_lut is not None
    inputs = make_head_inputs(NUM_REQUESTS, len(head.w2))
    pop_op_calls()
    for expected_ops in HEAD_OPS, []:
        scores = torch.empty(0) if cache is None else cache.values[:NUM_REQUESTS].fill_(5)
        results.append((draft_block(speculator, *inputs), scores.clone()))
        assert pop_op_calls() == expected_ops
        speculator.model.sample_markov_chain = None
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.host_logic
@pytest.mark.parametrize("is_captured", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_verifier_accepts_reduced_drafts_that_match_target(is_captured, pop_op_calls):
    """The ids change after the first draft, and no score may stay in a column of the old ones."""
    speculator = load_patched_speculator(REDUCED, "probabilistic")
    model, (logits, tokens) = speculator.model, make_head_inputs(NUM_REQUESTS, REDUCED_SIZE)
    speculator.temperature.fill_(1)
    speculator.sample_pos.copy_(torch.arange(len(speculator.sample_pos)) + 9)
    draft_block(speculator, logits, tokens)
    if is_captured:
        graph, (drafts,) = capture_graph([lambda: draft_block(speculator, logits, tokens)])
    model.draft_id_to_target_id.data.add_(1)
    heads.refresh()
    if is_captured:
        graph.replay()
    else:
        drafts = draft_block(speculator, logits, tokens)
    previous = torch.cat([tokens[:, :1], drafts[:, :-1]], 1)
    target_ids = model.map_draft_to_target(torch.arange(REDUCED_SIZE, device=logits.device))
    target = logits.new_full((NUM_REQUESTS, BLOCK_SIZE, qwen3.VOCAB_SIZE), -torch.inf)
    target[..., target_ids] = logits + model.markov_bias(model.markov_embed(previous))
    assert torch.equal(speculator.draft_logits.values[:NUM_REQUESTS], target)
    states = torch.arange(NUM_REQUESTS, device=logits.device)
    drafter = SimpleNamespace(speculator=speculator, state_indices=states)
    accepted, _ = verify_drafts(drafter, drafts, torch.cat([target, target[:, :1]], 1).float())
    assert set(pop_op_calls()) == set(HEAD_OPS) and accepted.tolist() == [BLOCK_SIZE] * NUM_REQUESTS


@pytest.mark.host_logic
@pytest.mark.parametrize(
    "fields",
    [GEMMA4, REDUCED | dict(logit_scale=0.25, sample_from_anchor=False)],
    ids=["Gemma 4", "reduced, scaled and with a query row for the anchor"],
)
def test_head_passes_the_startup_check(fields, pop_op_calls, log_lines, monkeypatch):
    monkeypatch.setenv("DSPARK_FORCE", "")
    monkeypatch.setattr("dspark.patching.startup._describe_gpu", lambda _: None)  # no timing
    monkeypatch.setattr("dspark.vllm.trials.get_batch_sizes", lambda _: [2])
    load_patched_speculator(fields, "probabilistic")
    assert "head: ours" in log_lines[0] and pop_op_calls() == HEAD_OPS
