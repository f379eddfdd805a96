"""A seeded serving trace: a scheduler's output for each step, as host values."""

import random
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

from dspark.config import Config


class TraceStep(NamedTuple):
    prefill_ids: list[int]
    chunk_starts: list[int]
    chunk_lengths: list[int]
    decode_ids: list[int]
    padded_batch_size: int  # the batch size of the CUDA graph that runs `decode_ids`
    num_accepted: list[int]  # like `positions`, one per slot, so padding rows have arbitrary values
    positions: list[int]
    finished_ids: list[int]


@dataclass
class _RequestState:
    position: int
    prompt_length: int
    num_remaining_steps: int


def get_max_chunk_length(config: Config) -> int:
    return config.window_size + config.block_size


def make_trace(
    config: Config, num_slots: int, num_steps: int, seed: int
) -> tuple[list[TraceStep], Counter]:
    """Return `num_steps` steps, by whose end every request has finished, and the event counts."""
    rng, event_counts = random.Random(seed), Counter[str]()
    max_chunk_length = get_max_chunk_length(config)
    active: dict[int, _RequestState] = {}
    steps = []
    for step_index in range(num_steps):
        for _ in range(num_slots - len(active)):
            if rng.random() < 0.6:
                request = event_counts["arrivals"]
                is_decode_only = request % 3 == 1
                prompt_length = rng.randint(1, 2 * max_chunk_length)
                start = rng.randrange(config.max_position // 2) if is_decode_only else 0
                active[request] = _RequestState(
                    start, 0 if is_decode_only else prompt_length, rng.randint(2, num_steps // 2)
                )
                event_counts["arrivals"] += 1
                event_counts["decode-only arrivals"] += is_decode_only
                event_counts["reused slots"] += request >= num_slots

        decode_ids = [r for r, state in active.items() if state.position >= state.prompt_length]
        prefill_ids = [request for request in active if request not in decode_ids]
        chunk_starts = [active[request].position for request in prefill_ids]
        chunk_lengths = [
            min(active[request].prompt_length - start, max_chunk_length)
            for request, start in zip(prefill_ids, chunk_starts, strict=True)
        ]
        rng.shuffle(decode_ids)
        batch_size = len(decode_ids)
        num_accepted = [rng.randint(1, config.block_size + 1) for _ in range(num_slots)]
        positions = [active[r].position for r in decode_ids] + [0] * (num_slots - batch_size)
        scheduled = zip(prefill_ids + decode_ids, chunk_lengths + num_accepted, strict=False)
        for request, num_tokens in scheduled:
            active[request].position += num_tokens
            active[request].num_remaining_steps -= request in decode_ids
        is_last_step = step_index == num_steps - 1
        finished_ids = [r for r in active if is_last_step or not active[r].num_remaining_steps]
        for request in finished_ids:
            del active[request]

        padded_batch_size = min(num_slots, 1 << batch_size.bit_length()) if batch_size else 0
        step = TraceStep(
            prefill_ids, chunk_starts, chunk_lengths,
            decode_ids, padded_batch_size, num_accepted, positions, finished_ids,
        )  # fmt: skip
        steps.append(step)
        event_counts["prefill chunks"] += len(prefill_ids)
        event_counts["continued chunks"] += sum(start > 0 for start in chunk_starts)
        event_counts["padding rows"] += padded_batch_size - batch_size
        event_counts["drafts"] += batch_size
    return steps, event_counts
