"""The example's speculative loop gives the target's own output, and commits the right keys."""

import collections
import dataclasses
import functools
import itertools
from unittest import mock

import pytest
import torch

from examples import generate
from examples.draft_step import SMALL, Drafter
from examples.generate import Request, Target

pytestmark = pytest.mark.host_logic

TWO_STAGES = SMALL._replace(config=dataclasses.replace(SMALL.config, n_stages=2))
# Small enough to enumerate every output. NUM_TOKENS covers the prefill's token, a whole block and
# its bonus token, or up to three steps with rejections.
TINY = SMALL._replace(
    config=dataclasses.replace(
        SMALL.config, n_stages=1, block_size=2, n_heads=2, head_dim=8, rope_head_dim=4
    ),
    hidden_size=16, vocab_size=4, dspark_noise_token_id=3,
)  # fmt: skip
PROMPT, NUM_TOKENS, NUM_SAMPLES, TEMPERATURES = [1, 2], 4, 2000, (0.7, 1.5)
MIN_P_VALUE = 1e-3


def make_models(sizes, max_requests, load_weight=generate.load_weight):
    drafter = Drafter(load_weight, sizes, max_requests)
    return Target(drafter), drafter


def make_mixed_requests():
    """Return requests that finish in different steps, with prompts below and above W = 16."""
    prompts = [torch.randint(SMALL.vocab_size, (n,)).tolist() for n in (1, 7, 5, 3, 16, 21)]
    max_new_tokens, temperatures = (30, 1, 9, 25, 20, 24), (0, 0, 0, 0.7, 0, 1.0)
    return list(map(Request, prompts, max_new_tokens, temperatures))


def decode_greedily(target, request):
    tokens = list(request.prompt)
    for _ in range(request.max_new_tokens):
        tokens.append(int(target([tokens])[1][0, -1].argmax()))
    return tokens[len(request.prompt) :]


def test_generate_matches_greedy_autoregressive_decoding():
    requests = make_mixed_requests()
    target, drafter = make_models(TWO_STAGES, len(requests))
    generate.generate(target, drafter, requests)

    greedy = [request for request in requests if request.temperature == 0]
    assert [r.output for r in greedy] == [decode_greedily(target, r) for r in greedy]
    assert [len(r.output) for r in requests] == [r.max_new_tokens for r in requests]
    # Drafts are rejected at the first token, rejected later, and accepted as a whole block.
    lengths = {length for request in greedy for length in request.acceptance_lengths}
    assert lengths > {1, SMALL.config.block_size + 1}
    assert not drafter.worker.requests


def test_generate_drafts_from_same_state_as_fresh_prefill():
    """A lossless verifier hides a wrong key, position or anchor, which only lowers acceptance."""
    requests = make_mixed_requests()
    target, drafter = make_models(TWO_STAGES, 2 * len(requests))
    worker, run_decode_step, batch_sizes = drafter.worker, generate.run_decode_step, []

    def check_decode_step(target, drafter, batch):
        contexts, fresh_ids = [request.tokens[:-1] for request in batch], range(len(batch))
        anchors = torch.tensor([request.tokens[-1] for request in batch])
        for fresh_id, context in enumerate(contexts):
            kv = drafter.project_context_kv(target([context])[0][0])
            worker.prefill([fresh_id], [0], [len(context)], kv)
        torch.testing.assert_close(worker.export(batch), worker.export(fresh_ids))

        with mock.patch.object(drafter.head, "draft", wraps=drafter.head.draft) as draft:
            run_decode_step(target, drafter, batch)
        assert not worker.jumps.any() and not worker.faults.any()
        logits, actual_anchors, _, _, positions = draft.call_args.args
        assert actual_anchors.tolist() == anchors.tolist()
        assert positions.tolist() == [len(context) for context in contexts]
        worker.prepare(fresh_ids)
        torch.testing.assert_close(logits, drafter.run_stages(anchors)[1], atol=1e-4, rtol=0)
        worker.release(fresh_ids)
        batch_sizes.append(len(batch))

    with mock.patch.object(generate, "run_decode_step", check_decode_step):
        generate.generate(target, drafter, requests)
    assert len(set(batch_sizes)) > 2  # requests have changed rows


def compute_p_value(target, outputs, temperature):
    """Run Pearson's chi-squared test on `outputs`, against the target's joint distribution."""
    outcomes = list(itertools.product(range(TINY.vocab_size), repeat=NUM_TOKENS))
    logits = target([[*PROMPT, *outcome[:-1]] for outcome in outcomes])[1][:, -NUM_TOKENS:]
    probs = (logits.double() / temperature).softmax(2).gather(2, torch.tensor(outcomes)[..., None])
    counts = collections.Counter(map(tuple, outputs))
    observed = torch.tensor([counts[outcome] for outcome in outcomes])
    table = torch.stack([observed, len(outputs) * probs.flatten(1).prod(1)], 1)
    is_rare = table[:, 1] < 5  # these outcomes share one bin
    observed, expected = torch.cat([table[~is_rare], table[is_rare].sum(0, keepdim=True)]).T
    statistic = ((observed - expected) ** 2 / expected).sum()
    return float(
        torch.special.gammaincc(statistic.new_tensor(len(expected) - 1) / 2, statistic / 2)
    )


def sample_requests():
    """Return a batch of finished requests, and the lowest p-value among its temperatures."""
    requests = [Request(PROMPT, NUM_TOKENS, t) for t in TEMPERATURES * NUM_SAMPLES]
    # A weaker Markov bias causes more rejections, and only those expose a wrong residual.
    load_weight = functools.partial(generate.load_weight, markov_scale=2)
    target, drafter = make_models(TINY, len(requests), load_weight)
    generate.generate(target, drafter, requests)
    return requests, min(
        compute_p_value(target, [r.output for r in requests if r.temperature == t], t)
        for t in TEMPERATURES
    )


def test_generate_samples_from_target_distribution():
    requests, p_value = sample_requests()
    assert p_value > MIN_P_VALUE
    counts = collections.Counter(request.acceptance_lengths[0] for request in requests)
    assert all(counts[length] > 100 for length in (1, 2, 3))


def verify_with_uniform_draft_probs(tokens, logits, *rest, verify=generate.verify_drafts):
    return verify(tokens, torch.zeros_like(logits), *rest)


@pytest.mark.parametrize(
    ("name", "replacement"),
    [("compute_residual", lambda p, q: p), ("verify_drafts", verify_with_uniform_draft_probs)],
    ids=["bonus-token-from-target", "wrong-draft-logits"],
)
def test_distribution_check_detects_wrong_verifier(monkeypatch, name, replacement):
    monkeypatch.setattr(generate, name, replacement)
    assert sample_requests()[1] < MIN_P_VALUE**2


def test_compute_residual_returns_target_probs_if_draft_probs_are_equal():
    p, q = torch.tensor([[0.75, 0.25]] * 2), torch.tensor([[0.75, 0.25], [0.5, 0.5]])
    assert generate.compute_residual(p, q).tolist() == [[0.75, 0.25], [0.25, 0]]


@pytest.mark.parametrize("field", [dict(prompt=[]), dict(max_new_tokens=0), dict(temperature=-1)])
def test_request_rejects_invalid_field(field):
    with pytest.raises(ValueError, match=f"^{next(iter(field))}: expected at least"):
        Request(**dict(prompt=[1], max_new_tokens=1) | field)


def test_main_prints_each_request(capsys):
    generate.main()
    lines = capsys.readouterr().out.splitlines()
    assert [line.count(",") + 1 for line in lines[::2]] == [24, 12, 24]
