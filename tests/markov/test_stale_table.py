"""A stale table cannot bias the verifier's output, and the head rebuilds it by itself."""

import math
from unittest import mock

import pytest
import torch
from cases import assert_same_bits, record_kernel_names

import dspark
from dspark import reference
from dspark.testing import capture_graph, count_host_syncs, measure_peak_memory

V, RANK, NUM_TARGETS, MAX_DELAY = 512, 16, 12, 128

# PyTorch tracks none of these writes.
CHANGES = dict(
    one_row=lambda head: head.w2.data[7].fill_(3),
    zero_row=lambda head: head.w2.data.index_fill_(0, head.top_tokens[:, 0].long(), 0),
    scaled=lambda head: head.w2.data.mul_(2),
    permuted=lambda head: head.w2.data.copy_(head.w2.flip(0)),
    w1=lambda head: head.w1.data.neg_(),
    zero_table=lambda head: (head.top_biases.data.zero_(), head.top_tokens.data.zero_()),
    nan_table=lambda head: head.top_biases.data.fill_(math.nan),
    table_tokens=lambda head: head.top_tokens.data.copy_(head.top_tokens.roll(1, 1)),
)


def make_head(device):
    """The weights are small integers, so that every sum is exact."""
    w1, w2 = (torch.randint(-2, 3, (n, RANK)).to(device, torch.bfloat16) for n in (NUM_TARGETS, V))
    return dspark.MarkovHead(w1, w2, torch.arange(V, device=device) % NUM_TARGETS)


def make_inputs(device, num_requests=4, block_size=2):
    """Return logits, anchors, temperature, seeds and positions."""
    logits = torch.randint(-4, 5, (num_requests, block_size, V)).to(device, torch.bfloat16)
    index = torch.arange(num_requests, device=device)
    return logits, index % NUM_TARGETS, torch.full_like(index, 4, dtype=torch.float32), index, index


def compute_expected(head, logits, anchors, *sampling):
    arguments = logits, anchors, head.w1, head.w2, None, None, head.draft_to_target, *sampling
    return reference.markov_draft(*arguments)[0]


@pytest.mark.parametrize("change", CHANGES)
def test_draft_reports_exact_scores_or_a_point_mass_after_untracked_write(device, change):
    head, (logits, anchors, *sampling) = make_head(device), make_inputs(device, NUM_TARGETS, 1)
    out, expected = torch.empty_like(logits), torch.empty_like(logits)
    CHANGES[change](head)
    tokens = head.draft(logits, anchors, *sampling, out)
    reference.markov_scores(logits, anchors, tokens, head.w1, head.w2, expected)
    is_drafted = head.draft_to_target == tokens[..., None]
    is_point_mass = ((out.float() / 4).softmax(2) * ~is_drafted).sum(2) == 0
    is_exact = (out == expected).all(2) & (
        tokens == compute_expected(head, logits, anchors, *sampling)
    )
    assert (is_point_mass ^ is_exact).all() and is_point_mass.any()


def test_point_mass_does_not_depend_on_the_noise(device):
    """Only the rows of `w1` that changed are stale, whichever token was drawn."""
    head, (logits, anchors, *sampling) = make_head(device), make_inputs(device, 24, 1)
    head.w1.data[::3] *= -1
    head.draft(logits, anchors, *sampling, logits)
    assert torch.equal(logits.amin((1, 2)) < -1e9, anchors % 3 == 0)


def test_point_mass_follows_rows(device):
    head, inputs = make_head(device), make_inputs(device, 3, 1)
    head.w1.data.neg_()
    out, rows = inputs[0].new_ones(4, 1, V), torch.tensor([3, -1, 0], device=device)
    head.draft(*inputs, out, rows)
    assert out.amax((1, 2)).tolist() == [0, 1, 1, 0]


@pytest.mark.gpu
@pytest.mark.parametrize("change", ["1%", "10%", "new weights", "zero table"])
def test_old_graph_keeps_the_target_distribution(device, change):
    num_requests, vocab_size = 50_000, 512
    with device:
        w1, w2 = torch.randn(2, vocab_size, 64).bfloat16() * 0.6
        base, target = torch.randn(2, vocab_size).bfloat16()
        index, temperature = torch.arange(num_requests), torch.ones(num_requests)
    head, logits = dspark.MarkovHead(w1, w2), base.repeat(num_requests, 1, 1)
    scores, positions = torch.empty_like(logits), 0 * index
    arguments = logits, 0 * index, temperature, index, positions, scores
    head.draft(*arguments)
    graph, (tokens,) = capture_graph([lambda: head.draft(*arguments)])
    if change == "zero table":
        head.top_biases.zero_(), head.top_tokens.zero_()
    else:
        step = {"1%": 0.01, "10%": 0.1}.get(change, 1.0)
        w2.mul_((1 - step**2) ** 0.5).add_(torch.randn_like(w2), alpha=0.6 * step)
    p = (target.float() + w2.float() @ w1[0].float()).softmax(0)
    counts = torch.zeros_like(p)
    for _ in range(20):
        positions += 1
        graph.replay()
        q = scores[:, 0].float().softmax(1)
        is_accepted = torch.rand_like(temperature) * q.gather(1, tokens)[:, 0] < p[tokens[:, 0]]
        resampled = (p - q).clamp(min=1e-30).multinomial(1)
        counts += tokens.where(is_accepted[:, None], resampled)[:, 0].bincount(minlength=vocab_size)
    # Sampling noise alone gives a total variation of at most this much, on average.
    noise = (p / counts.sum()).sqrt().sum() * 0.4
    assert (counts / counts.sum() - p).abs().sum() / 2 < 1.5 * noise


