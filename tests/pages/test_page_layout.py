"""The bytes of a page, compared with hard-coded values and with PyTorch's e4m3 conversion."""

import math

import pytest
import torch
from cases import SMALL_TARGET, assert_same_bits, kernel_and_reference, make_rope_table
from cases.pages import POISON, allocate_pool, assert_nearly_same_bytes

from dspark import planning_for, reference
from dspark.kernels.runtime.target import TARGETS

# sm_80 has no FP8 instructions, so its kernels convert with integer arithmetic.
parametrize_fp8_conversion = pytest.mark.parametrize(
    "target",
    [
        TARGETS["sm_80"]._replace(num_sms=4),  # each SM is one more program for the interpreter
        pytest.param(SMALL_TARGET, marks=pytest.mark.gpu),
        pytest.param(TARGETS["sm_90"], marks=pytest.mark.gpu),
    ],
    ids=lambda target: f"sm_{target.arch}",
)


def store_row(ops, pool, page_size, slot, row, round_norm=False):
    """Store `row` unchanged, as the norm weight of a row of ones with eps 0."""
    ones, slots = row.new_ones(1, 512), torch.tensor([slot], device=row.device)
    freqs = make_rope_table(1, 64, row.device)
    ops.write_pages([ones], [row], freqs, 0 * slots, [slots], [pool], page_size, 0.0, round_norm)


@kernel_and_reference
@pytest.mark.parametrize(("round_norm", "unused_scale_byte"), [(False, POISON), (True, 0)])
def test_write_pages_stores_row_and_scales_at_expected_offsets(
    device, ops, round_norm, unused_scale_byte
):
    pool, row = allocate_pool(3 * 64, 64, device), torch.zeros(512, device=device)
    row[[0, 64, 192, 448]] = torch.tensor([448, 449, -1, 1.5], device=device)
    store_row(ops, pool, 64, 2 * 64 + 1, row, round_norm)
    storage = pool.as_strided((3 * 37440,), (1,)).cpu()
    expected = torch.full_like(storage, POISON)
    expected[75456 : 75456 + 576] = 0
    expected[[75456, 75456 + 64, 75456 + 192]] = torch.tensor([0x7E, 0x76, 0xF8]).byte()
    expected[75456 + 448 : 75456 + 450] = torch.tensor([0xC0, 0x3F])
    expected[111752 : 111752 + 8] = torch.tensor(
        [127, 128, 105, 119, 105, 105, 105, unused_scale_byte]
    )
    assert_same_bits(storage, expected)


@parametrize_fp8_conversion
def test_write_pages_rounds_every_value_and_tie_like_pytorch(device, target):
    values = torch.arange(0x7F, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    ties = (values[1:] + values[:-1]) / 2
    values = torch.cat([values, ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    values = torch.cat([values, -values, torch.tensor([math.nan])])
    for chunk in values.split(7 * 63):
        groups = torch.full((8, 64), 448.0)  # so that every scale is 1
        groups[:7, 1:] = torch.nn.functional.pad(chunk, (0, 7 * 63 - len(chunk))).view(7, 63)
        pool = allocate_pool(1, 1, device)
        with planning_for(target):
            store_row(torch.ops.dspark, pool, 1, 0, groups.flatten().to(device))
        expected = groups[:7].flatten().to(torch.float8_e4m3fn).view(torch.uint8)
        assert_same_bits(pool[0, 0, :448].cpu(), expected)


def attend_to_single_row(pool, target):
    """Return the row in slot 0, by giving the block's only key a probability of 0."""
    with pool.device, planning_for(target):
        q, block_kv = torch.zeros(1, 1, 8, 512), torch.zeros(1, 1, 512)
        q[..., -1], block_kv[..., -1] = 1, -1e4
        zero, sink = torch.zeros(1, 1, dtype=torch.int32), torch.full((8,), -math.inf)
        arguments = (
            pool,
            1,
            zero,
            None,
            zero,
            sink,
            make_rope_table(1, 64, pool.device),
            None,
            1.0,
            0.0,
        )
        return torch.ops.dspark.paged_window_attention(
            q.bfloat16(), block_kv.bfloat16(), *arguments, q_norm=False
        )[0, 0, 0]


@parametrize_fp8_conversion
def test_paged_attention_dequantizes_like_pytorch_at_extreme_scales(device, target):
    fp8_values = (torch.arange(448) % 256).byte()
    fp8_values[fp8_values % 128 == 0x7F] = 0x38
    exponents = torch.tensor([127, 127, 127, 127, 105, 140, 200], dtype=torch.uint8)
    pool = allocate_pool(1, 1, device)
    pool[0, 0, :576], pool[0, 0, 576:583] = 0, exponents
    pool[0, 0, :448] = fp8_values
    out = attend_to_single_row(pool, target)[:448].cpu().float()
    assert out[[0x38, 0x7E, 0x80]].tolist() == [1, 448, 0]
    scales = torch.exp2(exponents - 127.0).repeat_interleave(64)
    assert torch.equal(out, fp8_values.view(torch.float8_e4m3fn).float() * scales)
    for nan in (0x7F, 0xFF):
        pool[0, 0, 5] = nan
        assert attend_to_single_row(pool, target).isnan().all()


@pytest.mark.parametrize("round_norm", [False, True])
@pytest.mark.parametrize("page_size", [32, 256])
def test_write_pages_matches_reference_in_both_pool_layouts(device, round_norm, page_size):
    magnitudes = torch.tensor([0, 1e-7, 1e-3, 1, 1, 1e4])[:, None] * torch.randn(6, 512).exp()
    kv = list((torch.randn(2, 6, 512) * magnitudes).to(device, torch.bfloat16))
    norm_weights = list((torch.randn(2, 512) * 3).exp().to(device, torch.bfloat16))
    slots = [torch.randperm(2 * page_size, device=device)[:6] for _ in kv]
    token_arguments = make_rope_table(99, 64, device), torch.randint(99, (6,), device=device), slots

    def allocate_pools():
        vllm_pool, sglang_pool = (allocate_pool(n * page_size, page_size, device) for n in (2, 3))
        return [
            vllm_pool,
            sglang_pool.as_strided((3, sglang_pool.stride(0)), (sglang_pool.stride(0), 1)),
        ]

    actual, expected = allocate_pools(), allocate_pools()
    torch.ops.dspark.write_pages(
        kv, norm_weights, *token_arguments, actual, page_size, 1e-6, round_norm
    )
    reference.write_pages(kv, norm_weights, *token_arguments, expected, page_size, 1e-6, round_norm)
    for pair in zip(actual, expected, allocate_pools(), strict=True):
        assert_nearly_same_bytes(*pair)
