"""Attention over FP8 pages: options, the engines' tensor views, and argument validation."""

from functools import partial

import pytest
import torch
from cases import (
    FLASH,
    H100,
    HOPPER_KERNELS,
    NUM_ROW_KINDS,
    PORTABLE_KERNELS,
    SMALL_TARGET,
    SPLIT_KERNELS,
    TINY,
    assert_accurate,
    assert_same_bits,
    both_kernels,
    get_compile_keys,
    make_case,
    record_kernel_names,
    select_by_device,
)
from cases.pages import POISON, allocate_pool, dequantize_output, make_word_aligned

from dspark import reference
from dspark.kernels.runtime.target import get_target

PAGED_OP, FP8_OUTPUT_OP = "paged_window_attention", "paged_window_attention_fp8"


@both_kernels
def test_paged_attention_matches_reference_with_options_disabled(device, geometry, target):
    case = make_case(PAGED_OP, device, 2, geometry, target=target)
    column = torch.arange(geometry.window, device=device)
    visible = column < case["lengths"][:, None] - geometry.block
    indices = case["indices"][:, : geometry.window].where(visible, -1)
    options = dict(q_norm=False, round_block=False, inverse_rope=False)
    case = case.map(lambda q: q / 4, ["q"])
    case.replace(indices=indices, lengths=None, kv_norm_weight=None, **options).check()


def test_paged_attention_accepts_indices_wider_than_window_without_lengths(device):
    case = make_case(PAGED_OP, device, 1)
    indices = case["indices"][:, : TINY.window].repeat(1, 3)
    case.replace(indices=indices, lengths=None).check()


@pytest.mark.parametrize(
    ("window_size", "widths"),
    [(128, [0, 1, 127, 128]), (128, [129, 133, 256]), (200, [1, 201, 256]), (1024, [1, 129, 1024])],
)
def test_paged_attention_shares_specialization_between_widths_without_lengths(window_size, widths):
    case = make_case(PAGED_OP, "meta", 1, FLASH).replace(lengths=None, window_size=window_size)
    compile_keys = []
    for width in widths:
        plan = case.replace(indices=case["indices"].new_empty(1, width)).plan(H100)
        compile_keys.append(get_compile_keys(plan))
    assert compile_keys == compile_keys[:1] * len(widths)


@both_kernels
@pytest.mark.parametrize(
    "op", [PAGED_OP, pytest.param(FP8_OUTPUT_OP, marks=pytest.mark.gpu), "write_pages"]
)
def test_page_ops_run_same_kernel_on_pool_aligned_to_8_bytes(device, op, geometry, target):
    case = make_case(op, device, select_by_device(40, 1), geometry, mixed=True, target=target)
    expected_kernels = record_kernel_names(case.clone(), device)
    for transform in (make_word_aligned, partial(make_word_aligned, offset=0, stride_padding=8)):
        word_aligned_case = case.map(transform, case.page_pool_names)
        word_aligned_case.check()
        assert record_kernel_names(word_aligned_case, device) == expected_kernels


@both_kernels
def test_paged_attention_accepts_engine_tensor_views(device, geometry, target):
    case, block_size = make_case(PAGED_OP, device, 2, geometry, target=target), geometry.block
    padded_indices = torch.nn.functional.pad(case["indices"], (2, 70), value=0).repeat_interleave(
        block_size, 0
    )
    stride = case["pages"].stride(0)
    view_case = case.replace(
        pages=case["pages"].as_strided((len(case["pages"]), stride), (stride, 1)),
        indices=padded_indices[::block_size, 2:],
        lengths=case["lengths"].repeat_interleave(block_size)[::block_size],
        freqs=case["freqs"].mT.contiguous().mT,
    )
    assert_same_bits(view_case(), case())
    assert record_kernel_names(view_case, device) == record_kernel_names(case, device)


