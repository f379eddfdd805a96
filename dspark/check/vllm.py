"""The values that vLLM's defaults give a checkpoint, passed to the plug-in's rules."""

import torch

from dspark import checkpoint
from dspark.check.drafter import Drafter, HeadSpec
from dspark.kernels.runtime.target import TargetInfo
from dspark.vllm import PLUGIN, rules

__all__ = ["PLUGIN"]

PAGE_SIZES = dict(deepseek_v4=64, deepseek_v41=32)
_QWEN3, _MUSE = "Qwen3DSparkForCausalLM", "MuseSparkDSparkForCausalLM"
_DENSE_CLASSES = dict(  # by architecture
    Qwen3DSparkModel=_QWEN3,
    Qwen3OmniDSparkModel=_QWEN3,
    DSparkDraftModel=_QWEN3,
    DSparkMiniMaxDraftModel="MiniMaxM3DSparkForCausalLM",
    K3DSparkModel="K3DSparkForCausalLM",
    Gemma4DSparkModel="Gemma4DSparkForCausalLM",
    MuseSparkDSparkModel=_MUSE,
    CohereDSparkModel="CohereDSparkModel",
)


def get_drafter_class(drafter: Drafter, target: TargetInfo) -> str | None:
    """Return the class that vLLM loads, or None if it is unknown."""
    if drafter.architecture in checkpoint.V4_MODEL_TYPES:
        platform = "nvidia" if isinstance(target.arch, int) else "amd"
        return f"vllm.models.{drafter.architecture}.{platform}.{rules.DRAFTER_CLASS}"
    is_qwen3 = drafter.settings["model_type"] == "qwen3"
    if "transformer_layer_config" in drafter.settings:
        return _QWEN3
    if drafter.architecture == "DSparkDraftModel" and not is_qwen3:
        return None
    return _DENSE_CLASSES.get(drafter.architecture)


def require_attention(drafter: Drafter, target: TargetInfo) -> None:
    rules.require_v4_drafter(get_drafter_class(drafter, target) or drafter.architecture)
    rules.require_non_causal_block(_is_causal(drafter))
    is_v41, layer_class = (
        drafter.architecture == "deepseek_v41",
        "flashmla.DeepseekV4FlashMLAAttention",
    )
    if target.arch in range(120, 130):
        layer_class = "flashinfer_sparse.DeepseekV4FlashInferSM120Attention"
    elif is_v41 and target.arch == 90:
        layer_class = "specialized_decode.hopper.attention.DeepseekV41HopperAttention"
    has_mxfp8 = is_v41 and target.arch in (80, *range(100, 110))
    ratios = checkpoint.get_stage_ratios(drafter.settings, drafter.attention_fields["n_stages"])
    rules.require_supported_layer(
        f"{rules.V41 if is_v41 else rules.V4}.{layer_class}",
        "MXFP8" if has_mxfp8 else "fp8_ds_mla",
        max(ratios, default=0) if is_v41 else 1,
    )


def require_head(drafter: Drafter, head: HeadSpec, target: TargetInfo) -> None:
    settings, drafter_class = drafter.settings, str(get_drafter_class(drafter, target))
    name = drafter_class.rpartition(".")[2]
    rules.require_plain_head(name, head.head_type == "vanilla")
    rules.require_unquantized_w2(head.quantization)
    rules.require_untransformed_scores(name == _MUSE)
    rules.require_no_draft_topk(checkpoint.get_int(settings, "dspark_draft_topk"))
    rules.require_no_custom_sampler(name, "deepseek_v41.amd" in drafter_class)


def get_w2_dtype(drafter: Drafter) -> torch.dtype:
    return drafter.dtype


def get_head_notes(head: HeadSpec) -> list[str]:
    size = f"{head.vocab_size * 2 / 1e3:,.0f} KB"  # of 16-bit scores
    note = f"with probabilistic drafts: {size} more of scratch for each draft token"
    return [note] * (head.vocab_size < head.target_vocab_size)


def _is_causal(drafter: Drafter) -> bool:
    """Without an explicit setting, the block is causal if every target layer is a window."""
    settings = drafter.settings
    if (setting := checkpoint.get_causal_setting(settings)) is not None:
        return setting.is_causal
    layer_types, num_layers = (
        settings.get("layer_types"),
        checkpoint.get_int(settings, "num_hidden_layers"),
    )
    if isinstance(layer_types, list) and layer_types:
        return all(kind == "sliding_attention" for kind in layer_types[:num_layers])
    ratios = checkpoint.get_compress_ratios(settings)[:num_layers]
    return drafter.architecture == "deepseek_v4" and set(ratios) == {0}
