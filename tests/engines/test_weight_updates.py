"""Markov weights that change by a route that no reload hook sees."""

from unittest import mock

import pytest
import torch
from small_drafter import HEAD_OPS, SMALL, fill_head_weights, make_head_inputs

from bench.engines.drafter import BLOCK_SIZE
from dspark import ops
from dspark.testing import capture_graph

TOKEN, NUM_REQUESTS = 77, 8


def load_biased_drafter(engine):
    """After any token, TOKEN has a bias of 16 and the others 0."""
    drafter = engine.load_drafter(SMALL, True)

    def write():
        drafter.w1.data.zero_()[:, 0] = 1
        drafter.w2.data.zero_()[TOKEN, 0] = 16

    engine.reload_weights(drafter, write)
    drafter.start_batch([9] * NUM_REQUESTS, [1.0] * NUM_REQUESTS)
    return drafter


@pytest.mark.parametrize("is_captured", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_verifier_keeps_target_distribution_with_stale_table(engine, is_captured, pop_op_calls):
    """verl-SpeCo 11 and 77. The target is uniform, so it gives TOKEN 1 time in 256."""
    drafter, (logits, tokens) = load_biased_drafter(engine), make_head_inputs(NUM_REQUESTS)
    drafts = drafter.draft(logits.zero_(), tokens)
    if is_captured:
        graph, (drafts,) = capture_graph([lambda: drafter.draft(logits, tokens)])
    weight = drafter.w2.clone()
    weight[TOKEN, 0] = -4
    with engine.update_w2(drafter, weight):
        if is_captured:
            graph.replay()
        else:
            drafts = drafter.draft(logits, tokens)
        probabilities = drafter.get_scores().float().softmax(2).gather(2, drafts[..., None])
        target = logits.new_zeros(NUM_REQUESTS, BLOCK_SIZE + 1, SMALL.vocab_size).float()
        _, emitted = engine.verify_drafts(drafter, drafts, target)
    assert set(pop_op_calls()) == set(HEAD_OPS) and (drafts == TOKEN).float().mean() > 0.9
    assert (emitted == TOKEN).sum() <= 1 and len(emitted.unique()) >= NUM_REQUESTS - 1
    assert (probabilities[drafts == TOKEN] == 1).all()


@pytest.mark.parametrize("is_captured", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_greedy_drafts_recover_from_untracked_write(engine, is_captured, pop_op_calls):
    drafters, inputs = (
        (engine.load_drafter(SMALL, False, "all"), engine.load_drafter(SMALL, False)),
        make_head_inputs(3),
    )
    unpatched, patched = drafters
    inputs[0].mul_(0.01)
    for drafter in drafters:
        drafter.start_batch([9] * 3, [0.0] * 3)
        fill_head_weights(drafter.w1, drafter.w2)
    expected = unpatched.draft(*inputs)
    assert not torch.equal(patched.draft(*inputs), expected)
    if is_captured:
        graph, (tokens,) = capture_graph([lambda: patched.draft(*inputs)])
    for _ in range(128):
        engine.run_step_hook(patched)
    if is_captured:
        graph.replay()
    else:
        tokens = patched.draft(*inputs)
    assert torch.equal(tokens, expected) and set(pop_op_calls()) == set(HEAD_OPS)


@pytest.mark.host_logic
def test_reload_rebuilds_nothing_when_only_target_changes(engine):
    """vLLM 15254."""
    drafter = engine.load_drafter(SMALL, False)
    with mock.patch.object(ops, "markov_scores", wraps=ops.markov_scores) as build:
        engine.reload_weights(drafter, lambda: None)
        assert not build.called
        engine.reload_weights(drafter, lambda: fill_head_weights(drafter.w2))
        assert build.called
