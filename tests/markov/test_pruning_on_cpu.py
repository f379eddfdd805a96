"""`MarkovHead.pruning` on CPU tensors, where no kernel runs, returns the kernels' counts."""

import pytest
import torch

import dspark
from dspark.kernels.markov import bucket_topk, candidate_scan, common, plan
from dspark.reference import pruning

NUM_TARGETS, VOCAB_SIZE, RANK = 4, 1400, 16


def make_inputs(dtype):
    """Return exact weights, and logits for an easy request, a hard one and a dense fallback."""
    w1, w2 = (torch.randint(-8, 9, (n, RANK)).to(dtype) / 8 for n in (NUM_TARGETS, VOCAB_SIZE))
    anchors, target_ids = torch.arange(3), torch.randint(NUM_TARGETS, (VOCAB_SIZE,))
    logits = torch.randn(3, VOCAB_SIZE) * torch.tensor([[30], [1], [0.01]])
    logits -= (w1[anchors] @ w2.T) * torch.tensor([[0], [0.8], [1]])
    return w1, w2, target_ids, logits[:, None].to(dtype), anchors


@pytest.mark.parametrize(
    ("dtype", "fp32_sum", "temperatures"),
    [(torch.bfloat16, False, None), (torch.float16, True, [2.0, 0.5, 0.0])],
    ids=["greedy", "sampled"],
)
def test_pruning_on_cpu_matches_kernels(device, monkeypatch, dtype, fp32_sum, temperatures):
    w1, w2, target_ids, logits, anchors = make_inputs(dtype)
    temperature, seeds = temperatures and torch.tensor(temperatures), torch.arange(3)
    top = (w1 @ w2.T).topk(128)
    table, sampling = (top.indices.int(), top.values), (temperature, seeds, seeds)
    tensors = logits, anchors, w1, w2, *table, target_ids, *sampling
    _, work = dspark.ops.markov_draft(
        *(t if t is None else t.to(device) for t in tensors), fp32_sum
    )
    easy, hard, fallback = work.flatten().tolist()
    assert (easy, fallback) == (32, -1) and hard > 100

    for module in "dspark.head", "dspark.ops.registry":  # as for a user, who runs the references
        monkeypatch.setattr(f"{module}.INTERPRETED", False)
    monkeypatch.setattr(
        "dspark.head._generate_seeds", lambda t: t if t is None else seeds[: len(t)]
    )
    head = dspark.MarkovHead(w1, w2, target_ids, fp32_sum=fp32_sum)
    assert head.pruning(logits, anchors, temperature) == (easy, hard, 1 / 3)
    assert head.pruning(logits[:1], anchors[:1]) == (32, 32, 0.0)
    assert head.pruning(logits[:0], anchors[:0]) == (0, 0, 0.0)


def test_count_work_uses_constants_of_kernels():
    assert pruning.BUDGET_PER_POSITION == plan.MAX_CANDIDATES
    for module, names in [
        (bucket_topk, ["NUM_GROUPS", "NUM_SEGMENTS", "SEGMENT_SIZE", "TOP_K"]),
        (candidate_scan, ["QUEUE_CAPACITY", "BUCKET_SCAN_COST"]),
        (common, ["MAX_GUMBEL_NOISE"]),
    ]:
        for name in names:
            assert getattr(pruning, name) == getattr(module, name).value
