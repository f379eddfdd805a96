"""The scores of a reduced vocabulary, in a verifier's buffer that has the target's width."""

import math

import pytest
import torch
from cases import assert_same_bits, make_strided, select_by_device

import dspark
from dspark import reference

RANK, BLOCK_SIZE = 16, 2


@pytest.mark.version_dependent
@pytest.mark.parametrize("has_rows", [False, True])
def test_checked_scores_fill_whole_rows_at_target_ids(device, has_rows):
    """The anchor of request 2 has a stale row of the table, and gets a point mass."""
    vocab_size, num_targets = select_by_device((32000, 151936), (200, 4200))
    w1, w2 = (torch.randint(-2, 3, (n, RANK)).to(device, torch.bfloat16) for n in (1, vocab_size))
    top_biases, top_tokens = (x.repeat(num_targets, 1) for x in (w1 @ w2.T).topk(8))
    target_ids = torch.randperm(num_targets - 3)[:vocab_size].to(device) + 3
    anchors, tokens = torch.arange(3, device=device), target_ids[:6].view(3, BLOCK_SIZE)
    top_biases[2] += 1
    logits = torch.randn(3, BLOCK_SIZE, vocab_size).to(w2)
    expected = logits.new_full((3, BLOCK_SIZE, num_targets), -math.inf)
    expected[..., target_ids] = logits + w1 @ w2.T
    expected[2, 0, target_ids], expected[2, 0, tokens[2, 0]] = -(2.0**64), 0
    rows = torch.tensor([2, -1, 0], device=device) if has_rows else None
    if has_rows:
        expected = torch.stack([expected[2], torch.ones_like(expected[1]), expected[0]])
    for ops in dspark.ops, reference:
        out = make_strided(torch.ones_like(expected)) if has_rows else torch.ones_like(expected)
        ops.markov_checked_scores(
            logits, anchors, tokens, w1.expand(num_targets, -1), w2, out, False, rows, None,
            top_tokens.int(), top_biases, target_ids, True,
        )  # fmt: skip
        assert_same_bits(out, expected)


@pytest.mark.host_logic
def test_draft_scatters_scores_to_current_ids(device):
    with device:
        w1, w2, target_ids = torch.zeros(6, 8), torch.zeros(2, 8), torch.tensor([1, 4])
        logits, anchors, out = torch.tensor([[[1.0, 2.0]]]), torch.tensor([0]), torch.ones(1, 1, 6)
    head = dspark.MarkovHead(w1, w2, target_ids, scatter_scores=True)
    for first, second in (1, 4), (5, 0):
        target_ids.copy_(torch.tensor([first, second]))
        assert head.draft(logits, anchors, logits_out=out).item() == second
        assert out.flatten().tolist() == [{first: 1, second: 2}.get(i, -math.inf) for i in range(6)]
    with pytest.raises(ValueError, match="logits_out: expected targets = 6 as in w1, got 2"):
        head.draft(logits, anchors, logits_out=logits)


def test_head_rejects_scatter_without_distinct_ids(device):
    w1, w2 = torch.ones(2, 3, 8, device=device)
    with pytest.raises(TypeError, match="draft_to_target: expected a tensor with scatter_scores"):
        dspark.MarkovHead(w1, w2, scatter_scores=True)
    with pytest.raises(ValueError, match="expected 3 distinct ids with scatter_scores, got 2"):
        dspark.MarkovHead(w1, w2, torch.tensor([2, 0, 2], device=device), scatter_scores=True)
