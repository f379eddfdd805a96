"""Widen a target and its drafter to the cost of a larger model, without changing their function.

Each channel is padded with zeros and rotated, so that it becomes several channels with random
coefficients. Unlike a rotation of the whole hidden state, this commutes with a norm's weight, which
lets both models keep their own final norm and share one LM head.

The last hidden channel holds a positive constant that no layer reads or writes. The LM head
subtracts a multiple of it from the logit of each added token, and the norms' eps shrinks by its
share of the mean square.
"""

import argparse
import itertools
import json
import math
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from bench.models.drafter_file import get_source_tokens

# Scales weights that must have no effect. Zeros would lower the GPU's power draw.
NEGLIGIBLE_SCALE = 2.0**-40
# An added token's logit is its source's minus the product of these, over the residual's RMS.
PENALTY_ACTIVATION, PENALTY_WEIGHT = 2.0**5, 2.0**11
LAYER_PATTERN = re.compile(r"(.*layers\.)(\d+)(\..*)")


class ModelSizes(NamedTuple):
    """Fields of `config.json`. The defaults are Qwen3-8B's."""

    hidden_size: int = 4096
    intermediate_size: int = 12288
    num_attention_heads: int = 32
    num_key_value_heads: int = 8
    head_dim: int = 128
    num_hidden_layers: int = 36
    vocab_size: int = 151936


class AxisMap(NamedTuple):
    """Element i of the widened axis is `scales[i]` times element `indices[i]` of the original."""

    indices: Tensor
    scales: Tensor

    def multiply(self, factor: float | Tensor) -> "AxisMap":
        return AxisMap(self.indices, self.scales * factor)

    def drop_scales(self) -> "AxisMap":
        return make_copy_map(self.indices)

    def tile(self, source_blocks: Tensor, block_size: int) -> "AxisMap":
        """Apply this map to each of `source_blocks`, which have `block_size` elements."""
        indices = source_blocks[:, None] * block_size + self.indices
        return AxisMap(indices.flatten(), self.scales.repeat(len(source_blocks)))

    def concatenate(self, other: "AxisMap") -> "AxisMap":
        return AxisMap(*map(torch.cat, zip(self, other, strict=True)))


def make_copy_map(indices: Tensor) -> AxisMap:
    return AxisMap(indices, torch.ones(len(indices)))


def make_rotation(size: int, new_size: int) -> AxisMap:
    """Return a map that preserves dot products. It depends only on the sizes."""
    generator = torch.Generator().manual_seed(0)
    indices = torch.arange(new_size) % size
    uniform = torch.rand(new_size, generator=generator) - 0.5
    scales = uniform + torch.ones(new_size).copysign(uniform) / 2
    norms = torch.zeros(size).index_add(0, indices, scales.square()).sqrt()
    return AxisMap(indices, scales / norms[indices])


