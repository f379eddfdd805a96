"""The arithmetic of the engines' CUDA kernels in PyTorch. It shares none with dspark's ops."""

import torch

from dspark.patching.overrides import TRUSTED_PACKAGES

# These modules supply the engines' CUDA kernels on a CPU, which is no override by a third party.
TRUSTED_PACKAGES.update(["reference_kernels", "cpu_vllm", "cpu_sglang"])


def apply_rms_norm(x, eps, weight=1):
    return x.float() * torch.rsqrt(x.float().square().mean(-1, keepdim=True) + eps) * weight


def apply_rope(x, cos_sin):
    """`cos_sin` is complex [tokens, 32]. The result is fp32."""
    pairs = torch.view_as_complex(x[..., -64:].float().unflatten(-1, (32, 2)).contiguous())
    rotated = pairs * (cos_sin if x.dim() == 2 else cos_sin[:, None])
    return torch.cat([x[..., :-64].float(), torch.view_as_real(rotated).flatten(-2)], -1)


def _get_page_views(pages, page_size):
    """Return views of each row's 576 bytes of data and 8 bytes of scales."""
    data, scales, _ = (
        pages.view(torch.uint8).flatten(1).tensor_split([page_size * 576, page_size * 584], 1)
    )
    return data.unflatten(1, (page_size, 576)), scales.unflatten(1, (page_size, 8))


def store_rows(pages, page_size, slots, rows):
    rows, slots = rows[slots >= 0], slots[slots >= 0].long()
    groups = rows[:, :448].unflatten(1, (7, 64))
    exponents = (groups.abs().amax(2).clamp(min=1e-4).double() / 448).log2().ceil().float()
    fp8_values = (groups / exponents.exp2()[..., None]).to(torch.float8_e4m3fn).flatten(1)
    parts = [part.view(torch.uint8) for part in (fp8_values, rows[:, 448:].bfloat16().contiguous())]
    (data, scales), index = (
        _get_page_views(pages, page_size),
        (slots // page_size, slots % page_size),
    )
    data[index], scales[..., :7][index] = torch.cat(parts, 1), (exponents + 127).byte()


def load_rows(pages, page_size, slots):
    index = slots.long() // page_size, slots.long() % page_size
    data, scales = (view[index] for view in _get_page_views(pages, page_size))
    fp8_values = data[..., :448].contiguous().view(torch.float8_e4m3fn).float()
    factors = (scales[..., :7].float() - 127).exp2().repeat_interleave(64, -1)
    return torch.cat([fp8_values * factors, data[..., 448:].contiguous().view(torch.bfloat16)], -1)


def flash_mla_with_kvcache(
    q, k_cache, indices, topk_length, attn_sink, softmax_scale, out=None, **_
):
    mask = (indices >= 0) & (torch.arange(indices.shape[2]) < topk_length[:, None, None])
    keys = load_rows(k_cache, k_cache.shape[1], indices[:, 0].clamp(min=0)).where(mask.mT, 0)
    scores = (q[:, 0].float() @ keys.mT * softmax_scale).where(mask, -torch.inf)
    sinks = attn_sink[: q.shape[2], None].expand(len(q), -1, 1)
    weights = torch.cat([scores, sinks], 2).softmax(2)[..., :-1].nan_to_num()
    result = (weights @ keys)[:, None].to(q.dtype)
    return result if out is None else out.copy_(result), None
