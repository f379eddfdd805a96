"""The engine computes from a saved checkpoint, widened or not, what the trainer computes."""

import importlib

import pytest
import torch
from tiny_models import (
    BLOCK_SIZE,
    VOCAB_SIZE,
    WIDE_SIZES,
    make_random_sequences,
    save_random_models,
)

from bench.models.widening import widen_models

pytestmark = pytest.mark.skipif(torch.cuda.is_available(), reason="replaces CUDA kernels on a CPU")


@pytest.mark.parametrize("is_widened", [False, True], ids=["original", "widened"])
def test_engine_step_matches_training_forward(is_widened, tmp_path, pytestconfig):
    engine = importlib.import_module(f"checkpoint_{pytestconfig.getoption('--engine')}")
    directory = tmp_path / "models"
    target, drafter = save_random_models(directory)
    sequences, anchor_position = make_random_sequences(target, drafter), 11
    if is_widened:
        widen_models(directory, tmp_path / "wide", WIDE_SIZES)
        directory = tmp_path / "wide"
    tokens = sequences.tokens[1]
    actual = engine.run_step(directory, tokens[:anchor_position], tokens[anchor_position])

    # As in training, the batch has later tokens, other blocks that overlap, and another sequence.
    anchor_positions = torch.tensor([[5, 6, 7], [13, anchor_position, 9]])
    rows = drafter(sequences, anchor_positions)[1, BLOCK_SIZE : 2 * BLOCK_SIZE]
    previous_tokens = torch.cat([tokens[anchor_position, None], actual.draft_tokens[:-1]])
    expected = (
        target.lm_head(sequences.hidden_states[1, :anchor_position]),
        drafter.lm_head(rows),
        drafter.compute_scores(rows, previous_tokens).argmax(1),
        drafter.compute_confidence_logits(rows, previous_tokens).sigmoid(),
    )
    torch.testing.assert_close([x[..., :VOCAB_SIZE] for x in actual], list(expected))
    assert not torch.equal(actual.draft_tokens, actual.base_logits.argmax(1))  # the bias matters
