"""The entry point of `--train-drafter`."""

import math
from pathlib import Path

import torch

DEFAULT_TARGET = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_trained_drafter(
    path: Path,
    num_steps: int,
    seed: int,
    target: str | None = None,
    time_limit: float | None = None,
) -> None:
    """Train a drafter for `target`, a model's name or directory, as docs/drafter.md describes."""
    if not torch.cuda.is_available():
        raise ValueError("--train-drafter needs a CUDA device")
    from bench.models import training  # imports transformers, which the other commands do not need

    recipe = training.Recipe(num_steps, time_limit or math.inf)
    model_name, device = target or DEFAULT_TARGET, torch.device("cuda")
    training.run_recipe(recipe, model_name, path, seed, device, torch.bfloat16)
