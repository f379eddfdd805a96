"""The head returns the tokens of the full product on every code path."""

import math

import pytest
import torch
from cases import assert_same_bits, record_kernel_names, select_by_device
from cases.markov import make_head_with_identity_ids
from hypothesis import given, settings
from hypothesis import strategies as st

import dspark
from dspark import head as head_module
from dspark import reference
from dspark.kernels.markov.bucket_topk import NUM_GROUPS
from dspark.testing import capture_graph

BF16 = torch.bfloat16
V, RANK, NUM_TARGETS = 4000, 16, 12  # one geometry for most tests, so that little is compiled
CANDIDATES_PER_ROUND, FULL_PRODUCT = NUM_GROUPS.value, -1


def make_integers(*shape, max_abs=2):
    return torch.randint(-max_abs, max_abs + 1, shape).float()


def make_head(device, vocab_size=V, dtype=BF16, **options):
    """Use small integer weights, so that every sum is exact and ties are common."""
    w1, w2 = (
        make_integers(num_rows, RANK).to(device, dtype) for num_rows in (NUM_TARGETS, vocab_size)
    )
    return dspark.MarkovHead(
        w1, w2, torch.randint(NUM_TARGETS, (vocab_size,)).to(device), **options
    )


def compute_biases(head, previous):
    return head.w1[previous].float() @ head.w2.float().T


def check_draft(head, logits, anchors, temperature=None):
    """Check the tokens against the reference, and return them with the work for each."""
    rows = torch.arange(len(logits), device=logits.device)
    sampling = (None,) * 3 if temperature is None else (temperature, 7 - rows, rows)
    table = head.w1, head.w2, head.top_tokens, head.top_biases, head.draft_to_target
    arguments = logits, anchors, *table, *sampling, head.fp32_sum
    tokens, work = torch.ops.dspark.markov_draft(*arguments)
    assert_same_bits(tokens, reference.markov_draft(*arguments)[0])
    return tokens, work


def make_inputs(head, num_rows, scale=8, block=3):
    logits = (scale * torch.randn(num_rows, block, len(head.w2))).round()
    return logits.to(head.w2), torch.randint(len(head.w1), (num_rows,)).to(head.w2.device)


@pytest.mark.parametrize("is_sampled", [False, True], ids=["greedy", "sampled"])
def test_draft_matches_full_product_on_integer_inputs(device, is_sampled):
    @settings(max_examples=select_by_device(200, 3), derandomize=True, deadline=None)
    @given(
        seed=st.integers(0, 2**32),
        scale=st.sampled_from([8, 0, 1, 3, 30]),
        offset=st.sampled_from([0, 300, -700]),  # where bf16 rounds the sum to 2 or 4
        canceled=st.sampled_from([0, 0.5, 1]),
    )
    def check_example(seed, scale, offset, canceled):
        torch.manual_seed(seed)
        head = make_head(device)
        logits, anchors = make_inputs(head, 3, scale)
        logits[:, 0] -= (canceled * compute_biases(head, anchors)).round()
        temperature = torch.tensor([1, 0.25, 0], device=device) if is_sampled else None
        check_draft(head, logits + offset, anchors, temperature)

    check_example()


@pytest.mark.parametrize(
    ("num_higher_logits", "min_work", "max_work"),
    [
        pytest.param(1, 2 * CANDIDATES_PER_ROUND, 2 * CANDIDATES_PER_ROUND, id="second-in-group"),
        pytest.param(3, 2 * CANDIDATES_PER_ROUND + 1, 2 * CANDIDATES_PER_ROUND + 4, id="queued"),
        pytest.param(
            20, 2 * CANDIDATES_PER_ROUND + 20, 4 * CANDIDATES_PER_ROUND, id="hidden-in-bucket"
        ),
    ],
)
def test_draft_finds_best_token_outside_table_and_topk(
    device, num_higher_logits, min_work, max_work
):
    """The best token has the highest bias outside the table, and a lower logit than some others."""
    vocab_size, offset, best_token = 4 * 4096, 8, 8 + 20 * 512
    w1, w2 = torch.eye(NUM_TARGETS, RANK), torch.zeros(vocab_size, RANK)
    w2[-128:, 0], w2[best_token, 0] = 20, 19
    logits = torch.full((1, 1, vocab_size), -30.0)
    # A bucket has the tokens 512 apart, and a group has the best of the buckets 128 apart.
    higher_logit_tokens = offset + (
        128 * torch.arange(1, num_higher_logits + 1)
        if num_higher_logits < 4
        else 512 * torch.arange(num_higher_logits)
    )
    logits[0, 0, best_token], logits[0, 0, higher_logit_tokens] = 0, 10
    identity = torch.arange(vocab_size, device=device)
    head = make_head_with_identity_ids(w1.to(device, BF16), w2.to(device, BF16))
    tokens, work = check_draft(head, logits.to(device, BF16), identity[:1])
    assert tokens.item() == best_token and min_work <= work.item() <= max_work


