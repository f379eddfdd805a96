"""Tensors poisoned with NaN, unusual memory layouts, and comparisons."""

import math

import torch

from dspark.testing import compute_relative_error

# The bound on ‖actual - expected‖ / ‖expected‖ per request. fp16 has three more bits than bf16.
TOLERANCE = {torch.bfloat16: 4e-3, torch.float16: 5e-4, torch.float32: 1e-5}


def make_rope_table(num_positions, rope_dim, device="cpu", theta=10000.0):
    """Return fp32 [num_positions, rope_dim/2, 2]: the cosine and sine of each angle."""
    inv_freqs = theta ** (-torch.arange(0, rope_dim, 2) / max(rope_dim, 1))
    angles = torch.outer(torch.arange(num_positions).float(), inv_freqs)
    return torch.stack([angles.cos(), angles.sin()], -1).to(device)


def make_poisoned_tensor(shape, dtype, device):
    """Return a tensor whose rows cycle through NaN, Inf and -Inf."""
    values = torch.tensor([math.nan, math.inf, -math.inf], dtype=dtype)
    rows = values[torch.arange(math.prod(shape[:-1])) % 3].to(device)
    return rows.view(*shape[:-1], 1).expand(shape).clone(memory_format=torch.contiguous_format)


def randomize_tensor(tensor):
    tensor.copy_(torch.randn(tensor.shape))


def view_as_bits(tensor):
    """View `tensor` as integers, so that equality covers NaN and the sign of zero."""
    int_dtypes = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
    return tensor.view(int_dtypes[tensor.element_size()])


def get_storage_bytes(tensor):
    """Return the whole storage of `tensor`, including the bytes outside the view."""
    return tensor.new_empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())


def as_tuple(results):
    return () if results is None else (results,) if torch.is_tensor(results) else tuple(results)


def assert_same_bits(actual, expected):
    for actual_tensor, expected_tensor in zip(as_tuple(actual), as_tuple(expected), strict=True):
        assert actual_tensor.dtype == expected_tensor.dtype, (
            f"dtype: expected {expected_tensor.dtype}, got {actual_tensor.dtype}"
        )
        torch.testing.assert_close(
            view_as_bits(actual_tensor), view_as_bits(expected_tensor), rtol=0, atol=0
        )


def assert_accurate(actual, expected):
    """Assert that integers are equal, and floats have the same NaNs and are within `TOLERANCE`."""
    assert actual.shape == expected.shape, f"shape: expected {expected.shape}, got {actual.shape}"
    if not actual.is_floating_point():
        return assert_same_bits(actual, expected)
    nan_mask = expected.isnan()
    assert torch.equal(actual.isnan(), nan_mask), (
        f"NaN differs in rows {(actual.isnan() != nan_mask).flatten(1).any(1).nonzero().tolist()}"
    )
    error = compute_relative_error(
        actual.masked_fill(nan_mask, 0), expected.masked_fill(nan_mask, 0)
    )
    assert error <= TOLERANCE[actual.dtype], f"relative error {error:.2e} in {actual.dtype}"


def _embed_in_poisoned(tensor, shape, select):
    """Copy `tensor` into the view `select` of a poisoned tensor of `shape`."""
    fill_value = math.nan if tensor.is_floating_point() else 1
    return select(tensor.new_full(shape, fill_value)).copy_(tensor)


def make_misaligned(tensor):
    """Return a contiguous copy that starts one element past an aligned address."""
    return _embed_in_poisoned(tensor, [tensor.numel() + 2], lambda t: t[1:-1].view(tensor.shape))


def make_fused_slice(tensor):
    """Return a copy that is an aligned slice of a wider projection's last dimension."""
    *outer, num_channels = tensor.shape
    return _embed_in_poisoned(tensor, [*outer, num_channels + 32], lambda t: t[..., 16:-16])


def make_strided(tensor):
    """Return a copy with a step of 2 in each dimension, so that no stride is 1."""
    every_other = (slice(None, None, 2),) * tensor.dim()
    return _embed_in_poisoned(tensor, [2 * size for size in tensor.shape], lambda t: t[every_other])


def make_transposed(tensor):
    """Return a copy in column-major order."""
    dims = list(reversed(range(tensor.dim())))
    return _embed_in_poisoned(tensor, tensor.shape[::-1], lambda t: t.permute(dims))
