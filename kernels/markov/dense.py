"""The dense fallback, for the requests whose pruning exceeded its budget. Usually there are none.

All programs work on one step, and the next step can start only when they have finished. They claim
work ids in order from an atomic counter, so a program waits only for programs that are running.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, next_power_of_2
from dspark.kernels.markov.common import (
    MIN_SORT_KEY,
    DraftInputs,
    MarkovWeights,
    compute_score,
    get_table_row,
    load_sampling_params,
    load_weight_rows,
    make_gumbel_params,
    map_to_target_id,
    pack_sort_key,
    perturb_score,
    transform_bias,
    unpack_token,
)
from dspark.kernels.markov.counters import DraftCounters, update_counters
from dspark.kernels.runtime.interpreter import as_loop_bound, dot
from dspark.kernels.runtime.launch import TensorArg, wait_for_previous_grid

# Indices into `FallbackQueue.counters`.
NUM_REQUESTS, MAX_REMAINING_STEPS, NEXT_WORK_ID, NUM_FINISHED = map(tl.constexpr, range(4))


class FallbackQueue(NamedTuple):
    counters: TensorArg
    requests: TensorArg
    best_keys: TensorArg  # [G, B]: the largest sort key so far


@triton.jit
def clear_fallback_queue(fallback: FallbackQueue) -> None:
    tl.store(fallback.counters.pointer + tl.arange(0, 4), 0)


@triton.jit
def finalize_token(
    fallback: FallbackQueue, request: tl.tensor, step: tl.tensor, token: tl.tensor
) -> None:
    """Store `token` with a sort key that no score can exceed."""
    tl.store(
        get_pointer(fallback.best_keys, (request, step)),
        pack_sort_key(0.0 * token, token) + (0x7FFFFFFF << 32),
    )


@triton.jit
def enqueue_request(
    fallback: FallbackQueue,
    work: TensorArg,
    request: tl.tensor,
    first_step: tl.tensor,
    B: tl.constexpr,
) -> None:
    step = first_step + tl.arange(0, next_power_of_2(B))
    tl.store(get_pointer(fallback.best_keys, (request, step)), MIN_SORT_KEY, step < B)
    tl.store(get_pointer(work, (request, step)), -1, step < B)
    counters = fallback.counters.pointer
    index = tl.atomic_add(counters + NUM_REQUESTS, 1, sem="relaxed")
    tl.store(get_pointer(fallback.requests, (index,)), request)
    tl.atomic_max(counters + MAX_REMAINING_STEPS, B - first_step, sem="relaxed")


@triton.jit
def _load_best_target_id(
    weights: MarkovWeights, fallback: FallbackQueue, request: tl.tensor, step: tl.tensor
) -> tl.tensor:
    key = tl.load(get_pointer(fallback.best_keys, (request, step)), volatile=True)
    return map_to_target_id(weights, unpack_token(key))


@triton.jit
def _update_best_keys(
    weights: MarkovWeights,
    inputs: DraftInputs,
    fallback: FallbackQueue,
    request: tl.tensor,
    request_mask: tl.tensor,
    step: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Raise the keys of a tile of requests to the best of every `num_splits`-th tile of tokens."""
    previous = tl.load(get_pointer(inputs.anchors, (request,))).to(tl.int64)
    if step > 0:
        previous = _load_best_target_id(weights, fallback, request, step - 1)
    table_row = get_table_row(weights, previous)
    embeddings = load_weight_rows(weights, weights.w1, table_row, request_mask)
    gumbel = make_gumbel_params(inputs, load_sampling_params(inputs, request[None, :]), step)
    best_scores = tl.full((BLOCK_V, request.shape[0]), float("-inf"), tl.float32)
    best_tokens = tl.zeros((BLOCK_V, request.shape[0]), tl.int32)
    NUM_TILES: tl.constexpr = (weights.V + BLOCK_V - 1) // BLOCK_V
    for tile in tl.range(
        as_loop_bound(split), NUM_TILES, as_loop_bound(num_splits), num_stages=NUM_STAGES
    ):
        token = tile * BLOCK_V + tl.arange(0, BLOCK_V)
        w2_tile = load_weight_rows(weights, weights.w2, token, token < weights.V)
        if w2_tile.dtype == tl.float32:  # with the operands swapped, Triton 3.9 spills the tile
            bias = tl.trans(dot(embeddings, tl.trans(w2_tile)))
        else:
            bias = dot(w2_tile, tl.trans(embeddings))
        bias = transform_bias(weights, bias)
        mask = (token < weights.V)[:, None] & request_mask[None, :]
        logit = tl.load(
            get_pointer(inputs.logits, (request[None, :], step, token[:, None])), mask, other=0.0
        )
        score = perturb_score(inputs, gumbel, compute_score(weights, logit, bias), token[:, None])
        is_better = (token < weights.V)[:, None] & (score > best_scores)
        best_scores = tl.where(is_better, score, best_scores)
        best_tokens = tl.where(is_better, token[:, None], best_tokens)
    keys = tl.max(pack_sort_key(best_scores, best_tokens), 0)
    pointers = get_pointer(fallback.best_keys, (request, step))
    tl.atomic_max(pointers, keys, request_mask, sem="relaxed")


@triton.jit
def markov_dense_kernel(
    weights: MarkovWeights,
    inputs: DraftInputs,
    fallback: FallbackQueue,
    tokens: TensorArg,
    draft_counters: DraftCounters | None,
    BLOCK_M: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    wait_for_previous_grid(USE_PDL)
    counters = fallback.counters.pointer
    num_requests = tl.load(counters + NUM_REQUESTS)
    if draft_counters is not None:
        if tl.program_id(0) == 0:
            update_counters(draft_counters, num_requests, inputs.B)
    if num_requests > 0:
        num_steps = tl.load(counters + MAX_REMAINING_STEPS)
        num_tiles = tl.cdiv(num_requests, BLOCK_M)
        num_splits = tl.maximum(tl.num_programs(0) // num_tiles, 1)
        ids_per_step = num_tiles * num_splits  # one more work id for each tile writes its tokens
        work_id = tl.atomic_add(counters + NEXT_WORK_ID, 1, sem="relaxed")
        while work_id < num_steps * ids_per_step + num_tiles:
            phase = work_id // ids_per_step
            index = work_id % num_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
            mask = index < num_requests
            request = tl.load(get_pointer(fallback.requests, (index,)), mask, other=0)
            num_finished = tl.atomic_add(counters + NUM_FINISHED, 0, sem="acquire")
            while num_finished < phase * ids_per_step:
                num_finished = tl.atomic_add(counters + NUM_FINISHED, 0, sem="acquire")
            if phase < num_steps:
                step, split = inputs.B - num_steps + phase, work_id % ids_per_step // num_tiles
                _update_best_keys(
                    weights, inputs, fallback, request, mask, step, split, num_splits,
                    BLOCK_V, NUM_STAGES,
                )  # fmt: skip
                tl.debug_barrier()
                tl.atomic_add(counters + NUM_FINISHED, 1, sem="release")
            else:
                for i in range(inputs.B):
                    target_id = _load_best_target_id(weights, fallback, request, i + 0 * phase)
                    tl.store(get_pointer(tokens, (request, i + 0 * phase)), target_id, mask)
            work_id = tl.atomic_add(counters + NEXT_WORK_ID, 1, sem="relaxed")
