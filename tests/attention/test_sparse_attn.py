"""`sparse_attn` with arbitrary indices and index counts."""

import math

import pytest
import torch
from cases import (
    FLASH,
    H100,
    NUM_ROW_KINDS,
    ODD,
    SMALL_TARGET,
    TINY,
    assert_accurate,
    assert_same_bits,
    make_case,
    record_kernel_names,
    select_by_device,
)

ONE_QUERY = ODD._replace(block=1)


@pytest.mark.parametrize(
    "num_indices",
    [
        1,
        128,  # fills the main tile
        129,  # one index in the tail
        144,  # fills the smallest tail
        145,
        256,  # both tiles full
        257,  # the main tile doubles
    ],
)
def test_sparse_attn_matches_reference_at_boundary_index_counts(device, num_indices):
    case = make_case("sparse_attn", device, 2, ONE_QUERY, width=num_indices)
    # The last index selects the key with the highest score, so dropping it changes the output.
    case["kv"][:, 0], case["topk_idxs"][..., -1] = case["q"][:, 0, 0], 0
    case.check()


@pytest.mark.parametrize(
    "geometry",
    [
        TINY._replace(block=1, heads=1),  # a tile with one row in use
        TINY._replace(heads=65, dim=65),  # one head past a tile, odd D one past a chunk
        FLASH._replace(block=1),
    ],
    ids=str,
)
def test_sparse_attn_matches_reference_at_boundary_shapes(device, geometry):
    make_case("sparse_attn", device, 2, geometry).check()


@pytest.mark.parametrize(
    "num_heads", [8, *(pytest.param(h, marks=pytest.mark.gpu) for h in (16, 32, 64, 128))]
)
@pytest.mark.parametrize("num_indices", [133, 135, 192, 256])
def test_sparse_attn_matches_reference_at_engine_index_counts(device, num_heads, num_indices):
    num_rows, block_size = select_by_device((NUM_ROW_KINDS, 5), (1, 1))
    geometry = FLASH._replace(heads=num_heads, block=block_size)
    make_case("sparse_attn", device, num_rows, geometry, mixed=True, width=num_indices).check()


@pytest.mark.gpu
@pytest.mark.parametrize("num_indices", [133, 256, 1024])
def test_sparse_attn_matches_reference_on_small_target(device, num_indices):
    make_case(
        "sparse_attn",
        device,
        NUM_ROW_KINDS,
        FLASH,
        mixed=True,
        target=SMALL_TARGET,
        width=num_indices,
    ).check()


@pytest.fixture
def make_transposed_case(device, hopper):
    """Return a factory of cases that run on the transposed kernel."""

    def make_checked_case(num_rows, num_heads, num_indices, **options):
        geometry = FLASH._replace(heads=num_heads)
        case = make_case("sparse_attn", device, num_rows, geometry, width=num_indices, **options)
        case()
        assert record_kernel_names(case, device) == ["sparse_attn_transposed"]
        return case

    return make_checked_case


# The kernel processes 64 keys per stage, or 16 in a short last stage, and 8 or 16 heads per tile.
@pytest.mark.gpu
@pytest.mark.parametrize(
    ("num_heads", "num_indices"),
    [*((8, k) for k in (0, 1, 16, 17, 64, 65, 80, 81, 2048)), (3, 133), (12, 145), (40, 257)],
)
def test_transposed_kernel_is_batch_invariant_on_mixed_batches(
    make_transposed_case, num_heads, num_indices
):
    case = make_transposed_case(3 * NUM_ROW_KINDS, num_heads, num_indices, mixed=True)
    full_out = case.check()
    case.target = H100._replace(num_sms=7)  # so that each program processes many queries
    assert_same_bits(case(), full_out)
    assert_same_bits(case.take_rows([1, 0])(), full_out[[1, 0]])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("max_index", [0, 70, 132])
def test_transposed_kernel_rescales_at_any_max_score_index(make_transposed_case, dtype, max_index):
    case = make_transposed_case(2, 8, 133, dtype=dtype)
    case["topk_idxs"][1, :, :64] = -1  # the first stage is fully masked
    case["kv"][:, 0], case["topk_idxs"][..., max_index] = 8 * case["q"][:, 0, 0], 0
    case.check()


def test_sparse_attn_returns_zeros_without_keys(device):
    case = make_case("sparse_attn", device, 1)
    case["attn_sink"][0] = -math.inf  # 0 / 0 in a naive softmax
    masked = case.replace(topk_idxs=torch.full_like(case["topk_idxs"], -1))
    no_indices = case.replace(topk_idxs=case["topk_idxs"][..., :0])
    for empty_case in (masked, no_indices, masked.replace(kv=case["kv"][:, :0])):
        assert (empty_case.check() == 0).all()


def test_sparse_attn_returns_nan_only_for_query_with_out_of_bounds_index(device):
    case = make_case("sparse_attn", device, 2)
    case["topk_idxs"][0, 1, 0] = case["kv"].shape[1]
    case["topk_idxs"][1, 2, -1] = 2**32 + 1
    assert case.check().isnan().flatten(2).all(2).nonzero().tolist() == [[0, 1], [1, 2]]


def test_sparse_attn_ignores_negative_index(device):
    case = make_case("sparse_attn", device, 1, dtype=torch.float32)
    case["topk_idxs"][..., 0] = -1
    assert_accurate(case(), case.replace(topk_idxs=case["topk_idxs"][..., 1:])())


@pytest.mark.parametrize(
    ("sink", "key_probability"), [(-math.inf, 1), (0, 3 / 4), (math.log(9), 1 / 4)]
)
def test_sparse_attn_does_not_scale_sink(device, sink, key_probability):
    case = make_case("sparse_attn", device, 1, dtype=torch.float32)
    case["q"].zero_()
    case["attn_sink"].fill_(sink)
    out = case.replace(topk_idxs=torch.ones_like(case["topk_idxs"][..., :3]))()
    torch.testing.assert_close(out, (key_probability * case["kv"][0, 1]).expand_as(out))
