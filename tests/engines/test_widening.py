"""Widened models, through the classes of transformers."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import VOCAB_SIZE, WIDE_SIZES, make_random_sequences, save_random_models

from bench.models.widening import main, widen_models


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_widen_models_preserves_logits_with_dense_weights(model_type, tmp_path):
    target, drafter = save_random_models(tmp_path / "source", model_type)
    sequences = make_random_sequences(target, drafter)
    widen_models(tmp_path / "source", tmp_path / "wide", WIDE_SIZES)
    widened = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "wide/target")
    assert WIDE_SIZES._asdict().items() <= widened.config.to_dict().items()
    assert (tmp_path / "wide/target/tokenizer.json").is_file()

    logits = widened(sequences.tokens).logits
    torch.testing.assert_close(logits[..., :VOCAB_SIZE], target.lm_head(sequences.hidden_states))
    assert logits.softmax(2)[..., VOCAB_SIZE:].count_nonzero() == 0
    weights = {path: load_file(path) for path in (tmp_path / "wide").rglob("*.safetensors")}
    assert max(map(len, weights.values())) <= 11  # one layer
    for shard in weights.values():
        for weight in shard.values():  # zeros are only in the constant channel's row and column
            assert (weight == 0).float().mean() < 2 / WIDE_SIZES.hidden_size


@pytest.mark.parametrize(
    ("flags", "fields", "message"),
    [
        ("--hidden-size 48", {}, "hidden_size: expected at least 49, got 48"),
        ("--num-attention-heads 8", {}, "num_attention_heads: expected at least 16, got 8"),
        ("--head-dim 24", {}, "head_dim: expected a multiple of 16, got 24"),
        ("", dict(attention_bias=True), "attention_bias: expected false or null, got True"),
        ("", dict(rope_parameters=dict(rope_type="yarn")), "rope_type: expected 'default'"),
        ("", {}, "File exists"),
    ],
)
def test_main_rejects_input_before_writing(flags, fields, message, tmp_path, capsys):
    save_random_models(tmp_path / "source")
    path = tmp_path / "source/target/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))
    (tmp_path / "wide").mkdir()
    with pytest.raises(SystemExit, match="2"):
        main([str(tmp_path / "source"), str(tmp_path / "wide"), *flags.split()])
    assert message in capsys.readouterr().err and not list((tmp_path / "wide").iterdir())
