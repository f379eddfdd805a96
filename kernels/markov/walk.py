"""Sequential decode: a program selects one request's B tokens, each from a few candidates.

The candidates are the tokens that the table lists for the previous token, and the top candidate of
each group. No other token's bias exceeds the last bias of the table row. So the best candidate is
the argmax, unless the score upper bound of a remaining candidate reaches it. Then the next round
scores each group's next candidate, and after NUM_ROUNDS the slow path scores all that remain. A
request that exceeds its budget goes to the dense fallback.
"""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, is_in_range, next_power_of_2
from dspark.kernels.markov.bucket_topk import (
    NO_CANDIDATE,
    NUM_GROUPS,
    BucketTopK,
    decode_logit_upper_bound,
    decode_token,
    is_last_in_bucket,
)
from dspark.kernels.markov.candidate_scan import scan_candidates
from dspark.kernels.markov.candidates import (
    StepState,
    compute_biases,
    compute_sort_keys,
    load_logits,
    load_weight_chunks,
)
from dspark.kernels.markov.common import (
    MIN_SORT_KEY,
    DraftInputs,
    MarkovWeights,
    TopBiasTable,
    compute_score_upper_bound,
    get_table_row,
    load_bias_upper_bound,
    load_sampling_params,
    make_gumbel_params,
    map_to_target_id,
    pack_sort_key,
    unpack_token,
)
from dspark.kernels.markov.dense import FallbackQueue, enqueue_request, finalize_token
from dspark.kernels.runtime.launch import TensorArg, wait_for_previous_grid

BLOCK_SLOTS = tl.constexpr(32)  # a tile of candidates then has the thread layout of a tile of w2


@triton.jit
def _load_candidates(topk: BucketTopK, request: tl.tensor, step: tl.tensor) -> tl.tuple:
    group = tl.arange(0, NUM_GROUPS)[:, None]
    tiles: tl.tuple = ()
    for start in tl.static_range(0, topk.NUM_SLOTS, BLOCK_SLOTS):
        slot = start + tl.arange(0, BLOCK_SLOTS)[None, :]
        pointers = get_pointer(topk.candidates, (request, step, group, slot))
        tiles = tiles + (tl.load(pointers, slot < topk.NUM_SLOTS, other=NO_CANDIDATE),)
    return tiles


@triton.jit
def _pop_top_candidates(tiles: tl.tuple) -> tl.tuple:
    """Return each group's top candidate, the tiles that remain once it is scored, and their top.

    The last candidate of a bucket remains, since it also bounds the rest of that bucket.
    """
    maximum = tiles[0]
    for i in tl.static_range(1, len(tiles)):
        maximum = tl.maximum(maximum, tiles[i])
    top1 = tl.max(maximum, 1)
    removed = tl.where(is_last_in_bucket(top1), NO_CANDIDATE, top1)[:, None]
    maximum = tl.full(maximum.shape, NO_CANDIDATE, tl.int32)
    remaining: tl.tuple = ()
    for i in tl.static_range(len(tiles)):
        remaining = remaining + (tl.where(tiles[i] == removed, NO_CANDIDATE, tiles[i]),)
        maximum = tl.maximum(maximum, remaining[i])
    return top1, remaining, tl.max(maximum, 1)


@triton.jit
def markov_walk_kernel(
    weights: MarkovWeights,
    inputs: DraftInputs,
    table: TopBiasTable,
    topk: BucketTopK,
    fallback: FallbackQueue,
    queue: TensorArg,
    tokens: TensorArg,
    work: TensorArg,
    budget: tl.tensor,
    BLOCK_CANDIDATES: tl.constexpr,
    NUM_ROUNDS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    B: tl.constexpr = inputs.B
    PER_GROUP: tl.constexpr = next_power_of_2((table.M + NUM_GROUPS - 1) // NUM_GROUPS)
    request, group = tl.program_id(0), tl.arange(0, NUM_GROUPS)
    offs_m = group[:, None] * PER_GROUP + tl.arange(0, PER_GROUP)[None, :]
    wait_for_previous_grid(USE_PDL)
    row = get_table_row(weights, tl.load(get_pointer(inputs.anchors, (request,))))
    top_tokens = tl.load(get_pointer(table.tokens, (row, offs_m)), offs_m < table.M, other=-1)
    step, budget, sampling = request * 0, budget.to(tl.int32), load_sampling_params(inputs, request)
    candidates = _load_candidates(topk, request, step)
    next_candidates = _load_candidates(topk, request, tl.minimum(step + 1, B - 1))
    keys, num_rounds = tl.full((NUM_GROUPS,), MIN_SORT_KEY, tl.int64), step * 0
    while (step < B) & (budget >= 0):
        top1, candidates, top2 = _pop_top_candidates(candidates)
        token = decode_token(topk, top1, group)
        bias_bound = load_bias_upper_bound(table, row)
        gumbel = make_gumbel_params(inputs, sampling, step)
        state = StepState(request, step, row, bias_bound, gumbel)
        chunks = load_weight_chunks(weights, state, token)
        logit = load_logits(weights, inputs, state, token)
        top_biases = tl.load(get_pointer(table.biases, (row, offs_m)), offs_m < table.M, other=0.0)
        tl.debug_barrier()  # or ptxas issues the next load, or those above, one round trip late
        top_tokens = tl.where(is_in_range(top_tokens, weights.V), top_tokens, weights.V)
        top_logits = load_logits(weights, inputs, state, top_tokens)

        biases = compute_biases(weights, chunks)
        keys = tl.maximum(keys, compute_sort_keys(weights, inputs, state, token, logit, biases))
        # The table check covers only the biases above the bound, so the others count as omitted.
        top_biases = top_biases.to(tl.float32)
        top_biases = tl.where(top_biases > bias_bound, top_biases, float("-inf"))
        table_keys = compute_sort_keys(weights, inputs, state, top_tokens, top_logits, top_biases)
        score_bound = compute_score_upper_bound(
            weights, inputs, gumbel, decode_logit_upper_bound(topk, top2), bias_bound
        )
        # A bound's key is odd and just below token 0's, as any unscored token may round to a tie.
        bound_keys = pack_sort_key(score_bound, 0 * group) - 1
        best_key = tl.max(tl.maximum(table_keys, tl.maximum(keys, bound_keys)[:, None]))
        num_rounds, previous_budget = num_rounds + 1, budget
        if (best_key & 1 == 1) & (num_rounds == NUM_ROUNDS):
            best_key = tl.max(tl.maximum(table_keys, keys[:, None]))
            best_key, budget = scan_candidates(
                weights, inputs, topk, state, queue, best_key, budget, BLOCK_CANDIDATES
            )
        if (best_key & 1 == 0) & (budget >= 0):
            target_id = map_to_target_id(weights, unpack_token(best_key))
            row = get_table_row(weights, target_id)
            top_tokens = tl.load(
                get_pointer(table.tokens, (row, offs_m)), offs_m < table.M, other=-1
            )
            candidates = next_candidates
            next_candidates = _load_candidates(topk, request, tl.minimum(step + 2, B - 1))
            tl.store(get_pointer(tokens, (request, step)), target_id)
            tl.store(
                get_pointer(work, (request, step)),
                num_rounds * NUM_GROUPS + previous_budget - budget,
            )
            finalize_token(fallback, request, step, unpack_token(best_key))
            keys = tl.full((NUM_GROUPS,), MIN_SORT_KEY, tl.int64)
            num_rounds, step = step * 0, step + 1
    if step < B:
        enqueue_request(fallback, work, request, step, B)
