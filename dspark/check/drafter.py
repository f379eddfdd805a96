"""The drafter in a Hugging Face directory, from its `config.json` and its tensors' headers."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dspark import checkpoint
from dspark.check.headers import TensorHeader, read_headers

# How the names of w1 and w2 end: in V4 and the dense drafters, in V4.1, and in Mistral Large 4.
MARKOV_NAMES = {
    "markov_head.markov_w1.weight": "markov_head.markov_w2.weight",
    "markov_head.embed.weight": "markov_head.head.weight",
    "autoregressive_head.embedding.weight": "autoregressive_head.output.weight",
}
# The type of a head that has one of these modules beside w1.
HEAD_TYPES = dict(gate_proj="gated", joint_proj="rnn", rnn_proj="rnn_hidden")
UNQUANTIZED_DTYPES = ("BF16", "F16", "F32", "F64")
DEFAULT_BLOCK_SIZE = 7  # SGLang's, for a config that has none
_ATTENTION_FIELDS = "n_heads head_dim rope_head_dim window_size block_size n_stages q_norm"


class Drafter(NamedTuple):
    architecture: str  # for V4 and V4.1, the `model_type`
    settings: Mapping[str, Any]  # of `config.json`, with the nested sections flattened
    dtype: torch.dtype  # to which an engine converts the weights
    block_size: int
    attention_fields: Mapping[str, Any]  # of one rank's `Config`; empty for a dense drafter
    tp_size: int


class HeadSpec(NamedTuple):
    head_type: str  # a value of `markov_head_type`; "vanilla" is the plain head
    target_vocab_size: int
    vocab_size: int
    rank: int
    quantization: str | None  # of w2


def load_drafter(directory: Path, tp_size: int) -> tuple[Drafter, HeadSpec]:
    """Raise `OSError` or `ValueError`, with a message that names the cause, for bad input."""
    if not directory.is_dir():
        actual = "a file" if directory.exists() else "no such directory"
        raise NotADirectoryError(f"{directory}: expected a model directory, got {actual}")
    settings = checkpoint.read_settings(directory)
    if is_speculators := "transformer_layer_config" in settings:  # the Speculators library's format
        settings = {**checkpoint.get_section(settings, "transformer_layer_config"), **settings}
    for section in "dspark_config", "dflash_config":
        settings = {**checkpoint.get_section(settings, section), **settings}
    head = _find_head(directory, read_headers(directory), settings)
    is_fp16 = (settings.get("dtype") or settings.get("torch_dtype")) == "float16"
    dtype = torch.float16 if is_fp16 else torch.bfloat16
    if settings["model_type"] in checkpoint.V4_MODEL_TYPES:
        fields = {
            name: checkpoint.parse_field(settings, name)[0] for name in _ATTENTION_FIELDS.split()
        }
        block_size = fields["block_size"]
        fields["n_heads"] = checkpoint.divide_heads(fields["n_heads"], tp_size)
        fields["block_size"] += not checkpoint.is_sampled_from_anchor(settings)
        return Drafter(settings["model_type"], settings, dtype, block_size, fields, tp_size), head
    architectures = settings.get("architectures") or ["DSparkDraftModel"] * is_speculators
    if not (isinstance(architectures, list) and architectures):
        raise ValueError(f"architectures: expected a list of names, got {architectures!r}")
    block_size = checkpoint.get_int(settings, "dspark_block_size", "block_size")
    block_size = DEFAULT_BLOCK_SIZE if block_size is None else block_size
    return Drafter(str(architectures[0]), settings, dtype, block_size, {}, tp_size), head


def _find_head(
    directory: Path, headers: Mapping[str, TensorHeader], settings: Mapping[str, Any]
) -> HeadSpec:
    matches = [(name, end) for name in headers for end in MARKOV_NAMES if name.endswith(end)]
    if not matches:
        raise ValueError(
            f"{directory}: expected a DSpark drafter, got no Markov head in {len(headers)} "
            "tensors; if the drafter is a separate checkpoint, pass its directory"
        )
    w1_name, suffix = max(matches)
    w2_name, head_prefix = w1_name.replace(suffix, MARKOV_NAMES[suffix]), w1_name.rsplit(".", 2)[0]
    head_type = next(
        (
            kind
            for module, kind in HEAD_TYPES.items()
            if f"{head_prefix}.{module}.weight" in headers
        ),
        "vanilla",
    )
    target_vocab_size, rank = _get_matrix_shape(headers, w1_name)
    expected = checkpoint.get_int(settings, "dspark_markov_rank", "markov_rank")
    if expected not in (None, rank):
        raise ValueError(f"{w1_name}: expected rank {expected} as in config.json, got {rank}")
    if head_type == "rnn_hidden":  # it projects through the LM head, and has no w2
        return HeadSpec(head_type, target_vocab_size, target_vocab_size, rank, None)
    if f"{w2_name}_packed" in headers:  # compressed-tensors' name for a quantized weight
        w2_name += "_packed"
    (vocab_size, w2_rank), w2_dtype = _get_matrix_shape(headers, w2_name), headers[w2_name].dtype
    quantization = None
    if w2_dtype not in UNQUANTIZED_DTYPES:
        section = checkpoint.get_section(settings, "quantization_config")
        quantization = str(section.get("quant_algo") or section.get("quant_method") or w2_dtype)
    elif w2_rank != rank:
        raise ValueError(f"{w2_name}: expected rank {rank} as in {w1_name}, got {w2_rank}")
    return HeadSpec(head_type, target_vocab_size, vocab_size, rank, quantization)


def _get_matrix_shape(headers: Mapping[str, TensorHeader], name: str) -> list[int]:
    if name not in headers or len(headers[name].shape) != 2:
        actual = f"shape {headers[name].shape}" if name in headers else "no such tensor"
        raise ValueError(f"{name}: expected a matrix, got {actual}")
    return headers[name].shape
