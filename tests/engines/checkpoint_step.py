"""What `checkpoint_vllm.py` and `checkpoint_sglang.py` have in common."""

from typing import NamedTuple

import torch
from torch.nn.functional import scaled_dot_product_attention


class StepOutput(NamedTuple):
    target_logits: torch.Tensor  # [context tokens, V]
    base_logits: torch.Tensor  # [B, V]
    draft_tokens: torch.Tensor  # [B], greedy
    confidences: torch.Tensor  # [B]


def compute_attention(q, k, v, context, head_dim, scale, is_causal):
    """Replace the paged attention kernel. `context` is the cache's (k, v), or None."""
    q, k, v = (x.reshape(len(x), -1, head_dim) for x in (q, k, v))
    if context:
        k, v = torch.cat([context[0], k]), torch.cat([context[1], v])
    mask = torch.ones(len(q), len(k), dtype=torch.bool).tril(len(k) - len(q)) | (not is_causal)
    q, k, v = (x.transpose(0, 1) for x in (q, k, v))
    output = scaled_dot_product_attention(q, k, v, mask, scale=scale, enable_gqa=True)
    return output.transpose(0, 1).flatten(1)
