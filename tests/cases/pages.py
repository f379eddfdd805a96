"""Argument builders for the ops of `dspark.ops.pages`, with head_dim 512 and rope_dim 64."""

import math

import torch

from cases.batch import INT32_MAX, NUM_POSITIONS
from cases.table import register_op_info
from cases.tensors import TOLERANCE, assert_same_bits, make_rope_table
from dspark import reference
from dspark.testing import compute_relative_error

HEAD_DIM, ROPE_DIM = 512, 64
POISON = 0xFF  # NaN in both e4m3 and bf16


def allocate_pool(num_slots, page_size, device):
    """Allocate a poisoned pool in vLLM's layout: [P, 584] pages, padded to 576-byte multiples."""
    num_pages, stride = -(-num_slots // page_size), -(-page_size * 584 // 576) * 576
    storage = torch.full((num_pages * stride,), POISON, dtype=torch.uint8, device=device)
    return storage.as_strided((num_pages, page_size, 584), (stride, 584, 1))


def make_word_aligned(pool, offset=8, stride_padding=0):
    """Return a copy of `pool` at byte `offset`, whose page stride is `stride_padding` larger."""
    strides = pool.stride(0) + stride_padding, *pool.stride()[1:]
    storage = pool.new_full((offset + len(pool) * strides[0],), POISON)
    return storage.as_strided(pool.shape, strides, offset).copy_(pool)


def assert_nearly_same_bytes(pool, expected, before):
    """Allow a few bytes per million to differ by 1 ULP, from a different summation order."""
    differences = (pool.int() - expected.int())[pool != expected]
    num_differences = len(differences)
    assert num_differences <= 1 + 2e-5 * (expected != before).sum(), (
        f"{num_differences} bytes differ"
    )
    num_off_by_one = (differences.abs() == 1).float().sum()
    assert num_off_by_one >= num_differences - num_differences // 8, differences


@register_op_info(
    kernels=["write_pages_kernel"],
    batched=["kv", "positions", "slots"],
    slots="slots",
    state=["pages"],
    paged=True,
    compare_state=assert_nearly_same_bytes,
)
def write_pages(batch, page_size=1):
    stages = range(batch.geometry.stages)
    kv = batch.make_projection(len(stages), HEAD_DIM)
    # Use different slots in each stage.
    in_bounds = (batch.slots >= 0) & (batch.slots < batch.num_slots)
    slots = [
        torch.where(in_bounds, (batch.slots + s) % batch.num_slots, batch.slots) for s in stages
    ]
    return dict(
        kv=list(kv.unbind(1)),
        norm_weight=[batch.make_norm_weight(HEAD_DIM) for _ in stages],
        freqs=make_rope_table(NUM_POSITIONS, ROPE_DIM, batch.device),
        positions=batch.index(batch.start + batch.geometry.block),
        slots=list(map(batch.index, slots)),
        pages=[allocate_pool(batch.num_slots, page_size, batch.device) for _ in stages],
        page_size=page_size,
        eps=1e-6,
        round_norm=False,
    )


def make_attention_arguments(batch, page_size):
    """Build index lists as the engines do. Every row that no query attends to is poisoned."""
    block_size, num_heads, _, _, window_size, _ = batch.geometry
    if batch.num_rows > 4096:  # otherwise the reference needs tens of gigabytes
        num_heads, window_size = 1, 1
    num_lists, num_indices = min(batch.num_rows, 60), window_size + block_size + 1
    pages = allocate_pool(num_lists * num_indices + 1, page_size, batch.device)
    num_slots = len(pages) * page_size
    freqs = make_rope_table(NUM_POSITIONS, ROPE_DIM, batch.device)
    indices = torch.randperm(num_slots)[: num_lists * num_indices].view(num_lists, num_indices)
    indices = indices[torch.arange(batch.num_rows) % 60]
    context_len = batch.valid.clamp(0, window_size)
    visible_slots = (
        indices[torch.arange(num_indices) < context_len[:, None]].unique().to(batch.device)
    )
    rows = batch.randn(len(visible_slots), HEAD_DIM)
    rows = rows * batch.randn(len(visible_slots), HEAD_DIM // 32).exp().repeat_interleave(32, 1)
    if not pages.is_meta:
        write_arguments = visible_slots % NUM_POSITIONS, [visible_slots], [pages], page_size, 1e-6
        reference.write_pages([rows], [batch.make_norm_weight(HEAD_DIM)], freqs, *write_arguments)
    lengths = torch.where(batch.slots < 0, batch.slots + 1, context_len + block_size)
    lengths[batch.kind == 8] = window_size + block_size + 1
    indices[batch.kind == 1, 0] = -1
    indices[batch.kind == 4, 0] = num_slots
    indices[batch.kind == 10, 0] = INT32_MAX
    indices[batch.kind == 3] = INT32_MAX  # past its length
    return dict(
        q=batch.make_projection(block_size, num_heads, HEAD_DIM),
        block_kv=batch.make_projection(block_size, HEAD_DIM),
        pages=pages,
        page_size=page_size,
        indices=batch.index(indices),
        lengths=batch.index(lengths),
        positions=batch.index(batch.start[:, None] + 1 + torch.randperm(block_size)),
        attn_sink=batch.randn(num_heads, dtype=torch.float32),
        freqs=freqs,
        kv_norm_weight=batch.make_norm_weight(HEAD_DIM),
        softmax_scale=HEAD_DIM**-0.5,
        eps=1e-6,
    )


ATTENTION_TRAITS = dict(
    kernels=["window_attention_*"],
    batched=["q", "block_kv", "indices", "lengths", "positions"],
    state=["pages"],
    tiled=True,
    paged=True,
)


def make_attention_options(batch):
    # One block value that rounds differently from float64 exceeds the fp16 and fp32 tolerances.
    return dict(q_norm=True, round_block=batch.dtype == torch.bfloat16)


@register_op_info(**ATTENTION_TRAITS)
def paged_window_attention(batch, page_size=4):
    extra_options = dict(inverse_rope=True, window_size=batch.geometry.window)
    return (
        make_attention_arguments(batch, page_size) | make_attention_options(batch) | extra_options
    )


def dequantize_output(fp8_values, scales):
    return fp8_values.double() * scales.repeat_interleave(128, -1)


def assert_quantized_accurately(case, results, expected_results):
    """Assert that `results` are as close to the unquantized output as `expected_results` are."""
    arguments = {k: v for k, v in case.keywords.items() if k != "groups"}
    unquantized = reference.paged_window_attention(
        **arguments | {name: case[name].double() for name in ("q", "block_kv")}
    )
    unquantized, (fp8_values, scales) = unquantized.view(results[0].shape), results
    actual, expected_quantized = dequantize_output(*results), dequantize_output(*expected_results)
    assert torch.equal(actual.isnan(), unquantized.isnan())
    is_active = ~unquantized.isnan().flatten(1).any(1)
    squared_tolerance = TOLERANCE[torch.bfloat16] ** 2
    for request in is_active.nonzero()[:64]:
        error, min_error = (
            compute_relative_error(x[request], unquantized[request])
            for x in (actual, expected_quantized)
        )
        assert error <= math.sqrt(min_error**2 + 2 * squared_tolerance), (
            f"error: expected about {min_error:.4f}, got {error:.4f}"
        )
    # A group's amax shows whether its scale is the smallest that avoids overflow.
    amax = fp8_values[is_active].float().abs().unflatten(-1, (-1, 128)).amax(-1)
    assert ((amax >= 224) | (scales[is_active] == 2.0**-42)).all()
    assert_same_bits(
        torch.frexp(scales[is_active]).mantissa, torch.full_like(scales[is_active], 0.5)
    )


@register_op_info(**ATTENTION_TRAITS, compare=assert_quantized_accurately)
def paged_window_attention_fp8(batch, page_size=4):
    arguments = make_attention_arguments(batch, page_size)
    num_heads = arguments["q"].shape[2]
    groups = dict(groups=num_heads // 8 if num_heads % 8 == 0 else math.gcd(num_heads, 2))
    return (
        arguments | groups | make_attention_options(batch) | dict(window_size=batch.geometry.window)
    )
