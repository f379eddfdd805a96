"""The ops of `dspark.ops.markov`. All values are small integers, so every sum is exact."""

import math
from unittest import mock

import torch

import dspark
from cases.table import register_op_info

NUM_TARGETS = 7


def make_head_with_identity_ids(w1, w2):
    """Return a head whose tokens are its columns, with a table of only `len(w1)` rows.

    A table of V rows would take the interpreter minutes. An id outside `w1` selects row 0.
    """
    with mock.patch("dspark.head.check_target_ids"):
        return dspark.MarkovHead(w1, w2, torch.arange(len(w2), device=w2.device))


def _make_block(batch):
    """V and the rank follow the geometry: 40,960 and 256 at V4-Flash."""
    block, heads, dim, _, window, _ = batch.geometry
    vocab_size, rank = 5 * heads * window, dim // 2
    w1, w2 = (torch.randint(-1, 2, (rows, rank)) for rows in (NUM_TARGETS, vocab_size))
    logits = (torch.randn(batch.num_rows, block, vocab_size) * rank**0.5).round()
    anchors = torch.randint(NUM_TARGETS, (batch.num_rows,))
    logits[batch.slots < 0], anchors[batch.slots < 0] = math.nan, -1
    logits[batch.kind == 3], anchors[batch.kind == 4] = 0, NUM_TARGETS
    logits[batch.kind == 5, 0] = -(w1[anchors[batch.kind == 5]] @ w2.T).float()  # all tie
    logits[batch.kind == 6] = -math.inf
    data = (tensor.to(batch.device, batch.dtype) for tensor in (logits, w1, w2))
    return *data, batch.index(anchors)


def _make_table(batch, w1, w2):
    biases, tokens = (w1.float() @ w2.float().T).topk(min(128, len(w2)))
    return dict(
        top_tokens=tokens.int(),
        top_biases=biases.to(batch.dtype),
        draft_to_target=batch.index(torch.randint(NUM_TARGETS, (len(w2),))),
    )


@register_op_info(
    kernels=["markov_shortlist_kernel", "markov_walk_kernel", "markov_dense_kernel"],
    batched=["logits", "anchors", "temperature", "seeds", "positions"],
    scratch=True,
    num_compared_results=1,  # the reference never prunes, so its work differs
)
def markov_draft(batch):
    logits, w1, w2, anchors = _make_block(batch)
    # Only some requests are sampled: among very many, the noise's last bit would decide a token.
    temperature = batch.cycle_values(0.7, 0.0, 1.5, 0.0) * (torch.arange(batch.num_rows) < 64)
    return dict(
        logits=logits,
        anchors=anchors,
        w1=w1,
        w2=w2,
        **_make_table(batch, w1, w2),
        temperature=temperature.to(batch.device),
        seeds=batch.index(batch.slots),
        positions=batch.index(batch.start),
        fp32_sum=False,
        counters=None,  # the reference's differ, as its work does
        bias_lut=None,  # the float64 reference has no 16-bit bias to look up
    )


@register_op_info(
    kernels=["markov_scores_kernel"], batched=["logits", "anchors", "tokens", "logits_out"]
)
def markov_scores(batch):
    logits, w1, w2, anchors = _make_block(batch)
    return dict(
        logits=logits.nan_to_num(math.nan, 0, 0),
        anchors=anchors,
        tokens=batch.index(torch.randint(-1, NUM_TARGETS + 1, logits.shape[:2])),
        w1=w1,
        w2=w2,
        logits_out=torch.full_like(logits, 0.5),
        fp32_sum=False,
        rows=None,
        bias_lut=None,
    )


def _assert_equal_scores(actual, expected, _):
    """The float64 reference cannot know that a point mass uses fp16's minimum in fp16."""
    expected = expected.where(
        expected != -(2.0**64), max(torch.finfo(actual.dtype).min, -(2.0**64))
    )
    assert torch.equal(actual.double(), expected)


@register_op_info(
    kernels=["markov_scores_kernel", "markov_table_check_kernel"],
    batched=["logits", "anchors", "tokens", "logits_out"],
    scratch=True,
    compare_state=_assert_equal_scores,
)
def markov_checked_scores(batch):
    arguments = markov_scores(batch)
    table = _make_table(batch, arguments["w1"], arguments["w2"])
    table["top_biases"][1, 0] += 1  # rows 1 to 3 are stale
    table["top_biases"][2, -1] -= 1
    table["top_tokens"][3, 0] = -1
    return arguments | table | dict(scatter_scores=False)


@register_op_info(
    "_markov_checksums", kernels=["markov_checksum_kernel"], batched=["words"], independent=False
)
def markov_checksums(batch):
    words = torch.randint(
        -(2**15), 2**15, (batch.num_rows, batch.geometry.dim // 2), dtype=torch.int16
    )
    return dict(words=words.to(batch.device))
