"""The PyTorch ops that TensorRT-LLM runs on Hopper: the baseline of the demo and the benchmarks.

It keeps upstream's order of ops and its rounding points, and can be captured in a CUDA graph.
Arguments are those of the ops of the same name, with upstream's conventions: indices are i64 and
in range, the last slot of the state is a scratch slot that padding rows index, and masked window
rows must be finite.
"""

import torch
from torch import Tensor

from dspark import reference


def topk_idxs(
    start_pos: Tensor, valid_len: Tensor | None, window_size: int, block_size: int
) -> Tensor:
    column = torch.arange(window_size, device=start_pos.device)
    if valid_len is not None:
        valid_len = valid_len.clamp(0, window_size)
    visible = reference.window_mask(start_pos, valid_len, window_size)
    context = torch.where(visible, column, torch.full_like(visible, -1, dtype=torch.int64))
    block = torch.arange(block_size, device=start_pos.device) + window_size
    keys = torch.cat([context, block.expand(len(start_pos), -1)], 1).int()
    return keys[:, None].expand(-1, block_size, -1).contiguous()


def sparse_attn(
    q: Tensor, kv: Tensor, attn_sink: Tensor, topk_idxs: Tensor, softmax_scale: float
) -> Tensor:
    """Gather a copy of the keys for each query, and compute the attention in f32."""
    index = topk_idxs.long()
    is_masked = ~(index >= 0)
    expanded_kv = kv[:, None].expand(-1, q.shape[1], -1, -1)
    gather_index = index.clamp(min=0)[..., None].expand(-1, -1, -1, q.shape[3])
    keys = expanded_kv.gather(2, gather_index).float()
    logits = (q.float() @ keys.mT * softmax_scale).masked_fill(is_masked[:, :, None], -torch.inf)
    row_max = logits.amax(-1, keepdim=True)
    row_max = torch.where(row_max.isinf(), torch.zeros_like(row_max), row_max)
    probs = (logits - row_max).exp()
    row_sum = probs.sum(-1, keepdim=True) + (attn_sink[:, None] - row_max).exp()
    return (probs @ keys / row_sum).to(q.dtype)


def apply_rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm in f32, and round once."""
    return (reference.apply_rms_norm(x, eps) * weight.float()).to(x.dtype)


def apply_head_norm(q: Tensor, eps: float) -> Tensor:
    """Apply RMSNorm without a weight, rounding to the dtype of `q` after every op."""
    return q * (q.square().mean(-1, keepdim=True) + eps).rsqrt()


def apply_rope(x: Tensor, cos_sin: Tensor, inverse: bool = False) -> Tensor:
    """Apply RoPE in f32 to the last R channels of `x`, and round. `cos_sin` is [..., R/2, 2]."""
    if torch.compiler.is_compiling():  # Inductor fuses nothing across a complex op
        return reference.apply_rope(x.float(), cos_sin, inverse).to(x.dtype)
    nope, rotary = x.split([x.shape[-1] - 2 * cos_sin.shape[-2], 2 * cos_sin.shape[-2]], -1)
    rotation = torch.view_as_complex(cos_sin)
    pairs = torch.view_as_complex(rotary.float().unflatten(-1, (-1, 2)))
    rotated = torch.view_as_real(pairs * (rotation.conj() if inverse else rotation))
    return torch.cat([nope, rotated.flatten(-2).to(x.dtype)], -1)


def window_attention(
    q: Tensor,
    block_kv: Tensor,
    kv_window: Tensor,
    slots: Tensor,
    start_pos: Tensor,
    valid_len: Tensor | None,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor,
    softmax_scale: float,
    eps: float,
    q_norm: bool = True,
) -> Tensor:
    block_size = q.shape[1]
    cos_sin = freqs[start_pos[:, None] + 1 + torch.arange(block_size, device=q.device)]
    queries = apply_rope(apply_head_norm(q, eps) if q_norm else q, cos_sin[:, :, None])
    block = apply_rope(apply_rms_norm(block_kv, kv_norm_weight, eps), cos_sin)
    return attend_prepared(
        queries, block, kv_window, slots, start_pos, valid_len, attn_sink, cos_sin, softmax_scale
    )


def attend_prepared(
    q: Tensor,
    block: Tensor,
    kv_window: Tensor,
    slots: Tensor,
    start_pos: Tensor,
    valid_len: Tensor | None,
    attn_sink: Tensor,
    cos_sin: Tensor,
    softmax_scale: float,
) -> Tensor:
    """Compute `window_attention` from `q` and `block` that are already normalized and rotated."""
    keys = torch.cat([kv_window[slots], block], 1)
    indices = topk_idxs(start_pos, valid_len, kv_window.shape[1], q.shape[1])
    out = sparse_attn(q, keys, attn_sink, indices, softmax_scale)
    return apply_rope(out, cos_sin[:, :, None], inverse=True)


def clear_slot(
    slot: int,
    ctx_len: Tensor,
    valid_len: Tensor,
    initialized: Tensor,
    kv_windows: Tensor | None = None,
    assign: bool = False,
) -> None:
    """Zero one slot. `assign` writes `counter[slot] = 0` as older releases did, which syncs."""
    for counter in (ctx_len, valid_len, initialized):
        if assign:
            counter[slot] = 0
        else:
            counter[slot].zero_()
    if kv_windows is not None:
        kv_windows[slot].zero_()


def advance_slots(
    slots: Tensor,
    num_accepted: Tensor,
    input_positions: Tensor,
    ctx_len: Tensor,
    valid_len: Tensor,
    initialized: Tensor,
    window_size: int,
    position_cap: int | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Clear the scratch slot, advance, and return (old_pos, start_pos, valid)."""
    clear_slot(-1, ctx_len, valid_len, initialized)
    old_pos = torch.where(initialized[slots], ctx_len[slots], input_positions)
    start_pos = old_pos + num_accepted
    if position_cap is not None:
        old_pos, start_pos = old_pos.clamp(max=position_cap), start_pos.clamp(max=position_cap)
    valid = (valid_len[slots] + num_accepted).clamp(max=window_size)
    ctx_len[slots] = start_pos
    valid_len[slots] = valid
    initialized.index_fill_(0, slots, True)
    return old_pos, start_pos, valid


