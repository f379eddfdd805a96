"""Softmax with an attention sink."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def mask_scores(scores: tl.tensor, visible: tl.tensor) -> tl.tensor:
    return tl.where(visible[None, :], scores, float("-inf"))


@triton.jit
def compute_score_bias(visible: tl.tensor, out_of_bounds: tl.tensor) -> tl.tensor:
    """Return each key's additive mask: 0 if `visible`, else -inf, and NaN if `out_of_bounds`."""
    return tl.where(out_of_bounds, float("nan"), tl.where(visible, 0.0, float("-inf")))


@triton.jit
def compute_log2_scale(scale: tl.tensor) -> tl.tensor:
    return tl.maximum(scale * LOG2_E, 1e-30)  # a scale of zero must keep masked scores at -inf


@triton.jit
def get_softmax_shift(row_max: tl.tensor) -> tl.tensor:
    """Return the value to subtract from a row's scores, so that no exponential exceeds 1."""
    return tl.where(row_max == float("-inf"), 0.0, row_max)


@triton.jit
def compute_inv_row_sum(row_sum: tl.tensor, sink: tl.tensor, shift: tl.tensor) -> tl.tensor:
    row_sum += tl.exp2(tl.fma(sink.to(tl.float32), LOG2_E, -shift))
    return 1.0 / tl.maximum(row_sum, 0.5, tl.PropagateNan.ALL)  # row_sum is 0 only without keys


@triton.jit
def exponentiate_scores(main: tl.tensor, tail: tl.tensor, scale: tl.tensor) -> tl.tuple:
    """Return unnormalized probabilities of at most 1 for `main` and `tail`, and their shift.

    `main` and `tail` are masked scores [rows, keys]. There are two tiles because a tile's size must
    be a power of two. Callers apply `inv_row_sum` to the output, which keeps the largest
    probability exact in 16 bits. The FMAs are explicit, so that all kernels round alike.
    """
    scale = compute_log2_scale(scale)
    shift = get_softmax_shift(tl.maximum(tl.max(main, 1), tl.max(tail, 1))) * scale
    main = tl.exp2(tl.fma(main, scale[:, None], -shift[:, None]))
    tail = tl.exp2(tl.fma(tail, scale[:, None], -shift[:, None]))
    return main, tail, shift


@triton.jit
def compute_sink_softmax(
    main: tl.tensor, tail: tl.tensor, scale: tl.tensor, sink: tl.tensor
) -> tl.tuple:
    """Return the probabilities of `exponentiate_scores`, and `inv_row_sum`."""
    main, tail, shift = exponentiate_scores(main, tail, scale)
    return main, tail, compute_inv_row_sum(tl.sum(main, 1) + tl.sum(tail, 1), sink, shift)
