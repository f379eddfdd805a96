"""The plug-in's rules that depend on the checkpoint and the GPU. Importable without SGLang.

The plug-in passes values of the loaded drafter, and `dspark check` those that SGLang would derive
from the checkpoint. A class is given by its qualified name.
"""

from dspark.patching import require

V4 = "sglang.srt.models.deepseek_v4_dspark"
V4_DRAFTER = f"{V4}.DeepseekV4ForCausalLMDSpark"
PAGE_SIZE = 256  # the V4 attention backend accepts no other


def require_v4_drafter(drafter_class: str) -> None:
    name = drafter_class.rpartition(".")[2]
    require(drafter_class == V4_DRAFTER, f"{name} is no V4 or V4.1 drafter")


def require_cuda_backend(is_rocm: bool) -> None:
    require(not is_rocm, "SGLang's attention backend for ROCm is not supported")


def require_supported_layout(kv_layout: str) -> None:
    require(kv_layout == "v4", f"kv_layout: expected v4, got {kv_layout}")


def require_gatherable_logits(is_greedy: bool, has_sharded_verifier: bool) -> None:
    """Check a sharded head. `is_greedy` is false for a single rank, where a gather is free."""
    hint = "SGLANG_DSPARK_OPT_MARKOV_W2_TP_SHARD=0 keeps the head whole"
    require(not is_greedy, f"greedy drafts of a sharded head gather no logits; {hint}")
    require(not has_sharded_verifier, f"the verifier reads sharded scores; {hint}")


def require_plain_head(head_name: str, is_plain: bool) -> None:
    require(is_plain, f"{head_name} is not a plain Markov head")


def require_no_int8_walk(has_int8_walk: bool) -> None:
    require(not has_int8_walk, "SGLANG_DSPARK_OPT_INT8_MARKOV_WALK is set")
