"""The score and perturbed score of a token, which all kernels of the head must compute alike.

A request maximizes the perturbed score: the score itself when it is greedy, or the score over the
temperature plus Gumbel noise when it is sampled. A sort key packs a perturbed score and a token id
into an int64, and the largest key is selected.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from triton.language.extra.cuda import libdevice

from dspark.kernels.common.addressing import get_pointer, get_row_pointers, is_in_range, load_tile
from dspark.kernels.common.tiling import get_mma_dim
from dspark.kernels.runtime.interpreter import INTERPRETED, clamp_min, round_to
from dspark.kernels.runtime.launch import TensorArg

INFINITY_BITS = tl.constexpr(0x7F800000)
TOKEN_ZERO_BITS = tl.constexpr(2**31 - 2)  # low word of token 0's key; each later token has 2 less
MIN_SORT_KEY = tl.constexpr((-0x7F800000 << 32) + 2**31 - 2)  # token 0 with a score of -inf
MAX_GUMBEL_NOISE = tl.constexpr(23.0)
SEED_SALT, RNG_KEY_STEP = tl.constexpr(0xD1B54A32D192ED03), tl.constexpr(0x9E3779B97F4A7C15)
LN_2 = tl.constexpr(0.6931471805599453)


class MarkovWeights(NamedTuple):
    w1: TensorArg
    w2: TensorArg
    draft_to_target: TensorArg | None
    bias_lut: TensorArg | None  # the transformed bias for each 16-bit pattern
    target_vocab_size: tl.tensor  # rows of w1
    V: tl.constexpr
    RANK: tl.constexpr
    FP32_SUM: tl.constexpr


class TopBiasTable(NamedTuple):
    """For each previous token, its M largest biases in descending order, and their tokens."""

    tokens: TensorArg
    biases: TensorArg
    M: tl.constexpr


class DraftInputs(NamedTuple):
    logits: TensorArg
    anchors: TensorArg
    temperature: TensorArg | None  # None, like seeds and positions, if every request is greedy
    seeds: TensorArg | None
    positions: TensorArg | None
    B: tl.constexpr
    FAST_LOG: tl.constexpr  # use NVIDIA's approximate log, which keeps the noise within 1e-5


class SamplingParams(NamedTuple):
    temperature: tl.tensor  # 0 for a greedy request
    rng_state: tl.tensor  # of the block's first step


class GumbelParams(NamedTuple):
    """perturbed_score = score_scale * score + noise_scale * noise. Neither scale exceeds 1."""

    score_scale: tl.tensor
    noise_scale: tl.tensor  # 0 for a greedy request
    rng_key_low: tl.tensor
    rng_key_high: tl.tensor


@triton.jit
def map_to_target_id(weights: MarkovWeights, token: tl.tensor) -> tl.tensor:
    target_id = token.to(tl.int64)
    if weights.draft_to_target is not None:
        target_id = tl.load(get_pointer(weights.draft_to_target, (token,))).to(tl.int64)
    return target_id


@triton.jit
def get_table_row(weights: MarkovWeights, target_id: tl.tensor) -> tl.tensor:
    """Return the row of `w1` and of the table for the previous token `target_id`."""
    return tl.where(is_in_range(target_id, weights.target_vocab_size), target_id, 0).to(tl.int32)


@triton.jit
def load_bias_upper_bound(table: TopBiasTable, row: tl.tensor) -> tl.tensor:
    """Load the last bias of `row`. It bounds every bias that the row does not list above it."""
    bound = tl.load(get_pointer(table.biases, (row, row * 0 + table.M - 1)))
    return clamp_min(bound.to(tl.float32), float("-inf")) + 0.0  # -0 becomes +0


@triton.jit
def load_weight_rows(
    weights: MarkovWeights, matrix: TensorArg, row: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Load whole rows of `matrix`, which is `w1` or `w2`, padded to an MMA dimension."""
    offs_rank = tl.arange(0, get_mma_dim(weights.RANK))
    return load_tile(get_row_pointers(matrix, (row,), mask), offs_rank, weights.RANK)


