"""The references of `dspark.ops.scheduling`."""

import itertools

import torch
from torch import Tensor


def verify_lens(
    confidences: Tensor,
    budget: Tensor | int,
    slots: Tensor | None = None,
    min_verify_len: int = 1,
    max_verify_len: int = 0,
    survival_eps: float = 1e-6,
) -> Tensor:
    # The precision and multiplication order of `cumprod` differ between devices.
    products = itertools.accumulate(confidences.float().unbind(1), torch.mul)
    survival = torch.stack(list(products))[min_verify_len : max_verify_len or None]
    is_eligible = survival >= survival_eps
    if slots is not None:
        is_eligible &= slots >= 0
    order = torch.where(is_eligible, survival, -1).flatten().argsort(descending=True, stable=True)
    in_budget = torch.arange(order.shape[0], device=order.device) < budget
    is_selected = is_eligible & torch.zeros_like(in_budget).scatter(0, order, in_budget).view_as(
        is_eligible
    )
    lengths = min_verify_len + is_selected.sum(0, dtype=torch.int32)
    return lengths if slots is None else lengths * (slots >= 0)
