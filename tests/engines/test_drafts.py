"""A patched drafter against an unpatched one with the same weights."""

import pytest
import torch
from small_drafter import (
    ATTENTION_OPS,
    HEAD_OPS,
    SMALL,
    fill_head_weights,
    make_head_inputs,
    randn,
    run_attention,
)

from bench.engines.drafter import BLOCK_SIZE, MAX_REQUESTS
from dspark.testing import capture_graph, compute_relative_error, count_host_syncs

LENGTHS = [1, 127, 0, 300]  # the third is padding
SHAPES = {"v4": SMALL, "v41": SMALL._replace(is_v41=True)}
MANY_HEAD_SHAPES = [
    pytest.param(SMALL._replace(num_heads=n), marks=pytest.mark.gpu, id=f"h{n}") for n in (16, 64)
]
parametrize_shapes = pytest.mark.parametrize(
    "shape", [*(pytest.param(s, id=n) for n, s in SHAPES.items()), *MANY_HEAD_SHAPES]
)


def load_drafter_pair(engine, shape=SMALL, is_sampled=False):
    drafters = engine.load_drafter(shape, is_sampled, "all"), engine.load_drafter(shape, is_sampled)
    for drafter in drafters:
        engine.reload_weights(
            drafter, lambda drafter=drafter: fill_head_weights(drafter.w1, drafter.w2)
        )
    return drafters


def compute_active_row_error(actual, expected):
    """A padding row's output is unused, but must be finite: it reaches the experts' router."""
    is_active = torch.tensor(LENGTHS).repeat_interleave(BLOCK_SIZE) > 0
    assert actual.isfinite().all()
    return compute_relative_error(
        actual[:, is_active].flatten(0, 1), expected[:, is_active].flatten(0, 1)
    )


@parametrize_shapes
def test_context_write_matches_unpatched_bytes(engine, shape, pop_op_calls):
    hidden, pages = randn(40, shape.hidden_size), []
    for drafter, expected_ops in zip(
        load_drafter_pair(engine, shape), ([], ["write_pages"]), strict=True
    ):
        drafter.start_batch([300], [0.0])
        positions = torch.arange(240, 280, device=hidden.device)  # across a page's end
        slots = drafter.slots[0, positions].where(positions % 7 > 0, -1)
        drafter.write_context(hidden, positions, slots)
        assert pop_op_calls() == expected_ops
        pages.append(torch.stack(drafter.pages))
    unpatched, patched = pages
    assert unpatched.count_nonzero() > 3 * 34 * 560 and torch.equal(patched, unpatched)


@parametrize_shapes
def test_attention_matches_unpatched(engine, shape, pop_op_calls, log_lines):
    unpatched, patched = load_drafter_pair(engine, shape)
    inputs = (
        LENGTHS,
        randn(300, shape.hidden_size),
        randn(len(LENGTHS) * BLOCK_SIZE, shape.hidden_size),
    )
    expected = run_attention(unpatched, *inputs)
    assert pop_op_calls() == []
    actual = run_attention(patched, *inputs)
    assert pop_op_calls() == [*ATTENTION_OPS, "write_pages"] and len(log_lines) == 2
    assert compute_active_row_error(actual, expected) < 0.015


@pytest.mark.host_logic
def test_attention_reads_no_row_that_previous_step_skipped(engine, pop_op_calls):
    """Only the unpatched engine stores the block's rows. The next context write overwrites them."""
    context, block, results = randn(20, SMALL.hidden_size), randn(BLOCK_SIZE, SMALL.hidden_size), []
    for drafter in load_drafter_pair(engine):
        run_attention(drafter, [9], context, block)
        saved_pages = torch.stack(drafter.pages)
        drafter.start_batch([12], [0.0])
        for pages, old in zip(drafter.pages, saved_pages, strict=True):
            pages.copy_(old)
        accepted = torch.arange(9, 12, device=block.device)
        drafter.write_context(context[accepted], accepted, drafter.slots[0, accepted])
        results.append(torch.cat(drafter.attend(block)))
    assert (
        pop_op_calls() == 2 * ATTENTION_OPS + 2 * ["write_pages"]
        and compute_relative_error(*results) < 0.015
    )


@pytest.mark.parametrize("num_requests", [1, 3])
def test_greedy_tokens_match_unpatched(engine, num_requests, pop_op_calls):
    inputs, tokens = make_head_inputs(num_requests), []
    for drafter, expected_ops in zip(load_drafter_pair(engine), ([], HEAD_OPS), strict=True):
        drafter.start_batch([9] * num_requests, [0.0] * num_requests)
        tokens.append(drafter.draft(*inputs))
        assert pop_op_calls() == expected_ops
    assert torch.equal(*tokens)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_sampled_scores_match_unpatched(engine, shape, pop_op_calls):
    unpatched, patched = load_drafter_pair(engine, shape, is_sampled=True)
    inputs, results = make_head_inputs(3), []
    for drafter in unpatched, patched:
        drafter.start_batch([9, 20, 30], [0.0, 1e-3, 5.0])
        results.append((drafter.draft(*inputs), drafter.get_scores()))
    (tokens, scores), (patched_tokens, patched_scores) = results
    assert pop_op_calls() == HEAD_OPS
    assert torch.equal(patched_tokens[0], tokens[0]) and torch.equal(patched_scores[0], scores[0])
    assert torch.equal(patched_scores[:, 0], scores[:, 0])
    score_gaps = (
        patched_scores.amax(2) - patched_scores.gather(2, patched_tokens[..., None])[..., 0]
    )
    assert score_gaps[1].max() < 0.02 and score_gaps[2].max() > 1  # each has its own temperature


