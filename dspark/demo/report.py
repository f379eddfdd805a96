"""Run one trace on dspark's worker and on the PyTorch baseline, and check both against float64."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch
from tqdm import tqdm

from dspark.config import Config
from dspark.demo.engine import DemoEngine, DemoInputs
from dspark.demo.head import run_head_demo
from dspark.demo.trace import TraceStep, make_trace
from dspark.oracle import Oracle
from dspark.testing import (
    BF16_TOLERANCE,
    compute_relative_error,
    count_host_syncs,
    measure_eager_latency,
    profile_launches,
)
from dspark.testing.baseline.worker import BaselineWorker
from dspark.worker import Worker

WORKER_CLASSES: dict[str, Any] = {"dspark": Worker, "PyTorch": BaselineWorker}
# The oracle does not round its windows, so dspark gets the op's tolerance plus one bf16 rounding.
TOLERANCES = {"dspark": BF16_TOLERANCE + 2**-9, "PyTorch": 2e-2}
MAX_CHECKED_REQUESTS = 16  # per step, because the oracle is slow


def _shrink_config(config: Config) -> Config:
    sizes: dict[str, Any] = dict(head_dim=64, rope_head_dim=16, window_size=16, max_position=4096)
    return dataclasses.replace(config, n_heads=config.n_heads // 16, **sizes)


def _compute_max_errors(
    engines: dict[str, DemoEngine], oracle: Oracle, inputs: DemoInputs, trace: Sequence[TraceStep]
) -> dict[str, float]:
    max_errors = dict.fromkeys(engines, 0.0)
    for step in tqdm(trace, "checking", unit="step", leave=False):
        batch_size = len(step.decode_ids)
        inputs.randomize(step)
        inputs.prefill(oracle, step)
        oracle.prepare(step.decode_ids)
        inputs.commit(oracle, batch_size)
        checked_rows = slice(0, batch_size, max(1, -(-batch_size // MAX_CHECKED_REQUESTS)))
        oracle.prepare(step.decode_ids[checked_rows])
        expected_outputs = inputs.attend(oracle, checked_rows) if batch_size else []
        oracle.release(step.finished_ids)
        for name, engine in engines.items():
            for actual, expected in zip(engine.run_step(step), expected_outputs, strict=True):
                error = compute_relative_error(actual[checked_rows], expected)
                max_errors[name] = max(max_errors[name], error)
    return max_errors


def _measure_metrics(engines: dict[str, DemoEngine], num_steps: int) -> dict[str, dict[str, float]]:
    # The profiler runs last, because it slows down every later measurement.
    metrics: dict[str, Any] = {
        "microseconds per step": lambda call: (
            measure_eager_latency(call, calls_per_sample=1, num_samples=5).median
        ),
        "host syncs per step": count_host_syncs,
        "launches per step": lambda call: len(profile_launches(call)),
    }
    return {
        label: {name: measure(engine.run_trace) / num_steps for name, engine in engines.items()}
        for label, measure in tqdm(metrics.items(), "measuring", leave=False)
    }


def _format_row(label: str, values: Any, format_spec: str = "") -> str:
    return f"{label:<24}" + "".join(f"{value:>12{format_spec}}" for value in values)


def run_demo(config: Config, num_slots: int | None, seed: int, on_gpu: bool) -> bool:
    """Print the report, and return whether every checked output matches its reference."""
    device = torch.device("cuda" if on_gpu else "cpu")
    if on_gpu:
        num_slots, num_steps = num_slots or 16, 32
        print(f"{torch.cuda.get_device_name()}, bf16, decode steps replayed from CUDA graphs.")
    else:
        config, num_slots, num_steps = _shrink_config(config), num_slots or 4, 12
        print("No GPU in use: the kernels run in Triton's interpreter, at a reduced size, untimed.")
    trace, event_counts = make_trace(config, num_slots, num_steps, seed)
    print(
        f"{config.n_heads} heads of {config.head_dim}, window {config.window_size}, block "
        f"{config.block_size}, {config.n_stages} stages; {num_steps} steps on {num_slots} slots:\n"
        + ", ".join(f"{count} {event}" for event, count in event_counts.items()),
        flush=True,
    )

    torch.manual_seed(seed)
    inputs = DemoInputs(config, num_slots, device)
    engines = {
        name: DemoEngine(worker_class(config, *inputs.weights, num_slots), inputs, trace)
        for name, worker_class in tqdm(WORKER_CLASSES.items(), "preparing", leave=False)
    }
    errors = _compute_max_errors(engines, Oracle(config, *inputs.weights), inputs, trace)
    failed = [name for name, error in errors.items() if error > TOLERANCES[name]]
    metrics = _measure_metrics(engines, num_steps) if on_gpu and not failed else {}

    print("", _format_row("", engines), _format_row("max error", errors.values(), ".1e"), sep="\n")
    for label, values in reversed(metrics.items()):
        print(_format_row(label, values.values(), ".1f"))
    print(
        f"\nErrors are relative to float64, for up to {MAX_CHECKED_REQUESTS} requests of each step."
    )
    if metrics:
        print("Times are wall time. A step includes its host calls and a copy of its positions.")
    for name in failed:
        print(f"MISMATCH: the error of {name} is above its tolerance of {TOLERANCES[name]:.1e}")
    return run_head_demo(num_slots, config.block_size, on_gpu) and not failed
