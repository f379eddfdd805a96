"""An invalid argument raises before anything is written, and the message names the argument."""

import math
import re

import pytest
import torch
from cases import FLASH, TINY, all_ops, assert_same_bits, make_case, parametrize_ops

from dspark.kernels.runtime.errors import ArgumentError
from dspark.ops.checks import LIMITS

RING, NORM = "fused_dsv4_dspark_attention", "cute_dsl_dspark_rmsnorm_rope"


def assert_rejected(case, error, message):
    before = case.clone()
    with pytest.raises(error, match=message) as raised:
        case()
    assert isinstance(raised.value, ArgumentError)  # and not an internal error
    assert_same_bits(case.mutated.values(), before.mutated.values())


@all_ops
def test_op_rejects_none_for_required_tensor(device, op):
    case = make_case(op, device)
    case()  # an earlier call with the same shapes must not disable the check
    required = [a.name for a in case.overload._schema.arguments if a.type == torch.TensorType.get()]
    assert required
    for name in required:
        message = f"^{name}: expected a tensor, got None"
        assert_rejected(case.replace(**{name: None}), TypeError, message)


@all_ops
def test_op_rejects_wrong_dtype(device, op):
    case = make_case(op, device)
    for name in case.tensors:
        invalid = case.map(torch.Tensor.double, [name])
        assert_rejected(
            invalid, TypeError, rf"^{re.escape(name)}: expected dtype .+, got torch.float64"
        )


@all_ops
def test_op_rejects_wrong_rank(device, op):
    case = make_case(op, device)
    for name in case.tensors:
        invalid = case.map(lambda tensor: tensor[None], [name])
        assert_rejected(
            invalid,
            ValueError,
            rf"^{re.escape(name)}: expected (shape \[|2 to 4 axes).+, got \[1, ",
        )


@parametrize_ops(lambda case: len(case.op_info.batched) > 1)
def test_op_rejects_mismatched_batch_sizes(device, op):
    case = make_case(op, device)
    first, *others = case.op_info.batched
    first = "the prepared batch" if op.startswith(("_commit", "_attend")) else first
    for name in others:
        invalid = case.map(lambda tensor: tensor[:2], [name])
        expected = f"{len(case[name])} as in {re.escape(first)}"
        assert_rejected(
            invalid, ValueError, rf"^{re.escape(name)}: expected \S+ = {expected}, got 2"
        )


@pytest.mark.parametrize(
    ("op", "name", "axis", "message"),
    [
        ("reset_slots", "valid_len", 0, "N = 5 as in ctx_len, got 4"),
        ("reset_slots", "kv_windows", 0, "N = 5 as in ctx_len, got 4"),
        ("advance_slots", "initialized", 0, "N = 5 as in ctx_len, got 4"),
        ("advance_slots", "topk_out", 2, r"W\+B = 11 indices in a row, got 10"),
        ("write_windows", "kv", 1, "S = 3 as in kv_windows, got 2"),
        ("write_windows", "norm_weight", 1, "D = 8 as in kv_windows, got 7"),
        ("write_windows", "freqs", 2, "size 2, got 1"),
        ("window_attention", "block_kv", 1, "B = 3 as in q, got 2"),
        ("window_attention", "kv_window", 2, "D = 8 as in q, got 7"),
        ("window_attention", "attn_sink", 0, "H = 4 as in q, got 3"),
        ("window_attention", "kv_norm_weight", 0, "D = 8 as in q, got 7"),
        ("sparse_attn", "kv", 2, "D = 8 as in q, got 7"),
        ("sparse_attn", "attn_sink", 0, "H = 4 as in q, got 3"),
        ("sparse_attn", "topk_idxs", 1, "M = 3 as in q, got 2"),
        (RING, "inverse_rope_freqs", 1, "B = 3 as in q, got 2"),
        (f"{RING}.paged", "kv_pages", 1, "a page size P in .+, got 31"),
        (NORM, "weight", 0, "norm_dim = 8 as in x, got 7"),
        (NORM, "freqs", 1, "at least 2 pairs, got 1"),
        ("cute_dsl_dspark_backfill", "kv", 2, r"S\*D = 24 as in windows, got 23"),
    ],
)
def test_op_rejects_dimension_smaller_by_one(device, op, name, axis, message):
    case = make_case(op, device).map(lambda t: t.narrow(axis, 0, t.shape[axis] - 1), [name])
    assert_rejected(case, ValueError, f"^{name}: expected {message}")