def test_draft_falls_back_to_dense_at_different_positions(device):
    """More requests fall back than one tile of the dense kernel holds, and some do not."""
    head = make_head(device)
    logits, anchors = make_inputs(head, 40, scale=30)
    for k in range(3):
        previous, _ = reference.markov_draft(
            logits, anchors, head.w1, head.w2, None, None, head.draft_to_target
        )
        rows = torch.arange(4 + k, 40, 3)
        canceled = -compute_biases(head, (previous[:, k - 1] if k else anchors)[rows])
        logits[rows, k] = (canceled + (torch.rand(len(rows), V) < 0.01).to(device)).to(BF16)
    _, work = check_draft(head, logits, anchors)
    num_fallbacks = (work == FULL_PRODUCT).sum(1).tolist()
    assert num_fallbacks == [0] * 4 + [3, 2, 1] * 12


@pytest.mark.parametrize(("fp32_sum", "token"), [(False, 0), (True, 1)])
def test_draft_rounds_sum_unless_fp32_sum(device, fp32_sum, token):
    """local-inference-lab/vllm 738."""
    w1, w2 = torch.tensor([[[1], [1]], [[0], [1]]], dtype=BF16, device=device)
    logits, head = w1.new_full((1, 1, 2), 256), dspark.MarkovHead(w1, w2, fp32_sum=fp32_sum)
    out = torch.empty_like(logits, dtype=torch.float32)
    assert head.draft(logits, w1.new_zeros(1).long(), logits_out=out).item() == token
    assert out.flatten().tolist() == [256, 256 + token]


def test_draft_selects_score_that_overflows_fp16(device):
    w1, w2 = torch.eye(NUM_TARGETS, RANK), torch.zeros(V, RANK)
    w2[-128:, 0], w2[5, 0] = 600, 500
    logits = torch.zeros(2, 1, V)
    logits[:, 0, 5], logits[:, 0, 5 + 128 * torch.arange(1, 9)] = 65280, 65504
    identity = torch.arange(V, device=device)
    head = make_head_with_identity_ids(w1.to(device).half(), w2.to(device).half())
    temperature = torch.tensor([0.0, 1.0], device=device)
    tokens, _ = check_draft(head, logits.to(device).half(), identity[:2] * 0, temperature)
    assert tokens.tolist() == [[5], [5]]


@pytest.mark.parametrize("temperature_value", [None, 1.0])
def test_draft_isolates_invalid_rows_without_extra_work(device, temperature_value):
    """ATOM 2160 and vLLM 51593."""
    head = make_head(device)
    head.w1[0] = 0  # as the embedding of a padding token may be
    head.refresh()
    logits, anchors = make_inputs(head, 7, scale=30)
    temperature = (
        None if temperature_value is None else torch.full((7,), temperature_value, device=device)
    )
    expected, _ = check_draft(head, logits, anchors, temperature)
    logits[1], logits[2], logits[3], logits[4, :, ::2] = math.nan, -math.inf, 0, math.nan
    anchors[1], anchors[3], anchors[5] = -1, 0, 2**40
    tokens, work = check_draft(head, logits, anchors, temperature)
    assert ((tokens >= 0) & (tokens < NUM_TARGETS)).all()
    assert_same_bits(tokens[::6], expected[::6])
    assert (work[1:4] == CANDIDATES_PER_ROUND).all()


