"""The references of the ops that carry upstream's names."""

from dspark.reference import (
    cute_dsl_dspark_backfill,
    cute_dsl_dspark_rmsnorm_rope,
    cute_dsl_dspark_rmsnorm_rope_cache_write,
    cute_dsl_dspark_rmsnorm_rope_draft_block,
    fused_dsv4_dspark_attention,
    fused_dsv4_dspark_attention_paged,
)

__all__ = [
    "cute_dsl_dspark_backfill",
    "cute_dsl_dspark_rmsnorm_rope",
    "cute_dsl_dspark_rmsnorm_rope_cache_write",
    "cute_dsl_dspark_rmsnorm_rope_draft_block",
    "fused_dsv4_dspark_attention",
    "fused_dsv4_dspark_attention_paged",
]
