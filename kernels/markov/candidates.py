"""Exact scores of candidate tokens, at one step of one request."""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, get_row_pointers, load_tile
from dspark.kernels.markov.common import (
    DraftInputs,
    GumbelParams,
    MarkovWeights,
    compute_score,
    pack_sort_key,
    perturb_score,
    transform_bias,
)

BLOCK_RANK = tl.constexpr(64)  # narrow chunks keep most of each reduction within a thread


class StepState(NamedTuple):
    request: tl.tensor
    step: tl.tensor
    table_row: tl.tensor  # also the row of w1
    bias_upper_bound: tl.tensor  # of the tokens that the table row omits
    gumbel: GumbelParams


@triton.jit
def load_logits(
    weights: MarkovWeights, inputs: DraftInputs, state: StepState, token: tl.tensor
) -> tl.tensor:
    """Load the base logits of `token`, and -inf where `token` is V or more."""
    pointers = get_pointer(inputs.logits, (state.request, state.step, token))
    return tl.load(pointers, token < weights.V, other=float("-inf"))


@triton.jit
def load_weight_chunks(weights: MarkovWeights, state: StepState, token: tl.tensor) -> tl.tuple:
    """Load alternating chunks of the previous token's row of `w1` and of `w2[token]`."""
    w2_rows = get_row_pointers(weights.w2, (token,), token < weights.V)
    chunks: tl.tuple = ()
    for start in tl.static_range(0, weights.RANK, BLOCK_RANK):
        offs_rank = start + tl.arange(0, BLOCK_RANK)
        embedding = tl.load(
            get_pointer(weights.w1, (state.table_row, offs_rank[None, :])),
            offs_rank[None, :] < weights.RANK,
            other=0.0,
        )
        chunks = chunks + (embedding, load_tile(w2_rows, offs_rank, weights.RANK))
    return chunks


@triton.jit
def compute_biases(weights: MarkovWeights, chunks: tl.tuple) -> tl.tensor:
    products = chunks[0].to(tl.float32) * chunks[1].to(tl.float32)
    for i in tl.static_range(2, len(chunks), 2):
        products = tl.fma(chunks[i].to(tl.float32), chunks[i + 1].to(tl.float32), products)
    return transform_bias(weights, tl.sum(products, 1))


@triton.jit
def compute_sort_keys(
    weights: MarkovWeights,
    inputs: DraftInputs,
    state: StepState,
    token: tl.tensor,
    logit: tl.tensor,
    bias: tl.tensor,
) -> tl.tensor:
    score = compute_score(weights, logit, bias)
    return pack_sort_key(perturb_score(inputs, state.gumbel, score, token), token)