def test_draft_uses_target_ids_with_reduced_vocabulary(device):
    """vllm-ascend 16166."""
    w1, w2 = torch.zeros(10, 4, device=device), torch.eye(4, device=device)
    w1[0, 2], w1[6, 3], w1[2, 1] = 1, 1, 1
    head = dspark.MarkovHead(w1, w2, torch.tensor([1, 4, 6, 9], device=device))
    assert head.draft(w1.new_zeros(1, 2, 4), head.draft_to_target[:1] * 0).tolist() == [[6, 9]]


def test_logits_out_holds_scores_and_may_alias_logits(device):
    head = make_head(device)
    logits, anchors = make_inputs(head, 3)
    out = torch.full_like(logits, math.nan)
    tokens = head.draft(logits, anchors, logits_out=out)
    previous = torch.cat([anchors[:, None], tokens[:, :-1]], 1)
    assert torch.equal(out, logits + compute_biases(head, previous))
    assert torch.equal(tokens, head.draft_to_target[out.argmax(2)])
    head.draft(logits, anchors, logits_out=logits)
    assert_same_bits(logits, out)


def test_table_is_exact_when_built_in_chunks(device, monkeypatch):
    monkeypatch.setattr(head_module, "WORKSPACE_BYTES", 5 * 2 * V)
    head = make_head(device)
    all_biases = compute_biases(head, slice(None))
    assert torch.equal(head.top_biases.float(), all_biases.topk(128).values)
    assert torch.equal(head.top_biases.float(), all_biases.gather(1, head.top_tokens.long()))


def test_refresh_rebuilds_table_in_place(device):
    """vLLM 57800 and 49774: a graph from before a reload, or a sleep that zeroed the table."""
    with torch.inference_mode():
        head = make_head(device)
    head.w1, head.w2 = (torch.nn.Parameter(w.clone()) for w in (head.w1, head.w2))
    logits, anchors = make_inputs(head, 4)
    before = head.draft(logits, anchors)
    if device.type == "cuda":
        graph, (tokens,) = capture_graph([lambda: head.draft(logits, anchors)])
    head.w2.data.neg_(), head.top_tokens.zero_(), head.top_biases.zero_()
    head.refresh()
    after, _ = check_draft(head, logits, anchors)
    assert not torch.equal(before, after)
    if device.type == "cuda":
        graph.replay()
        assert_same_bits(tokens, after)


def test_pruning_distinguishes_easy_and_adversarial_inputs(device):
    head = make_head(device)
    logits, anchors = make_inputs(head, 4, scale=0)
    assert head.pruning(logits, anchors) == (CANDIDATES_PER_ROUND, CANDIDATES_PER_ROUND, 0.0)
    logits[0, 0] = -compute_biases(head, anchors[0])
    logits[0, 0, -1] += 1
    assert head.pruning(logits, anchors).unproven == 0.25
    assert head.pruning(logits[:0], anchors[:0]) == (0, 0, 0.0)


