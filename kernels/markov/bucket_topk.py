"""One pass over the base logits, which keeps the top 4 tokens of each bucket by logit upper bound.

A bucket has 128 tokens: 32 segments of 4 consecutive ids, evenly strided over the vocabulary. Each
kept token is a packed candidate of 32 bits: the leading bits of its logit upper bound, then its
index in the bucket, then its slot in its group. A bucket's last candidate also bounds the tokens
of that bucket that were not kept.

Frequent tokens have consecutive ids, so a bucket's candidates go to four different groups.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.markov.common import (
    INFINITY_BITS,
    DraftInputs,
    GumbelParams,
    MarkovWeights,
    compute_logit_upper_bound,
    load_sampling_params,
    make_gumbel_params,
)
from dspark.kernels.markov.dense import FallbackQueue, clear_fallback_queue
from dspark.kernels.runtime.interpreter import clamp_min
from dspark.kernels.runtime.launch import TensorArg, make_aligned_arg, wait_for_previous_grid

NUM_SEGMENTS, SEGMENT_SIZE, TOP_K, NUM_GROUPS = map(tl.constexpr, (32, 4, 4, 32))
GROUP_STRIDE = tl.constexpr(NUM_GROUPS.value // TOP_K.value)  # between one bucket's candidates
NO_CANDIDATE = tl.constexpr(-(2**31))
BUCKETS_PER_PROGRAM = tl.constexpr(16)  # a program is a single warp


class BucketTopK(NamedTuple):
    candidates: TensorArg  # [G, B, NUM_GROUPS, NUM_SLOTS]
    NUM_BUCKETS: tl.constexpr
    NUM_SLOTS: tl.constexpr
    SLOT_BITS: tl.constexpr
    TAG_MASK: tl.constexpr  # covers a candidate's index and slot, which are stored inverted


def allocate_bucket_topk(logits: torch.Tensor) -> BucketTopK:
    bucket_size = NUM_SEGMENTS.value * SEGMENT_SIZE.value
    buckets_per_group = triton.cdiv(logits.shape[2], NUM_GROUPS.value * bucket_size)
    num_slots = TOP_K.value * buckets_per_group
    shape = (*logits.shape[:2], NUM_GROUPS.value, num_slots)
    slot_bits = (num_slots - 1).bit_length()
    return BucketTopK(
        make_aligned_arg(logits.new_empty(shape, dtype=torch.int32)),
        NUM_GROUPS.value * buckets_per_group,
        num_slots,
        slot_bits,
        (bucket_size << slot_bits) - 1,
    )


@triton.jit
def get_bucket_token(
    topk: BucketTopK, bucket: tl.tensor, segment: tl.tensor, offset: tl.tensor
) -> tl.tensor:
    return (segment * topk.NUM_BUCKETS + bucket) * SEGMENT_SIZE + offset


@triton.jit
def decode_token(topk: BucketTopK, candidate: tl.tensor, group: tl.tensor) -> tl.tensor:
    tag = (~candidate & topk.TAG_MASK).to(tl.uint32)
    index, slot = tag >> topk.SLOT_BITS, tag & ((1 << topk.SLOT_BITS) - 1)
    bucket = (
        slot // TOP_K * NUM_GROUPS
        + (group.to(tl.uint32) - slot % TOP_K * GROUP_STRIDE) % NUM_GROUPS
    )
    return get_bucket_token(topk, bucket, index // SEGMENT_SIZE, index % SEGMENT_SIZE).to(tl.int32)


@triton.jit
def is_last_in_bucket(candidate: tl.tensor) -> tl.tensor:
    return candidate & (TOP_K - 1) == 0


@triton.jit
def _flip_negative_bits(bits: tl.tensor) -> tl.tensor:
    """Convert a float's `bits` to an integer of the same order, or back."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def decode_logit_upper_bound(topk: BucketTopK, candidate: tl.tensor) -> tl.tensor:
    """Return a logit upper bound for every token that `candidate` represents."""
    bits = tl.minimum(candidate | topk.TAG_MASK, INFINITY_BITS)
    return _flip_negative_bits(bits).to(tl.float32, bitcast=True)


@triton.jit
def load_logit_upper_bounds(
    inputs: DraftInputs,
    gumbel: GumbelParams,
    request: tl.tensor,
    step: tl.tensor,
    token: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    logit = tl.load(get_pointer(inputs.logits, (request, step, token)), mask, other=float("-inf"))
    return clamp_min(compute_logit_upper_bound(inputs, gumbel, logit, token), float("-inf"))


@triton.jit
def markov_shortlist_kernel(
    weights: MarkovWeights,
    inputs: DraftInputs,
    topk: BucketTopK,
    fallback: FallbackQueue,
    USE_PDL: tl.constexpr,
) -> None:
    NUM_SPLITS: tl.constexpr = topk.NUM_BUCKETS // BUCKETS_PER_PROGRAM
    row = tl.program_id(0) // NUM_SPLITS
    first_bucket = tl.program_id(0) % NUM_SPLITS * BUCKETS_PER_PROGRAM
    request, step = row // inputs.B, row % inputs.B
    segment = tl.arange(0, NUM_SEGMENTS)[:, None]
    column = tl.arange(0, BUCKETS_PER_PROGRAM * SEGMENT_SIZE)[None, :]
    token = get_bucket_token(topk, first_bucket, segment, column)
    wait_for_previous_grid(USE_PDL)
    gumbel = make_gumbel_params(inputs, load_sampling_params(inputs, request), step)
    bounds = load_logit_upper_bounds(inputs, gumbel, request, step, token, token < weights.V)
    packed = _flip_negative_bits(bounds.to(tl.int32, bitcast=True)) | topk.TAG_MASK
    packed ^= (segment * SEGMENT_SIZE + column % SEGMENT_SIZE) << topk.SLOT_BITS
    packed = tl.reshape(packed, (NUM_SEGMENTS, BUCKETS_PER_PROGRAM, SEGMENT_SIZE))

    # Scattered stores bound this kernel, so a row of this tile has both candidates of each group.
    local_bucket = tl.arange(0, BUCKETS_PER_PROGRAM)[None, :]
    rank = (tl.arange(0, TOP_K)[:, None] + TOP_K - local_bucket // GROUP_STRIDE) % TOP_K
    candidate = tl.max(tl.max(packed, 2), 0)
    candidates = tl.broadcast_to(candidate[None, :], (TOP_K, BUCKETS_PER_PROGRAM))
    for next_rank in tl.static_range(1, TOP_K):
        # The differences of all smaller values wrap around, and the next one's is the largest.
        differences = (packed - candidate[None, :, None]).to(tl.uint32, bitcast=True)
        candidate += tl.max(tl.max(differences, 2), 0).to(tl.int32, bitcast=True)
        candidates = tl.where(rank == next_rank, candidate[None, :], candidates)
    bucket = (first_bucket + local_bucket).to(tl.uint32)
    group = (bucket + rank * GROUP_STRIDE) % NUM_GROUPS
    slot = bucket // NUM_GROUPS * TOP_K + rank
    pointers = get_pointer(topk.candidates, (request, step, tl.ravel(group), tl.ravel(slot)))
    tl.store(pointers, tl.ravel(candidates ^ slot.to(tl.int32)))
    if tl.program_id(0) == 0:
        clear_fallback_queue(fallback)