def make_axis_maps(
    config: dict[str, Any], sizes: ModelSizes, eps_ratio: float
) -> dict[str, tuple[AxisMap, ...]]:
    """Return the map of each axis of a weight, by the name of its module.

    `eps_ratio` is the new eps over the old. It scales the mean square of the input of each norm
    that does not see the constant channel.
    """
    old = get_sizes(config)
    # `gain` keeps the mean square of the residual stream.
    gain = math.sqrt(sizes.hidden_size / old.hidden_size)
    constant_channel = make_copy_map(torch.tensor([0])).multiply(0)
    hidden = make_rotation(old.hidden_size, sizes.hidden_size - 1).concatenate(constant_channel)
    read, write = hidden.multiply(1 / gain), hidden.multiply(gain)
    neurons = make_rotation(old.intermediate_size, sizes.intermediate_size)
    tokens = make_copy_map(get_source_tokens(old.vocab_size, sizes.vocab_size))

    group_size, new_group_size = get_group_size(old), get_group_size(sizes)
    kv_heads = torch.arange(sizes.num_key_value_heads) % old.num_key_value_heads
    q_heads = (kv_heads[:, None] * group_size + torch.arange(new_group_size) % group_size).flatten()
    num_head_copies = q_heads.bincount()[q_heads].repeat_interleave(sizes.head_dim)
    values = make_rotation(old.head_dim, sizes.head_dim)
    # With the same RoPE base, channel `ratio * i` has the frequency that channel i had.
    ratio, channels = sizes.head_dim // old.head_dim, torch.arange(sizes.head_dim)
    rope = AxisMap(channels // ratio, torch.where(channels % ratio == 0, 1.0, NEGLIGIBLE_SCALE))
    # The scores are divided by a further sqrt(ratio). A head's norm multiplies q and k by as much.
    if config["model_type"] == "qwen3":
        q_scale = k_scale = math.sqrt(ratio * eps_ratio)
    else:
        q_scale, k_scale = math.sqrt(ratio), 1.0

    rank = make_copy_map(torch.arange(config.get("markov_rank", 0)))
    features = read.tile(torch.arange(len(config.get("target_layer_ids", []))), old.hidden_size)
    norms = "input_layernorm", "post_attention_layernorm", "hidden_norm", "norm"
    return dict(
        dict.fromkeys(norms, (hidden.drop_scales(),)),
        embed_tokens=(tokens, write),
        lm_head=(tokens, read),
        q_proj=(rope.multiply(q_scale).tile(q_heads, old.head_dim), read),
        k_proj=(rope.multiply(k_scale).tile(kv_heads, old.head_dim), read),
        v_proj=(values.tile(kv_heads, old.head_dim), read),
        o_proj=(write, values.tile(q_heads, old.head_dim).multiply(1 / num_head_copies)),
        q_norm=(rope.drop_scales().multiply(1 / math.sqrt(ratio)),),
        k_norm=(rope.drop_scales(),),
        gate_proj=(neurons.drop_scales(), read),
        up_proj=(neurons, read),
        down_proj=(write, neurons),
        fc=(write.multiply(math.sqrt(eps_ratio)), features),
        markov_w1=(tokens, rank),
        markov_w2=(tokens, rank),
        proj=(  # of the confidence head
            make_copy_map(torch.tensor([0])),
            read.concatenate(make_copy_map(old.hidden_size + rank.indices)),
        ),
    )


def get_sizes(config: dict[str, Any]) -> ModelSizes:
    defaults = dict(head_dim=config["hidden_size"] // config["num_attention_heads"])
    return ModelSizes(*((defaults | config)[name] for name in ModelSizes._fields))


def get_group_size(sizes: ModelSizes) -> int:
    return sizes.num_attention_heads // sizes.num_key_value_heads


def check_config(config: dict[str, Any], sizes: ModelSizes) -> None:
    rope = config.get("rope_parameters") or config.get("rope_scaling") or {}
    if (rope_type := rope.get("rope_type", rope.get("type", "default"))) != "default":
        raise ValueError(f"rope_type: expected 'default', got {rope_type!r}")
    if (model_type := config.get("model_type")) not in ("llama", "qwen3"):
        raise ValueError(f"model_type: expected 'llama' or 'qwen3', got {model_type!r}")
    for name in "attention_bias", "mlp_bias", "sliding_window", "quantization_config":
        if config.get(name):
            raise ValueError(f"{name}: expected false or null, got {config[name]!r}")
    old = get_sizes(config)
    min_sizes = old._replace(
        hidden_size=old.hidden_size + 1,
        num_attention_heads=get_group_size(old) * sizes.num_key_value_heads,
    )
    for name, minimum, actual in zip(ModelSizes._fields, min_sizes, sizes, strict=True):
        if actual < minimum:
            raise ValueError(f"{name}: expected at least {minimum}, got {actual}")
    for name, divisor in dict(
        head_dim=old.head_dim,
        num_attention_heads=sizes.num_key_value_heads,
        hidden_size=sizes.num_attention_heads,  # transformers requires it of a Llama
    ).items():
        if (actual := getattr(sizes, name)) % divisor:
            raise ValueError(f"{name}: expected a multiple of {divisor}, got {actual}")


def widen_weights(
    weights: dict[str, Tensor], config: dict[str, Any], sizes: ModelSizes, constant: float
) -> Iterator[tuple[str, Tensor]]:
    """Yield the widened weights one at a time, in the order of their names."""
    eps_ratio = 1 - constant**2 / sizes.hidden_size / config["rms_norm_eps"]
    axis_maps, sources = make_axis_maps(config, sizes, eps_ratio), dict(weights)
    num_layers = config["num_hidden_layers"]
    for name, weight in weights.items():  # an added layer is a copy whose outputs are negligible
        if match := LAYER_PATTERN.fullmatch(name):
            scale = NEGLIGIBLE_SCALE if "o_proj" in name or "down_proj" in name else 1
            for index in range(int(match[2]) + num_layers, sizes.num_hidden_layers, num_layers):
                sources[f"{match[1]}{index}{match[3]}"] = weight * scale
    for name, source in sorted(sources.items()):
        module, weight = name.split(".")[-2], source.float()
        for axis in reversed(range(weight.dim())):
            indices, scales = axis_maps[module][axis]
            weight = weight.index_select(axis, indices)
            weight.movedim(axis, -1).mul_(scales)
        if module == "embed_tokens":
            weight[:, -1] = constant
        elif module == "norm":
            weight[-1] = PENALTY_ACTIVATION / constant
        elif module == "lm_head":
            weight[config["vocab_size"] :, -1] = -PENALTY_WEIGHT
        yield name, weight.to(source.dtype)


def write_shards(weights: Iterable[tuple[str, Tensor]], directory: Path) -> None:
    """Write a file for each layer and for each other weight, and their index."""

    def get_file_name(item: tuple[str, Tensor]) -> str:
        match = LAYER_PATTERN.fullmatch(item[0])
        return f"{match[1] + match[2] if match else item[0]}.safetensors"

    weight_map, total_size = {}, 0
    for file_name, items in itertools.groupby(weights, get_file_name):
        shard = dict(items)
        save_file(shard, directory / file_name, dict(format="pt"))
        weight_map.update(dict.fromkeys(shard, file_name))
        total_size += sum(weight.nbytes for weight in shard.values())
    index = dict(metadata=dict(total_size=total_size), weight_map=weight_map)
    (directory / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))


def widen_models(source_directory: Path, output_directory: Path, sizes: ModelSizes) -> None:
    """Copy `source_directory`, with its `target` and `drafter` widened to `sizes`.

    The drafter keeps its number of layers.
    """
    configs = {
        name: json.loads((source_directory / name / "config.json").read_text())
        for name in ("target", "drafter")
    }
    drafter_sizes = sizes._replace(num_hidden_layers=configs["drafter"]["num_hidden_layers"])
    new_sizes = dict(target=sizes, drafter=drafter_sizes)
    for name, config in configs.items():
        check_config(config, new_sizes[name])
    # A power of two, which is exact in bf16, that takes at most half of either model's eps.
    min_eps = min(config["rms_norm_eps"] for config in configs.values())
    constant = 2.0 ** math.floor(math.log2(sizes.hidden_size * min_eps / 2) / 2)
    ignore = shutil.ignore_patterns("*.safetensors*", "config.json")
    shutil.copytree(source_directory, output_directory, ignore=ignore)
    for name, config in configs.items():
        weights: dict[str, Tensor] = {}
        for path in (source_directory / name).glob("*.safetensors"):
            weights |= load_file(path)
        if config.get("tie_word_embeddings"):
            weights["lm_head.weight"] = weights["model.embed_tokens.weight"]
        widened = widen_weights(weights, config, new_sizes[name], constant)
        write_shards(widened, output_directory / name)
        eps = config["rms_norm_eps"] - constant**2 / sizes.hidden_size
        fields = new_sizes[name]._asdict() | dict(rms_norm_eps=eps, tie_word_embeddings=False)
        if name == "drafter":
            fields["num_target_layers"] = sizes.num_hidden_layers
        config.pop("layer_types", None)  # the default is full attention in each layer
        (output_directory / name / "config.json").write_text(json.dumps(config | fields, indent=2))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        "python -m bench.models.widening", description=__doc__.splitlines()[0]
    )
    parser.add_argument("source_directory", type=Path, help="holds target/ and drafter/")
    parser.add_argument("output_directory", type=Path, help="must not exist")
    for name, default in ModelSizes()._asdict().items():
        flag = f"--{name.replace('_', '-')}"
        parser.add_argument(
            flag, type=int, default=default, metavar="N", help=f"default: {default}"
        )
    options = parser.parse_args(argv)
    sizes = ModelSizes(*(getattr(options, name) for name in ModelSizes._fields))
    try:
        widen_models(options.source_directory, options.output_directory, sizes)
    except (OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    main()
