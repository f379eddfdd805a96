"""The drafter's trainer, against the target's own class in transformers."""

import itertools
import json
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file
from tiny_models import (
    BLOCK_SIZE,
    EOS_TOKEN_ID,
    VOCAB_SIZE,
    make_models,
    make_random_sequences,
    save_random_models,
    save_target,
)
from torch.nn import functional

from bench.models import training
from bench.models.drafter_file import inspect_drafter_file
from bench.models.target import extract_features, generate_tokens

TINY = training.Recipe(
    num_steps=3, num_layers=2, block_size=BLOCK_SIZE, markov_rank=16, sequence_length=36,
    num_training_prompts=6, num_held_out_prompts=4, num_greedy_prompts=2, generation_batch_size=8,
    batch_size=4, num_anchors=8, loss_chunk_size=50, padded_vocab_size=300,
)  # fmt: skip


def load_reference(directory):
    return transformers.AutoModelForCausalLM.from_pretrained(directory / "target")


@pytest.mark.parametrize("model_type", ["llama", "qwen3"])
def test_generate_tokens_continues_prompts_greedily(model_type, tmp_path):
    target, _ = make_models(tmp_path, model_type)
    prompts, lengths = torch.randint(VOCAB_SIZE, (3, 12)), torch.tensor([1, 4, 7])
    tokens = prompts.clone()
    generate_tokens(target, tokens, lengths, torch.zeros(3))
    predictions = load_reference(tmp_path)(tokens).logits.argmax(2).roll(1, 1)
    assert torch.equal(tokens, prompts.where(torch.arange(12) < lengths[:, None], predictions))


def test_generate_tokens_samples_at_temperature(tmp_path):
    target, _ = make_models(tmp_path)
    tokens = torch.full((4000, 2), 7)
    generate_tokens(target, tokens, torch.ones(4000), torch.full([4000], 0.5))
    expected = (load_reference(tmp_path)(tokens[:1]).logits[0, 0] / 0.5).softmax(0)
    actual = tokens[:, 1].bincount(minlength=VOCAB_SIZE) / 4000
    assert (actual - expected).abs().max() < 0.03  # at least 3.8 standard deviations


