"""The slow path of a step: queue every token that could still be selected, and score them all."""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.markov.bucket_topk import (
    NO_CANDIDATE,
    NUM_GROUPS,
    NUM_SEGMENTS,
    SEGMENT_SIZE,
    BucketTopK,
    decode_logit_upper_bound,
    decode_token,
    get_bucket_token,
    is_last_in_bucket,
    load_logit_upper_bounds,
)
from dspark.kernels.markov.candidates import (
    StepState,
    compute_biases,
    compute_sort_keys,
    load_logits,
    load_weight_chunks,
)
from dspark.kernels.markov.common import (
    MIN_SORT_KEY,
    TOKEN_ZERO_BITS,
    DraftInputs,
    MarkovWeights,
    compute_score_upper_bound,
    to_ordered_int,
)
from dspark.kernels.runtime.interpreter import as_loop_bound
from dspark.kernels.runtime.launch import TensorArg

QUEUE_CAPACITY = tl.constexpr(3072)  # scoring this many tokens takes as long as a pass over w2
BLOCK_SLOTS, BLOCK_BUCKETS = tl.constexpr(128), tl.constexpr(16)
BUCKET_SCAN_COST = tl.constexpr(4)  # tokens that could be scored while one bucket is scanned


@triton.jit
def _can_exceed_best(
    weights: MarkovWeights,
    inputs: DraftInputs,
    state: StepState,
    logit_upper_bound: tl.tensor,
    best_key: tl.tensor,
) -> tl.tensor:
    """Return whether token 0 would exceed `best_key` if it scored the upper bound."""
    bound = compute_score_upper_bound(
        weights, inputs, state.gumbel, logit_upper_bound, state.bias_upper_bound
    )
    return to_ordered_int(bound) > ((best_key - TOKEN_ZERO_BITS) >> 32).to(tl.int32)


