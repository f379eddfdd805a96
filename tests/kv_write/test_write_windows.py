"""Tests of `write_windows`: each row's RMSNorm, RoPE and window column."""

import pytest
import torch
from cases import FLASH, NUM_POSITIONS, ODD, TINY, make_case, view_as_bits


@pytest.mark.parametrize(
    "geometry",
    [
        TINY._replace(dim=2, rope=2, window=1, stages=1),  # the smallest
        TINY._replace(rope=0),  # no rotary channels
        TINY._replace(rope=8),  # no non-rotary channels
        TINY._replace(stages=4),  # no masked stage in the tile
        ODD,
        FLASH,
    ],
    ids=str,
)
def test_write_windows_matches_reference_at_boundary_shapes(device, geometry):
    make_case("write_windows", device, 5, geometry).check()


def test_backfill_matches_reference_at_flash_geometry(device):
    make_case("cute_dsl_dspark_backfill", device, 4, FLASH).check()


def test_write_windows_wraps_around_ring_buffer(device):
    case = make_case("write_windows", device, TINY.window)
    frames = torch.arange(1005, 1005 + TINY.window, device=device)
    case.replace(slots=torch.ones_like(frames), frames=frames).check()
    assert case["kv_windows"][1].isfinite().all()


def test_write_windows_skips_positions_outside_rope_table(device):
    frames = torch.tensor([-1, 0, NUM_POSITIONS - 1, NUM_POSITIONS, 2**32], device=device)
    case = make_case("write_windows", device, 5).replace(frames=frames)
    case.replace(slots=torch.arange(5, device=device)).check()
    written = case["kv_windows"].isfinite().all(-1).all(1)
    assert written.nonzero().tolist() == [[1, 0], [2, 7]]


def test_write_windows_matches_literal_values(device):
    kv = torch.tensor([[[1.0, 1.0, 7.0, 7.0]]], device=device)  # its RMS is 5
    norm_weight = torch.tensor([[5.0, 10.0, 5.0, 10.0]], device=device)
    cos_sin_90_degrees = torch.tensor([[[0.0, 1.0]]] * 4, device=device)
    windows = torch.zeros(2, 1, 2, 4, device=device)
    slots, frames = torch.tensor([[1], [3]], device=device)
    torch.ops.dspark.write_windows(kv, norm_weight, cos_sin_90_degrees, slots, frames, windows, 0.0)
    assert windows.flatten().tolist() == pytest.approx([0] * 12 + [1, 2, -14, 7])


# V4.1's value, and one large enough to affect the result
@pytest.mark.parametrize("eps", [1e-20, 0.5])
def test_write_windows_applies_eps(device, eps):
    case = make_case("write_windows", device).replace(eps=eps)
    case["kv"][0] *= 1e-9
    case["kv"][1] = 0
    case.check()


def test_write_windows_rounds_to_nearest(device):
    bf16_case = make_case("write_windows", device, 16, ODD)
    fp32_case = bf16_case.map(torch.Tensor.float, ["kv", "norm_weight", "kv_windows"])
    bf16_case(), fp32_case()
    written = fp32_case["kv_windows"].isfinite()
    rounded = view_as_bits(fp32_case["kv_windows"][written].bfloat16())
    # Another summation order can move a value across a rounding boundary. Truncation would change
    # half of the values.
    assert (view_as_bits(bf16_case["kv_windows"][written]) != rounded).float().mean() < 0.01
