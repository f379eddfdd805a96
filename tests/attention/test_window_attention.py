"""`window_attention` at tile boundaries, and regression tests for known drafter bugs."""

import math

import pytest
import torch
from cases import (
    FLASH,
    NUM_POSITIONS,
    NUM_ROW_KINDS,
    ODD,
    SMALL_TARGET,
    TINY,
    TOLERANCE,
    assert_accurate,
    assert_same_bits,
    both_kernels,
    make_case,
    make_rope_table,
    randomize_tensor,
)

from dspark.testing import compute_relative_error


@pytest.fixture
def make_attention_case(device, geometry, target):
    return lambda num_rows, **options: make_case(
        "window_attention", device, num_rows, geometry, target=target, **options
    )


@pytest.mark.parametrize(
    "geometry",
    [
        TINY._replace(rope=8),  # RoPE on every channel
        TINY._replace(rope=0),  # no RoPE
        TINY._replace(block=8, heads=8, window=16),  # rows, block keys and columns fill their tiles
        TINY._replace(block=13, heads=5, window=17),  # and each overflows its tile
        ODD._replace(dim=200, rope=70),  # the NoPE and RoPE channels end inside a chunk
        FLASH._replace(heads=8),  # the smallest shard: a tile with unused rows
        FLASH,
    ],
    ids=str,
)
def test_window_attention_matches_reference_at_boundary_shapes(device, geometry):
    make_case("window_attention", device, 2, geometry).check()


def test_window_attention_matches_reference_on_small_target(device):
    geometry = ODD._replace(window=256)  # large enough to reduce BLOCK_D
    make_case("window_attention", device, 2, geometry, target=SMALL_TARGET).check()


@both_kernels
def test_window_attention_supports_v41_without_q_norm_and_with_tiny_eps(make_attention_case):
    case = make_attention_case(3).replace(q_norm=False, eps=1e-20)
    case["q"].mul_(0.5)
    case["block_kv"][0] *= 1e-9
    case["block_kv"][1] = 0
    case.check()


@both_kernels
def test_window_attention_applies_eps_to_both_norms(make_attention_case):
    case = make_attention_case(2).replace(eps=0.5)
    case["q"][0, 0] = 0
    case.check()


@both_kernels
def test_window_attention_masks_by_start_pos_without_valid_len(
    make_attention_case, device, geometry
):
    start_pos = torch.tensor([0, 3, geometry.window - 1, 1000], device=device)
    case = make_attention_case(4).replace(start_pos=start_pos, valid_len=None)
    for slot, position in zip(case["slots"].tolist(), start_pos.tolist(), strict=True):
        case["kv_window"][slot] = math.nan
        randomize_tensor(case["kv_window"][slot, : position + 1])
    assert case.check().isfinite().all()


@both_kernels
def test_window_attention_supports_extreme_sinks(make_attention_case):
    case = make_attention_case(2)
    case["attn_sink"][:4] = case["attn_sink"].new_tensor([-math.inf, -200, 200, 1e30])
    assert (case.check()[:, :, 2:4] == 0).all()


@both_kernels
@pytest.mark.parametrize("q_norm", [True, False])
def test_window_attention_avoids_fp16_overflow_in_rope(make_attention_case, geometry, q_norm):
    case = make_attention_case(2, dtype=torch.float16).replace(q_norm=q_norm)
    for name in ("q", "block_kv"):
        case[name][..., -geometry.rope :].sign_().mul_(50_000)
    if not q_norm:  # keep logits small, so that rounding cannot change the top key
        case = case.replace(softmax_scale=case["softmax_scale"] / 50_000)
    assert case.check().isfinite().all()


@both_kernels
@pytest.mark.parametrize("sign", [1, -1])
def test_window_attention_is_stable_with_large_logits(make_attention_case, geometry, sign):
    case = make_attention_case(2).replace(softmax_scale=400 / geometry.dim)
    nope_dim = geometry.dim - geometry.rope
    for name in ("q", "block_kv", "kv_window", "kv_norm_weight"):
        case[name][..., :nope_dim], case[name][..., nope_dim:] = 1, 0
    case["q"].mul_(sign)
    case["attn_sink"].fill_(-math.inf)
    out = case.check()
    assert (out[..., :nope_dim] >= 0.99).all()


@both_kernels
def test_window_attention_meets_error_bound_when_rounding_of_q_exceeds_tolerance(
    make_attention_case, device, geometry
):
    """The logits of two keys differ only by the rounding error of the rotated query."""
    unit_roundoff, first_rope = 2**-8, geometry.dim - geometry.rope
    angle = math.acos((1 + 0.99 * unit_roundoff) / 1.25)  # rotates 1.25 to a value that rounds to 1
    freqs = torch.tensor([math.cos(angle), math.sin(angle)], device=device)
    start_pos, valid_len = torch.tensor([[1], [2]], device=device)
    case = make_attention_case(1).replace(start_pos=start_pos, valid_len=valid_len)
    case = case.replace(q_norm=False, softmax_scale=1.0)
    case["freqs"][:] = freqs
    q, keys = case["q"].zero_(), case["kv_window"][int(case["slots"]), :2].zero_()
    case["block_kv"].zero_()
    q[..., :2], q[..., first_rope] = 1, 1.25
    keys[:, [0, 1, first_rope]] = keys.new_tensor([[8, -8, 8], [8, 8, -8]])

    (expected,), _ = case.run_reference()
    out = case()
    assert compute_relative_error(out, expected) > TOLERANCE[torch.bfloat16]
    max_rope_logit, max_key_norm = 1.25 * 8, math.sqrt(3) * 8
    bound = unit_roundoff * (2 + max_rope_logit) * max_key_norm
    assert (out.double() - expected).norm(dim=-1).max() <= bound


