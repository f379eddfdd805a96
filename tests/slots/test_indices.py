"""Tests of `window_mask` and `topk_idxs`. Literal values check the reference and the kernels."""

import pytest
import torch
from cases import NUM_ROW_KINDS, TINY, kernel_and_reference, make_case
from hypothesis import given, settings
from hypothesis import strategies as st


@pytest.mark.parametrize(
    ("window", "block"),
    [
        (1, 1),  # the smallest
        (11, 5),  # not a power of two
        (128, 5),  # DeepSeek-V4
        (250, 6),  # a row of indices fills one tile exactly
        (251, 6),  # and needs one element of the next tile
    ],
)
@pytest.mark.parametrize("op", ["window_mask", "topk_idxs"])
def test_index_ops_match_reference_at_boundary_shapes(device, op, window, block):
    make_case(
        op, device, NUM_ROW_KINDS, TINY._replace(window=window, block=block), mixed=True
    ).check()


@kernel_and_reference
def test_index_ops_select_newest_valid_len_columns(device, ops):
    start, valid = torch.tensor([[3, 10, 20], [0, 3, 8]], device=device)
    columns = [[-1] * 8, [0, 1, 2, -1, -1, -1, -1, -1], [0, 1, 2, 3, 4, 5, 6, 7]]
    assert ops.topk_idxs(start, valid, 8, 3).tolist() == [[[*c, 8, 9, 10]] * 3 for c in columns]
    assert ops.window_mask(start, valid, 8).tolist() == [[i >= 0 for i in c] for c in columns]


@kernel_and_reference
@pytest.mark.parametrize(
    ("start", "window", "block", "num_visible"),
    [
        (0, 128, 5, 1),
        (1, 128, 5, 2),
        (3, 128, 5, 4),
        (10, 4, 5, 4),
        (200, 128, 6, 128),
        (1, 8, 3, 2),
        (5, 8, 3, 6),
        (7, 8, 3, 8),
        (20, 8, 3, 8),
        (-1, 8, 3, 0),
    ],
)
def test_topk_idxs_selects_columns_up_to_start_pos_without_valid_len(
    device, ops, start, window, block, num_visible
):
    row = [*range(num_visible), *[-1] * (window - num_visible), *range(window, window + block)]
    indices = ops.topk_idxs(torch.tensor([start], device=device), None, window, block)
    assert indices.dtype == torch.int32
    assert indices.tolist() == [[row] * block]


def make_integer_strategy(small_bound):
    return st.integers(-small_bound, small_bound) | st.integers(-(2**62), 2**62)


@kernel_and_reference
@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(
    window=st.sampled_from([1, 8, 11]),
    extents=st.lists(
        st.tuples(make_integer_strategy(30), make_integer_strategy(12)), min_size=1, max_size=4
    ),
)
def test_index_ops_select_newest_positions_for_any_extent(device, ops, window, extents):
    starts, valid_lens = torch.tensor(extents, device=device).unbind(1)
    masks = ops.window_mask(starts, valid_lens, window).tolist()
    indices = ops.topk_idxs(starts, valid_lens, window, 1)[:, 0].tolist()
    for (start, valid), mask, row in zip(extents, masks, indices, strict=True):
        newest_columns = {(start - age) % window for age in range(min(valid, window))}
        assert mask == [column in newest_columns for column in range(window)]
        assert row == [
            *(column if column in newest_columns else -1 for column in range(window)),
            window,
        ]
