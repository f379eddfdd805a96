"""A checksum that tells whether a row of the table is up to date.

Pruning is exact if the biases above a row's upper bound are exactly those that the row lists above
it. So the sum of (bits(max(bias, bound)) - bits(bound)) * multiplier(token), modulo 2**32, must be
the same over the whole vocabulary as over the row's entries. Multipliers are odd, so one changed
bias always changes the sum. Several cancel with a probability of 2**-32, or of 2**-16 if the
weights have 16 bits and all changed tokens are odd.

The scores kernel adds a term for every bias, and each instruction there costs 0.15% of a sampled
draft. So two 16-bit biases form one word with one multiplier, and bits(bound) is subtracted once.
"""

import triton
import triton.language as tl

from dspark.kernels.common.addressing import get_pointer, is_in_range
from dspark.kernels.markov.common import MarkovWeights, TopBiasTable, hash_index
from dspark.kernels.runtime.interpreter import INTERPRETED, as_loop_bound, clamp_min, round_to

BLOCK_ENTRIES = tl.constexpr(8)


@triton.constexpr_function
def _get_biases_per_word(dtype: tl.dtype) -> int:
    return 32 // dtype.primitive_bitwidth


@triton.constexpr_function
def _get_packed_max_ptx(dtype: tl.dtype) -> str:
    pair = "bf16x2" if dtype == tl.bfloat16 else "f16x2"
    return f"{{ .reg .b32 p; mov.b32 p, {{$1, $2}}; max.{pair} $0, p, $3; }}"


@triton.jit
def sum_words(words: tl.tensor, axis: tl.constexpr) -> tl.tensor:
    """Sum 32-bit `words` modulo 2**32, as int32. The interpreter raises if such a sum overflows."""
    words = words.to(tl.int32, bitcast=True)
    return tl.sum(words.to(tl.int64) if INTERPRETED else words, axis).to(tl.int32)


@triton.jit
def _get_clamped_bits(bias: tl.tensor, bound: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Return the bits of max(`bias`, `bound`) in `dtype`, as uint32. NaN counts as `bound`."""
    clamped = round_to(clamp_min(bias.to(tl.float32), bound), dtype)
    if dtype != tl.float32:
        clamped = clamped.to(tl.uint16, bitcast=True).to(tl.uint32)
    return clamped.to(tl.uint32, bitcast=True)


@triton.jit
def _get_bound_word(bound: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    word = _get_clamped_bits(bound, bound, dtype)
    if dtype != tl.float32:
        word *= 0x10001
    return word


@triton.jit
def _pack_clamped_words(bias: tl.tensor, bound: tl.tensor, USE_PTX: tl.constexpr) -> tl.tensor:
    """Clamp `bias` [rows, tokens], in the weights' dtype, and pack adjacent tokens into words."""
    if bias.dtype == tl.float32:
        words = _get_clamped_bits(bias, bound, bias.dtype)
    else:
        low, high = tl.split(tl.reshape(bias, (bias.shape[0], bias.shape[1] // 2, 2)))
        if USE_PTX and not INTERPRETED:  # one instruction for a word, where LLVM emits nine
            operands = [low, high, _get_bound_word(bound, bias.dtype)]
            words = tl.inline_asm_elementwise(
                _get_packed_max_ptx(bias.dtype), "=r,h,h,r", operands, tl.uint32, True, pack=1
            )
        else:
            words = _get_clamped_bits(low, bound, bias.dtype)
            words |= _get_clamped_bits(high, bound, bias.dtype) << 16
    return words


@triton.jit
def _get_multiplier(tile: tl.tensor, offset: tl.tensor) -> tl.tensor:
    """Return the odd multiplier of word `offset` of `tile`. Only one factor changes in the loop."""
    return (hash_index(tile, 0x2545F491) | 1) * (hash_index(offset, 0x4F6CDD1D) | 1)


@triton.jit
def sum_table_terms(
    weights: MarkovWeights,
    table: TopBiasTable,
    row: tl.tensor,
    bound: tl.tensor,
    split: tl.tensor,
    num_splits: tl.tensor,
    BLOCK_V: tl.constexpr,
) -> tl.tensor:
    """Sum the terms of every `num_splits`-th block of entries in the table's rows `row`."""
    dtype: tl.constexpr = weights.w2.pointer.dtype.element_ty
    PER_WORD: tl.constexpr = _get_biases_per_word(dtype)
    total = tl.zeros((row.shape[0], BLOCK_ENTRIES), tl.uint32)
    first, stride = as_loop_bound(split * BLOCK_ENTRIES), as_loop_bound(num_splits * BLOCK_ENTRIES)
    for start in tl.range(first, table.M, stride, num_stages=1):
        entry = start + tl.arange(0, BLOCK_ENTRIES)[None, :]
        token = tl.load(get_pointer(table.tokens, (row[:, None], entry)), entry < table.M, other=-1)
        bias = tl.load(get_pointer(table.biases, (row[:, None], entry)), entry < table.M, other=0.0)
        excess = _get_clamped_bits(bias, bound, dtype) - _get_clamped_bits(bound, bound, dtype)
        index = token.to(tl.uint32, bitcast=True)
        multiplier = _get_multiplier(index // BLOCK_V, index % BLOCK_V // PER_WORD)
        terms = (excess << index % PER_WORD * 16) * multiplier
        total += tl.where(is_in_range(token, weights.V), terms, tl.zeros_like(terms))
    return sum_words(total, 1)


@triton.jit
def init_bias_sums(dtype: tl.constexpr, BLOCK_M: tl.constexpr, BLOCK_V: tl.constexpr) -> tl.tuple:
    """Return zeroed sums of words times multipliers, and of the multipliers."""
    NUM_WORDS: tl.constexpr = BLOCK_V // _get_biases_per_word(dtype)
    return tl.zeros((BLOCK_M, NUM_WORDS), tl.uint32), tl.zeros((1, NUM_WORDS), tl.uint32)


@triton.jit
def add_bias_terms(
    sums: tl.tuple, bias: tl.tensor, bound: tl.tensor, tile: tl.tensor, USE_PTX: tl.constexpr
) -> tl.tuple:
    """Add `bias` [BLOCK_M, BLOCK_V], in the weights' dtype, of the vocabulary's tile `tile`."""
    words = _pack_clamped_words(bias, bound, USE_PTX)
    multiplier = _get_multiplier(tl.cast(tile, tl.int32), tl.arange(0, words.shape[1])[None, :])
    return sums[0] + words * multiplier, sums[1] + multiplier


@triton.jit
def finalize_bias_sums(sums: tl.tuple, bound: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return sum_words(sums[0] - _get_bound_word(bound, dtype) * sums[1], 1)