def write_windows(
    kv: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    slots: Tensor,
    frames: Tensor,
    kv_windows: Tensor,
    eps: float,
    mask: Tensor | None = None,
) -> None:
    """Write `kv` [..., S, D] one stage at a time. Where `mask` is false, rewrite the old row."""
    cos_sin = freqs[frames if mask is None else frames * mask]
    columns = frames % kv_windows.shape[2]
    for stage in range(kv_windows.shape[1]):
        window = kv_windows[:, stage]
        rows = apply_rope(apply_rms_norm(kv[..., stage, :], norm_weight[stage], eps), cos_sin)
        if mask is not None:
            rows = torch.where(mask[..., None], rows, window[slots, columns])
        window[slots, columns] = rows


def commit(
    kv: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    slots: Tensor,
    num_accepted: Tensor,
    input_positions: Tensor,
    ctx_len: Tensor,
    valid_len: Tensor,
    initialized: Tensor,
    kv_windows: Tensor,
    eps: float,
) -> tuple[Tensor, Tensor]:
    """Run a decode step up to its attention on `kv` [G, B+1, S, D]. Return (start_pos, valid).

    Advance the slots, backfill all accepted rows but the last under a mask, then write the last.
    """
    counters = ctx_len, valid_len, initialized
    old_pos, start_pos, valid = advance_slots(
        slots, num_accepted, input_positions, *counters, kv_windows.shape[2]
    )
    last_index = num_accepted - 1
    offsets = torch.arange(kv.shape[1] - 1, device=kv.device)
    frames, mask = old_pos[:, None] + 1 + offsets, offsets < last_index[:, None]
    write_windows(kv[:, :-1], norm_weight, freqs, slots[:, None], frames, kv_windows, eps, mask)
    last_kv = kv[torch.arange(len(kv), device=kv.device), last_index]
    write_windows(last_kv, norm_weight, freqs, slots, start_pos, kv_windows, eps)
    return start_pos, valid


def markov_draft(
    w1: Tensor,
    w2: Tensor,
    logits: Tensor,
    anchors: Tensor,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    logits_out: Tensor | None = None,
) -> Tensor:
    """Multiply by all of `w2` at each position. Gumbel noise comes from PyTorch's generator."""
    tokens = [anchors]
    for k, base_logits in enumerate(logits.unbind(1)):
        scores = base_logits + w1[tokens[-1]] @ w2.T
        if logits_out is not None:
            logits_out[:, k] = scores
        if temperature is not None:
            noise = torch.empty_like(scores, dtype=torch.float32).exponential_().log()
            scores = scores - temperature[:, None] * noise
        tokens.append(scores.argmax(1))
    return torch.stack(tokens[1:], 1)
