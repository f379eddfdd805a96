"""The reference of the `work` that `markov_draft`'s kernels return, from the dense scores.

It follows the kernels' schedule: rounds over each group's top candidate, a scan of the remaining
candidates, a scan of whole buckets, and the dense fallback once a request's budget is spent.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from dspark.reference import markov

NUM_GROUPS, NUM_SEGMENTS, SEGMENT_SIZE, TOP_K = 32, 32, 4, 4
BUCKET_SIZE = NUM_SEGMENTS * SEGMENT_SIZE
BUDGET_PER_POSITION, QUEUE_CAPACITY, BUCKET_SCAN_COST = 1200, 3072, 4
MAX_GUMBEL_NOISE = 23.0


@torch.no_grad()
def count_work(
    logits: Tensor,
    anchors: Tensor,
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    table_width: int,
    temperature: Tensor | None,
    seeds: Tensor | None,
    fp32_sum: bool,
    bias_lut: Tensor | None,
) -> Tensor:
    """Return the int32 work [G, B] for the drafted `tokens`. `seeds` are also the positions."""
    num_requests, block_size, vocab_size = logits.shape
    work = torch.full((num_requests, block_size), math.inf, dtype=torch.float64)
    temperatures = torch.zeros(num_requests) if temperature is None else temperature
    num_rounds = 2 if temperature is None else 3
    for step, previous in enumerate(markov.get_previous_tokens(anchors, tokens).unbind(1)):
        biases = markov.compute_biases(previous, w1, w2, bias_lut)
        scores = markov.add_biases(logits[:, step], biases, fp32_sum)
        biases, logit_bounds = markov.replace_nan(biases.float()), logits[:, step].float()
        if temperature is not None and seeds is not None:
            bits = markov.generate_random_bits(seeds, seeds, step, vocab_size)
            scores = markov.perturb_scores(scores, temperature, markov.compute_gumbel_noise(bits))
            # A linear interpolation of log2 between powers of two bounds the noise from above.
            log2_bits = bits.float().view(torch.int32).double() / 2**23
            noise_bounds = (159.002 - log2_bits) * math.log(2)
            logit_bounds = markov.perturb_scores(logit_bounds, temperature, noise_bounds).float()
        scores, logit_bounds = markov.replace_nan(scores), markov.replace_nan(logit_bounds)
        for request, bias_bound in enumerate(biases.topk(table_width).values[:, -1]):
            settings = bias_bound, float(temperatures[request]), logits.dtype, fp32_sum
            work[request, step] = _count_scanned_tokens(
                scores[request], biases[request] > bias_bound, logit_bounds[request],
                partial(_bound_scores, *settings), num_rounds,
            )  # fmt: skip
    spent = (work - num_rounds * NUM_GROUPS).clamp(min=0).cumsum(1)
    return work.where(spent <= BUDGET_PER_POSITION * block_size, -1).int()


def _count_scanned_tokens(
    scores: Tensor,
    is_in_table: Tensor,
    logit_bounds: Tensor,
    bound_scores: Callable[[Tensor], Tensor],
    num_rounds: int,
) -> float:
    """Return the work of one position, or inf if it overflows the queue. Tensors are [V]."""
    padding = 0, -len(scores) % (NUM_GROUPS * BUCKET_SIZE)
    is_scored = torch.nn.functional.pad(is_in_table, padding)
    scores, logit_bounds = (
        torch.nn.functional.pad(x, padding, value=-math.inf) for x in (scores, logit_bounds)
    )
    buckets = torch.arange(len(scores)).view(NUM_SEGMENTS, -1, SEGMENT_SIZE).transpose(0, 1)
    buckets = buckets.flatten(1)
    candidates, bounds, groups = _select_candidates(buckets, logit_bounds)

    def can_exceed_best(upper_bounds: Tensor) -> Tensor:
        best, token = scores.where(is_scored, -math.inf).max(0)
        score_bounds = markov.replace_nan(bound_scores(upper_bounds))
        return score_bounds >= best if token else score_bounds > best  # token 0 wins any tie

    # A bucket's last candidate also bounds the rest of that bucket, so it stays on top.
    rows, top = torch.arange(NUM_GROUPS), torch.zeros(NUM_GROUPS, dtype=torch.int64)
    for round_index in range(num_rounds):
        is_scored[candidates.flatten()[groups[rows, top]]] = True
        top += groups[rows, top] % TOP_K != TOP_K - 1
        if not can_exceed_best(bounds.flatten()[groups[rows, top]]).any():
            return (round_index + 1) * NUM_GROUPS
    queued = candidates[can_exceed_best(bounds)]
    is_scored[queued] = True
    scanned = buckets[can_exceed_best(bounds[:, -1])]
    num_found = int(can_exceed_best(logit_bounds[scanned]).sum())
    if max(len(queued), len(scanned) + num_found) > QUEUE_CAPACITY:
        return math.inf
    return num_rounds * NUM_GROUPS + len(queued) + BUCKET_SCAN_COST * len(scanned) + num_found


def _select_candidates(buckets: Tensor, logit_bounds: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the top tokens [buckets, TOP_K] of `buckets`, their logit bounds, and the groups.

    A group is a row of flat indices into the first two, in descending order. As in the kernels, a
    candidate's index and slot replace the low bits of its bound, which rounds that bound up.
    """
    bucket, rank = torch.arange(len(buckets))[:, None], torch.arange(TOP_K)
    slots = bucket // NUM_GROUPS * TOP_K + rank
    slot_bits = int(slots.max()).bit_length()
    tag_mask = (BUCKET_SIZE << slot_bits) - 1
    keys = _flip_negative_bits(logit_bounds[buckets].view(torch.int32)) | tag_mask
    keys, indices = (keys ^ (torch.arange(BUCKET_SIZE).int() << slot_bits)).topk(TOP_K)
    bounds = _flip_negative_bits((keys | tag_mask).clamp(max=0x7F800000)).view(torch.float32)
    group = (bucket + rank * (NUM_GROUPS // TOP_K)) % NUM_GROUPS
    groups = ((group << 32) - (keys ^ slots)).flatten().argsort().view(NUM_GROUPS, -1)
    return buckets.gather(1, indices), bounds, groups


def _flip_negative_bits(bits: Tensor) -> Tensor:
    return bits.where(bits >= 0, bits ^ 0x7FFFFFFF)


def _bound_scores(
    bias_bound: Tensor, temperature: float, dtype: torch.dtype, fp32_sum: bool, logit_bounds: Tensor
) -> Tensor:
    """Return the largest perturbed score of a token within `logit_bounds` and `bias_bound`."""
    if not temperature > 0:
        if dtype == torch.bfloat16:
            logit_bounds = (logit_bounds.view(torch.int32) & -(2**16)).view(torch.float32)
        return markov.add_biases(logit_bounds.to(dtype), bias_bound, fp32_sum)
    score_scale, noise_scale = 1 / max(temperature, 1), min(temperature, 1)
    bias = bias_bound * score_scale
    magnitude = logit_bounds.abs() + (bias.abs() + MAX_GUMBEL_NOISE * noise_scale)
    rounding_error = 2**-20 + (0 if fp32_sum else torch.finfo(dtype).eps / 2)
    bounds = logit_bounds + bias + magnitude * rounding_error
    may_overflow = (bounds > 65000 * score_scale) & (dtype == torch.float16)
    return bounds.masked_fill(may_overflow, math.inf)
