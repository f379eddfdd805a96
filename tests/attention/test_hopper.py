"""Selection and correctness of the persistent Hopper kernel of `window_attention`.

Each program processes a range of 64-row tiles that may cross requests.
"""

import pytest
import torch
from cases import (
    FLASH,
    H100,
    HOPPER_KERNELS,
    NUM_ROW_KINDS,
    PORTABLE_KERNELS,
    SMALL_TARGET,
    assert_accurate,
    assert_same_bits,
    make_case,
    make_fused_slice,
    make_misaligned,
    make_strided,
    record_kernel_names,
    view_as_bits,
)

from dspark.kernels.window_attention.tile_scheduler import partition_batch


@pytest.fixture
def make_attention_case(device, hopper):
    return lambda num_rows, geometry=FLASH, **options: make_case(
        "window_attention", device, num_rows, geometry, **options
    )


def check_in_slices(case):
    """Run `case` and compare with the reference 32 requests at a time, to limit float64 memory."""
    out = case()
    for start in range(0, len(out), 32):
        rows = slice(start, start + 32)
        (expected,), _ = case.take_rows(rows).run_reference()
        assert_accurate(out[rows], expected)
    return out


@pytest.mark.parametrize("num_sms", [1, 7, 114, 132])
@pytest.mark.parametrize("num_heads", [8, 16, 32, 64, 76, 128])
def test_partition_batch_assigns_whole_chunk_pairs(num_sms, num_heads):
    tiles_per_request = -(-5 * num_heads // 64)
    for num_requests in range(1, 700):
        num_programs, chunks_per_unit = partition_batch(
            H100._replace(num_sms=num_sms), num_requests, 5, num_heads
        )
        assert chunks_per_unit in (2, 4, 8)
        num_units = num_requests * tiles_per_request * 8 // chunks_per_unit
        assert 1 <= num_programs <= min(num_sms, num_units)


@pytest.mark.gpu
def test_window_attention_selects_kernel_by_alignment_and_target(make_attention_case, device):
    case = make_attention_case(3)
    for variant, kernels in [
        (case, HOPPER_KERNELS),
        (case.map(make_fused_slice, ["q", "block_kv"]), HOPPER_KERNELS),
        (
            case.map(make_misaligned, ["slots", "start_pos", "valid_len", "attn_sink"]),
            HOPPER_KERNELS,
        ),
        (case.map(make_misaligned, ["q"]), PORTABLE_KERNELS),
        (case.map(make_strided, ["kv_window"]), PORTABLE_KERNELS),
        (make_attention_case(3, target=SMALL_TARGET), PORTABLE_KERNELS),
    ]:
        variant.check()
        assert record_kernel_names(variant, device) == kernels


# At 8 heads a request is less than a tile. At 16 and 24 its last tile is partial, and at 24 a block
# row straddles two tiles. At 64 and 128 a tile lies within one block row.
@pytest.mark.gpu
@pytest.mark.parametrize("num_heads", [8, 16, 24, 64, 128])
@pytest.mark.parametrize("block_size", [5, 6])
def test_hopper_kernel_is_batch_invariant_on_mixed_batches(
    make_attention_case, num_heads, block_size
):
    full_case = make_attention_case(
        301, FLASH._replace(block=block_size, heads=num_heads), mixed=True
    )
    # From fewer tiles than SMs to many per SM. Shuffling puts each row kind after every other.
    batch_sizes = (1, 3, 7, 27, 50, 133, 301)
    batches = [
        *map(torch.arange, batch_sizes),
        *(torch.randperm(301)[:size] for size in batch_sizes),
    ]
    outputs = [check_in_slices(full_case.take_rows(rows)) for rows in batches]
    full_out = full_case()
    for rows, out in zip(batches, outputs, strict=True):
        assert torch.equal(view_as_bits(out), view_as_bits(full_out[rows])), (
            f"a batch of {len(rows)} differs"
        )


@pytest.mark.gpu
@pytest.mark.parametrize("block_size", [1, 8])  # the minimum and the maximum
def test_hopper_kernel_matches_reference_at_block_size_limits(make_attention_case, block_size):
    check_in_slices(make_attention_case(50, FLASH._replace(block=block_size), mixed=True))


@pytest.mark.gpu
@pytest.mark.parametrize("num_sms", [1, 7])
def test_hopper_kernel_matches_reference_with_few_sms(make_attention_case, num_sms):
    make_attention_case(
        2 * NUM_ROW_KINDS, mixed=True, target=H100._replace(num_sms=num_sms)
    ).check()


@pytest.mark.gpu
@pytest.mark.parametrize("slot", [-1, 10**6], ids=["padding", "bad-slots"])
def test_hopper_kernel_matches_reference_without_active_requests(make_attention_case, slot):
    case = make_attention_case(50)
    case["slots"].fill_(slot)
    check_in_slices(case)


@pytest.mark.gpu
def test_hopper_kernel_masks_window_at_every_valid_len(make_attention_case, device):
    case = make_attention_case(FLASH.window + 1).replace(valid_len=torch.arange(129, device=device))
    ages = (case["start_pos"][:, None] - torch.arange(128, device=device)) % 128
    window_rows = torch.randn(129, 128, FLASH.dim).to(device, torch.bfloat16)
    window_rows[ages >= case["valid_len"][:, None]] = torch.nan
    case["kv_window"][case["slots"]] = window_rows
    assert check_in_slices(case).isfinite().all()


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["q", "block_kv"])
def test_hopper_kernel_confines_nan_to_its_request(make_attention_case, name):
    case = make_attention_case(50)
    expected = case()
    case[name][1::2] = torch.nan
    out = case()
    assert out[1::2].isnan().all()
    assert_same_bits(out[::2], expected[::2])


@pytest.mark.gpu
@pytest.mark.parametrize("num_heads", [24, 64])
def test_hopper_kernel_accepts_slices_of_fused_projection(make_attention_case, device, num_heads):
    case = make_attention_case(50, FLASH._replace(heads=num_heads), mixed=True)
    projection = make_fused_slice(torch.cat([case["block_kv"], case["q"].flatten(2)], 2))
    block_kv, q = projection.split([FLASH.dim, num_heads * FLASH.dim], 2)
    sliced = case.replace(q=q.unflatten(2, (num_heads, FLASH.dim)), block_kv=block_kv)
    assert_same_bits(check_in_slices(sliced), case())
    assert record_kernel_names(sliced, device) == HOPPER_KERNELS
