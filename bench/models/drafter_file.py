"""The file of `--drafter`: a dictionary of a Markov head's weights and inputs, from `torch.save`.

It has `w1` [at least V, rank], `w2` [V, rank], `logits` [requests, B, V] and `anchors` [requests].
"""

import pickle
import zipfile
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

TENSOR_DIMS = dict(w1=2, w2=2, logits=3, anchors=1)


class HeadInputs(NamedTuple):
    w1: Tensor
    w2: Tensor
    logits: Tensor
    anchors: Tensor


class DrafterFile(NamedTuple):
    path: Path
    vocab_size: int
    rank: int
    block_size: int
    num_requests: int


def _load_tensors(path: Path, device: torch.device, mmap: bool = False) -> HeadInputs:
    try:
        tensors = torch.load(path, device, weights_only=True, mmap=mmap)
    except (pickle.UnpicklingError, EOFError, KeyError, IndexError, RuntimeError) as error:
        raise ValueError(f"{path}: expected tensors saved by torch.save: {error}") from error
    for name, num_dims in TENSOR_DIMS.items():
        value = tensors.get(name) if isinstance(tensors, dict) else None
        if not isinstance(value, Tensor) or value.dim() != num_dims or not value.numel():
            actual = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
            raise ValueError(f"{path}: {name}: expected a {num_dims}-D tensor, got {actual}")
    return HeadInputs(*(tensors[name].detach() for name in TENSOR_DIMS))


def inspect_drafter_file(path: Path) -> DrafterFile:
    """Check the shapes in `path` and return its sizes, without reading its data."""
    inputs = _load_tensors(path, torch.device("cpu"), mmap=zipfile.is_zipfile(path))
    (vocab_size, rank), (num_requests, block_size, _) = inputs.w2.shape, inputs.logits.shape
    expected_shapes = dict(
        w1=[max(len(inputs.w1), vocab_size), rank],
        logits=[num_requests, block_size, vocab_size],
        anchors=[num_requests],
    )
    for name, expected in expected_shapes.items():
        if (actual := list(getattr(inputs, name).shape)) != expected:
            raise ValueError(f"{path}: {name}: expected shape {expected}, got {actual}")
    return DrafterFile(path.resolve(), vocab_size, rank, block_size, num_requests)


def get_source_tokens(vocab_size: int, padded_size: int) -> Tensor:
    """Return the token that each of `padded_size` ids copies. Added ids repeat the rare upper half.

    The head's buckets repeat at a multiple of 128 ids, in segments of 4. With a period of 4 modulo
    128, up to 32 copies of a token are therefore in different buckets.
    """
    period = min(vocab_size // 256 * 128 + 4, vocab_size)
    tokens, first_rare = torch.arange(padded_size), vocab_size - period
    return tokens.where(tokens < vocab_size, first_rare + (tokens - first_rare) % period)


def load_head_inputs(
    path: Path, device: torch.device, vocab_size: int, rank: int, block_size: int
) -> HeadInputs:
    """Load `path`, and enlarge it to the given sizes if they exceed its own.

    A larger vocabulary repeats the rare tokens, a larger rank repeats the factors, and a larger
    block repeats the last position. A smaller block keeps the first positions.
    """
    w1, w2, logits, anchors = _load_tensors(path, device)
    if vocab_size < len(w2) or rank % w2.shape[1]:
        raise ValueError(
            f"vocab_size, rank: expected at least {len(w2)} and a multiple of {w2.shape[1]} "
            f"for {path}, got {vocab_size} and {rank}"
        )
    tokens = get_source_tokens(len(w2), vocab_size).to(device)
    positions = torch.arange(block_size, device=device).clamp(max=logits.shape[1] - 1)
    num_copies = rank // w2.shape[1]
    w1 = w1[tokens] if vocab_size > len(w2) else w1  # an anchor may index a row beyond V
    w1, w2 = (w1 / num_copies).repeat(1, num_copies), w2[tokens].repeat(1, num_copies)
    return HeadInputs(w1, w2, logits[:, positions[:, None], tokens], anchors)
