"""The scores of all B steps in one pass over `w2`, once the tokens are known."""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.addressing import (
    get_pointer,
    get_row_pointers,
    get_tile_pointers,
    is_in_range,
    load_tile,
)
from dspark.kernels.markov.common import (
    MarkovWeights,
    TopBiasTable,
    compute_score,
    get_table_row,
    load_bias_upper_bound,
    load_weight_rows,
    transform_bias,
)
from dspark.kernels.markov.row_checksum import (
    add_bias_terms,
    finalize_bias_sums,
    init_bias_sums,
    sum_table_terms,
)
from dspark.kernels.runtime.interpreter import as_loop_bound, clamp_min, dot, round_to
from dspark.kernels.runtime.launch import TensorArg, wait_for_previous_grid


class ScoreTensors(NamedTuple):
    logits: TensorArg
    anchors: TensorArg
    tokens: TensorArg
    logits_out: TensorArg
    rows: TensorArg | None
    num_output_rows: tl.tensor
    num_positions: tl.tensor  # G * B
    B: tl.constexpr


@triton.jit
def load_table_row(
    weights: MarkovWeights,
    tensors: ScoreTensors,
    request: tl.tensor,
    step: tl.tensor,
    mask: tl.tensor,
) -> tl.tensor:
    anchor = tl.load(get_pointer(tensors.anchors, (request,)), mask, other=0)
    previous = tl.load(get_pointer(tensors.tokens, (request, step - 1)), mask & (step > 0), other=0)
    return get_table_row(weights, tl.where(step > 0, previous, anchor))


@triton.jit
def get_output_row(tensors: ScoreTensors, request: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """Return the row of `logits_out` for `request`, and whether it has one."""
    row = request
    if tensors.rows is not None:
        row = tl.load(get_pointer(tensors.rows, (request,)), mask, other=-1)
        mask = is_in_range(row, tensors.num_output_rows)
    return row, mask


@triton.jit
def markov_scores_kernel(
    weights: MarkovWeights,
    tensors: ScoreTensors,
    table: TopBiasTable | None,
    partial_sums: TensorArg | None,
    BLOCK_M: tl.constexpr,
    BLOCK_V: tl.constexpr,
    NUM_STAGES: tl.constexpr,
    USE_PTX: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """Score BLOCK_M positions. Adjacent programs read the same tiles of `w2` at the same time.

    With `table`, write NaN as -inf, and write `partial_sums` for `markov_table_check_kernel`.
    """
    num_tiles = tl.cdiv(tensors.num_positions.to(tl.int32), BLOCK_M)
    split, num_splits = tl.program_id(0) // num_tiles, tl.num_programs(0) // num_tiles
    position = tl.program_id(0) % num_tiles * BLOCK_M + tl.arange(0, BLOCK_M)
    request, step = position // tensors.B, position % tensors.B
    mask = position < tensors.num_positions
    wait_for_previous_grid(USE_PDL)
    table_row = load_table_row(weights, tensors, request, step, mask)
    embeddings = load_weight_rows(weights, weights.w1, table_row, mask)
    logit_rows = get_row_pointers(tensors.logits, (request, step), mask)
    output_row, has_output = get_output_row(tensors, request, mask)
    outputs = get_row_pointers(tensors.logits_out, (output_row, step), has_output)
    if table is not None:
        dtype: tl.constexpr = weights.w2.pointer.dtype.element_ty
        bound = load_bias_upper_bound(table, table_row)[:, None]
        # The last splits have one tile fewer than the others, so they take the table's entries.
        expected = sum_table_terms(
            weights, table, table_row, bound, num_splits - 1 - split, num_splits, BLOCK_V
        )
        sums = init_bias_sums(dtype, BLOCK_M, BLOCK_V)
    NUM_V_TILES: tl.constexpr = (weights.V + BLOCK_V - 1) // BLOCK_V
    for tile in tl.range(
        as_loop_bound(split), NUM_V_TILES, as_loop_bound(num_splits), num_stages=NUM_STAGES
    ):
        token = tile * BLOCK_V + tl.arange(0, BLOCK_V)
        logit = load_tile(logit_rows, token, weights.V)
        w2_tile = load_weight_rows(weights, weights.w2, token, token < weights.V)
        bias = transform_bias(weights, dot(embeddings, tl.trans(w2_tile)))
        scores = compute_score(weights, logit, bias)
        if table is not None:
            scores = clamp_min(scores, float("-inf"))
            if NUM_V_TILES * BLOCK_V != weights.V:
                bias = tl.where(token[None, :] < weights.V, bias, float("-inf"))
            sums = add_bias_terms(sums, round_to(bias, dtype), bound, tile, USE_PTX)
        pointers, store_mask = get_tile_pointers(outputs, token, weights.V)
        scores = round_to(scores, pointers.dtype.element_ty)
        # Other programs read w2 from L2 again, and nothing here reads the scores.
        tl.store(pointers, scores, store_mask, eviction_policy="evict_first")
    if table is not None:
        difference = finalize_bias_sums(sums, bound, dtype) - expected
        tl.store(get_pointer(partial_sums, (position, split)), difference, mask)
