"""Train a DSpark drafter by DeepSpec's recipe, on text that its target generates."""

import json
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import AutoTokenizer

from bench.models.drafter_file import HeadInputs, get_source_tokens
from bench.models.prompts import make_prompts
from bench.models.qwen3_drafter import Qwen3Drafter, make_config
from bench.models.target import Sequences, extract_features, generate_tokens, load_target
from bench.results import prepare_output_file

CE_WEIGHT, L1_WEIGHT, POSITION_DECAY = 0.1, 0.9, 4.0
WARMUP_FRACTION, MAX_GRADIENT_NORM, LOG_INTERVAL = 0.04, 1.0, 200
# Without cuDNN, which builds a plan for each new length of the KV cache.
ATTENTION_BACKENDS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


class Recipe(NamedTuple):
    """With SmolLM2-135M, the defaults need a KV cache of 30 GB, and then 33 GB of features."""

    num_steps: int
    time_limit: float = math.inf  # seconds of training; the learning rate decays within it
    num_layers: int = 5
    block_size: int = 7
    markov_rank: int = 256
    learning_rate: float = 1.2e-3
    markov_learning_rate: float = 3e-3
    temperature: float = 0.7  # of the training text
    sequence_length: int = 320  # including the prompt
    num_training_prompts: int = 15104
    num_held_out_prompts: int = 1024  # each is continued at temperature 1, for the head's inputs
    num_greedy_prompts: int = 256  # the held-out prompts that measure the acceptance length
    generation_batch_size: int = 4096
    batch_size: int = 64  # sequences per step
    num_anchors: int = 32  # per sequence and step
    loss_chunk_size: int = 3584  # rows whose logits exist at one time
    padded_vocab_size: int = 129280  # of the head's inputs


def generate_text(
    target: Any, tokenizer: Any, prompts: list[str], temperatures: list[float], recipe: Recipe
) -> tuple[Tensor, Tensor]:
    """Return the tokens [prompts, sequence_length] of the chats, and the prompts' lengths."""
    chats = [[dict(role="user", content=prompt)] for prompt in prompts]
    rows = tokenizer.apply_chat_template(chats, add_generation_prompt=True, return_dict=False)
    max_length, length = max(map(len, rows)), recipe.sequence_length
    if max_length >= length - recipe.block_size:
        raise ValueError(
            f"sequence_length: expected over {max_length + recipe.block_size}, got {length}"
        )
    columns = [row + [0] * (length - len(row)) for row in rows], list(map(len, rows)), temperatures
    tensors = [torch.tensor(column, device=target.device) for column in columns]
    batches = (tensor.split(recipe.generation_batch_size) for tensor in tensors)
    for batch in zip(*batches, strict=True):
        generate_tokens(target, *batch)
    return tensors[0], tensors[1]


def get_anchor_limits(sequences: Sequences, block_size: int, eos_token_id: int | None) -> Tensor:
    """Return each sequence's exclusive limit [S] on the anchor of a block with B labels.

    With `eos_token_id`, an anchor also precedes the end of the response.
    """
    tokens, max_limit = sequences.tokens, sequences.tokens.shape[1] - block_size
    if eos_token_id is None:
        return torch.full_like(sequences.prompt_lengths, max_limit)
    positions = torch.arange(tokens.shape[1], device=tokens.device)
    is_end = (tokens == eos_token_id) & (positions > sequences.prompt_lengths[:, None])
    return positions.where(is_end, max_limit).amin(1).clamp(max=max_limit)


def sample_anchor_positions(sequences: Sequences, limits: Tensor, num_anchors: int) -> Tensor:
    """Return positions [S, num_anchors] from the first generated token up to `limits`."""
    starts = sequences.prompt_lengths[:, None]
    draws = torch.randint(2**31, (len(starts), num_anchors), device=starts.device)
    return starts + draws % (limits[:, None] - starts)


