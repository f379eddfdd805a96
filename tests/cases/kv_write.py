"""Test cases for the ops of `dspark.ops.kv_write`."""

import math

import torch

from cases.table import register_op_info


@register_op_info(
    kernels=["write_windows_kernel"],
    batched=["kv", "slots", "frames"],
    slots="slots",
    state=["kv_windows"],
)
def write_windows(batch):
    stages, dim = batch.geometry.stages, batch.geometry.dim
    return dict(
        kv=batch.make_projection(stages, dim),
        norm_weight=batch.make_norm_weight(stages, dim),
        freqs=batch.make_rope_table(),
        slots=batch.index(batch.slots),
        frames=batch.index(batch.start + batch.geometry.block),
        kv_windows=batch.make_windows(),
        eps=1e-6,
        kv_rounding=None,
    )


@register_op_info(
    kernels=["backfill_kernel"],
    batched=["kv", "mask", "positions", "slots"],
    slots="slots",
    state=["windows"],
)
def cute_dsl_dspark_backfill(batch):
    block, _, dim, _, _, stages = batch.geometry
    mask = torch.arange(block) < batch.cycle_values(block, 0, block, 1, block)[:, None]
    mask = mask.to(batch.device)
    return dict(
        kv=batch.make_projection(block, stages * dim).masked_fill(~mask[..., None], math.nan),
        weight=batch.make_norm_weight(stages, dim),
        freqs=batch.make_rope_table(),
        mask=mask,
        positions=batch.index(batch.start[:, None] + 1 + torch.arange(block)),
        slots=batch.index(batch.slots),
        windows=batch.make_windows(),
        eps=1e-6,
    )


@register_op_info(kernels=["rmsnorm_rope_kernel"], batched=["x", "freqs"])
def cute_dsl_dspark_rmsnorm_rope(batch, norm_dim=None):
    block, heads, dim, rope = batch.geometry[:4]
    return dict(
        x=batch.make_projection(block, heads, dim),
        weight=batch.make_norm_weight(norm_dim or dim),
        freqs=batch.gather_cos_sin(batch.num_rows * block),
        num_heads=heads,
        rope_dim=rope,
        eps=1e-6,
        apply_weight=True,
        apply_rmsnorm=True,
        inverse_rope=False,
        norm_dim=norm_dim,
    )


def make_norm_rope_arguments(batch, block):
    dim, cos_sin = batch.geometry.dim, batch.gather_cos_sin(batch.num_rows * block)
    return dict(
        x=batch.make_projection(block, dim), weight=batch.make_norm_weight(dim), freqs=cos_sin
    )


@register_op_info(kernels=["draft_block_kernel"], batched=["x", "freqs"])
def cute_dsl_dspark_rmsnorm_rope_draft_block(batch):
    return dict(**make_norm_rope_arguments(batch, batch.geometry.block), eps=1e-6)


@register_op_info(
    kernels=["cache_write_kernel"],
    batched=["x", "freqs", "slots", "start_pos"],
    slots="slots",
    state=["kv_cache"],
)
def cute_dsl_dspark_rmsnorm_rope_cache_write(batch):
    return dict(
        **make_norm_rope_arguments(batch, 1),
        kv_cache=batch.make_windows()[:, batch.geometry.stages // 2],
        slots=batch.index(batch.slots),
        start_pos=batch.index(batch.start),
        eps=1e-6,
    )
