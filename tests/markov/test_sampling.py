"""Sampled drafts follow the softmax of the scores, over the whole vocabulary.

Counts need many draws. Without a GPU they come from the reference, whose tokens the first rows of
the interpreted kernels must equal.
"""

import pytest
import torch
import triton
import triton.language as tl
from cases import assert_same_bits
from cases.markov import make_head_with_identity_ids

from dspark import reference
from dspark.kernels.markov.common import MAX_GUMBEL_NOISE, compute_gumbel_noise
from dspark.testing import capture_graph


def make_head(device, biases, dtype=torch.bfloat16):
    """Return a head that has the same `biases` after every token."""
    w2 = torch.as_tensor(biases).to(device, dtype)[:, None]
    return make_head_with_identity_ids(w2.new_ones(1, 1), w2)


def sample_drafts(head, base_logits, num_draws, temperature=1.0, seed=0):
    """Sample `num_draws` drafts from `base_logits` [B, V], at consecutive positions."""
    positions = torch.arange(num_draws, device=base_logits.device)
    temperatures = torch.full((num_draws,), temperature, device=base_logits.device)
    rows = (
        base_logits.expand(num_draws, -1, -1),
        0 * positions,
        temperatures,
        0 * positions + seed,
        positions,
    )
    if base_logits.is_cuda:
        return torch.cat(
            [head.draft(*chunk) for chunk in zip(*(t.split(25000) for t in rows), strict=True)]
        )
    table = head.w1, head.w2, None, None, None
    chunks = zip(*(tensor.split(2000) for tensor in rows), strict=True)
    tokens = torch.cat([reference.markov_draft(*c[:2], *table, *c[2:])[0] for c in chunks])
    assert_same_bits(head.draft(*(tensor[:6] for tensor in rows)), tokens[:6])
    return tokens


def compute_chi_square_z(tokens, probabilities):
    """Return Pearson's statistic, in standard deviations above its mean."""
    expected = len(tokens) * probabilities.double()
    assert expected.min() > 5
    counts, degrees_of_freedom = torch.bincount(tokens, minlength=len(expected)), len(expected) - 1
    return (((counts - expected) ** 2 / expected).sum().item() - degrees_of_freedom) / (
        2 * degrees_of_freedom
    ) ** 0.5


@pytest.mark.parametrize("temperature", [0.7, 2.0])
def test_sampling_matches_softmax_unlike_truncated_sampler(device, temperature):
    base_logits, biases = (torch.randint(-6, 7, (2, 600)) / 8).to(device, torch.bfloat16)
    probabilities = ((base_logits + biases).float() / temperature).softmax(0)
    tokens = sample_drafts(make_head(device, biases), base_logits[None], 60000, temperature)[:, 0]
    assert abs(compute_chi_square_z(tokens, probabilities)) < 4

    candidates = torch.cat([base_logits.topk(256).indices, biases.topk(256).indices]).unique()
    truncated = candidates[probabilities[candidates].multinomial(60000, replacement=True)]
    assert compute_chi_square_z(truncated, probabilities) > 40


def test_sampling_is_independent_across_block_steps_and_seeds(device):
    head, base_logits = (
        make_head(device, [0] * 10),
        torch.zeros(2, 10, dtype=torch.bfloat16, device=device),
    )
    tokens, other = (
        sample_drafts(head, base_logits, 40000),
        sample_drafts(head, base_logits, 40000, seed=1),
    )
    for first, second in [
        (tokens[:, 0], tokens[:, 1]),
        (tokens[:-1, 1], tokens[1:, 0]),  # one position of the sequence, drafted by two steps
        (tokens[:-1, 0], tokens[1:, 0]),
        (tokens[:, 0], other[:, 0]),
        (tokens[1:, 0], other[:-1, 0]),
    ]:
        assert (
            abs(compute_chi_square_z(10 * first + second, torch.full((100,), 0.01, device=device)))
            < 4
        )


def test_sampling_never_selects_vocabulary_padding(device):
    """mirage 751 and SGLang 37472."""
    padded = torch.zeros(1, 16, dtype=torch.bfloat16, device=device)
    padded[:, :10], padded[:, 7] = -3, -1
    head = make_head(device, torch.zeros(16, dtype=torch.bfloat16, device=device)[:10])
    assert sample_drafts(head, padded[:, :10], 6, temperature=0.0).unique().tolist() == [7]
    assert sample_drafts(head, padded[:, :10], 2000).unique().tolist() == [*range(10)]