@triton.jit
def round_score(weights: MarkovWeights, score: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    if not weights.FP32_SUM:
        score = round_to(score, dtype).to(tl.float32)
    return score


@triton.jit
def round_bias(weights: MarkovWeights, bias: tl.tensor) -> tl.tensor:
    return round_to(bias, weights.w2.pointer.dtype.element_ty).to(tl.float32)


@triton.jit
def transform_bias(weights: MarkovWeights, product: tl.tensor) -> tl.tensor:
    """Return the fp32 bias for `product`, of a row of `w1` and one of `w2`.

    A lookup gives the same bits in every kernel. The table holds its results, so the table's bound
    is valid even if the transform is not monotonic.
    """
    if weights.bias_lut is not None:
        rounded = round_to(product, weights.w2.pointer.dtype.element_ty)
        index = rounded.to(tl.uint16, bitcast=True).to(tl.int32)
        product = tl.load(get_pointer(weights.bias_lut, (index,))).to(tl.float32)
    return product


@triton.jit
def compute_score(weights: MarkovWeights, logit: tl.tensor, bias: tl.tensor) -> tl.tensor:
    """Add the fp32 `bias` to the base `logit`, which has the dtype of `logits`."""
    bias = round_bias(weights, bias)
    return round_score(weights, logit.to(tl.float32) + bias, logit.dtype)


@triton.jit
def _mix_splitmix64(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
    x = (x ^ (x >> 27)) * 0x94D049BB133111EB
    return x ^ (x >> 31)


@triton.jit
def load_sampling_params(inputs: DraftInputs, request: tl.tensor) -> SamplingParams:
    if inputs.temperature is None:
        sampling = SamplingParams(0.0, 0)
    else:
        temperature = clamp_min(tl.load(get_pointer(inputs.temperature, (request,))), 0.0)
        seed = tl.load(get_pointer(inputs.seeds, (request,))).to(tl.int64).to(tl.uint64)
        position = tl.load(get_pointer(inputs.positions, (request,))).to(tl.int64).to(tl.uint64)
        # Each (position, step) pair has its own key. With one key for each position + step, the
        # draft after a rejection would repeat the rejected draft's noise.
        rng_state = _mix_splitmix64(seed + SEED_SALT) + position * 16 * RNG_KEY_STEP
        sampling = SamplingParams(temperature, rng_state)
    return sampling


@triton.jit
def make_gumbel_params(
    inputs: DraftInputs, sampling: SamplingParams, step: tl.tensor
) -> GumbelParams:
    if inputs.temperature is None:
        gumbel = GumbelParams(1.0, 0.0, 0, 0)
    else:
        key = _mix_splitmix64(sampling.rng_state + step.to(tl.uint64) * RNG_KEY_STEP)
        scales = 1.0 / tl.maximum(sampling.temperature, 1.0), tl.minimum(sampling.temperature, 1.0)
        gumbel = GumbelParams(scales[0], scales[1], key.to(tl.uint32), (key >> 32).to(tl.uint32))
    return gumbel


@triton.jit
def hash_index(index: tl.tensor, key: tl.tensor) -> tl.tensor:
    """Hash `index` under the uint32 `key` to a uint32."""
    product = (index.to(tl.uint32) * 0x9E3779B1 + key).to(tl.uint64) * 0xD2511F53
    return (product >> 32).to(tl.uint32) ^ product.to(tl.uint32)


@triton.jit
def generate_random_bits(gumbel: GumbelParams, token: tl.tensor) -> tl.tensor:
    """Return a uniform uint32 as fp32. Small values give large noise, and keep all their bits."""
    bits = (hash_index(token, gumbel.rng_key_low) ^ gumbel.rng_key_high) * 0xC2B2AE35
    return bits.to(tl.float32)


@triton.jit
def _compute_log(x: tl.tensor, FAST_LOG: tl.constexpr) -> tl.tensor:
    if FAST_LOG and not INTERPRETED:
        result = libdevice.fast_logf(x)
    else:
        result = tl.log(x)
    return result


@triton.jit
def compute_gumbel_noise(random_bits: tl.tensor, FAST_LOG: tl.constexpr) -> tl.tensor:
    u = tl.minimum((random_bits + 0.5) * 2.0**-32, 1 - 2.0**-24)
    series = u * (1 + u * (1 / 2 + u * (1 / 3 + u * (1 / 4))))
    return -_compute_log(tl.where(u < 1 / 32, series, -_compute_log(1 - u, FAST_LOG)), FAST_LOG)


@triton.jit
def compute_logit_upper_bound(
    inputs: DraftInputs, gumbel: GumbelParams, logit: tl.tensor, token: tl.tensor
) -> tl.tensor:
    """Bound the perturbed score that `token` would have with no bias, without a logarithm."""
    bound = logit.to(tl.float32)
    if inputs.temperature is not None:
        if gumbel.noise_scale > 0:
            # The noise is at most -log(u), and a float's bit pattern lies just below its log2.
            bits = generate_random_bits(gumbel, token).to(tl.int32, bitcast=True).to(tl.float32)
            bound = tl.fma(bound, gumbel.score_scale, gumbel.noise_scale * (159.002 * LN_2))
            bound = tl.fma(bits, gumbel.noise_scale * (-LN_2 / 2**23), bound)
    return bound


@triton.constexpr_function
def _get_rounding_error(dtype: tl.dtype, fp32_sum: bool) -> float:
    """Return a score's relative rounding error, plus 2**-20 for the perturbation's roundings."""
    return 2.0**-20 + (0 if fp32_sum else 2.0 ** -(dtype.fp_mantissa_width + 1))


@triton.jit
def compute_score_upper_bound(
    weights: MarkovWeights,
    inputs: DraftInputs,
    gumbel: GumbelParams,
    logit_upper_bound: tl.tensor,
    bias_upper_bound: tl.tensor,
) -> tl.tensor:
    """Return the largest perturbed score of any token within both upper bounds."""
    dtype: tl.constexpr = inputs.logits.pointer.dtype.element_ty
    # Rounding is monotonic, so a greedy request needs no margin and its ties can be resolved.
    logit = round_to(logit_upper_bound, dtype).to(tl.float32)
    if dtype == tl.bfloat16:  # truncate, so that a zero stays zero whatever tag bits follow it
        bits = logit_upper_bound.to(tl.int32, bitcast=True)
        logit = (bits & -0x10000).to(tl.float32, bitcast=True)
    bound = round_score(weights, logit + bias_upper_bound, dtype)
    if inputs.temperature is not None:
        bias = bias_upper_bound * gumbel.score_scale
        magnitude = tl.abs(logit_upper_bound) + (
            tl.abs(bias) + MAX_GUMBEL_NOISE * gumbel.noise_scale
        )
        sampled_bound = (
            logit_upper_bound + bias + magnitude * _get_rounding_error(dtype, weights.FP32_SUM)
        )
        if dtype == tl.float16:  # the score may overflow to +inf
            may_overflow = sampled_bound > 65000 * gumbel.score_scale
            sampled_bound = tl.where(may_overflow, float("inf"), sampled_bound)
        bound = tl.where(gumbel.noise_scale > 0, sampled_bound, bound)
    return bound


@triton.jit
def to_ordered_int(x: tl.tensor) -> tl.tensor:
    """Map fp32 `x` to int32 of the same order. Both zeros give 0, and NaN counts as -inf."""
    magnitude = tl.abs(x).to(tl.int32, bitcast=True)
    return tl.where(x >= 0, magnitude, -tl.minimum(magnitude, INFINITY_BITS))


@triton.jit
def perturb_score(
    inputs: DraftInputs, gumbel: GumbelParams, score: tl.tensor, token: tl.tensor
) -> tl.tensor:
    if inputs.temperature is not None:
        noise = compute_gumbel_noise(generate_random_bits(gumbel, token), inputs.FAST_LOG)
        score = tl.fma(score, gumbel.score_scale, gumbel.noise_scale * noise)
    return score


@triton.jit
def pack_sort_key(perturbed_score: tl.tensor, token: tl.tensor) -> tl.tensor:
    return (to_ordered_int(perturbed_score).to(tl.int64) << 32) + (2 * token ^ TOKEN_ZERO_BITS)


@triton.jit
def unpack_token(sort_key: tl.tensor) -> tl.tensor:
    return (sort_key.to(tl.int32) ^ TOKEN_ZERO_BITS) >> 1
