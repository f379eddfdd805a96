"""Drop-in for TensorRT-LLM. Importable without it."""

from dspark.patching import UnknownUpstreamError
from dspark.patching.layer import dspark_attention_forward_batched
from dspark.trtllm import reference
from dspark.trtllm.attention import (
    dspark_attention_forward,
    dspark_sparse_attn,
    get_dspark_topk_idxs,
    get_dspark_topk_idxs_batched,
)
from dspark.trtllm.patches import patch, unpatch

__all__ = [
    "UnknownUpstreamError",
    "dspark_attention_forward",
    "dspark_attention_forward_batched",
    "dspark_sparse_attn",
    "get_dspark_topk_idxs",
    "get_dspark_topk_idxs_batched",
    "patch",
    "reference",
    "unpatch",
]
