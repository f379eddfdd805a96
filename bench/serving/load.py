"""One run of an engine's load generator: its prompts, its result, and the GPU's busy share."""

import io
import json
import statistics
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import torch

UTILIZATION_INTERVAL_S = 0.1


class Load(NamedTuple):
    prompts: Sequence[str]  # one for each request
    concurrency: int
    temperature: float
    num_output_tokens: int
    use_chat_template: bool
    client_arguments: Sequence[str]  # the user's, which override ours


class LoadResult(NamedTuple):
    # The generator's own. Both have `duration`, `output_throughput`, `mean_tpot_ms`, `completed`,
    # `errors` and `generated_texts`, whose order depends only on the prompts.
    report: dict[str, Any]
    acceptance_length: float | None  # None if the server reported no verification
    start_time: float  # of the first request, by `time.perf_counter`
    gpu_busy: float | None = None


def read_prompts(path: Path) -> list[str]:
    """Return the distinct values of the field `prompt` in a JSON Lines file."""
    data = path.read_bytes()
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise ValueError(f"{path}: expected JSON Lines in UTF-8: {error}") from error
    prompts = []
    for line_number, line in enumerate(io.StringIO(text, newline=None), 1):
        if line := line.strip():
            prompts.append(_parse_prompt(line, f"{path}, line {line_number}"))
    return list(dict.fromkeys(prompts))


def _parse_prompt(line: str, location: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"{location}: expected a JSON object, got {line[:80]!r}") from error
    prompt = record.get("prompt") if isinstance(record, dict) else None
    if not isinstance(prompt, str) or not prompt.strip():
        raise ValueError(f'{location}: expected text in the field "prompt", got {line[:80]!r}')
    return prompt


def write_json_lines(path: Path, records: Sequence[Any]) -> None:
    path.write_text("".join(f"{json.dumps(record)}\n" for record in records))


def measure_gpu_busy(run_load: Callable[[], LoadResult]) -> LoadResult:
    """Call `run_load`, and add the median utilization of GPU 0 while its requests ran.

    NVML averages over up to a second, so the first readings include idle time before the load.
    """
    readings, finished = {}, threading.Event()

    def poll_utilization() -> None:
        while not finished.wait(UTILIZATION_INTERVAL_S):
            readings[time.perf_counter()] = torch.cuda.utilization(0) / 100

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(poll_utilization)
        try:
            result = run_load()
        finally:
            finished.set()
    if error := future.exception():  # for example under MIG, where NVML has no utilization
        warnings.warn(f"gpu_busy is not measured: {error!r}", stacklevel=1)
    return result._replace(gpu_busy=compute_busy_share(readings, result))


def compute_busy_share(readings: dict[float, float], result: LoadResult) -> float | None:
    end_time = result.start_time + result.report["duration"]
    values = [value for when, value in readings.items() if result.start_time <= when <= end_time]
    return statistics.median(values) if values else None
