"""Arguments of the plug-ins' ops at a drafter's sizes, on the default device."""

from typing import Any

import torch

from dspark.config import Config
from dspark.kernels.common.page_layout import ROW_BYTES, SCALE_BYTES


def make_attention_arguments(
    config: Config, dtype: torch.dtype, page_size: int, num_requests: int
) -> dict[str, Any]:
    """Return the arguments of `paged_window_attention` for full windows in an empty pool."""
    window_size, block_size, head_dim = config.window_size, config.block_size, config.head_dim
    row_bytes, num_rows = ROW_BYTES.value, num_requests * window_size
    page_bytes = -(-page_size * (row_bytes + SCALE_BYTES.value) // row_bytes) * row_bytes
    positions = torch.arange(window_size + block_size)
    return dict(
        q=torch.randn(num_requests, block_size, config.n_heads, head_dim, dtype=dtype),
        block_kv=torch.randn(num_requests, block_size, head_dim, dtype=dtype),
        pages=torch.zeros(-(-num_rows // page_size), page_bytes, dtype=torch.uint8),
        page_size=page_size,
        indices=torch.arange(num_rows, dtype=torch.int32).view(num_requests, window_size),
        lengths=torch.full((num_requests,), window_size + block_size, dtype=torch.int32),
        positions=positions[window_size:].repeat(num_requests, 1),
        attn_sink=torch.randn(config.n_heads),
        freqs=config.phases(positions),
        kv_norm_weight=torch.ones(head_dim, dtype=dtype),
        softmax_scale=config.softmax_scale,
        eps=config.eps,
        q_norm=config.q_norm,
        round_block=True,
        inverse_rope=True,
        window_size=window_size,
    )