@pytest.mark.parametrize("name", ["w1", "w2", "top_biases"])
def test_eager_draft_follows_a_tracked_write_at_once(device, name):
    head, inputs = make_head(device), make_inputs(device)[:2]
    getattr(head, name).neg_()
    assert_same_bits(head.draft(*inputs), compute_expected(head, *inputs))
    assert torch.equal(head.top_biases, (head.w1 @ head.w2.T).topk(128).values)


@pytest.mark.parametrize("change", ["one_row", "w1", "zero_table", "table_tokens"])
def test_refresh_if_stale_rebuilds_after_untracked_write(device, change):
    head = make_head(device)
    CHANGES[change](head)
    for _ in range(MAX_DELAY):
        head.refresh_if_stale()
    biases = head.w1 @ head.w2.T
    assert torch.equal(head.top_biases, biases.topk(128).values)
    assert torch.equal(head.top_biases, biases.gather(1, head.top_tokens.long()))


def test_refresh_skips_the_rebuild_for_equal_weights(device):
    head = make_head(device)
    head.w2.copy_(head.w2.clone())
    names = record_kernel_names(head.refresh, device)
    assert "markov_checksum_kernel" in names and "markov_scores_kernel" not in names


def test_refresh_without_memory_keeps_drafts_exact_and_retries(device):
    head, inputs = make_head(device), make_inputs(device, 2)
    head.w2.data.neg_()
    with mock.patch.object(torch.Tensor, "topk", side_effect=torch.OutOfMemoryError):
        head.refresh()
    out = torch.empty_like(inputs[0])
    assert_same_bits(head.draft(*inputs, out), compute_expected(head, *inputs))
    assert out.min() > -100 and head.top_biases.isinf().all()
    for _ in range(MAX_DELAY):
        head.refresh_if_stale()
    assert head.top_biases.isfinite().all()


@pytest.mark.gpu
def test_rebuild_needs_little_memory_and_the_check_never_synchronizes(device):
    w1, w2 = torch.randn(2, 129280, 256, device=device).bfloat16()
    head = dspark.MarkovHead(w1, w2)
    assert head.top_tokens.nbytes + head.top_biases.nbytes <= 100e6
    assert count_host_syncs(lambda: [head.refresh_if_stale() for _ in range(2 * MAX_DELAY)]) == 0
    before = head.top_biases[:4].clone()
    w2.data.neg_()
    assert measure_peak_memory(head.refresh) < 4e6
    assert not torch.equal(head.top_biases[:4], before)


@pytest.mark.parametrize("num_nan_rows", [127, 128, 400])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_nan_rows_of_w2_count_as_minus_infinity(device, num_nan_rows, is_sampled):
    head, inputs = make_head(device), make_inputs(device)[: 5 if is_sampled else 2]
    head.w2[-num_nan_rows:] = math.nan
    head.refresh()
    out = torch.empty_like(inputs[0])
    assert_same_bits(head.draft(*inputs, logits_out=out), compute_expected(head, *inputs))
    if is_sampled:
        assert (out[..., -num_nan_rows:] == -math.inf).all() and out[..., 0].min() > -100


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([0, 1, 2, 10], "expected ids from 0 to 9, the rows of w1, got 0 to 10"),
        ([-1, 1, 2, 3], "got -1 to 3"),
        ([0, 0, 2, 5], "which are offsets"),
        ([0, 0, 0, 0], "which are offsets"),
    ],
)
def test_head_rejects_invalid_draft_to_target(device, ids, message):
    with device:
        w1, w2, ids, valid_ids = (
            torch.ones(10, 8),
            torch.ones(4, 8),
            torch.tensor(ids),
            torch.arange(4),
        )
    with pytest.raises(ValueError, match=f"draft_to_target: .*{message}"):
        dspark.MarkovHead(w1, w2, ids)
    head = dspark.MarkovHead(w1, w2, valid_ids)
    valid_ids.copy_(ids)
    with pytest.raises(ValueError, match=message):
        head.draft(w1.new_zeros(1, 1, 4), ids[1:2])
