"""Small drafters, and inputs on which the unpatched and the patched engine must agree exactly."""

import torch

from bench.case import DEVICE
from bench.engines.drafter import BLOCK_SIZE, DrafterShape

SMALL = DrafterShape(num_heads=8, hidden_size=256, lora_rank=1024, vocab_size=256, markov_rank=16)
ATTENTION_OPS, HEAD_OPS = ["paged_window_attention"] * 3, ["markov_draft"]


def randn(*shape):
    return torch.randn(shape, device=DEVICE).bfloat16()


def fill_head_weights(*weights, seed=0):
    """Use few bits, so that sums are exact in any order. PyTorch does not track the write."""
    generator = torch.Generator(DEVICE).manual_seed(seed)
    for weight in weights:
        weight.data.copy_(
            torch.randint(-8, 9, weight.shape, generator=generator, device=DEVICE) / 8
        )


def make_head_inputs(num_requests, vocab_size=SMALL.vocab_size):
    tokens = torch.randint(vocab_size, (num_requests, BLOCK_SIZE), device=DEVICE)
    return randn(num_requests, BLOCK_SIZE, vocab_size), tokens


def run_attention(drafter, lengths, context, block):
    drafter.start_batch(lengths, [0.0] * len(lengths))
    drafter.fill_windows(context)
    return torch.stack(drafter.attend(block))