def test_head_names_invalid_argument(device):
    head = make_head(device, fp32_sum=True)
    logits, anchors = make_inputs(head, 2)
    temperature, w1, w2 = torch.ones(2, device=device), head.w1, head.w2
    for message, call in [
        ("w1: expected a row for each", lambda: dspark.MarkovHead(w1, w2)),
        ("w1: expected rank = 16", lambda: dspark.MarkovHead(w1[:, :8], w2)),
        ("w2: expected rank from 1 to 512", lambda: dspark.MarkovHead(w1, w2.repeat(1, 33))),
        (
            "w2: expected V from 1 to 524288",
            lambda: dspark.MarkovHead(w1, w2[:1].expand(2**20, -1)),
        ),
        ("draft_to_target: expected V", lambda: dspark.MarkovHead(w1, w2, anchors)),
        ("logits: expected V = 4000", lambda: head.draft(logits[..., 1:], anchors)),
        ("positions: expected a tensor", lambda: head.draft(logits, anchors, temperature, anchors)),
        ("temperature: expected a tensor", lambda: head.draft(logits, anchors, 1.0)),
        (
            "logits_out: expected dtype torch.float32,",
            lambda: head.draft(logits, anchors, logits_out=logits),
        ),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()


def test_draft_compiles_as_one_graph(device):
    head = make_head(device)
    logits, anchors = make_inputs(head, 2)
    arguments = logits, anchors, torch.ones(2, device=device), anchors, anchors
    eager, compiled = torch.empty_like(logits), torch.empty_like(logits)
    tokens = torch.compile(head.draft, fullgraph=True)(*arguments, compiled)
    assert_same_bits((tokens, compiled), (head.draft(*arguments, eager), eager))
    assert len(record_kernel_names(lambda: head.draft(*arguments, eager), device)) == 5


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("vocab_size", "rank", "block"), [(129280, 256, 5), (262272, 512, 16), (151937, 200, 7)]
)
def test_draft_matches_reference_at_real_sizes(device, vocab_size, rank, block):
    with device:
        w1, w2 = (
            make_integers(num_rows, rank, max_abs=1).to(BF16) for num_rows in (300, vocab_size)
        )
        head = dspark.MarkovHead(w1, w2, torch.randint(300, (vocab_size,)))
        logits = (
            (torch.randn(70, block, vocab_size) * torch.logspace(-1, 1.6, 70)[:, None, None])
            .round()
            .to(BF16)
        )
        anchors, temperature = torch.randint(300, (70,)), torch.arange(70.0) % 3
    logits[:5, 0] -= compute_biases(head, anchors[:5])
    tokens, work = check_draft(head, logits, anchors, temperature)
    assert (
        work.min() == FULL_PRODUCT
        and work.max() > 10 * CANDIDATES_PER_ROUND
        and (work == CANDIDATES_PER_ROUND).any()
    )
    out = torch.empty_like(logits)
    torch.ops.dspark.markov_scores(logits, anchors, tokens, w1, w2, out)
    assert torch.equal(
        out, logits + compute_biases(head, torch.cat([anchors[:, None], tokens[:, :-1]], 1))
    )


@pytest.mark.gpu
def test_draft_supports_row_offset_above_int32(device):
    """vLLM 46560."""
    head = make_head(device)
    logits, anchors = make_inputs(head, 2)
    logits[1, 1] = 0
    large_stride_logits = (
        logits.new_empty(2**31 + 8 * V).as_strided(logits.shape, (2**31 + 8, V, 1)).copy_(logits)
    )
    expected_scores = torch.empty_like(logits)
    tokens = head.draft(logits, anchors, logits_out=expected_scores)
    assert_same_bits(
        (
            head.draft(large_stride_logits, anchors, logits_out=large_stride_logits),
            large_stride_logits,
        ),
        (tokens, expected_scores),
    )


@pytest.mark.gpu
@pytest.mark.parametrize("concurrent_work", ["a kernel that holds most SMs", "another draft"])
def test_draft_replay_is_deterministic_with_concurrent_work(device, concurrent_work):
    """vLLM 41189 and FlashInfer 3615. One row needs the dense kernel, whose programs wait."""
    head = make_head(device)
    logits, anchors = make_inputs(head, 3)
    logits[0, 0] = -compute_biases(head, anchors[0])
    logits[0, 0, -1] += 1
    expected, work = check_draft(head, logits, anchors)
    assert (work[0] == FULL_PRODUCT).all()
    assert_same_bits(head.draft(logits, anchors), expected)
    num_mismatches, square = expected.new_zeros(2), torch.randn(4096, 4096, device=device).to(BF16)
    streams = torch.cuda.Stream(), torch.cuda.Stream()
    steps = [
        lambda i=i: num_mismatches[i].add_((head.draft(logits, anchors) != expected).sum())
        for i in range(2)
    ]
    steps[0]()
    replay, other_replay = (capture_graph([step] * 10)[0].replay for step in steps)
    torch.cuda.synchronize()
    for _ in range(1000):
        for stream, call in zip(
            streams,
            (
                replay,
                other_replay if concurrent_work == "another draft" else lambda: square @ square,
            ),
            strict=True,
        ):
            with torch.cuda.stream(stream):
                call()
    torch.cuda.synchronize()
    assert num_mismatches.tolist() == [0, 0]
