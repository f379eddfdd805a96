"""The ops of the Markov head. `dspark.MarkovHead` holds their table."""

import torch
from torch import Tensor

from dspark.kernels.markov.checksum import ROWS_PER_CHECKSUM, plan_checksum
from dspark.kernels.markov.plan import plan_markov_draft, plan_markov_scores
from dspark.kernels.runtime.errors import (
    ArgumentTypeError,
    ArgumentValueError,
    UnsupportedTypeError,
)
from dspark.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, ArgumentChecker
from dspark.ops.registry import define_op
from dspark.reference import markov as reference
from dspark.reference import pruning

NUM_COUNTERS = 5
LUT_SIZE = 2**16

# On CPU tensors `markov_draft` prunes nothing. This returns the work that its kernels would do.
count_work = pruning.count_work


@define_op(plan_markov_draft, reference.markov_draft, mutates=["counters"])
def markov_draft(
    logits: Tensor,
    anchors: Tensor,
    w1: Tensor,
    w2: Tensor,
    top_tokens: Tensor,
    top_biases: Tensor,
    draft_to_target: Tensor | None = None,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    fp32_sum: bool = False,
    counters: Tensor | None = None,
    bias_lut: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Select each request's tokens from left to right, in three launches. Return them and the work.

    Token k is the argmax of `markov_scores` at position k, the lowest id on a tie. Where
    `temperature` [G] is above 0 it is a draw from the softmax of the scores over the temperature,
    with noise that depends only on the row's `seeds` and `positions` [G]. A NaN score counts as
    -inf. `draft_to_target` [V] turns a column of `logits` into the token that is returned.

    Row t of `top_biases` [targets, M] must hold the M largest biases after token t in descending
    order, and `top_tokens` their columns. The tokens are int64 [G, B]. The work, int32
    [G, B], is how many further tokens were scored for each, or -1 for the dense fallback.

    Unless G is 0, a call adds to the int64 `counters` [5]: 1, G, the work other than -1, the number
    of requests that needed the dense fallback, and 1 if the first half of the batch has one.
    """
    checker = _check_block(logits, anchors, w1, w2, bias_lut)
    _check_table(checker, top_tokens, top_biases, w2, draft_to_target)
    checker.check_optional("counters", counters, f"{NUM_COUNTERS}", [torch.int64], mutated=True)
    if temperature is not None:
        checker.check_tensor("temperature", temperature, "G", [torch.float32])
        for name, tensor in dict(seeds=seeds, positions=positions).items():
            if tensor is None:
                raise ArgumentTypeError(f"{name}: expected a tensor with temperature, got None")
            checker.check_tensor(name, tensor, "G", INDEX_DTYPES)
    tokens = logits.new_empty(logits.shape[:2], dtype=torch.int64)
    return tokens, tokens.new_empty(tokens.shape, dtype=torch.int32)


@define_op(plan_markov_scores, reference.markov_scores, mutates=["logits_out"])
def markov_scores(
    logits: Tensor,
    anchors: Tensor,
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    logits_out: Tensor,
    fp32_sum: bool = False,
    rows: Tensor | None = None,
    bias_lut: Tensor | None = None,
) -> None:
    """Write the scores of every position to `logits_out` [G, B, V], which may be `logits` itself.

    The score is `round(logits[g, k] + round(w1[previous] @ w2.T))`, where `previous` is
    `anchors[g]` at first and then `tokens[g, k - 1]`. One outside `w1` counts as token 0. The bias
    is rounded to the weights' type, and the sum to that of `logits` unless `fp32_sum`.
    With `bias_lut` [65536], a rounded 16-bit bias is replaced by the entry that its bits index.

    With `rows` [G], request g's scores go to row `rows[g]` of a `logits_out` [R, B, V] of its own,
    or nowhere if that is no row. No two requests may name the same row.
    """
    checker = _check_block(logits, anchors, w1, w2, bias_lut)
    _check_scores(checker, logits, tokens, logits_out, fp32_sum, rows, "V")


@define_op(plan_markov_scores, reference.markov_checked_scores, mutates=["logits_out"])
def markov_checked_scores(
    logits: Tensor,
    anchors: Tensor,
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    logits_out: Tensor,
    fp32_sum: bool,
    rows: Tensor | None,
    bias_lut: Tensor | None,
    top_tokens: Tensor,
    top_biases: Tensor,
    draft_to_target: Tensor | None = None,
    scatter_scores: bool = False,
) -> None:
    """Write the scores with which a verifier must check sampled `tokens`, in two launches.

    They are those of `markov_scores`, with NaN as -inf, at each position whose row of the table
    that `markov_draft` used is up to date. At any other position they are a point mass: 0 at the
    drafted token and -2**64, or fp16's minimum, elsewhere. Either way, rejection sampling leaves
    the target's distribution intact.

    With `scatter_scores`, `logits_out` has a column for each row of `w1`. The scores go to the
    columns `draft_to_target`, which must be distinct, and -inf to all others.
    """
    checker = _check_block(logits, anchors, w1, w2, bias_lut)
    width = "targets" if scatter_scores else "V"
    _check_scores(checker, logits, tokens, logits_out, fp32_sum, rows, width)
    _check_table(checker, top_tokens, top_biases, w2, draft_to_target, scatter_scores)


@define_op(plan_checksum, reference.compute_checksums, name="_markov_checksums")
def compute_checksums(words: Tensor) -> Tensor:
    """Return an int64 checksum for every 256 rows of `words`, from the low 32 bits of each."""
    ArgumentChecker().check_tensor("words", words, "N rank", (torch.int16, *INDEX_DTYPES))
    return words.new_empty(-(-words.shape[0] // ROWS_PER_CHECKSUM.value), dtype=torch.int64)


def check_weights(checker: ArgumentChecker, w1: Tensor, w2: Tensor) -> None:
    checker.check_tensor("w2", w2, "V rank", FLOAT_DTYPES)
    checker.check_tensor("w1", w1, "targets rank", [w2.dtype])


def check_bias_lut(checker: ArgumentChecker, name: str, lut: Tensor | None, w2: Tensor) -> None:
    if lut is not None and w2.itemsize != 2:
        raise UnsupportedTypeError(f"w2: expected a 16-bit dtype with {name}, got {w2.dtype}")
    checker.check_optional(name, lut, f"{LUT_SIZE}", [w2.dtype])


def check_vocabulary_sizes(
    checker: ArgumentChecker, draft_to_target: Tensor | None, scatter_scores: bool
) -> None:
    if draft_to_target is None and scatter_scores:
        raise ArgumentTypeError("draft_to_target: expected a tensor with scatter_scores, got None")
    checker.check_optional("draft_to_target", draft_to_target, "V", INDEX_DTYPES)
    if draft_to_target is None and checker["targets"] < checker["V"]:
        raise ArgumentValueError(
            f"w1: expected a row for each of the V = {checker['V']} tokens of w2, "
            f"got {checker['targets']}"
        )


def _check_block(
    logits: Tensor, anchors: Tensor, w1: Tensor, w2: Tensor, bias_lut: Tensor | None
) -> ArgumentChecker:
    checker = ArgumentChecker()
    check_weights(checker, w1, w2)
    check_bias_lut(checker, "bias_lut", bias_lut, w2)
    checker.check_tensor("logits", logits, "G B V", FLOAT_DTYPES)
    checker.check_tensor("anchors", anchors, "G", INDEX_DTYPES)
    return checker


def _check_scores(
    checker: ArgumentChecker,
    logits: Tensor,
    tokens: Tensor,
    logits_out: Tensor,
    fp32_sum: bool,
    rows: Tensor | None,
    width: str,
) -> None:
    checker.check_tensor("tokens", tokens, "G B", INDEX_DTYPES)
    # The verifier needs the exact scores, so logits_out's dtype must not round them again.
    dtypes = dict.fromkeys([torch.float32 if fp32_sum else logits.dtype, torch.float32])
    checker.check_optional("rows", rows, "G", INDEX_DTYPES)
    shape = f"G B {width}" if rows is None else f"R B {width}"
    checker.check_tensor("logits_out", logits_out, shape, list(dtypes), mutated=True)


def _check_table(
    checker: ArgumentChecker,
    top_tokens: Tensor,
    top_biases: Tensor,
    w2: Tensor,
    draft_to_target: Tensor | None,
    scatter_scores: bool = False,
) -> None:
    checker.check_tensor("top_tokens", top_tokens, "targets table_width", [torch.int32])
    checker.check_tensor("top_biases", top_biases, "targets table_width", [w2.dtype])
    check_vocabulary_sizes(checker, draft_to_target, scatter_scores)
