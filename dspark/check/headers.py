"""The names, shapes and dtypes in a directory's safetensors files. No tensor is read."""

from pathlib import Path
from typing import NamedTuple

from safetensors import SafetensorError, safe_open

from dspark.checkpoint import read_json_object

INDEX_NAME = "model.safetensors.index.json"


class TensorHeader(NamedTuple):
    shape: list[int]
    dtype: str  # as safetensors spells it, such as "BF16"


def read_headers(directory: Path) -> dict[str, TensorHeader]:
    """Read the shards that the index lists, or without an index every `*.safetensors` file."""
    index_path = directory / INDEX_NAME
    weight_map = _read_weight_map(index_path) if index_path.exists() else {}
    paths = {directory / name for name in weight_map.values()} or directory.glob("*.safetensors")
    shards = {path: _read_shard(path) for path in sorted(paths)}
    if not shards:
        raise FileNotFoundError(f"{directory}: expected a .safetensors file, got none")
    for name, file_name in weight_map.items():
        if name not in shards[path := directory / file_name]:
            raise ValueError(f"{path}: expected {name} as {INDEX_NAME} says, got no such tensor")
    return {name: header for shard in shards.values() for name, header in shard.items()}


def _read_weight_map(path: Path) -> dict[str, str]:
    weight_map = read_json_object(path).get("weight_map")
    if not isinstance(weight_map, dict) or set(map(type, weight_map.values())) != {str}:
        raise ValueError(
            f"{path}: weight_map: expected a file name for each tensor, got {weight_map!r:.80}"
        )
    return weight_map


def _read_shard(path: Path) -> dict[str, TensorHeader]:
    if not path.is_file():
        raise FileNotFoundError(f"{path}: expected a shard of the checkpoint, got no such file")
    try:
        # For "pt" the file is also mapped writable, which fails if it exceeds the commit limit.
        with safe_open(path, "numpy") as file:
            slices = {name: file.get_slice(name) for name in file.keys()}  # noqa: SIM118
            return {name: TensorHeader(x.get_shape(), x.get_dtype()) for name, x in slices.items()}
    except SafetensorError as error:
        raise ValueError(
            f"{path}: expected a safetensors file, got a truncated or invalid one ({error})"
        ) from error
