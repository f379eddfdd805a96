"""Arithmetic and indexing shared by the references."""

import torch
from torch import Tensor


def apply_rms_norm(x: Tensor, eps: float) -> Tensor:
    x = upcast_to_float(x)
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + eps)


def apply_rope(x: Tensor, cos_sin: Tensor, inverse: bool = False) -> Tensor:
    """Rotate adjacent pairs of the last R channels of `x` by `cos_sin` [..., R/2, 2]."""
    nope_dim = x.shape[-1] - 2 * cos_sin.shape[-2]
    even, odd = x[..., nope_dim::2], x[..., nope_dim + 1 :: 2]
    cos, sin = cos_sin[..., 0], -cos_sin[..., 1] if inverse else cos_sin[..., 1]
    pairs = torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1)
    return torch.cat([x[..., :nope_dim], pairs.flatten(-2)], -1)


def quantize_fp8(x: Tensor, group_size: int, min_amax: float = 1e-4) -> tuple[Tensor, Tensor]:
    """Return `x` as e4m3 values in `x.dtype`, and a power-of-two scale per channel group."""
    num_channels = x.shape[-1]
    groups = torch.nn.functional.pad(x, (0, -num_channels % group_size)).unflatten(
        -1, (-1, group_size)
    )
    mantissa, exponent = torch.frexp(groups.abs().nan_to_num(0).amax(-1).clamp(min=min_amax))
    scales = torch.exp2(exponent.to(x.dtype) - 9 + (mantissa > 448 / 512))
    fp8_values = (groups / scales[..., None]).clamp(-448, 448).to(torch.float8_e4m3fn)
    return fp8_values.to(x.dtype).flatten(-2)[..., :num_channels], scales


def round_through_fp8(x: Tensor, group_size: int) -> Tensor:
    fp8_values, scales = quantize_fp8(x, group_size)
    return fp8_values * scales.repeat_interleave(group_size, -1)[..., : x.shape[-1]]


def make_keys(
    kv: Tensor,
    weight: Tensor,
    cos_sin: Tensor,
    eps: float,
    rounding: str | None,
    dtype: torch.dtype | None = None,
) -> Tensor:
    """Apply RMSNorm and RoPE to `kv`. With `rounding`, also round through `dtype` and FP8."""
    keys = apply_rms_norm(kv, eps) * weight
    if rounding is None:
        return apply_rope(keys, cos_sin)
    dtype = dtype or kv.dtype
    keys = apply_rope(keys.to(dtype).to(keys.dtype), cos_sin).to(dtype).to(keys.dtype)
    if rounding == "v41":
        return round_through_fp8(keys, 32)
    nope_dim = keys.shape[-1] - 2 * cos_sin.shape[-2]
    return torch.cat([round_through_fp8(keys[..., :nope_dim], 64), keys[..., nope_dim:]], -1)


def compute_attention(
    q: Tensor, keys: Tensor, visible: Tensor, attn_sink: Tensor, scale: float
) -> Tensor:
    """Compute attention with a sink: `q` [..., H, D], `keys` [..., k, D], `visible` [..., k]."""
    keys = keys.masked_fill(~visible[..., None], 0)
    logits = (q @ keys.mT * scale).masked_fill(~visible[..., None, :], -torch.inf)
    sink = attn_sink.to(logits.dtype).clamp(max=torch.finfo(logits.dtype).max)  # inf - inf is NaN
    sink = sink[:, None].expand(*logits.shape[:-1], 1)
    probs = torch.cat([logits, sink], -1).softmax(-1)[..., :-1]
    return probs.masked_fill(~visible[..., None, :], 0) @ keys


def upcast_to_float(x: Tensor) -> Tensor:
    return x if x.dtype == torch.float64 else x.float()


def is_in_range(index: Tensor, size: int) -> Tensor:
    return (index >= 0) & (index < size)


def gather_rows(table: Tensor, index: Tensor, mask: Tensor) -> Tensor:
    """Return `table[index]` where `mask` is true, and zeros elsewhere, where `index` is ignored."""
    if len(table) == 0:
        return table.new_zeros(index.shape + table.shape[1:])
    rows = table[index * mask]
    return rows.masked_fill(~mask.reshape(mask.shape + (1,) * (table.dim() - 1)), 0)


def append_block_mask(visible: Tensor, block_size: int) -> Tensor:
    return torch.cat([visible, visible.new_ones(len(visible), block_size)], 1)
