"""The op that selects how many tokens of each draft are verified."""

import torch
from torch import Tensor

from dspark.kernels.runtime.errors import ArgumentValueError
from dspark.kernels.verify_lens import plan_verify_lens
from dspark.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, ArgumentChecker
from dspark.ops.registry import define_op
from dspark.reference import scheduling as reference


# Overloads are tried in this order. The int overload would also accept a tensor `budget`, with a
# host synchronization.
@define_op(plan_verify_lens, reference.verify_lens, name="verify_lens.device")
def verify_lens_device(
    confidences: Tensor,
    budget: Tensor,
    slots: Tensor | None = None,
    min_verify_len: int = 1,
    max_verify_len: int = 0,
    survival_eps: float = 1e-6,
) -> Tensor:
    """Run `verify_lens` with a `budget` that is read on the device, so replays can change it."""
    ArgumentChecker().check_tensor("budget", budget, "1" if budget.dim() else "", INDEX_DTYPES)
    return _check_and_allocate_lengths(
        confidences, slots, min_verify_len, max_verify_len, survival_eps
    )


@define_op(plan_verify_lens, reference.verify_lens)
def verify_lens(
    confidences: Tensor,
    budget: int,
    slots: Tensor | None = None,
    min_verify_len: int = 1,
    max_verify_len: int = 0,
    survival_eps: float = 1e-6,
) -> Tensor:
    """Return int32 [G]: `min_verify_len`, plus each row's count among the top `budget` positions.

    Positions past `min_verify_len` are ranked by survival: the product of the row's `confidences`
    [G, B] up to that position, in fp32 from left to right. Ties are broken by the lower position,
    then the lower row. A row whose entry in `slots` is negative is padding: it uses no budget and
    its length is 0.
    """
    return _check_and_allocate_lengths(
        confidences, slots, min_verify_len, max_verify_len, survival_eps
    )


def _check_and_allocate_lengths(
    confidences: Tensor,
    slots: Tensor | None,
    min_verify_len: int,
    max_verify_len: int,
    survival_eps: float,
) -> Tensor:
    checker = ArgumentChecker()
    checker.check_tensor("confidences", confidences, "G B", FLOAT_DTYPES)
    checker.check_optional("slots", slots, "G", INDEX_DTYPES)
    if not 0 <= min_verify_len <= checker["B"]:
        raise ArgumentValueError(
            f"min_verify_len: expected 0 to B = {checker['B']}, got {min_verify_len}"
        )
    if max_verify_len != 0 and max_verify_len < min_verify_len:
        raise ArgumentValueError(
            f"max_verify_len: expected 0 for the whole block, or at least min_verify_len = "
            f"{min_verify_len}, got {max_verify_len}"
        )
    if not 0 <= survival_eps < 1:
        raise ArgumentValueError(f"survival_eps: expected a value in [0, 1), got {survival_eps}")
    return confidences.new_empty(confidences.shape[:1], dtype=torch.int32)
