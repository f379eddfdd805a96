"""SGLang's default head under tensor parallelism, which has a shard of the logits on each rank."""

import pytest
import torch
from rank_processes import run_ranks
from rank_scenarios import draft_with_sharded_head
from sglang_harness import load_drafter
from small_drafter import HEAD_OPS, SMALL, fill_head_weights, make_head_inputs

from bench.engines.drafter import BLOCK_SIZE

VOCAB_SIZE, PADDED_VOCAB_SIZE = 500, 512  # the last shard ends in padding
TEMPERATURES = [0.0, 1.0, 5.0]


@pytest.mark.parametrize("world_size", [2, 4])
def test_sharded_head_matches_unpatched_with_one_gather(engine, world_size):
    ranks = run_ranks(engine, world_size, draft_with_sharded_head, VOCAB_SIZE, TEMPERATURES)
    ((logits, anchors, w1, w2), unpatched, (tokens, scores, _)), _ = ranks[0]
    previous = torch.cat([anchors[:, None], tokens[:, :-1]], 1)
    assert torch.equal(scores, logits.float() + (w1[previous] @ w2.T).float())
    assert torch.equal(tokens[0], unpatched[0][0]) and torch.equal(scores[0], unpatched[1][0])
    assert not torch.equal(tokens[2], scores[2].argmax(1))
    step_size = len(TEMPERATURES) * PADDED_VOCAB_SIZE
    for (_, (*_, unpatched_bytes), (rank_tokens, rank_scores, gathered_bytes)), log in ranks:
        assert torch.equal(rank_tokens, tokens) and torch.equal(rank_scores, scores)
        assert unpatched_bytes == [4 * step_size] * BLOCK_SIZE
        assert gathered_bytes == [2 * step_size * BLOCK_SIZE]
        assert "head: ours" in log and "head: stock (greedy drafts" in log
        assert "head: stock (vocabulary gather: expected ranks within" in log


@pytest.mark.parametrize("is_sampled", [False, True])
def test_head_crops_padded_vocabulary_on_one_rank(engine, is_sampled, pop_op_calls):
    """SGLang treats a padded LM head as one shard."""
    (logits, tokens), drafts = make_head_inputs(2, 200), []
    padded_logits = torch.nn.functional.pad(logits, (0, 56), value=torch.inf)
    for disable in "all", "":
        drafter = load_drafter(SMALL._replace(vocab_size=200), is_sampled, disable)
        assert drafter.model.markov_head.vocab_shard is not None
        engine.reload_weights(drafter, lambda d=drafter: fill_head_weights(d.w1, d.w2))
        drafter.start_batch([9, 9], [0.0, 0.0])
        drafts.append(drafter.draft(padded_logits, tokens))
    assert pop_op_calls() == HEAD_OPS and torch.equal(*drafts)
