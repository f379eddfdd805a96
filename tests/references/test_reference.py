"""Check the reference, on which all other tests rely, against scalar loops and SDPA."""

import itertools
import math

import pytest
import torch
from cases import TINY, make_case, make_rope_table
from torch.nn.functional import scaled_dot_product_attention

from dspark import reference

FLOAT64_TOLERANCE = dict(rtol=1e-11, atol=1e-11)


def normalize_row(row, eps):
    return row / math.sqrt(sum(x * x for x in row.tolist()) / len(row) + eps)


def rotate_row(row, cos_sin, direction=1):
    """Apply RoPE to the last channels of `row`, as one complex product per pair."""
    channels = row.tolist()
    for pair, (cos, sin) in enumerate(cos_sin.tolist()):
        offset = len(channels) - 2 * len(cos_sin) + 2 * pair
        product = complex(*channels[offset : offset + 2]) * complex(cos, direction * sin)
        channels[offset : offset + 2] = product.real, product.imag
    return row.new_tensor(channels)


def attend_query(query, keys, sink, scale):
    weights = [math.exp(scale * float(query @ key)) for key in keys]
    weighted_sum = sum(
        (w * key for w, key in zip(weights, keys, strict=True)), torch.zeros_like(query)
    )
    return weighted_sum / (sum(weights) + math.exp(sink))


def make_float64_case(op, num_rows):
    return make_case(op, "cpu", num_rows).map(lambda t: t.double() if t.is_floating_point() else t)


@pytest.mark.parametrize("seed", range(3))
def test_sparse_attn_matches_scalar_loops(seed):
    torch.manual_seed(seed)
    q, kv, sink = (torch.randn(shape).double() for shape in [(2, 5, 3, 16), (2, 40, 16), (3,)])
    indices = torch.randint(-1, 40, (2, 5, 12))
    indices[0, 0, ::2], indices[1, 1] = -1, -1
    out = reference.sparse_attn(q, kv, sink, indices, 0.25)
    for g, m, h in itertools.product(range(2), range(5), range(3)):
        keys = [kv[g, i] for i in indices[g, m] if i >= 0]
        torch.testing.assert_close(
            out[g, m, h], attend_query(q[g, m, h], keys, sink[h], 0.25), **FLOAT64_TOLERANCE
        )


def test_sparse_attn_matches_sdpa_without_sink():
    q, kv = torch.randn(2, 4, 5, 16).double(), torch.randn(2, 9, 16).double()
    indices, no_sink = torch.arange(9).expand(2, 4, 9), torch.full((5,), -math.inf)
    keys = kv[:, None].expand(2, 4, 9, 16)
    expected = scaled_dot_product_attention(q, keys, keys)
    torch.testing.assert_close(
        reference.sparse_attn(q, kv, no_sink, indices, 0.25), expected, **FLOAT64_TOLERANCE
    )


@pytest.mark.parametrize("q_norm", [True, False])
def test_window_attention_matches_scalar_loops(q_norm):
    case = make_float64_case("window_attention", num_rows=4).replace(q_norm=q_norm, eps=0.1)
    out = reference.window_attention(**case.arguments)
    requests = zip(
        *(case[name].tolist() for name in ("slots", "start_pos", "valid_len")), strict=True
    )
    for g, (slot, start, valid) in enumerate(requests):
        cos_sin = case["freqs"][start + 1 :]
        keys = [case["kv_window"][slot, (start - age) % TINY.window] for age in range(valid)]
        for i, row in enumerate(case["block_kv"][g]):
            keys.append(rotate_row(normalize_row(row, 0.1) * case["kv_norm_weight"], cos_sin[i]))
        for i, h in itertools.product(range(TINY.block), range(TINY.heads)):
            query = normalize_row(case["q"][g, i, h], 0.1) if q_norm else case["q"][g, i, h]
            result = attend_query(
                rotate_row(query, cos_sin[i]), keys, case["attn_sink"][h], TINY.dim**-0.5
            )
            torch.testing.assert_close(
                out[g, i, h], rotate_row(result, cos_sin[i], -1), **FLOAT64_TOLERANCE
            )


def test_write_windows_matches_scalar_loops():
    case = make_float64_case("write_windows", num_rows=4).replace(eps=0.1)
    expected = case["kv_windows"].clone()
    for rows, slot, position in zip(case["kv"], case["slots"], case["frames"], strict=True):
        for stage, row in enumerate(rows):
            scaled = normalize_row(row, 0.1) * case["norm_weight"][stage]
            expected[slot, stage, position % TINY.window] = rotate_row(
                scaled, case["freqs"][position]
            )
    reference.write_windows(**case.arguments)
    torch.testing.assert_close(case["kv_windows"], expected, equal_nan=True, **FLOAT64_TOLERANCE)


@pytest.mark.parametrize("shape", [(2, 5, 16), (2, 5, 3, 16)])
def test_apply_rope_round_trips_with_inverse(shape):
    x, cos_sin = torch.randn(shape), make_rope_table(9, 8)[4:]
    cos_sin = cos_sin[:, None] if len(shape) == 4 else cos_sin
    rotated = reference.apply_rope(x, cos_sin)
    assert torch.equal(rotated[..., :8], x[..., :8])
    assert (rotated[..., 8:] != x[..., 8:]).all()
    torch.testing.assert_close(
        reference.apply_rope(rotated, cos_sin, inverse=True), x, rtol=0, atol=1e-5
    )
