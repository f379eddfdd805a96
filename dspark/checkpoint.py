"""Parsing of a checkpoint's `config.json`, and of V4's and V4.1's into the fields of `Config`."""

import contextlib
import json
import os
from collections.abc import Callable, Collection, Mapping
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

V4_MODEL_TYPES = ("deepseek_v4", "deepseek_v41")
_BOOLEAN_STRINGS = {"true": True, "false": False, "1": True, "0": False}


def _parse_float(key: str, value: Any, expected: str = "a number") -> float:
    if isinstance(value, Real | str) and not isinstance(value, bool):
        with contextlib.suppress(ValueError, OverflowError):
            return float(value)
    raise ValueError(f"{key}: expected {expected}, got {value!r}")


def _parse_int(key: str, value: Any) -> int:
    number = _parse_float(key, value, "an integer")
    if not number.is_integer():
        raise ValueError(f"{key}: expected an integer, got {value!r}")
    return int(number)


def _parse_bool(key: str, value: Any) -> bool:
    parsed = _BOOLEAN_STRINGS.get(value.strip().lower()) if isinstance(value, str) else value
    if parsed not in (True, False):
        raise ValueError(f"{key}: expected true or false, got {value!r}")
    return bool(parsed)


def _parse_int_list(key: str, value: Any) -> list[int]:
    if not isinstance(value, list | tuple):
        raise ValueError(f"{key}: expected a list of integers, got {value!r}")
    return [_parse_int(f"{key}[{index}]", item) for index, item in enumerate(value)]


def _count_layers(key: str, value: Any) -> int:
    return len(_parse_int_list(key, value))


# For each field, the keys that the engines read and their parsers. The first non-null key is used.
# `n_stages` is not `num_nextn_predict_layers`, which is 1 in V4's config.
_FIELD_KEYS: dict[str, dict[str, Callable[[str, Any], Any]]] = dict(
    n_heads=dict(num_attention_heads=_parse_int),
    head_dim=dict(head_dim=_parse_int),
    rope_head_dim=dict(qk_rope_head_dim=_parse_int),
    window_size=dict(
        dspark_window_size=_parse_int, sliding_window=_parse_int, window_size=_parse_int
    ),
    block_size=dict(dspark_block_size=_parse_int),
    n_stages=dict(
        dspark_num_stages=_parse_int, n_mtp_layers=_parse_int, dspark_target_layer_ids=_count_layers
    ),
    eps=dict(rms_norm_eps=_parse_float),
    q_norm=dict(q_head_norm=_parse_bool),
    rope_theta=dict(rope_theta=_parse_float),
    max_position=dict(max_position_embeddings=_parse_int),
)


class CausalSetting(NamedTuple):
    key: str
    value: Any
    is_causal: bool


def read_settings(checkpoint: Any) -> dict[str, Any]:
    """Return the text model's settings in `checkpoint`, with the nested sections flattened."""
    if isinstance(checkpoint, str | os.PathLike):
        path = Path(checkpoint)
        checkpoint = read_json_object(path / "config.json" if path.is_dir() else path)
    elif hasattr(checkpoint, "to_dict"):
        checkpoint = checkpoint.to_dict()
    if not isinstance(checkpoint, Mapping):
        raise TypeError(
            "checkpoint: expected a path, a mapping or a transformers config, "
            f"got {type(checkpoint).__name__}"
        )
    # As in vLLM and SGLang, a top-level key overrides the same key in `text_config`.
    text_config = get_section(checkpoint, "text_config")
    settings = {**checkpoint, **_drop_nulls(text_config), **_drop_nulls(checkpoint)}
    model_type = text_config.get("model_type") or checkpoint.get("model_type")
    settings["model_type"] = model_type and str(model_type).removesuffix("_text")
    settings.setdefault(
        "q_head_norm", text_config.get("q_head_norm", settings["model_type"] == "deepseek_v4")
    )
    rope = get_section(settings, "rope_parameters")
    rope = get_section(rope, "main", prefix="rope_parameters.") or rope
    if settings.get("rope_theta") is None:
        settings["rope_theta"] = rope.get("rope_theta")
    return settings


def get_int(settings: Mapping[str, Any], *keys: str) -> int | None:
    """Return the value of the first of `keys` that is not null."""
    return next((_parse_int(k, settings[k]) for k in keys if settings.get(k) is not None), None)