@both_kernels
@pytest.mark.parametrize("fill_value", [math.nan, math.inf])
def test_window_attention_ignores_non_finite_masked_rows(make_attention_case, device, fill_value):
    start_pos, valid_len = torch.tensor([[1004, 1004], [0, 3]], device=device)
    case = make_attention_case(2).replace(start_pos=start_pos, valid_len=valid_len)
    visible = [position % case["kv_window"].shape[1] for position in (1002, 1003, 1004)]
    outputs = []
    for value in (0, fill_value):
        case["kv_window"].fill_(value)
        case["kv_window"][case["slots"][1], visible] = case["block_kv"][0, :3]
        outputs.append(case.check())
    assert outputs[0].isfinite().all()
    assert_same_bits(*outputs)


@both_kernels
def test_window_attention_returns_zeros_for_padding_and_nan_for_invalid_rows(make_attention_case):
    out = make_attention_case(NUM_ROW_KINDS, mixed=True).check().flatten(1)
    assert (out == 0).all(1).nonzero().flatten().tolist() == [2, 9]
    assert out.isnan().all(1).nonzero().flatten().tolist() == [4, 6, 8, 10, 11]


@both_kernels
def test_window_attention_padding_does_not_affect_slot_zero(make_attention_case, device):
    case = make_attention_case(4).replace(slots=torch.tensor([0, -1, -1, -1], device=device))
    randomize_tensor(case["kv_window"][0])
    case["q"][1:], case["block_kv"][1:] = math.nan, math.nan
    out = case()
    assert_same_bits(out[:1], case.take_rows(slice(1)).check())
    assert (out[1:] == 0).all()


@both_kernels
def test_window_attention_returns_nan_for_positions_outside_freqs(
    make_attention_case, device, geometry
):
    last_start_pos = NUM_POSITIONS - 1 - geometry.block
    start_pos = torch.tensor(
        [-2, -1, last_start_pos, last_start_pos + 1, 2**32 + 5, 2**63 - 1], device=device
    )
    out = make_attention_case(1).take_rows([0] * 6).replace(start_pos=start_pos).check().flatten(1)
    assert out.isfinite().all(1).tolist() == [False, True, True, False, False, False]
    assert out.isnan().all(1).tolist() == [True, False, False, True, True, True]


@both_kernels
@pytest.mark.parametrize("position", [9, 1_000_000])
def test_window_attention_starts_block_at_start_pos_plus_one(
    make_attention_case, device, geometry, position
):
    """The newest row has probability 1, so query i returns it rotated by -(i + 1) positions."""
    block_size, num_heads, head_dim, rope_dim, window_size, _ = geometry
    # freqs holds exact multiples of 90 degrees from `position` on, and NaN before it.
    freqs = torch.full((position + block_size + 2, rope_dim // 2, 2), math.nan, device=device)
    rotations = torch.tensor([1, 1j, -1, -1j], device=device)
    freqs[position:] = torch.view_as_real(rotations[torch.arange(block_size + 2) % 4])[:, None]
    start_pos, valid_len = torch.tensor([[position], [1]], device=device)
    case = make_attention_case(1).replace(freqs=freqs, start_pos=start_pos, valid_len=valid_len)
    case = case.replace(softmax_scale=8 / (head_dim - rope_dim))
    case["q"].fill_(1)
    case["block_kv"].zero_()
    newest_row = case["kv_window"][int(case["slots"]), position % window_size]
    newest_row[:], newest_row[-rope_dim::2], newest_row[-rope_dim + 1 :: 2] = 4, 1, 0
    out = case()[0].float().reshape(block_size, num_heads, head_dim // 2, 2)
    expected = (
        rotations[-torch.arange(1, block_size + 1) % 4]
        .view(block_size, 1, 1)
        .expand(-1, num_heads, rope_dim // 2)
    )
    torch.testing.assert_close(torch.view_as_complex(out)[..., -rope_dim // 2 :], expected)


@both_kernels
def test_window_attention_matches_sparse_attn_over_topk_idxs(make_attention_case, device, geometry):
    """With identity RoPE and unit-RMS rows, the op equals `topk_idxs` and then `sparse_attn`."""
    identity = make_rope_table(1, geometry.rope, device).expand(NUM_POSITIONS, -1, -1)
    case = make_attention_case(3).replace(freqs=identity, q_norm=False)
    case["q"].mul_(0.5)
    case["block_kv"].sign_()
    case["kv_norm_weight"].fill_(1)
    ops, window_size, block_size = torch.ops.dspark, geometry.window, geometry.block
    keys = torch.cat([case["kv_window"][case["slots"]], case["block_kv"]], 1)
    indices = ops.topk_idxs(case["start_pos"], case["valid_len"], window_size, block_size)
    unfused = ops.sparse_attn(case["q"], keys, case["attn_sink"], indices, case["softmax_scale"])
    (expected,), _ = case.run_reference()
    assert_accurate(case(), expected)
    assert_accurate(unfused, expected)