@triton.jit
def _append_tokens(
    queue: TensorArg, state: StepState, length: tl.tensor, token: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Queue `token` where `mask`, and return the new length. Drop those past QUEUE_CAPACITY."""
    flags = mask.to(tl.int32)
    counts = tl.sum(flags, 1)
    index = (length + tl.cumsum(counts) - counts)[:, None] + tl.cumsum(flags, 1) - 1
    tl.store(get_pointer(queue, (state.request, index)), token, mask & (index < QUEUE_CAPACITY))
    return length + tl.sum(counts)


@triton.jit
def _score_queued_tokens(
    weights: MarkovWeights,
    inputs: DraftInputs,
    state: StepState,
    queue: TensorArg,
    start: tl.tensor,
    end: tl.tensor,
    BLOCK_CANDIDATES: tl.constexpr,
) -> tl.tensor:
    """Return the largest sort key among the tokens `queue[start:end]`."""
    keys = tl.full((BLOCK_CANDIDATES,), MIN_SORT_KEY, tl.int64)
    offsets = tl.arange(0, BLOCK_CANDIDATES)
    next_token = tl.load(
        get_pointer(queue, (state.request, start + offsets)), start + offsets < end, other=weights.V
    )
    for next_start in tl.range(
        as_loop_bound(start + BLOCK_CANDIDATES),
        as_loop_bound(end + BLOCK_CANDIDATES),
        BLOCK_CANDIDATES,
        num_stages=1,
    ):
        token, index = next_token, next_start + offsets
        next_token = tl.load(
            get_pointer(queue, (state.request, index)), index < end, other=weights.V
        )
        logit = load_logits(weights, inputs, state, token)
        biases = compute_biases(weights, load_weight_chunks(weights, state, token))
        keys = tl.maximum(keys, compute_sort_keys(weights, inputs, state, token, logit, biases))
    return tl.max(keys)


@triton.jit
def _scan_buckets(
    weights: MarkovWeights,
    inputs: DraftInputs,
    topk: BucketTopK,
    state: StepState,
    queue: TensorArg,
    num_buckets: tl.tensor,
    best_key: tl.tensor,
) -> tl.tensor:
    """Append the tokens that can exceed `best_key` from the buckets of `queue[:num_buckets]`."""
    length, row = num_buckets, tl.arange(0, BLOCK_BUCKETS * NUM_SEGMENTS)[:, None]
    for start in tl.range(0, as_loop_bound(num_buckets), BLOCK_BUCKETS, num_stages=1):
        index = start + row // NUM_SEGMENTS
        mask = index < num_buckets
        member = tl.load(get_pointer(queue, (state.request, index)), mask, other=0)
        bucket = member // SEGMENT_SIZE % topk.NUM_BUCKETS
        token = get_bucket_token(
            topk, bucket, row % NUM_SEGMENTS, tl.arange(0, SEGMENT_SIZE)[None, :]
        )
        bounds = load_logit_upper_bounds(
            inputs, state.gumbel, state.request, state.step, token, mask & (token < weights.V)
        )
        keep_mask = _can_exceed_best(weights, inputs, state, bounds, best_key)
        length = _append_tokens(queue, state, length, token, keep_mask)
    return length


@triton.jit
def _queue_candidates(
    weights: MarkovWeights,
    inputs: DraftInputs,
    topk: BucketTopK,
    state: StepState,
    queue: TensorArg,
    best_key: tl.tensor,
    only_last_in_bucket: tl.tensor,
) -> tl.tuple:
    """Queue the tokens of the candidates in `topk` that can exceed `best_key`.

    Return their count, and the largest candidate that is the last of its bucket.
    """
    group, length = tl.arange(0, NUM_GROUPS)[:, None], 0 * state.step
    max_last = tl.full((NUM_GROUPS,), NO_CANDIDATE, tl.int32)
    for start in tl.range(0, topk.NUM_SLOTS, BLOCK_SLOTS, num_stages=1):
        slot = start + tl.arange(0, BLOCK_SLOTS)[None, :]
        pointers = get_pointer(topk.candidates, (state.request, state.step, group, slot))
        candidates = tl.load(pointers, slot < topk.NUM_SLOTS, other=NO_CANDIDATE)
        bounds = decode_logit_upper_bound(topk, candidates)
        mask = _can_exceed_best(weights, inputs, state, bounds, best_key)
        mask = tl.where(only_last_in_bucket, mask & is_last_in_bucket(candidates), mask)
        length = _append_tokens(queue, state, length, decode_token(topk, candidates, group), mask)
        last = tl.where(is_last_in_bucket(candidates), candidates, NO_CANDIDATE)
        max_last = tl.maximum(max_last, tl.max(last, 1))
    return length, tl.max(max_last)


@triton.jit
def scan_candidates(
    weights: MarkovWeights,
    inputs: DraftInputs,
    topk: BucketTopK,
    state: StepState,
    queue: TensorArg,
    best_key: tl.tensor,
    budget: tl.tensor,
    BLOCK_CANDIDATES: tl.constexpr,
) -> tl.tuple:
    """Return the step's largest sort key and the remaining `budget`, negative if it ran out.

    The candidates in `topk` are scored first, which raises `best_key` for the scan of buckets.
    """
    is_bucket_pass, has_work = budget < 0, budget >= 0
    while has_work:
        start = 0 * budget
        end, max_last = _queue_candidates(
            weights, inputs, topk, state, queue, best_key, is_bucket_pass
        )
        tl.debug_barrier()
        if is_bucket_pass:
            budget -= end * BUCKET_SCAN_COST
            start = tl.where(budget >= 0, end, 0)
            end = _scan_buckets(weights, inputs, topk, state, queue, start, best_key)
            tl.debug_barrier()
        budget = tl.where(end > QUEUE_CAPACITY, -1, budget - (end - start))
        if budget >= 0:
            key = _score_queued_tokens(weights, inputs, state, queue, start, end, BLOCK_CANDIDATES)
            best_key = tl.maximum(best_key, key)
        has_work = (
            ~is_bucket_pass
            & (budget >= 0)
            & _can_exceed_best(
                weights, inputs, state, decode_logit_upper_bound(topk, max_last), best_key
            )
        )
        is_bucket_pass = has_work
    return best_key, budget
