"""`fused_dsv4_dspark_attention`, over a ring buffer and over a paged cache."""

import pytest
import torch
from cases import FLASH, ODD, PRO, TINY, assert_accurate, make_case, select_by_device

RING = "fused_dsv4_dspark_attention"
PAGED = f"{RING}.paged"
parametrize_overloads = pytest.mark.parametrize("op", [RING, PAGED], ids=["ring", "paged"])


@parametrize_overloads
def test_fused_attention_matches_reference_on_mixed_fp32_batch(device, op):
    make_case(op, device, 15, ODD, torch.float32, mixed=True).check()


@parametrize_overloads
@pytest.mark.parametrize("num_rows", [1, pytest.param(301, marks=pytest.mark.gpu)])
def test_fused_attention_matches_reference_at_v4_flash(device, op, num_rows):
    make_case(op, device, num_rows, FLASH, mixed=True).check()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "geometry"),
    [(RING, PRO._replace(block=6)), (PAGED, PRO), (RING, FLASH._replace(heads=16))],
    ids=["ring-B6-H128", "paged-H128", "ring-H16"],
)
def test_fused_attention_matches_reference_at_other_head_counts(device, op, geometry):
    case = make_case(op, device, 27, geometry, mixed=True)
    case.map(torch.Tensor.int, ["slots_i32", "cache_seqs"]).check()  # int32, as in TensorRT-LLM


@pytest.mark.parametrize("page_size", [16, 32, 64, 128, 256])
def test_paged_overload_supports_every_page_size(device, page_size):
    geometry = select_by_device(FLASH, TINY)
    assert make_case(PAGED, device, 15, geometry, page_size=page_size).check().isfinite().all()


def test_paged_overload_matches_ring_with_repeated_page(device):
    """Use TensorRT-LLM's mapping: the slot twice in the table, the position in the second copy."""
    case = make_case(RING, device, 7, select_by_device(FLASH, TINY._replace(window=128)))
    q, draft_block, cache, slots, start_pos, valid_len, *rest = case.arguments.values()
    block_tables, positions = slots[:, None].repeat(1, 2), start_pos.long() % 128 + 129
    out = torch.ops.dspark.fused_dsv4_dspark_attention(  # the arguments select the overload
        q,
        draft_block,
        cache,
        block_tables,
        positions,
        valid_len,
        torch.full_like(valid_len, 256),
        *rest,
    )
    assert_accurate(out, case.run_reference()[0][0])


def test_fused_attention_after_rmsnorm_rope_matches_window_attention(device):
    case = make_case("window_attention", device, dtype=torch.float32)
    q, block_kv, window, slots, start_pos, valid_len, sink, freqs, norm_weight, scale, eps, *_ = (
        case.arguments.values()
    )
    ops = torch.ops.dspark
    positions = start_pos[:, None] + 1 + torch.arange(TINY.block, device=device)
    cos_sin = freqs[positions].flatten(0, 1)
    q = ops.cute_dsl_dspark_rmsnorm_rope(
        q, None, cos_sin, TINY.heads, TINY.rope, eps, False, True, False
    )
    draft_block = ops.cute_dsl_dspark_rmsnorm_rope_draft_block(block_kv, norm_weight, cos_sin, eps)
    out = ops.fused_dsv4_dspark_attention(
        q, draft_block, window, slots, start_pos, valid_len, sink, freqs[positions], scale
    )
    assert_accurate(out, case.run_reference()[0][0])
