"""A head with a transformed bias is as exact as a plain one, in every kernel."""

import pytest
import torch
from cases import assert_same_bits

import dspark
from dspark import reference

V, RANK, NUM_TARGETS = 1400, 16, 4


def apply_soft_cap(biases):
    return biases.div_(3.0).tanh_().mul_(3.0)


def make_head(device, transform, dtype=torch.bfloat16):
    """The products are exact in any order of summing."""
    w1, w2 = (torch.randint(-8, 9, (n, RANK)).to(device, dtype) / 8 for n in (NUM_TARGETS, V))
    target_ids = torch.arange(V, device=device) % NUM_TARGETS
    return dspark.MarkovHead(w1, w2, target_ids, bias_transform=transform)


@pytest.mark.version_dependent
@pytest.mark.parametrize(
    ("transform", "dtype", "is_sampled"),
    [(apply_soft_cap, torch.bfloat16, False), (lambda x: 1 - x.abs() * 4, torch.float16, True)],
    ids=["soft cap", "not monotonic"],
)
def test_draft_matches_dense_transformed_scores(device, transform, dtype, is_sampled):
    """The requests take the fast path, the slow path and the dense fallback."""
    head, anchors = make_head(device, transform, dtype), torch.arange(3, device=device)
    biases = transform((head.w1[anchors].float() @ head.w2.float().T).to(dtype))
    logits = torch.randn(3, V) * torch.tensor([[30], [1], [0.01]])
    logits = logits.to(device) - biases * torch.tensor([[0], [0.6], [1]], device=device)
    logits = logits[:, None].to(dtype)
    expected = logits + biases[:, None]
    sampling = (anchors * 0 + 0.01, anchors, anchors) if is_sampled else (None,) * 3
    table = head.top_tokens, head.top_biases
    # Without a bias, the reference selects from the expected scores. No map hides the column.
    zeros = head.w1.new_zeros(V, RANK)
    columns, _ = reference.markov_draft(expected, anchors, zeros, zeros, *table, None, *sampling)
    tokens, work = dspark.ops.markov_draft(
        logits, anchors, head.w1, head.w2, *table, torch.arange(V, device=device), *sampling,
        bias_lut=head.bias_lut,
    )  # fmt: skip
    fast, slow, fallback = work.flatten().tolist()
    assert torch.equal(tokens, columns) and (fast, fallback) == (32, -1) and slow > 96

    first = [None if tensor is None else tensor[:1] for tensor in (logits, anchors, *sampling)]
    scores = torch.empty_like(logits[:1])
    assert torch.equal(head.draft(*first, scores), columns[:1] % NUM_TARGETS)
    assert torch.equal(scores, expected[:1])


@pytest.mark.host_logic
def test_discarded_lut_gives_point_mass_until_refresh(device):
    head, index = make_head(device, apply_soft_cap), torch.arange(2, device=device)
    logits = torch.randn(2, 1, V).to(head.w2)
    inputs, scores = (logits, index, index + 1.0, index, index), torch.empty(3, *logits.shape)
    before, during, after = scores.to(logits)
    head.draft(*inputs, before)
    head.bias_lut.data.mul_(2)
    head.draft(*inputs, during)
    head.refresh()
    head.draft(*inputs, after)
    assert before.min() > -100 and during.unique().tolist() == [-(2.0**64), 0]
    assert_same_bits(after, before)


@pytest.mark.parametrize(
    ("transform", "dtype", "message"),
    [
        (torch.tanh, torch.float32, "w2: expected a 16-bit dtype with bias_transform"),
        (torch.Tensor.float, torch.bfloat16, "bias_transform: expected dtype torch.bfloat16"),
        (lambda x: x[:9], torch.bfloat16, "bias_transform: expected size 65536, got 9"),
        (lambda x: None, torch.bfloat16, "bias_transform: expected a tensor, got None"),
    ],
)
def test_head_rejects_invalid_bias_transform(device, transform, dtype, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make_head(device, transform, dtype)