@both_kernels
def test_paged_attention_round_block_matches_stored_rows(device, geometry, target):
    case = make_case(PAGED_OP, device, 1, geometry, target=target)
    case["lengths"].fill_(geometry.block)
    pool = allocate_pool(geometry.block, 1, device)
    slots = torch.arange(geometry.block, device=device)
    write_arguments = (
        [case["block_kv"][0]],
        [case["kv_norm_weight"]],
        case["freqs"],
        case["positions"][0],
    )
    torch.ops.dspark.write_pages(*write_arguments, [slots], [pool], 1, case["eps"])
    cos_sin = case["freqs"][case["positions"]][:, :, None]
    q = reference.apply_rope(reference.apply_rms_norm(case["q"].double(), case["eps"]), cos_sin)
    keys = reference.read_pages(pool, 1, slots).double()
    expected = reference.compute_attention(
        q, keys, slots >= 0, case["attn_sink"], case["softmax_scale"]
    )
    expected = reference.apply_rope(expected, cos_sin, inverse=True)
    assert_accurate(case(), expected)
    with pytest.raises(AssertionError, match="relative error"):
        assert_accurate(case.replace(round_block=False)(), expected)


def test_paged_attention_fp8_output_has_vllm_strides(device):
    case = make_case(FP8_OUTPUT_OP, device, 3)  # nine tokens, and two groups of two heads
    for fp8_values, scales in (case(), case.run_reference()[0]):
        assert fp8_values.view(9, 2, 1024).stride() == (1024, 9 * 1024, 1)
        assert scales.view(9, 2, 8).stride() == (1, 8 * 12, 12)


def test_page_ops_address_offsets_beyond_32_bits(device):
    geometry = select_by_device(FLASH, TINY)
    case = make_case(PAGED_OP, device, 1, geometry, index=torch.int32)
    pool, stride = case["pages"], case["pages"].stride(0)
    num_skipped_pages = 2**32 // stride + 1
    storage = torch.empty(
        (num_skipped_pages + len(pool)) * stride, dtype=torch.uint8, device=device
    )
    large_pool = storage.as_strided((num_skipped_pages + len(pool), *pool.shape[1:]), pool.stride())
    large_pool[num_skipped_pages:] = pool
    indices = case["indices"] + num_skipped_pages * case["page_size"]
    assert_same_bits(case.replace(pages=large_pool, indices=indices)(), case())

    write_case = make_case(
        "write_pages", device, 1, TINY._replace(stages=1), index=torch.int32, page_size=4
    )
    write_case()
    large_pool[num_skipped_pages:] = POISON
    write_case.replace(
        **{"pages[0]": large_pool, "slots[0]": write_case["slots[0]"] + num_skipped_pages * 4}
    )()
    assert_same_bits(large_pool[num_skipped_pages], write_case["pages[0]"][0])


@pytest.mark.parametrize("op", [PAGED_OP, "write_pages"])
@pytest.mark.parametrize(
    ("shape", "strides", "offset", "message"),
    [
        ((2, 4 * 584 - 8), (2880, 1), 0, "2336 bytes in a page of 4 rows"),
        ((2, 8 * 584), (5184, 1), 0, "2336 bytes in a page of 4 rows"),
        ((2, 4, 576), (2880, 576, 1), 0, "size 584, got 576"),
        ((2, 8, 584), (5184, 584, 1), 0, "size 4, got 8"),
        ((2, 4, 584), (2880, 640, 1), 0, "contiguous pages"),
        ((2, 2336), (5184, 2), 0, "contiguous pages"),
        ((2, 2336), (2340, 1), 0, "a multiple of 8 bytes apart"),
        ((2, 2336), (2304, 1), 0, "not overlapping"),
        ((2, 2336), (2880, 1), 4, "an address that is a multiple of 8 bytes"),
    ],
)
def test_page_ops_reject_malformed_pool(device, op, shape, strides, offset, message):
    storage = torch.zeros(20_000, dtype=torch.uint8, device=device)
    case = make_case(op, device, 1, page_size=4)
    with pytest.raises(ValueError, match=rf"^pages(\[\d\])?: expected .*{message}"):
        case.map(lambda _: storage.as_strided(shape, strides, offset), case.page_pool_names)()
    assert not storage.any()


