"""How the start-up check calls each component in SGLang."""

import contextlib
from collections.abc import Iterator
from typing import Any

from sglang.srt.configs.model_execution import draft_model_scope
from sglang.srt.runtime_context import get_exec, get_parallel, get_schedule


def get_batch_sizes(proposer: Any) -> list[int]:
    """Return the batch sizes at which SGLang captures the drafter, or a few if it lists none."""
    sizes = get_exec().graph.cuda_graph_config.decode.bs or (1, 16, 64)
    max_requests = get_schedule().max_running_requests
    max_size = -(-max_requests // get_parallel().attn_dp_size) if max_requests else max(sizes)
    return [min(size, max_size) for size in sizes]


@contextlib.contextmanager
def enter_local_draft_scope() -> Iterator[None]:
    """Allocate no symmetric memory, since the ranks must grow that pool together."""
    with draft_model_scope(), get_exec().comm.override(enable_symm_mem=False):
        yield