@pytest.mark.host_logic
def test_sampling_differs_across_requests_and_steps(engine, pop_op_calls):
    patched = engine.load_drafter(SMALL, True)
    patched.start_batch([9, 9], [1.0, 1.0])
    logits, tokens = (
        tensor.expand(2, *tensor.shape[1:]).contiguous() for tensor in make_head_inputs(1)
    )
    first = patched.draft(logits, tokens).tolist()
    engine.advance_rng(patched)
    assert len({tuple(row) for row in first + patched.draft(logits, tokens).tolist()}) == 4
    assert pop_op_calls() == 2 * HEAD_OPS


@pytest.mark.host_logic
def test_verifier_accepts_all_when_drafter_matches_target(engine, pop_op_calls):
    patched = engine.load_drafter(SMALL, True)
    engine.reload_weights(patched, lambda: fill_head_weights(patched.w1, patched.w2))
    patched.start_batch([9, 20], [1.0, 1.0])
    logits, tokens = make_head_inputs(2)
    drafts = patched.draft(logits, tokens)
    previous = torch.cat([tokens[:, :1], drafts[:, :-1]], 1)
    target = (logits.to(patched.get_scores().dtype) + patched.w1[previous] @ patched.w2.T).float()
    accepted, _ = engine.verify_drafts(patched, drafts, torch.cat([target, target[:, :1]], 1))
    assert pop_op_calls() == HEAD_OPS and accepted.tolist() == [BLOCK_SIZE, BLOCK_SIZE]


@pytest.mark.gpu
def test_verifier_keeps_target_distribution_with_sampled_drafts(engine, device, pop_op_calls):
    """vLLM 54282: noise that the verifier shares gives 0.100, 0.435 and 0.465."""
    patched, probabilities, num_steps = engine.load_drafter(SMALL, True), [0.1, 0.5, 0.4], 2500
    patched.start_batch([9] * MAX_REQUESTS, [1.0] * MAX_REQUESTS)
    logits, tokens = make_head_inputs(MAX_REQUESTS)
    target = torch.full((MAX_REQUESTS, BLOCK_SIZE + 1, SMALL.vocab_size), -1e4, device=device)
    logits.fill_(-1e4)[..., :3] = torch.tensor([0.6, 0.35, 0.05]).log()
    target[..., :3] = torch.tensor(probabilities).log()
    emitted = []
    for _ in range(num_steps):
        emitted.append(
            engine.verify_drafts(patched, patched.draft(logits, tokens), target.clone())[1].clone()
        )
        engine.advance_rng(patched)
    assert pop_op_calls() == HEAD_OPS * num_steps
    actual = torch.cat(emitted).bincount() / (num_steps * MAX_REQUESTS)
    assert actual.tolist() == pytest.approx(probabilities, abs=0.005)


@pytest.mark.parametrize("is_captured", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_head_uses_new_weights_after_reload(engine, is_captured, pop_op_calls):
    """vLLM 57800. The biases dominate, so a stale table would select other tokens."""
    (unpatched, patched), (logits, tokens) = load_drafter_pair(engine), make_head_inputs(3)
    for drafter in unpatched, patched:
        drafter.start_batch([9] * 3, [0.0] * 3)
    before = patched.draft(logits.mul_(0.01), tokens).clone()
    if is_captured:
        graph, (after,) = capture_graph([lambda: patched.draft(logits, tokens)])
    for drafter in unpatched, patched:
        engine.reload_weights(
            drafter, lambda drafter=drafter: fill_head_weights(drafter.w1, drafter.w2, seed=1)
        )
    if is_captured:
        graph.replay()
    else:
        after = patched.draft(logits, tokens)
    assert torch.equal(after, unpatched.draft(logits, tokens)) and not torch.equal(after, before)
    assert set(pop_op_calls()) == set(HEAD_OPS)


@pytest.mark.gpu
@pytest.mark.parametrize("is_sampled", [False, True])
def test_step_graph_replay_matches_unpatched_on_new_inputs(
    engine, is_sampled, pop_op_calls, device
):
    num_requests, context = len(LENGTHS), randn(300, SMALL.hidden_size)
    hidden, (logits, tokens) = (
        randn(num_requests * BLOCK_SIZE, SMALL.hidden_size),
        make_head_inputs(num_requests),
    )
    is_active, last_positions = (
        torch.tensor(LENGTHS, device=device) > 0,
        torch.tensor([0, 126, 0, 299], device=device),
    )
    graphs, drafters = [], load_drafter_pair(engine, is_sampled=is_sampled)
    for drafter in drafters:
        run_attention(drafter, LENGTHS, context, hidden)
        slots = drafter.slots.gather(1, last_positions[:, None])[:, 0].where(is_active, -1)

        def run_step(drafter=drafter, slots=slots):
            drafter.write_context(hidden[:num_requests], last_positions, slots)
            return torch.stack(drafter.attend(hidden)), drafter.draft(logits, tokens)

        run_step()
        graphs.append((*capture_graph([run_step]), run_step))
    assert count_host_syncs(run_step) == 0
    assert set(pop_op_calls()) == {*ATTENTION_OPS, *HEAD_OPS, "write_pages"}
    for tensor, new_values in zip(
        (hidden, logits, tokens),
        (randn(*hidden.shape), *make_head_inputs(num_requests)),
        strict=True,
    ):
        tensor.copy_(new_values)
    for graph, *_ in graphs:
        graph.replay()
    (expected, drafts), (actual, patched_drafts) = (results[0] for _, results, _ in graphs)
    assert compute_active_row_error(actual, expected) < 0.015 and torch.equal(
        patched_drafts[is_active], drafts[is_active]
    )