def parse_field(settings: Mapping[str, Any], field: str, hint: str = "") -> tuple[Any, str]:
    """Return the value and the source key of `field`. `hint` ends the error for a missing key."""
    parsers = _FIELD_KEYS[field]
    key = next((key for key in parsers if settings.get(key) is not None), None)
    if key is None:
        raise ValueError(f"{' or '.join(parsers)}: expected a value, got null or no such key{hint}")
    return parsers[key](key, settings[key]), key


def parse_fields(
    settings: Mapping[str, Any], overridden: Collection[str]
) -> tuple[dict[str, Any], dict[str, str]]:
    """Return the value and the source key of each field that is not in `overridden`."""
    if (model_type := settings["model_type"]) not in V4_MODEL_TYPES:
        raise ValueError(f"model_type: expected {' or '.join(V4_MODEL_TYPES)}, got {model_type!r}")
    values, source_keys = {}, {}
    for field in _FIELD_KEYS:
        if field not in overridden:
            hint = f"; pass {field} instead"
            values[field], source_keys[field] = parse_field(settings, field, hint)
    return values, source_keys


def divide_heads(num_heads: int, tp_size: int) -> int:
    """Return the number of heads on each of `tp_size` tensor-parallel ranks."""
    if tp_size < 1 or num_heads % tp_size:
        raise ValueError(f"tp_size: expected a divisor of {num_heads} heads, got {tp_size}")
    return num_heads // tp_size


def get_causal_setting(settings: Mapping[str, Any]) -> CausalSetting | None:
    """As in vLLM, `is_causal` takes precedence over `dflash_config.causal`."""
    key, value = "is_causal", settings.get("is_causal")
    if value is None:
        key, value = "dflash_config.causal", get_section(settings, "dflash_config").get("causal")
    return None if value is None else CausalSetting(key, value, _parse_bool(key, value))


def is_sampled_from_anchor(settings: Mapping[str, Any]) -> bool:
    return _parse_bool("sample_from_anchor", settings.get("sample_from_anchor", True))


def get_compress_ratios(settings: Mapping[str, Any]) -> list[int]:
    ratios = settings.get("compress_ratios")
    return [] if ratios is None else _parse_int_list("compress_ratios", ratios)


def get_stage_ratios(settings: Mapping[str, Any], num_stages: int) -> list[int]:
    """vLLM gives V4.1's stages the `compress_ratios` after the target's layers, and V4's none."""
    if settings["model_type"] != "deepseek_v41":
        return []
    start = get_int(settings, "num_hidden_layers")
    return [] if start is None else get_compress_ratios(settings)[start : start + num_stages]


def check_attention_settings(
    settings: Mapping[str, Any], overridden: Collection[str], num_stages: int
) -> None:
    """Reject the settings that change the drafter's attention and that no field represents."""
    if (causal := get_causal_setting(settings)) and causal.is_causal:
        raise ValueError(
            f"{causal.key}: expected false, got {causal.value!r}; "
            "dspark has no causal mask in the draft block"
        )

    if "block_size" not in overridden and not is_sampled_from_anchor(settings):
        raise ValueError(
            f"sample_from_anchor: expected true, got {settings['sample_from_anchor']!r}; the draft "
            "block then has one more query than draft tokens, so pass the number of queries as "
            "block_size"
        )

    # `transformers` derives V4's rotary dimension from this factor, over `qk_rope_head_dim`.
    factor = settings.get("partial_rotary_factor")
    if factor is not None and "rope_head_dim" not in overridden and "head_dim" not in overridden:
        head_dim, rope_dim = (_parse_int(k, settings[k]) for k in ("head_dim", "qk_rope_head_dim"))
        if not rope_dim <= head_dim * _parse_float("partial_rotary_factor", factor) < rope_dim + 1:
            raise ValueError(
                f"partial_rotary_factor: expected qk_rope_head_dim / head_dim = "
                f"{rope_dim / head_dim}, got {factor!r}; pass rope_head_dim instead"
            )

    if any(stage_ratios := get_stage_ratios(settings, num_stages)):
        raise ValueError(
            "compress_ratios: expected 0 for the drafter's stages, from index "
            f"{settings['num_hidden_layers']}, got {stage_ratios}; "
            "dspark does not attend to compressed keys"
        )


def read_json_object(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path}: expected a JSON object, got invalid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path}: expected a JSON object, got {type(content).__name__}")
    return content


def get_section(parent: Mapping[str, Any], key: str, prefix: str = "") -> Mapping[str, Any]:
    section = parent.get(key)
    if section is not None and not isinstance(section, Mapping):
        raise ValueError(f"{prefix}{key}: expected a JSON object, got {section!r}")
    return section or {}


def _drop_nulls(section: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value is not None}
