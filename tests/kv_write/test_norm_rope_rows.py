"""Tests of the three RMSNorm and RoPE ops that take gathered cos/sin rows."""

import pytest
import torch
from cases import FLASH, TINY, assert_same_bits, make_case, make_rope_table

NORM_OP = "cute_dsl_dspark_rmsnorm_rope"


@pytest.mark.parametrize("op", [NORM_OP, f"{NORM_OP}_draft_block", f"{NORM_OP}_cache_write"])
@pytest.mark.parametrize("num_rows", [1, pytest.param(301, marks=pytest.mark.gpu)])
def test_norm_rope_ops_match_reference_at_flash_geometry(device, op, num_rows):
    make_case(op, device, num_rows, FLASH, mixed=True).check()


@pytest.mark.parametrize(
    ("dim", "rope", "heads", "weight", "norm", "inverse", "norm_dim"),
    [
        (512, 64, 1, True, True, False, None),
        (512, 64, 1, True, False, False, None),
        (512, 64, 24, False, True, False, None),
        (512, 64, 24, False, False, True, None),
        (1024, 0, 1, True, True, False, None),
        (1536, 0, 1, True, True, False, None),  # V4-Pro's q rank
        (576, 64, 1, True, True, False, 512),  # MLA: the rotary channels are not normalized
    ],
)
def test_rmsnorm_rope_matches_reference_for_each_variant(
    device, dim, rope, heads, weight, norm, inverse, norm_dim
):
    geometry = FLASH._replace(dim=dim, rope=rope, heads=heads)
    options = dict(apply_weight=weight, apply_rmsnorm=norm, inverse_rope=inverse)
    make_case(NORM_OP, device, 1, geometry, norm_dim=norm_dim).replace(**options).check()


@pytest.mark.parametrize("last_axis", [0, 1], ids=["2-D", "3-D"])
def test_rmsnorm_rope_accepts_flat_rows_and_extra_cos_sin_pairs(device, last_axis):
    case = make_case(NORM_OP, device).replace(
        freqs=make_rope_table(3 * TINY.block, 4 * TINY.rope, device)
    )
    case.replace(x=case["x"].flatten(0, 2 - last_axis)).check()


@pytest.mark.parametrize("geometry", [TINY, FLASH], ids=str)
def test_norm_rope_ops_match_each_other_bitwise(device, geometry):
    def run_rmsnorm_rope(case):
        rows = case["x"], case["weight"], case["freqs"], 1, geometry.rope
        return torch.ops.dspark.cute_dsl_dspark_rmsnorm_rope(*rows, 1e-6, True, True, False)

    block_case, write_case = (
        make_case(f"{NORM_OP}_{op}", device, 3, geometry) for op in ("draft_block", "cache_write")
    )
    padded = torch.nn.functional.pad(run_rmsnorm_rope(block_case), (0, 0, 0, 8 - geometry.block))
    assert_same_bits(block_case(), padded)
    assert_same_bits(write_case(), (write_case["slots"].int(), write_case["start_pos"].int()))
    written = write_case["kv_cache"][write_case["slots"], write_case["start_pos"] % geometry.window]
    assert_same_bits(written, run_rmsnorm_rope(write_case)[:, 0])
