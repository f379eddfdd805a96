"""Comparison of a result with its reference."""

import torch

BF16_TOLERANCE = 4e-3  # of an op's relative error against float64


def compute_relative_error(actual: torch.Tensor, expected: torch.Tensor) -> float:
    """Return the maximum over axis 0 of ‖actual - expected‖ / ‖expected‖. NaN counts as inf."""
    distance = (actual.double() - expected.double()).flatten(1).norm(dim=1)
    errors = torch.where(distance == 0, 0, distance / expected.double().flatten(1).norm(dim=1))
    return errors.nan_to_num(torch.inf, torch.inf).max().item() if len(errors) else 0.0