@torch.enable_grad()
def test_accumulate_gradients_matches_loss_of_single_blocks(tmp_path):
    target, drafter = save_random_models(tmp_path)
    sequences = make_random_sequences(target, drafter, num_sequences=1)
    tokens, anchors = sequences.tokens[0], [9, 4, 19]
    target_logits = load_reference(tmp_path)(sequences.tokens).logits[0].detach()
    decay, loss = torch.exp(-torch.arange(BLOCK_SIZE) / 4), 0
    for anchor in anchors:
        rows = drafter(sequences, torch.tensor([[anchor]]))[0]
        block = slice(anchor, anchor + BLOCK_SIZE)
        scores = drafter.compute_scores(rows, tokens[block])
        distance = (scores.softmax(1) - target_logits[block].softmax(1)).norm(p=1, dim=1)
        cross_entropy = functional.cross_entropy(scores, tokens[1:][block], reduction="none")
        confidence = drafter.compute_confidence_logits(rows, tokens[block]).sigmoid()
        acceptance = 1 - distance.detach() / 2
        errors = functional.binary_cross_entropy(confidence, acceptance, reduction="none")
        loss += (0.1 * cross_entropy + 0.9 * distance + errors) @ decay / decay.sum() / len(anchors)
    weights = [weight for weight in drafter.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(loss, weights)
    training.accumulate_gradients(drafter, sequences, torch.tensor([anchors]), chunk_size=5)
    torch.testing.assert_close([weight.grad for weight in weights], list(expected))


def run_speculative_loop(target, drafter, prompt, length):
    """Return the number of tokens of each step. The drafter sees only the committed text."""
    text, counts = list(prompt), []

    def run_target(tokens):
        layer_ids = drafter.config.target_layer_ids
        sequences = extract_features(target, layer_ids, torch.tensor([tokens]), None)
        return sequences, target.lm_head(sequences.hidden_states[0]).argmax(1).tolist()

    text.append(run_target(text)[1][-1])
    while len(text) + BLOCK_SIZE <= length:
        anchor, block = len(text) - 1, text[-1:]
        sequences, _ = run_target(text + [0] * BLOCK_SIZE)
        for row in drafter(sequences, torch.tensor([[anchor]]))[0]:
            block.append(
                drafter.compute_scores(row[None], torch.tensor(block[-1:])).argmax().item()
            )
        predictions = run_target(text + block[1:])[1][anchor:]
        count = 1
        while count <= BLOCK_SIZE and block[count] == predictions[count - 1]:
            count += 1
        text += predictions[:count]
        counts.append(count)
    return counts


def test_train_drafter_overfits_and_acceptance_matches_speculative_loop(tmp_path):
    target, drafter = make_models(tmp_path)
    tokens, lengths = torch.randint(VOCAB_SIZE, (2, 24)), torch.tensor([3, 6])
    generate_tokens(target, tokens, lengths, torch.zeros(2))
    target.lm_head.weight = torch.nn.Parameter(target.lm_head.weight * 8, requires_grad=False)
    sequences = extract_features(target, drafter.config.target_layer_ids, tokens, lengths)
    recipe = TINY._replace(num_steps=80, learning_rate=1e-2, markov_learning_rate=3e-2)
    steps = training.train_drafter(drafter, [sequences], recipe)
    distances, lengths_by_stage = [], []
    for num_steps in 2, 78:
        with torch.enable_grad():
            distances += [terms[1] for terms in itertools.islice(steps, num_steps)]
        counts = [
            count
            for row, length in zip(tokens.tolist(), lengths, strict=True)
            for count in run_speculative_loop(target, drafter, row[:length], len(row))
        ]
        lengths_by_stage.append(training.measure_acceptance_length(drafter, sequences, None, True))
        assert lengths_by_stage[-1] == sum(counts) / len(counts)
    assert distances[-1] < distances[0] / 3
    assert lengths_by_stage[1] > 2 * lengths_by_stage[0]


@torch.enable_grad()
def test_train_drafter_stops_at_time_limit(tmp_path):
    target, drafter = make_models(tmp_path)
    batches = [make_random_sequences(target, drafter)]
    recipe = TINY._replace(num_steps=100, time_limit=3.5)
    with mock.patch.object(training, "time", mock.Mock(monotonic=itertools.count().__next__)):
        assert len(list(training.train_drafter(drafter, batches, recipe))) == 3


def test_get_anchor_limits_stops_at_end_of_response():
    tokens = torch.zeros(3, 12).long()
    tokens[:, 1] = tokens[0, 5] = tokens[0, 7] = tokens[1, 10] = EOS_TOKEN_ID
    sequences = training.Sequences(tokens, torch.full([3], 3), None, None)
    assert training.get_anchor_limits(sequences, BLOCK_SIZE, EOS_TOKEN_ID).tolist() == [5, 8, 8]


@torch.enable_grad()
def test_run_recipe_writes_outputs_from_held_out_prompts(tmp_path, device, capsys):
    save_target(tmp_path / "source")
    path, directory = tmp_path / "out/drafter.pt", tmp_path / "out/drafter-models"
    arguments = TINY, str(tmp_path / "source"), path, 0, device, torch.bfloat16
    with mock.patch.object(training, "generate_text", wraps=training.generate_text) as spy:
        training.run_recipe(*arguments)
    assert capsys.readouterr().out.count("greedy acceptance length") == 2

    lines = (directory / "prompts.jsonl").read_text().splitlines()
    held_out, prompts = [json.loads(line)["prompt"] for line in lines], spy.call_args.args[2]
    assert prompts[6:] == held_out + held_out[:2] and len(set(prompts)) == 10
    assert inspect_drafter_file(path)[1:] == (300, 16, BLOCK_SIZE, 4)
    inputs, weights = torch.load(path), load_file(directory / "drafter/model.safetensors")
    for name in "w1", "w2":
        assert torch.equal(inputs[name][:VOCAB_SIZE], weights[f"markov_head.markov_{name}.weight"])
    assert inputs["logits"].isfinite().all()
    assert transformers.AutoTokenizer.from_pretrained(directory / "target").chat_template
    assert load_reference(directory).config.vocab_size == VOCAB_SIZE
    with pytest.raises(ValueError, match="drafter-models: expected a new directory"):
        training.run_recipe(*arguments)