@pytest.mark.parametrize(
    ("op", "overrides", "error", "message"),
    [
        (PAGED_OP, dict(page_size=0), ValueError, "page_size: expected P from 1 to 65536, got 0"),
        (PAGED_OP, dict(window_size=1025), ValueError, "window_size: expected W from 1 to 1024"),
        (PAGED_OP, dict(q=lambda q: q[..., :256]), ValueError, "q: expected size 512, got 256"),
        (PAGED_OP, dict(freqs=lambda f: f[:, :16]), ValueError, "freqs: expected size 32, got 16"),
        (
            PAGED_OP,
            dict(indices=lambda x: x.repeat(1, 99), lengths=None),
            ValueError,
            "indices: .* 1024",
        ),
        (FP8_OUTPUT_OP, dict(groups=3), ValueError, "groups: expected a divisor of the 4 heads"),
        ("write_pages", {"kv[1]": torch.Tensor.half}, TypeError, r"kv\[1\]: .* torch.bfloat16"),
    ],
)
def test_page_ops_reject_invalid_arguments(device, op, overrides, error, message):
    case = make_case(op, device, 1)
    with pytest.raises(error, match=f"^{message}"):
        case.replace(**{k: x(case[k]) if callable(x) else x for k, x in overrides.items()})()


def test_write_pages_rejects_invalid_list_lengths(device):
    arguments = make_case("write_pages", device).keywords
    with pytest.raises(ValueError, match=r"^slots: expected S = 3 as in kv, got 2"):
        torch.ops.dspark.write_pages(**arguments | dict(slots=arguments["slots"][:2]))
    with pytest.raises(ValueError, match=r"^kv: expected S from 1 to 16, got 0"):
        torch.ops.dspark.write_pages(**arguments | dict(kv=[]))


def get_output(case):
    out = case() if case.op == PAGED_OP else dequantize_output(*case()).float()
    return out.nan_to_num(1e9)


@pytest.mark.parametrize("op", [PAGED_OP, FP8_OUTPUT_OP])
def test_split_and_fused_kernels_match_reference_on_mixed_batch(device, op):
    for num_sms, expected_kernels in (1, PORTABLE_KERNELS), (132, SPLIT_KERNELS):
        target = get_target(device.index)._replace(num_sms=num_sms)
        case = make_case(op, device, NUM_ROW_KINDS, mixed=True, target=target)
        names = record_kernel_names(case.check, device)
        assert [name for name in names if name.startswith("window_attention")] == expected_kernels


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("op", "block_size", "num_heads", "options"),
    [
        (PAGED_OP, 5, 8, {}),
        (PAGED_OP, 7, 16, dict(round_block=False)),
        (PAGED_OP, 5, 64, {}),
        (FP8_OUTPUT_OP, 5, 16, {}),
        (FP8_OUTPUT_OP, 7, 8, dict(kv_norm_weight=None, q_norm=False)),
        (FP8_OUTPUT_OP, 5, 64, {}),
    ],
    ids=str,
)
@pytest.mark.parametrize("target", [H100, SMALL_TARGET], ids=["H100", "99KB"])
def test_paged_attention_is_batch_invariant_across_kernels(
    device, hopper, op, block_size, num_heads, options, target
):
    geometry = FLASH._replace(block=block_size, heads=num_heads)
    full_case = make_case(op, device, 301, geometry, mixed=True, target=target).replace(**options)
    fused_kernels = HOPPER_KERNELS if target == H100 else PORTABLE_KERNELS
    assert record_kernel_names(full_case, device) == fused_kernels
    assert record_kernel_names(full_case.take_rows([0]), device) == SPLIT_KERNELS

    small_case = full_case.take_rows(torch.arange(3 * NUM_ROW_KINDS))
    small_case.target = target._replace(num_sms=7)
    small_case.check()
    full_out = get_output(full_case)
    assert_same_bits(get_output(small_case), full_out[: 3 * NUM_ROW_KINDS])
    l2_flush_buffer = torch.empty(2**27, dtype=torch.uint8, device=device)
    for size in (1, 1, 2, 3, 7, 16, 27, 50, 133, 301) * 10:
        rows = torch.randperm(301)[:size]
        batch = full_case.take_rows(rows)
        l2_flush_buffer.zero_()  # a missing wait is detectable only if loads miss L2
        assert torch.equal(get_output(batch), full_out[rows]), f"a batch of {size} differs"