def accumulate_gradients(
    drafter: Qwen3Drafter, sequences: Sequences, anchor_positions: Tensor, chunk_size: int
) -> Tensor:
    """Backpropagate the loss, and return its terms: cross-entropy, L1 distance and confidence."""
    positions = drafter.get_block_positions(anchor_positions)
    hidden_states = drafter(sequences, anchor_positions).flatten(0, 1)
    offsets = torch.arange(len(hidden_states), device=positions.device) % drafter.config.block_size
    columns = (
        hidden_states.detach(),
        sequences.hidden_states.take_along_dim(positions[..., None], 1).flatten(0, 1),
        sequences.tokens.gather(1, positions).flatten(),
        sequences.tokens.gather(1, positions + 1).flatten(),
        (-offsets / POSITION_DECAY).softmax(0),  # exponential weights that sum to 1
    )
    gradients, chunk_terms = [], []
    for chunk in zip(*(column.split(chunk_size) for column in columns), strict=True):
        rows, target_rows, previous_tokens, labels, weights = chunk
        rows.requires_grad_()
        # Probabilities stay in the logits' dtype, since their memory traffic bounds a step.
        probabilities = drafter.compute_scores(rows, previous_tokens).softmax(1)
        difference = probabilities - drafter.lm_head(target_rows).softmax(1)
        distance = difference.abs().sum(1, dtype=torch.float32)
        label_probabilities = probabilities.gather(1, labels[:, None])[:, 0].float()
        cross_entropy = -label_probabilities.clamp(min=1e-30).log()
        confidence_loss = functional.binary_cross_entropy_with_logits(
            drafter.compute_confidence_logits(rows, previous_tokens),
            (1 - distance.detach() / 2).clamp(0, 1),  # the probability of acceptance
            reduction="none",
        )
        terms = torch.stack([cross_entropy, distance, confidence_loss]) @ weights
        (CE_WEIGHT * terms[0] + L1_WEIGHT * terms[1] + terms[2]).backward()
        gradients.append(rows.grad)
        chunk_terms.append(terms.detach())
    hidden_states.backward(torch.cat(gradients))
    return torch.stack(chunk_terms).sum(0)


def train_drafter(
    drafter: Qwen3Drafter, batches: list[Sequences], recipe: Recipe
) -> Iterator[Tensor]:
    """Yield the terms of the loss after each step."""
    groups: list[dict[str, Any]] = [dict(params=[]), dict(params=[])]
    for name, weight in drafter.named_parameters():
        if weight.requires_grad:
            groups[name.startswith("markov_head")]["params"].append(weight)
    optimizer = torch.optim.AdamW(groups, weight_decay=0, fused=True)
    peak_rates, start_time = (recipe.learning_rate, recipe.markov_learning_rate), time.monotonic()
    for step in range(recipe.num_steps):
        elapsed = time.monotonic() - start_time
        progress = max((step + 0.5) / recipe.num_steps, elapsed / recipe.time_limit)
        if progress >= 1:
            return
        factor = min(progress / WARMUP_FRACTION, (1 + math.cos(math.pi * progress)) / 2)
        for group, peak_rate in zip(optimizer.param_groups, peak_rates, strict=True):
            group["lr"] = peak_rate * factor
        batch = batches[step % len(batches)]
        limits = get_anchor_limits(batch, recipe.block_size, None)
        anchor_positions = sample_anchor_positions(batch, limits, recipe.num_anchors)
        terms = accumulate_gradients(drafter, batch, anchor_positions, recipe.loss_chunk_size)
        torch.nn.utils.clip_grad_norm_(drafter.parameters(), MAX_GRADIENT_NORM)
        optimizer.step()
        optimizer.zero_grad()
        yield terms


@torch.no_grad()
def measure_acceptance_length(
    drafter: Qwen3Drafter, greedy: Sequences, eos_token_id: int | None, use_bias: bool
) -> float:
    """Return the tokens per step of a greedy speculative loop whose output is `greedy`.

    Up to the first rejection, a draft's previous token is the text's, so no loop over B is needed.
    """
    limits = get_anchor_limits(greedy, drafter.config.block_size, eos_token_id)
    next_anchors, num_blocks = greedy.prompt_lengths.clone(), 0
    while num_active := int((is_active := next_anchors < limits).sum()):
        anchor_positions = next_anchors.where(is_active, 0)[:, None]
        positions = drafter.get_block_positions(anchor_positions)
        rows = drafter(greedy, anchor_positions).flatten(0, 1)
        previous_tokens = greedy.tokens.gather(1, positions).flatten()
        scores = (
            drafter.compute_scores(rows, previous_tokens) if use_bias else drafter.lm_head(rows)
        )
        is_match = scores.argmax(1).view_as(positions) == greedy.tokens.gather(1, positions + 1)
        next_anchors += is_active * (1 + is_match.cumprod(1).sum(1))
        num_blocks += num_active
    return int((next_anchors - greedy.prompt_lengths).sum()) / num_blocks


