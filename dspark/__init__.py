"""Triton ops for DeepSeek-V4's DSpark drafter. Importing registers them."""

from dspark.import_hook import exit_on_error_if_required

# An engine would log a failed import, and start without dspark.
with exit_on_error_if_required():
    from dspark import ops, oracle, reference, tokenspeed, trtllm
    from dspark.config import Config
    from dspark.head import MarkovHead, Pruning
    from dspark.kernels.runtime.target import planning_for
    from dspark.metrics.snapshot import get_counters
    from dspark.supported import Support, support
    from dspark.worker import Fault, Handoff, Worker
    from dspark.worker.paged import blocks_to_transfer

__version__ = "0.2.0"

__all__ = [
    "Config",
    "Fault",
    "Handoff",
    "MarkovHead",
    "Pruning",
    "Support",
    "Worker",
    "blocks_to_transfer",
    "get_counters",
    "ops",
    "oracle",
    "planning_for",
    "reference",
    "support",
    "tokenspeed",
    "trtllm",
]
