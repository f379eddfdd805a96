"""`Config`, from its constructor, a preset or a checkpoint."""

import dataclasses
import json
import math
import re
from types import SimpleNamespace

import pytest
import torch

import dspark

V4 = dict(
    model_type="deepseek_v4",
    num_attention_heads=64,
    head_dim=512,
    qk_rope_head_dim=64,
    sliding_window=128,
    dspark_block_size=5,
    dspark_target_layer_ids=[40, 41, 42],
    num_nextn_predict_layers=1,
    rms_norm_eps=1e-6,
    rope_theta=10000,
    compress_rope_theta=160000,
    max_position_embeddings=1048576,
)
V41_TEXT = V4 | dict(
    model_type="deepseek_v41_text",
    rms_norm_eps=1e-20,
    num_hidden_layers=40,
    compress_ratios=[0] * 2 + [2] * 18 + [1] * 20 + [0] * 3,
)
V41 = dict(model_type="deepseek_v41", text_config=V41_TEXT, vision_config=dict(rope_theta=5.0))
INTEGER_KEYS = [
    *("num_attention_heads", "head_dim", "qk_rope_head_dim", "max_position_embeddings"),
    *("dspark_window_size", "sliding_window", "dspark_block_size"),
    *("dspark_num_stages", "n_mtp_layers"),
]
NUMBER_KEYS = [*INTEGER_KEYS, "rms_norm_eps", "rope_theta"]
from_checkpoint = dspark.Config.from_checkpoint


def test_presets_match_released_models():
    flash = dspark.Config(64, 512, 64, 128, 5, 3, 1e-6, True, 10000.0, 1048576)
    assert dspark.Config() == dspark.Config.v4_flash() == flash
    assert dspark.Config.v4_pro() == dataclasses.replace(flash, n_heads=128)
    assert dspark.Config.v41_flash() == dataclasses.replace(flash, eps=1e-20, q_norm=False)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("n_heads", 0),
        ("head_dim", 511),
        ("rope_head_dim", 63),
        ("rope_head_dim", 514),
        ("window_size", 128.0),
        ("block_size", 17),
        ("eps", -1.0),
        ("rope_theta", math.nan),
        ("max_position", 2**24),
        ("n_heads", True),
        ("max_position", "4096"),
        ("q_norm", "false"),
        ("q_norm", 0),
        ("q_norm", None),
        ("eps", "1e-6"),
        ("eps", True),
        ("rope_theta", None),
        ("rope_theta", [10000.0]),
    ],
)
def test_config_rejects_invalid_field(name, value):
    with pytest.raises((ValueError, TypeError), match=f"{name}: expected"):
        dspark.Config(**{name: value})


def test_phases_uses_float32_angles(device):
    positions = torch.tensor([0, 1, 4097, 1_000_000, 1_048_587])
    inv_freq = 1.0 / (10000.0 ** (torch.arange(0, 64, 2).float() / 64))
    angles = torch.outer(positions.float(), inv_freq).double()
    cos_sin = dspark.Config().phases(positions.to(device)).cpu().double()
    assert (cos_sin - torch.stack([angles.cos(), angles.sin()], -1)).abs().max() < 3e-7


def test_presets_accept_overrides():
    assert dspark.Config.v4_flash(n_heads=8) == dspark.Config(n_heads=8)
    assert dspark.Config.v4_pro(block_size=3) == dspark.Config(n_heads=128, block_size=3)
    assert dspark.Config.v41_flash(eps=0.5) == dspark.Config(eps=0.5, q_norm=False)


