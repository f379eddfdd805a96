"""The references of `dspark.ops.markov`. They compute every bias, and prune nothing."""

import torch
from torch import Tensor

from dspark.reference.common import is_in_range, upcast_to_float


def markov_draft(
    logits: Tensor,
    anchors: Tensor,
    w1: Tensor,
    w2: Tensor,
    top_tokens: Tensor | None = None,
    top_biases: Tensor | None = None,
    draft_to_target: Tensor | None = None,
    temperature: Tensor | None = None,
    seeds: Tensor | None = None,
    positions: Tensor | None = None,
    fp32_sum: bool = False,
    counters: Tensor | None = None,
    bias_lut: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    sequence = [anchors.long()]
    for step, step_logits in enumerate(logits.unbind(1)):
        scores = add_biases(step_logits, compute_biases(sequence[-1], w1, w2, bias_lut), fp32_sum)
        if temperature is not None and seeds is not None and positions is not None:
            noise = compute_gumbel_noise(generate_random_bits(seeds, positions, step, len(w2)))
            scores = perturb_scores(scores, temperature, noise)
        token = replace_nan(scores).argmax(1)
        sequence.append(token if draft_to_target is None else draft_to_target[token].long())
    tokens = torch.stack(sequence[1:], 1)
    if counters is not None and len(tokens):
        counters += counters.new_tensor([1, len(tokens), 0, len(tokens), 1])
    return tokens, torch.full_like(tokens, -1, dtype=torch.int32)


def markov_scores(
    logits: Tensor,
    anchors: Tensor,
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    logits_out: Tensor,
    fp32_sum: bool = False,
    rows: Tensor | None = None,
    bias_lut: Tensor | None = None,
) -> None:
    biases = compute_biases(get_previous_tokens(anchors, tokens), w1, w2, bias_lut)
    _store_scores(logits_out, rows, add_biases(logits, biases, fp32_sum))


def markov_checked_scores(
    logits: Tensor,
    anchors: Tensor,
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    logits_out: Tensor,
    fp32_sum: bool,
    rows: Tensor | None,
    bias_lut: Tensor | None,
    top_tokens: Tensor,
    top_biases: Tensor,
    draft_to_target: Tensor | None = None,
    scatter_scores: bool = False,
) -> None:
    previous = get_previous_tokens(anchors, tokens)
    biases = compute_biases(previous, w1, w2, bias_lut)
    table_row = previous * is_in_range(previous, len(w1))
    is_current = _is_table_current(biases, top_tokens[table_row].long(), top_biases[table_row])
    target_ids = torch.arange(len(w2), device=w2.device)
    target_ids = target_ids if draft_to_target is None else draft_to_target
    min_score = max(torch.finfo(logits_out.dtype).min, -(2.0**64))
    point_mass = torch.where(target_ids == tokens[..., None], 0.0, min_score)
    scores = replace_nan(add_biases(logits, biases, fp32_sum))
    scores = scores.where(is_current[..., None], point_mass)
    if scatter_scores:
        mask = is_in_range(target_ids, len(w1))
        filled = scores.new_full((*tokens.shape, len(w1)), -torch.inf)
        scores = filled.index_copy(2, target_ids[mask].long(), scores[..., mask])
    _store_scores(logits_out, rows, scores)


def compute_checksums(words: Tensor) -> Tensor:
    index = torch.arange(words.numel(), device=words.device).view(words.shape)
    row_sums = _hash_index(index, words.long()).sum(1)
    return torch.nn.functional.pad(row_sums, (0, -len(words) % 256)).view(-1, 256).sum(1)


def generate_random_bits(seeds: Tensor, positions: Tensor, step: int, vocab_size: int) -> Tensor:
    """Return int64 [G, V], uniform below 2**32. SplitMix64 makes the key that hashes each id."""
    offset = (positions.long() * 16 + step) * _to_signed(0x9E3779B97F4A7C15)
    state = _mix_splitmix64(seeds.long() + _to_signed(0xD1B54A32D192ED03))
    key = _mix_splitmix64(state + offset)[:, None]
    hashes = _hash_index(torch.arange(vocab_size, device=seeds.device), key)
    return (hashes ^ (key >> 32)) * 0xC2B2AE35 % 2**32


def compute_gumbel_noise(random_bits: Tensor) -> Tensor:
    uniform = ((random_bits.float() + 0.5) / 2**32).clamp(max=1 - 2**-24)
    return -(-torch.log1p(-uniform)).log()


def perturb_scores(scores: Tensor, temperature: Tensor, noise: Tensor) -> Tensor:
    """Return `scores / temperature + noise` [G, V], scaled so that neither factor exceeds 1."""
    scale = temperature.where(temperature > 0, 0)[:, None]
    return scores * scale.clamp(min=1).reciprocal() + scale.clamp(max=1) * noise


def get_previous_tokens(anchors: Tensor, tokens: Tensor) -> Tensor:
    return torch.cat([anchors[:, None], tokens[:, :-1]], 1)


def compute_biases(previous: Tensor, w1: Tensor, w2: Tensor, bias_lut: Tensor | None) -> Tensor:
    embeddings = upcast_to_float(w1[previous * is_in_range(previous, len(w1))])
    biases = (embeddings @ upcast_to_float(w2).T).to(w2.dtype)
    return biases if bias_lut is None else bias_lut[biases.view(torch.uint16).long()]


def add_biases(logits: Tensor, biases: Tensor, fp32_sum: bool) -> Tensor:
    scores = upcast_to_float(logits) + upcast_to_float(biases)
    return scores if fp32_sum else upcast_to_float(scores.to(logits.dtype))


def replace_nan(values: Tensor) -> Tensor:
    return values.where(values == values, -torch.inf)


def _store_scores(logits_out: Tensor, rows: Tensor | None, scores: Tensor) -> None:
    rows = torch.arange(len(scores), device=scores.device) if rows is None else rows.long()
    mask = is_in_range(rows, len(logits_out))
    logits_out[rows[mask]] = scores[mask].to(logits_out.dtype)


def _is_table_current(biases: Tensor, top_tokens: Tensor, top_biases: Tensor) -> Tensor:
    """Return whether each row lists the `biases` above its last one, each once, and no other."""
    bound, vocab_size = replace_nan(top_biases[..., -1:]), biases.shape[-1]
    is_listed = (top_biases > bound) & is_in_range(top_tokens, vocab_size)
    columns = top_tokens * is_listed
    counts = torch.zeros_like(biases, dtype=torch.int64).scatter_add(-1, columns, is_listed.long())
    has_true_bias = (biases.gather(-1, columns) == top_biases) | ~is_listed
    return has_true_bias.all(-1) & (counts == (biases > bound)).all(-1)


def _hash_index(index: Tensor, key: Tensor) -> Tensor:
    product = (index * 0x9E3779B1 + key) % 2**32 * 0xD2511F53
    return ((product >> 32) ^ product) % 2**32


def _to_signed(value: int) -> int:
    return value - 2**64


def _mix_splitmix64(x: Tensor) -> Tensor:
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 2**64 + 1):
        x = (x ^ (x >> shift) % 2 ** (64 - shift)) * _to_signed(factor)
    return x