@torch.no_grad()
def make_head_inputs(
    drafter: Qwen3Drafter, sequences: Sequences, eos_token_id: int | None, min_vocab_size: int
) -> HeadInputs:
    """Return the head's bf16 inputs for one random block of each response."""
    limits = get_anchor_limits(sequences, drafter.config.block_size, eos_token_id)
    anchor_positions = sample_anchor_positions(sequences, limits, 1)
    logits = drafter.lm_head(drafter(sequences, anchor_positions))
    vocab_size = logits.shape[2]
    tokens = get_source_tokens(vocab_size, max(vocab_size, min_vocab_size)).to(logits.device)
    w1, w2 = (weight[tokens].bfloat16().cpu() for weight in drafter.markov_head.parameters())
    anchors = sequences.tokens.gather(1, anchor_positions)[:, 0]
    return HeadInputs(w1, w2, logits[..., tokens].bfloat16().cpu(), anchors.cpu())


@sdpa_kernel(ATTENTION_BACKENDS)
def run_recipe(
    recipe: Recipe, model_name: str, path: Path, seed: int, device: torch.device, dtype: torch.dtype
) -> None:
    """Write the head's inputs to `path`, and the models and prompts to a directory beside it."""
    output_directory, start_time = path.with_name(f"{path.stem}-models"), time.monotonic()
    if output_directory.exists():
        raise ValueError(f"{output_directory}: expected a new directory, got an existing path")
    path.parent.mkdir(parents=True, exist_ok=True)

    def log_progress(message: str) -> None:
        print(f"{time.monotonic() - start_time:4.0f} s: {message}", flush=True)

    torch.manual_seed(seed)
    target: Any = load_target(model_name, device, dtype)
    tokenizer: Any = AutoTokenizer.from_pretrained(model_name)
    config = make_config(target.config, recipe.num_layers, recipe.block_size, recipe.markov_rank)
    drafter = Qwen3Drafter(config, target)

    num_held_out = recipe.num_held_out_prompts
    prompts = make_prompts(tokenizer.get_vocab(), num_held_out + recipe.num_training_prompts, seed)
    held_out_prompts = prompts[:num_held_out]
    splits = [
        (prompts[num_held_out:], recipe.temperature),
        (held_out_prompts, 1.0),
        (held_out_prompts[: recipe.num_greedy_prompts], 0.0),
    ]
    all_prompts = [prompt for split, _ in splits for prompt in split]
    temperatures = [temperature for split, temperature in splits for _ in split]
    log_progress(f"generating responses to {len(all_prompts):,} prompts")
    text = generate_text(target, tokenizer, all_prompts, temperatures, recipe)
    log_progress(f"generated {text[0].numel() - int(text[1].sum()):,} tokens")
    split_sizes = [len(split) for split, _ in splits]
    training, sampled, greedy = zip(*(tensor.split(split_sizes) for tensor in text), strict=True)

    batches = [
        extract_features(target, config.target_layer_ids, *batch)
        for batch in zip(*(tensor.split(recipe.batch_size) for tensor in training), strict=True)
    ]
    for step, terms in enumerate(train_drafter(drafter, batches, recipe)):
        if step % LOG_INTERVAL == 0:
            log_progress("step {}: CE {:.3f}, L1 {:.3f}, confidence {:.3f}".format(step, *terms))
    del batches

    drafter.save_checkpoint(output_directory / "drafter")
    target.save_pretrained(output_directory / "target")
    tokenizer.save_pretrained(output_directory / "target")
    lines = (json.dumps(dict(prompt=prompt)) + "\n" for prompt in held_out_prompts)
    (output_directory / "prompts.jsonl").write_text("".join(lines))
    sequences = extract_features(target, config.target_layer_ids, *sampled)
    inputs = make_head_inputs(drafter, sequences, tokenizer.eos_token_id, recipe.padded_vocab_size)
    prepare_output_file(path)
    torch.save(inputs._asdict(), path)
    log_progress(f"wrote {path} and {output_directory}")

    sequences = extract_features(target, config.target_layer_ids, *greedy)
    for use_bias, label in (True, "with"), (False, "without"):
        length = measure_acceptance_length(drafter, sequences, tokenizer.eos_token_id, use_bias)
        log_progress(f"greedy acceptance length {label} the Markov bias: {length:.2f}")