def test_from_checkpoint_matches_presets():
    assert from_checkpoint(V4) == dspark.Config.v4_flash()
    assert from_checkpoint(SimpleNamespace(to_dict=V4.copy)) == dspark.Config.v4_flash()
    assert from_checkpoint(V4, tp_size=8, max_position=99) == dspark.Config(8, max_position=99)
    assert from_checkpoint(V41) == dspark.Config.v41_flash()


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        (dict(n_mtp_layers=2), dict(n_stages=2)),
        (dict(dspark_num_stages=4), dict(n_stages=4)),
        (dict(dspark_target_layer_ids=(7,), n_mtp_layers=None), dict(n_stages=1)),
        (dict(dspark_window_size=64), dict(window_size=64)),
        (dict(sliding_window=None, window_size=32), dict(window_size=32)),
        (dict(q_head_norm=False), dict(q_norm=False)),
    ],
    ids=str,
)
def test_from_checkpoint_reads_alternative_keys(keys, fields):
    assert from_checkpoint(V4 | keys) == dspark.Config(**fields)


def test_from_checkpoint_reads_theta_from_rope_parameters():
    checkpoint, flat = {k: v for k, v in V4.items() if k != "rope_theta"}, dict(rope_theta=500.0)
    for rope in (flat, dict(main=flat, compress=dict(rope_theta=160000.0))):
        assert from_checkpoint(checkpoint | dict(rope_parameters=rope)).rope_theta == 500


def test_from_checkpoint_rejects_missing_keys_and_invalid_arguments():
    without_drafter = V4 | dict(dspark_block_size=None)
    assert from_checkpoint(without_drafter, block_size=7).block_size == 7
    for message, arguments in [
        ("dspark_block_size: expected a value, got null .* pass block_size", [without_drafter]),
        (
            "dspark_target_layer_ids: expected a value, .* pass n_stages",
            [V4 | dict(dspark_target_layer_ids=None)],
        ),
        ("model_type: expected .*got 'qwen3'", [V4 | dict(model_type="qwen3")]),
        ("q_head_norm: expected a value, got null", [V4 | dict(q_head_norm=None)]),
        ("tp_size: expected a divisor of 64", [V4, 3]),
        ("tp_size: expected a divisor of 64", [V4, 0]),
    ]:
        with pytest.raises(ValueError, match=message):
            from_checkpoint(*arguments)


@pytest.mark.parametrize("convert", [str, float, lambda number: f" {float(number)} "])
def test_from_checkpoint_parses_numbers_of_other_types(convert):
    converted = {key: convert(V4[key]) for key in NUMBER_KEYS if key in V4}
    converted["dspark_target_layer_ids"] = [convert(40), convert(41), convert(42)]
    assert from_checkpoint(V4 | converted) == dspark.Config.v4_flash()
    assert from_checkpoint(V4 | dict(n_mtp_layers=convert(12))).n_stages == 12


@pytest.mark.parametrize(
    ("values", "expected"), [(["false", "False", "0", 0], False), (["true", "TRUE", "1", 1], True)]
)
def test_from_checkpoint_parses_booleans_of_other_types(values, expected):
    for value in values:
        assert from_checkpoint(V4 | dict(q_head_norm=value)).q_norm is expected


