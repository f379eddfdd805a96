"""Test cases for the ops of `dspark.ops.worker`, whose slots are never out of range."""

import torch

from cases.attention import make_ring_buffers
from cases.batch import NUM_POSITIONS
from cases.table import register_op_info
from dspark.constants import GENERATION_STRIDE

COMMIT_BATCHED = ["slot_handles", "num_accepted", "input_positions", "report"]


def make_slot_handles(batch):
    is_active = (batch.slots >= 0) & (batch.slots < min(batch.num_slots, GENERATION_STRIDE))
    return torch.where(is_active, batch.slots + GENERATION_STRIDE, -1)


def make_state(batch, ctx_len):
    """Make the state. Kind 1 has the counters of the slot's previous owner, and kind 12 a fault."""
    stages, dim, handles = batch.geometry.stages, batch.geometry.dim, make_slot_handles(batch)
    owner_handles = torch.where(batch.kind == 1, batch.slots, handles)
    entries = torch.stack([owner_handles, ctx_len, batch.valid, 2 * (batch.kind == 12)], 1)
    counters = torch.full((batch.num_slots, stages, 4), -1)
    counters[batch.slots[handles >= 0]] = entries[handles >= 0, None]
    return dict(
        counters=counters.to(batch.device),
        kv_windows=batch.make_windows(),
        norm_weight=batch.make_norm_weight(stages, dim),
        freqs=batch.make_rope_table(),
        eps=1e-6,
        kv_rounding=None,
    )


def make_state_before_write(batch):
    """Make a state in which `batch.start` continues, rolls back within or past W, or skips."""
    return make_state(
        batch, batch.start + batch.cycle_values(0, 2, batch.geometry.window + 1, -1, 1)
    )


@register_op_info(kernels=["prefill_kernel"], batched=["chunks"])
def _prefill(batch):
    """Make chunks that all end at the last of three tokens."""
    fields = (
        make_slot_handles(batch),
        batch.start,
        batch.cycle_values(3, 1, 2),
        batch.cycle_values(3),
    )
    return dict(
        kv=batch.randn(3, batch.geometry.stages, batch.geometry.dim),
        chunks=torch.stack(fields, 1).to(batch.device),
        **make_state_before_write(batch),
    )


def make_commit_arguments(batch, widths):
    """Make the arguments after `offsets`. `num_accepted` is width + 1 for kind 3, and -1 for 8."""
    accepted = 1 + torch.randint(2**16, (batch.num_rows,)) % widths
    accepted = torch.where(batch.kind == 3, widths + 1, accepted).masked_fill(batch.kind == 8, -1)
    return dict(
        num_accepted=batch.index(accepted),
        input_positions=batch.index(batch.start),
        report=torch.full((batch.num_rows, 2), -7, device=batch.device),
        slot_handles=make_slot_handles(batch).to(batch.device),
        **make_state_before_write(batch),
        block_size=batch.geometry.block,
        max_position=NUM_POSITIONS - 1 - batch.geometry.block,
    )


@register_op_info(kernels=["commit_kernel"], batched=[*COMMIT_BATCHED, "kv"])
def _commit(batch):
    block, _, dim, _, _, stages = batch.geometry
    kv = batch.make_projection(block + 1, stages, dim)
    return dict(kv=kv, offsets=None, **make_commit_arguments(batch, block + 1))


# A row's offset in `kv` depends on the preceding rows.
@register_op_info(
    "_commit.packed",
    kernels=["commit_kernel"],
    batched=[*COMMIT_BATCHED, "offsets"],
    independent=False,
)
def make_packed_commit_arguments(batch):
    block, _, dim, _, _, stages = batch.geometry
    widths = batch.cycle_values(block + 1, 1, 2)
    offsets = torch.cat([widths.new_zeros(1), widths.cumsum(0)])
    kv = batch.randn(int(offsets[-1]) + 1, stages, dim)
    return dict(kv=kv, offsets=batch.index(offsets), **make_commit_arguments(batch, widths))


@register_op_info(kernels=["window_attention_*"], batched=["slot_handles", "q", "block_kv"])
def _attend(batch):
    block, heads, dim, _, _, stages = batch.geometry
    state = make_state(batch, batch.start)
    state["kv_windows"][:, stages // 2] = make_ring_buffers(batch, batch.start, batch.valid)
    return dict(
        q=batch.make_projection(block, heads, dim),
        block_kv=batch.make_projection(block, dim),
        stage=stages // 2,
        attn_sink=batch.randn(stages, heads, dtype=torch.float32),
        softmax_scale=dim**-0.5,
        q_norm=True,
        slot_handles=make_slot_handles(batch).to(batch.device),
        **state,
        block_size=block,
    )