@pytest.mark.parametrize("temperature", [0.0, -1.0, 1e-6, 1e-38, 1.0])
def test_sampling_selects_argmax_at_tiny_temperature(device, temperature):
    """TensorRT-LLM 12588."""
    base_logits = torch.tensor([[10, 30, 29] + [-99] * 7], dtype=torch.bfloat16, device=device)
    tokens = sample_drafts(make_head(device, [0] * 10), base_logits, 20000, temperature)
    frequencies = (torch.bincount(tokens[:, 0], minlength=3) / 20000).tolist()
    assert frequencies == (
        pytest.approx([0, 0.731, 0.269], abs=0.012) if temperature == 1 else [0, 1, 0]
    )


@triton.jit
def _gumbel_kernel(random_bits, out, FAST: tl.constexpr):
    tl.store(
        out + tl.arange(0, 8),
        compute_gumbel_noise(tl.load(random_bits + tl.arange(0, 8)).to(tl.float32), FAST),
    )


@pytest.mark.parametrize("fast", [False, True])
def test_gumbel_noise_is_finite_and_accurate_for_extreme_bits(device, fast):
    """vLLM 51367."""
    random_bits = torch.tensor(
        [0, 1, 64, 2**27 - 64, 2**27, 2**31, 2**32 - 256, 2**32 - 1], device=device
    )
    noise = torch.empty(8, device=device)
    _gumbel_kernel[(1,)](random_bits, noise, fast)
    expected = -(-torch.log1p(-(random_bits.double() + 0.5) / 2**32)).log()
    assert (noise - expected)[:6].abs().max() < 1e-5
    assert noise.isfinite().all() and noise.max() <= MAX_GUMBEL_NOISE.value


@pytest.mark.gpu
def test_sampling_matches_probability_of_far_tail(device):
    """vLLM 51367."""
    base_logits = torch.full((1, 129280), -18, dtype=torch.bfloat16, device=device)
    base_logits[0, 0] = 0
    tokens = sample_drafts(make_head(device, torch.zeros(129280)), base_logits, 100_000)
    assert abs((tokens != 0).sum().item() - 197) <= 56


@pytest.mark.gpu
@pytest.mark.parametrize("is_seeded", [True, False])
def test_sampling_draws_new_noise_on_each_replay(device, is_seeded):
    """imp 2013 and FlashInfer 2432."""
    head, base_logits = (
        make_head(device, [0] * 4),
        torch.zeros(1, 1, 4, dtype=torch.bfloat16, device=device),
    )
    zero, position, counts = (torch.zeros(n, dtype=torch.int64, device=device) for n in (1, 1, 4))
    temperatures = torch.ones(1, device=device)

    def run_step():
        tokens = head.draft(base_logits, zero, temperatures, *(zero, position)[: 2 * is_seeded])
        counts.index_add_(0, tokens[0], zero + 1), position.add_(1)

    run_step()
    graph, _ = capture_graph([run_step])
    counts.zero_()
    for _ in range(4000):
        graph.replay()
    assert (counts - 1000).abs().max() <= 110


def test_vllm_verifier_keeps_target_distribution_with_same_seed(device):
    """vLLM 54282 and ds4 482: noise that the verifier shares gives 0.100, 0.435 and 0.465."""
    sampler = pytest.importorskip("vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils")
    from vllm.v1.worker.gpu.spec_decode.draft_logits import DraftLogitsCache

    if device.type != "cuda":
        pytest.skip("its verifier needs a GPU for this many draws")
    num_draws, frequencies = 50000, [0.1, 0.5, 0.4]
    with device:
        head, rows = make_head(device, [0] * 3, torch.float32), torch.arange(num_draws)
        cache = DraftLogitsCache(num_draws, 1, 3, dtype=torch.float32, fill=0.0, device=device)
        base_logits, temperatures = (
            torch.tensor([0.6, 0.35, 0.05]).log().repeat(num_draws, 1, 1),
            torch.ones(num_draws),
        )
        target, request_indices = (
            torch.tensor(frequencies).log().repeat(2 * num_draws, 1),
            rows.repeat_interleave(2).int(),
        )
        positions, ends = (
            torch.arange(2).repeat(num_draws),
            2 * torch.arange(num_draws + 1, dtype=torch.int32),
        )
    emitted = []
    for seeds in (rows + num_draws * i for i in range(4)):
        drafts = head.draft(base_logits, 0 * rows, temperatures, seeds, 0 * rows, cache.values)
        draft_tokens = torch.cat([0 * drafts, drafts], 1).flatten().int()
        verifier_arguments = (
            target,
            cache,
            draft_tokens,
            ends,
            positions,
            rows.int(),
            request_indices,
            positions.int(),
            temperatures,
            seeds,
        )
        emitted.append(sampler.rejection_sample(*verifier_arguments, 1)[0][:, 0].clone())
    assert (torch.cat(emitted).bincount() / (4 * num_draws)).tolist() == pytest.approx(
        frequencies, abs=0.005
    )
