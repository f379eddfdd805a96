"""The values that SGLang's defaults give a checkpoint, passed to the plug-in's rules."""

import os

import torch

from dspark import checkpoint
from dspark.check.drafter import Drafter, HeadSpec
from dspark.kernels.runtime.target import TargetInfo
from dspark.sglang import PLUGIN, rules

__all__ = ["PLUGIN"]

PAGE_SIZES = dict.fromkeys(checkpoint.V4_MODEL_TYPES, rules.PAGE_SIZE)
_VOCAB_ALIGNMENT = 64  # to which SGLang pads the LM head
_MINIMAX = "DSparkMiniMaxDraftModel"
_DENSE_CLASSES = (
    *("Qwen3DSparkModel", "DSparkDraftModel", "LingDSparkModel", "Lfm2DSparkDraftModel"),
    *("LingV3ForCausalLMDSparkMLA", _MINIMAX),
)
_HEAD_CLASSES = dict(vanilla="VanillaMarkov", gated="GatedMarkovHead")
_TRUE, _FALSE = ("true", "1", "yes", "y", "on"), ("false", "0", "no", "n", "off")


def get_drafter_class(drafter: Drafter, target: TargetInfo) -> str | None:
    """Return the class that SGLang loads, or None if it is unknown."""
    if drafter.architecture in checkpoint.V4_MODEL_TYPES:
        return rules.V4_DRAFTER
    return drafter.architecture if drafter.architecture in _DENSE_CLASSES else None


def require_attention(drafter: Drafter, target: TargetInfo) -> None:
    rules.require_v4_drafter(get_drafter_class(drafter, target) or drafter.architecture)
    rules.require_cuda_backend(isinstance(target.arch, str))
    is_v41, is_sm100 = drafter.architecture == "deepseek_v41", target.arch in range(100, 110)
    has_mega_attention = is_v41 and is_sm100 and drafter.tp_size == 1
    rules.require_supported_layout("v41" if has_mega_attention else "v4")


def require_head(drafter: Drafter, head: HeadSpec, target: TargetInfo) -> None:
    is_plain = head.head_type == "vanilla" and head.quantization is None
    name = _HEAD_CLASSES.get(head.head_type, "RNNHead")
    rules.require_plain_head(f"a quantized {name}" if head.quantization else name, is_plain)
    if drafter.attention_fields:  # V4's head is also a shard of one rank if the LM head is padded
        is_sharded = drafter.tp_size > 1 or head.vocab_size % _VOCAB_ALIGNMENT > 0
    else:
        is_sharded = drafter.tp_size > 1 and drafter.architecture == _MINIMAX
    if is_sharded and _get_flag("OPT_MARKOV_W2_TP_SHARD", True):
        is_greedy, is_rocm = _get_flag("USE_GREEDY_DRAFT", False), isinstance(target.arch, str)
        rules.require_gatherable_logits(
            is_greedy and drafter.tp_size > 1, has_sharded_verifier=is_rocm and not is_greedy
        )
    rules.require_no_int8_walk(_get_flag("OPT_INT8_MARKOV_WALK", False))


def get_w2_dtype(drafter: Drafter) -> torch.dtype:
    if not drafter.attention_fields:
        return drafter.dtype
    return torch.bfloat16 if _get_flag("OPT_MARKOV_W2_BF16", True) else torch.float32


def get_head_notes(head: HeadSpec) -> list[str]:
    is_reduced = head.vocab_size < head.target_vocab_size
    return ["SGLang 1.0 itself cannot load a drafter with a reduced vocabulary"] * is_reduced


def _get_flag(name: str, default: bool) -> bool:
    variable = f"SGLANG_DSPARK_{name}"
    value = os.environ.get(variable, str(default))
    if value.lower() not in _TRUE + _FALSE:
        raise ValueError(f"{variable}: expected true or false, got {value!r}")
    return value.lower() in _TRUE
