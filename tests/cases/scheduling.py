"""Test cases for the ops of `dspark.ops.scheduling`."""

import math

import torch

from cases.table import register_op_info

# The rows share one budget, so they are not independent.
TRAITS = dict(kernels=["verify_lens_kernel"], batched=["confidences", "slots"], independent=False)


@register_op_info(**TRAITS)
def verify_lens(batch):
    confidences = torch.rand(batch.num_rows, batch.geometry.block)
    confidences[batch.slots < 0] = math.nan
    return dict(
        confidences=confidences.to(batch.device, batch.dtype),
        budget=batch.num_rows + 1,
        slots=batch.index(batch.slots),
        min_verify_len=1,
        max_verify_len=0,
        survival_eps=1e-6,
    )


@register_op_info("verify_lens.device", **TRAITS)
def verify_lens_device(batch):
    return verify_lens(batch) | dict(budget=batch.index(torch.tensor([batch.num_rows + 1])))
