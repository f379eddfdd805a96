"""Copy the scores of a reduced vocabulary to the columns of their target ids."""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, is_in_range
from dspark.kernels.markov.common import MarkovWeights, map_to_target_id
from dspark.kernels.markov.scores import ScoreTensors, get_output_row
from dspark.kernels.runtime.launch import TensorArg

BLOCK_V = tl.constexpr(2048)


@triton.jit
def scatter_row(
    weights: MarkovWeights,
    tensors: ScoreTensors,
    scores: TensorArg,
    request: tl.tensor,
    step: tl.tensor,
    NUM_TARGETS: tl.constexpr,
) -> None:
    """Write the whole output row for `scores[request, step]`, so that no old score remains."""
    logits_out, offsets = tensors.logits_out, tl.arange(0, BLOCK_V)
    row, has_output = get_output_row(tensors, request, request >= 0)
    if has_output:
        for start in tl.range(0, NUM_TARGETS, BLOCK_V, num_stages=1):
            column = start + offsets
            fill = tl.full((BLOCK_V,), float("-inf"), tl.float32)
            pointers = get_pointer(logits_out, (row, step, column))
            tl.store(pointers, fill, column < NUM_TARGETS)
        tl.debug_barrier()  # other threads wrote the fill, and any point mass in `scores`
        for start in tl.range(0, weights.V, BLOCK_V, num_stages=1):
            token = start + offsets
            score = tl.load(get_pointer(scores, (request, step, token)), token < weights.V)
            target_id = map_to_target_id(weights, tl.minimum(token, weights.V - 1))
            mask = (token < weights.V) & is_in_range(target_id, NUM_TARGETS)
            tl.store(get_pointer(logits_out, (row, step, target_id)), score, mask)
