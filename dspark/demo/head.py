"""The Markov head's demo: check its tokens against the dense reference, and measure its latency."""

import torch

from dspark.testing import measure_graph_latency
from dspark.testing.kernel_check import check_head


def run_head_demo(num_requests: int, block_size: int, on_gpu: bool) -> bool:
    """Print the report, and return whether every token equals the reference's."""
    vocab_size, rank = (129280, 256) if on_gpu else (400, 16)
    with torch.device("cuda" if on_gpu else "cpu"):
        (result,) = check_head(vocab_size, rank, block_size, torch.bfloat16, [num_requests])
    print(
        f"\nMarkov head, with random weights for {vocab_size:,} tokens at rank {rank}: "
        f"{result.summary}."
    )
    if not result.is_correct:
        print("MISMATCH: the head's tokens differ from the dense reference's")
    elif on_gpu:
        dspark_us, pytorch_us = (
            measure_graph_latency([result.calls[name]]).median for name in ("dspark", "PyTorch")
        )
        print(
            f"{num_requests} requests take {dspark_us:.0f} microseconds, "
            f"and {pytorch_us:.0f} in PyTorch."
        )
    return result.is_correct
