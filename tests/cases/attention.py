"""Argument builders for the ops of `dspark.ops.attention`."""

import math

import torch

from cases.batch import INT32_MAX
from cases.table import register_op_info
from cases.tensors import make_poisoned_tensor
from dspark import reference

MAX_PAGED_TOKENS = 512  # tokens that a block table covers


def make_ring_buffers(batch, start_pos, valid_len):
    """Build one stage's ring buffers, in which only the visible rows are finite."""
    _, _, head_dim, _, window_size, num_stages = batch.geometry
    kv_window = batch.make_windows()[:, num_stages // 2]
    visible = reference.window_mask(start_pos, valid_len, window_size)
    # Row kind 8 attends to NaN, which must not propagate to later rows.
    visible &= ((batch.slots >= 0) & (batch.slots < batch.num_slots) & (batch.kind != 8))[:, None]
    row, column = visible.nonzero().unbind(1)
    kv_window[batch.slots[row], column] = batch.randn(len(row), head_dim)
    kv_window[batch.slots[batch.kind == 8]] = math.nan
    return kv_window


@register_op_info(
    kernels=["window_attention_*"],
    batched=["q", "block_kv", "slots", "start_pos", "valid_len"],
    slots="slots",
    state=["kv_window"],
    tiled=True,
)
def window_attention(batch):
    block_size, num_heads, head_dim = batch.geometry[:3]
    kv_window = make_ring_buffers(batch, batch.start, batch.valid)
    return dict(
        q=batch.make_projection(block_size, num_heads, head_dim),
        block_kv=batch.make_projection(block_size, head_dim),
        kv_window=kv_window,
        slots=batch.index(batch.slots),
        start_pos=batch.index(batch.start),
        valid_len=batch.index(batch.valid),
        attn_sink=batch.randn(num_heads, dtype=torch.float32),
        freqs=batch.make_rope_table(),
        kv_norm_weight=batch.make_norm_weight(head_dim),
        softmax_scale=head_dim**-0.5,
        eps=1e-6,
        q_norm=True,
        kv_rounding=None,
    )


@register_op_info(kernels=["sparse_attn_*"], batched=["q", "kv", "topk_idxs"], tiled=True)
def sparse_attn(batch, width=None):
    block_size, num_heads, head_dim, _, window_size, _ = batch.geometry
    width = window_size + block_size if width is None else width
    # Only odd rows are indexed, so row 0, to which a masked index might be clamped, is poisoned.
    kv = make_poisoned_tensor(
        (batch.num_rows, 2 * window_size + 1, head_dim), batch.dtype, batch.device
    )
    kv[:, 1::2] = batch.randn(batch.num_rows, window_size, head_dim)
    indices = 2 * torch.randint(window_size, (batch.num_rows, block_size, width)) + 1
    indices[torch.rand(indices.shape) < 0.2] = -1
    indices[batch.kind == 2] = -1
    indices[batch.kind == 3, 0] = -INT32_MAX
    indices[batch.kind == 4, 0, -1:] = kv.shape[1]
    indices[batch.kind == 10, -1, :1] = INT32_MAX
    return dict(
        q=batch.randn(batch.num_rows, block_size, num_heads, head_dim),
        kv=kv,
        attn_sink=batch.randn(num_heads, dtype=torch.float32),
        topk_idxs=batch.index(indices),
        softmax_scale=head_dim**-0.5,
    )


def make_rotated_arguments(batch, **cache_arguments):
    """Build TensorRT-LLM's arguments, with `cache_arguments` at their position in the schema."""
    block_size, num_heads, head_dim = batch.geometry[:3]
    draft_block = make_poisoned_tensor(
        (batch.num_rows, max(8, block_size), head_dim), batch.dtype, batch.device
    )
    draft_block[:, :block_size] = batch.randn(batch.num_rows, block_size, head_dim)
    return dict(
        q=batch.randn(batch.num_rows, block_size, num_heads, head_dim),
        draft_block=draft_block,
        **cache_arguments,
        attn_sink=batch.randn(num_heads, dtype=torch.float32),
        inverse_rope_freqs=batch.gather_cos_sin(batch.num_rows, block_size),
        softmax_scale=head_dim**-0.5,
    )


ROTATED_BATCH_ARGUMENTS = ("q", "draft_block", "inverse_rope_freqs")


@register_op_info(
    kernels=["window_attention_*"],
    batched=[*ROTATED_BATCH_ARGUMENTS, "slots_i32", "cache_seqs", "valid_len"],
    slots="slots_i32",
    state=["kv_cache"],
)
def fused_dsv4_dspark_attention(batch):
    """Cycle through the window extents of TensorRT-LLM's own tests, then an empty window."""
    start_pos = batch.cycle_values(257, 390, 5, 100, 257, 390, 1_000_000)
    valid_len = batch.cycle_values(128, 128, 6, 101, 3, 5, 0)
    return make_rotated_arguments(
        batch,
        kv_cache=make_ring_buffers(batch, start_pos, valid_len),
        slots_i32=batch.index(batch.slots),
        cache_seqs=batch.index(start_pos),
        valid_len=batch.index(valid_len),
    )


@register_op_info(
    "fused_dsv4_dspark_attention.paged",
    kernels=["window_attention_*"],
    batched=[*ROTATED_BATCH_ARGUMENTS, "block_tables", "positions", "valid_lengths", "capacities"],
    state=["kv_pages"],
)
def fused_dsv4_dspark_attention_paged(batch, page_size=32):
    """Cycle through TensorRT-LLM's ten cases, the capacity and table limits, and 3 invalid pages.

    Only the visible tokens are finite. Rows 60 apart share their pages.
    """
    positions = batch.cycle_values(
        257, 390, 33, 0, 1, 32, 127, 128, 129, 99, 300, 540, 200, 200, 200
    )
    lengths = batch.cycle_values(128, 3, 32, 0, 1, 3, 127, 128, 17, 128, 999, 128, 128, 128, 128)
    capacities = batch.cycle_values(*[512] * 9, 0, 250, 1024, 512, 512, 512)
    num_tables = min(batch.num_rows, 60)
    pages_per_table = MAX_PAGED_TOKENS // page_size
    head_dim = batch.geometry.dim
    block_tables = (
        torch.randperm(num_tables * pages_per_table).view(num_tables, pages_per_table).int()
    )
    pages = make_poisoned_tensor(
        (block_tables.numel(), page_size, head_dim), batch.dtype, batch.device
    )
    window_start = (positions - lengths.clamp(max=128))[:num_tables, None]
    window_end = positions.minimum(capacities)[:num_tables, None]
    token = torch.arange(MAX_PAGED_TOKENS)
    row, token = ((token >= window_start) & (token < window_end)).nonzero().unbind(1)
    pages[block_tables[row, token // page_size], token % page_size] = batch.randn(
        len(row), head_dim
    )
    for kind, invalid_page in ((12, -1), (13, len(pages)), (14, INT32_MAX)):
        block_tables[kind::15, 199 // page_size] = invalid_page
    return make_rotated_arguments(
        batch,
        kv_pages=pages,
        block_tables=block_tables[torch.arange(batch.num_rows) % 60].to(batch.device),
        positions=batch.index(positions),
        valid_lengths=batch.index(lengths),
        capacities=batch.index(capacities),
    )
