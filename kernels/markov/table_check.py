"""Report a position whose table row is stale to the verifier as a point mass on the drafted token.

Rejection sampling verifies a point mass exactly, whatever drew that token. The decision depends on
the weights, the table and the previous token, and never on the noise.
"""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, get_row_pointers, store_tile
from dspark.kernels.markov.common import MarkovWeights, map_to_target_id
from dspark.kernels.markov.row_checksum import sum_words
from dspark.kernels.markov.scatter import scatter_row
from dspark.kernels.markov.scores import ScoreTensors, get_output_row
from dspark.kernels.runtime.launch import TensorArg, wait_for_previous_grid

BLOCK_V = tl.constexpr(256)


@triton.jit
def markov_table_check_kernel(
    weights: MarkovWeights,
    tensors: ScoreTensors,
    partial_sums: TensorArg,
    num_splits: tl.tensor,
    scatter_tensors: ScoreTensors | None,
    NUM_TARGETS: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    USE_PDL: tl.constexpr,
) -> None:
    """With `scatter_tensors`, then copy the row from `tensors.logits_out` to their `logits_out`."""
    position = tl.program_id(0)
    request, step = position // tensors.B, position % tensors.B
    split = tl.arange(0, MAX_SPLITS)
    wait_for_previous_grid(USE_PDL)
    sums = tl.load(get_pointer(partial_sums, (position, split)), split < num_splits, other=0)
    if sum_words(sums, 0) != 0:
        tile = tl.arange(0, 1)  # of one row
        output_row, has_output = get_output_row(tensors, request + tile, tile == 0)
        outputs = get_row_pointers(tensors.logits_out, (output_row, step), has_output)
        drafted = tl.load(get_pointer(tensors.tokens, (request, step)))
        dtype: tl.constexpr = tensors.logits_out.pointer.dtype.element_ty
        # Finite, because an entropy of the scores would be NaN with -inf.
        MIN_SCORE: tl.constexpr = -65504.0 if dtype == tl.float16 else -(2.0**64)
        for start in tl.range(0, weights.V, BLOCK_V, num_stages=1):
            token = start + tl.arange(0, BLOCK_V)
            target_id = map_to_target_id(weights, tl.minimum(token, weights.V - 1))
            scores = tl.where(target_id == drafted, 0.0, MIN_SCORE).to(tl.float32)
            store_tile(outputs, token, weights.V, scores[None, :])
    if NUM_TARGETS is not None:  # Triton 3.6 cannot compare a tuple that holds None with None
        scatter_row(weights, scatter_tensors, tensors.logits_out, request, step, NUM_TARGETS)
