"""Test cases for the ops of `dspark.ops.slots`."""

import torch

from cases.batch import NUM_POSITIONS
from cases.table import register_op_info

COUNTER_NAMES = ("ctx_len", "valid_len", "initialized")


def make_counters(batch):
    return dict(
        ctx_len=batch.index(torch.randint(1, NUM_POSITIONS, (batch.num_slots,))),
        valid_len=batch.index(torch.randint(1, batch.geometry.window + 1, (batch.num_slots,))),
        initialized=(torch.arange(batch.num_slots) % 3 > 0).to(batch.device),
    )


@register_op_info(
    kernels=["reset_slots_kernel"],
    batched=["slots"],
    slots="slots",
    state=[*COUNTER_NAMES, "kv_windows"],
)
def reset_slots(batch):
    return dict(
        slots=batch.index(batch.slots), **make_counters(batch), kv_windows=batch.make_windows()
    )


@register_op_info(kernels=["window_mask_kernel"], batched=["start_pos", "valid_len"])
def window_mask(batch):
    return dict(
        start_pos=batch.index(batch.start),
        valid_len=batch.index(batch.valid),
        window_size=batch.geometry.window,
    )


@register_op_info(kernels=["topk_idxs_kernel"], batched=["start_pos", "valid_len"])
def topk_idxs(batch):
    return dict(**window_mask(batch), block_size=batch.geometry.block)


@register_op_info(
    kernels=["advance_slots_kernel"],
    batched=["slots", "num_accepted", "input_positions", "reset", "topk_out"],
    slots="slots",
    state=COUNTER_NAMES,
)
def advance_slots(batch):
    block, window = batch.geometry.block, batch.geometry.window
    return dict(
        slots=batch.index(batch.slots),
        num_accepted=batch.index(torch.randint(1, block + 2, (batch.num_rows,))),
        input_positions=batch.index(batch.start),
        **make_counters(batch),
        window_size=window,
        position_cap=NUM_POSITIONS - 1 - block,
        reset=(torch.arange(batch.num_rows) % 4 == 1).to(batch.device),
        topk_out=batch.index(torch.full((batch.num_rows, block, window + block), -7)),
    )