@pytest.mark.parametrize(
    ("key", "values"),
    [
        *(
            (key, [[8, 8], {"a": 1, "b": 2}, True, "", "auto", "1,024", "nan", -2])
            for key in NUMBER_KEYS
        ),
        *((key, [2.5, "2.5", math.inf, 2**30, 10**400]) for key in INTEGER_KEYS),
        ("q_head_norm", ["no norm", "", 2, [False]]),
        ("dspark_target_layer_ids", [3, "3", "40,41,42", {"0": 40}, True, []]),
        ("text_config", ["{}", [], 0]),
        ("rope_parameters", ["yarn", [10000], False]),
        ("dflash_config", ["causal", [True]]),
        ("is_causal", ["maybe", []]),
    ],
)
def test_from_checkpoint_error_names_invalid_key_and_value(key, values):
    for value in values:
        with pytest.raises(ValueError, match=f"{key}.*{re.escape(repr(value))}"):
            from_checkpoint(V4 | {key: value})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (dict(dspark_target_layer_ids=[[40, 41]]), "ids[0]: expected an integer, got [40, 41]"),
        (dict(rope_parameters=dict(main=5)), "rope_parameters.main: expected a JSON object, got 5"),
        (dict(is_causal=True), "is_causal: expected false, got True"),
        (dict(is_causal="true", dflash_config=dict(causal=False)), "is_causal: expected false"),
        (dict(dflash_config=dict(causal=1)), "dflash_config.causal: expected false, got 1"),
        (dict(sample_from_anchor=False), "sample_from_anchor: expected true, got False"),
        (dict(partial_rotary_factor=0.25), "qk_rope_head_dim / head_dim = 0.125, got 0.25"),
        (dict(compress_ratios=[0] * 41 + [2, 0]), "compress_ratios: expected 0 for the drafter"),
    ],
)
def test_from_checkpoint_rejects_unsupported_setting_at_either_level(keys, message):
    for checkpoint in (V41 | keys, V41 | dict(text_config=V41_TEXT | keys)):
        with pytest.raises(ValueError, match=re.escape(message)):
            from_checkpoint(checkpoint)


@pytest.mark.parametrize(
    "keys",
    [
        dict(is_causal=False, dflash_config=dict(causal=True)),
        dict(is_causal="false"),
        dict(is_causal=None, dflash_config=dict(causal=None), text_config=None),
        dict(sample_from_anchor=True, partial_rotary_factor=0.125),
        dict(rope_scaling=dict(type="yarn", factor=16), rope_parameters=None),
        dict(layer_types=["sliding_attention", "compressed_sparse_attention"]),
    ],
    ids=str,
)
def test_from_checkpoint_accepts_settings_that_keep_attention_unchanged(keys):
    assert from_checkpoint(V4 | keys) == dspark.Config.v4_flash()


def test_from_checkpoint_skips_keys_of_overridden_fields():
    keys = dict(sliding_window="auto", sample_from_anchor=False, partial_rotary_factor=0.25)
    overrides = dict(window_size=64, block_size=6, rope_head_dim=128)
    assert from_checkpoint(V4 | keys, **overrides) == dspark.Config(**overrides)
    with pytest.raises(ValueError, match=r"^window_size: expected .* got 0$"):
        from_checkpoint(V4, window_size=0)


def test_from_checkpoint_prefers_top_level_key_to_text_config():
    assert from_checkpoint(V41 | dict(sliding_window=64)).window_size == 64
    assert from_checkpoint(V41 | dict(sliding_window=None)).window_size == 128


def test_from_checkpoint_rejects_arguments_of_wrong_type():
    with pytest.raises(TypeError, match=r"checkpoint: expected a path.*got list"):
        from_checkpoint([V4])
    with pytest.raises(TypeError, match="tp_size: expected an int, got '8'"):
        from_checkpoint(V4, tp_size="8")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_from_checkpoint_reads_directory_or_file(tmp_path, encoding):
    path = tmp_path / "config.json"
    path.write_text(json.dumps(V41), encoding)
    for checkpoint in (tmp_path, path, str(tmp_path), str(path)):
        assert from_checkpoint(checkpoint, tp_size=8) == dspark.Config.v41_flash(n_heads=8)


def test_from_checkpoint_error_names_missing_file(tmp_path):
    path = tmp_path / "config.json"
    for checkpoint in (tmp_path, path):
        with pytest.raises(FileNotFoundError, match=re.escape(str(path))):
            from_checkpoint(checkpoint)


@pytest.mark.parametrize("content", [b"", b'{"model_type": ', b"[]", b"null", b'{"a": "\xff"}'])
def test_from_checkpoint_error_names_malformed_file(tmp_path, content):
    path = tmp_path / "config.json"
    path.write_bytes(content)
    with pytest.raises(ValueError, match=re.escape(f"{path}: expected a JSON object")):
        from_checkpoint(tmp_path)