@pytest.mark.parametrize(
    ("op", "name"),
    [
        ("write_windows", "kv"),
        ("window_attention", "block_kv"),
        ("window_attention", "kv_window"),
        ("window_attention", "attn_sink"),
        ("window_attention", "freqs"),
        ("sparse_attn", "kv"),
        (RING, "draft_block"),
        (RING, "kv_cache"),
        (f"{RING}.paged", "kv_pages"),
        (NORM, "freqs"),
        (f"{NORM}_cache_write", "kv_cache"),
        ("cute_dsl_dspark_backfill", "kv"),
    ],
)
def test_op_rejects_mismatched_dtypes(device, op, name):
    case = make_case(op, device).map(torch.Tensor.half, [name])
    assert_rejected(case, TypeError, f"^{name}: expected dtype .+, got torch.float16")


@pytest.mark.parametrize(
    ("op", "name", "value"),
    [
        ("window_mask", "window_size", 0),
        ("window_mask", "window_size", 1025),
        ("topk_idxs", "block_size", 0),
        ("topk_idxs", "block_size", 17),
        ("advance_slots", "window_size", -8),
        ("advance_slots", "position_cap", -1),
        ("write_windows", "eps", -0.5),
        ("write_windows", "eps", math.nan),
        ("window_attention", "eps", math.inf),
        ("window_attention", "softmax_scale", math.nan),
        ("window_attention", "softmax_scale", -0.5),
        ("sparse_attn", "softmax_scale", -math.inf),
        (NORM, "rope_dim", 3),
        (NORM, "rope_dim", 10),
        (NORM, "norm_dim", 6),
        (NORM, "num_heads", 5),
        (NORM, "weight", None),
        (f"{NORM}_draft_block", "eps", -1.0),
    ],
)
def test_op_rejects_invalid_scalar(device, op, name, value):
    case = make_case(op, device).replace(**{name: value})
    assert_rejected(case, ValueError, f"^{name}: expected .+, got {value}")


@pytest.mark.parametrize(
    ("op", "dimension", "field"),
    [
        ("window_attention", "B", "block"),
        ("window_attention", "H", "heads"),
        ("window_attention", "D", "dim"),
        ("window_attention", "W", "window"),
        ("write_windows", "S", "stages"),
    ],
)
def test_op_rejects_dimension_above_limit(device, op, dimension, field):
    min_size, max_size = LIMITS[dimension]
    case = make_case(op, device, 1, TINY._replace(**{field: max_size + 1}))
    assert_rejected(
        case, ValueError, f"expected {dimension} from {min_size} to {max_size}, got {max_size + 1}"
    )


def test_op_rejects_too_many_rows_or_indices(device):
    assert_rejected(
        make_case("window_mask", device, 65537), ValueError, "^start_pos: expected G from"
    )
    assert_rejected(
        make_case("sparse_attn", device, width=2049), ValueError, "^topk_idxs: expected k from"
    )


def test_op_rejects_draft_block_with_too_few_rows(device):
    case = make_case(RING, device).map(lambda block: block[:, :2], ["draft_block"])
    assert_rejected(case, ValueError, "^draft_block: expected at least B = 3 rows as in q, got 2")


@parametrize_ops(lambda case: case.cos_sin_names)
def test_op_rejects_non_interleaved_cos_sin(device, op):
    case = make_case(op, device)
    planar = case.map(lambda freqs: freqs.mT.contiguous().mT, case.cos_sin_names)
    assert_rejected(planar, ValueError, "freqs: expected .*contiguous.*, got strides")


@parametrize_ops(lambda case: case.cos_sin_names and "rope_dim" not in case.arguments)
def test_op_rejects_rope_incompatible_with_head_dim(device, op):
    odd_head_dim = make_case(op, device, 1, TINY._replace(dim=9))
    assert_rejected(odd_head_dim, ValueError, "expected an even head dimension D, got 9")
    too_wide = make_case(op, device, 1, TINY._replace(rope=FLASH.rope))
    assert_rejected(too_wide, ValueError, "freqs: expected at most D/2 = 4 pairs, got 32")


@parametrize_ops(lambda case: case.mutated)
def test_op_rejects_expanded_mutated_tensor(device, op):
    case = make_case(op, device)
    for name in case.mutated:
        invalid = case.map(lambda tensor: tensor[:1].expand_as(tensor), [name])
        assert_rejected(invalid, ValueError, f"^{re.escape(name)}: expected memory of its own")


@pytest.mark.gpu
@parametrize_ops(lambda case: len(case.tensors) > 1)
def test_op_rejects_cpu_tensor_among_cuda_tensors(device, op):
    case = make_case(op, device)
    case()  # an earlier call with the same shapes must not disable the check
    for name in case.tensors:
        invalid = case.map(torch.Tensor.cpu, [name])
        assert_rejected(invalid, ValueError, r"expected device .+ as \S+, got (cpu|cuda)")
