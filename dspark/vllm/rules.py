"""The plug-in's rules that depend on the checkpoint and the GPU. Importable without vLLM.

The plug-in passes values of the loaded drafter, and `dspark check` those that vLLM would derive
from the checkpoint. A class is given by its qualified name.
"""

from dspark.patching import require

V4, V41 = "vllm.models.deepseek_v4.nvidia", "vllm.models.deepseek_v41.nvidia"
DRAFTER_CLASS = "dspark.DSparkDeepseekV4ForCausalLM"
HAS_Q_NORM = {  # by the class of the layer
    f"{V4}.flashmla.DeepseekV4FlashMLAAttention": True,
    f"{V4}.flashinfer_sparse.DeepseekV4FlashInferSM120Attention": True,
    f"{V41}.flashmla.DeepseekV4FlashMLAAttention": False,
    f"{V41}.flashinfer_sparse.DeepseekV4FlashInferSM120Attention": False,
    f"{V41}.specialized_decode.hopper.attention.DeepseekV41HopperAttention": False,
}


def require_v4_drafter(drafter_class: str) -> None:
    package, _, name = drafter_class.rpartition(".")
    require(".amd." not in package, "vLLM's drafter for ROCm is not supported")
    is_v4 = drafter_class in (f"{V4}.{DRAFTER_CLASS}", f"{V41}.{DRAFTER_CLASS}")
    require(is_v4, f"{name} is no V4 or V4.1 drafter")


def require_non_causal_block(is_causal: bool) -> None:
    require(not is_causal, "the draft block is causal")


def require_supported_layer(layer_class: str, cache_format: str, compress_ratio: int) -> None:
    require(cache_format == "fp8_ds_mla", f"cache: expected fp8_ds_mla, got {cache_format}")
    name = layer_class.rpartition(".")[2]
    require(layer_class in HAS_Q_NORM, f"the layer class {name} is not supported")
    window_only = 0 if layer_class.startswith(V41) else 1
    require(
        compress_ratio == window_only,
        f"compress_ratio: expected {window_only}, got {compress_ratio}",
    )


def require_plain_head(drafter_name: str, is_plain: bool) -> None:
    require(is_plain, f"{drafter_name} has no plain Markov head")


def require_unquantized_w2(quantization: str | None) -> None:
    require(quantization is None, f"markov_w2 is quantized by {quantization}")


def require_untransformed_scores(is_transformed: bool) -> None:
    """The bound on sampled scores adds the noise to the base logit, which needs a plain sum."""
    require(not is_transformed, "the sum of base logits and bias is transformed")


def require_no_draft_topk(draft_topk: int | None) -> None:
    require(draft_topk is None, "dspark_draft_topk is set")


def require_no_custom_sampler(drafter_name: str, has_custom_sampler: bool) -> None:
    require(not has_custom_sampler, f"{drafter_name} has sampling kernels of its own")
