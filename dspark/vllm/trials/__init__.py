"""How the start-up check calls each component in vLLM."""

from typing import Any


def get_batch_sizes(speculator: Any) -> list[int]:
    """Return the batch sizes at which vLLM captures the drafter, or a few if it captures none."""
    config, rows = speculator.vllm_config.compilation_config, speculator.num_query_per_req
    max_tokens = config.max_cudagraph_capture_size or speculator.max_num_tokens
    max_size = min(speculator.max_num_reqs, max(1, max_tokens // rows))
    sizes = config.decode_cudagraph_capture_request_sizes or (1, 16, 64)
    return [min(size, max_size) for size in sizes]
