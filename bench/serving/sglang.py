"""SGLang's server options and its load generator, `sglang.benchmark.server_traffic`."""

import argparse
import statistics
from pathlib import Path
from typing import Any

from sglang.benchmark import server_traffic
from sglang.benchmark.traffic_args import TrafficArgs

from bench.serving.load import Load, LoadResult, write_json_lines


def get_server_arguments(seed: int) -> list[str]:
    return ["--random-seed", str(seed)]


def read_server_settings(log: str) -> dict[str, str]:
    return {}  # SGLang drafts at each request's temperature


def create_client_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sglang.benchmark.server_traffic")
    TrafficArgs.add_cli_args(parser)
    return parser


def run_load(url: str, load: Load, prompt_path: Path, report_path: Path) -> LoadResult:
    # The generator drops a conversation without an answer, and does not send the answer.
    turns = [[dict(content=prompt), dict(content="")] for prompt in load.prompts]
    write_json_lines(prompt_path, [dict(conversations=conversation) for conversation in turns])
    arguments = [
        *(f"--base-url={url}", "--dataset-name=custom", f"--dataset-path={prompt_path}"),
        *(f"--num-prompts={len(load.prompts)}", f"--max-concurrency={load.concurrency}"),
        *(f"--sharegpt-output-len={load.num_output_tokens}", f"--temperature={load.temperature}"),
        *("--warmup-requests=0", "--ready-check-timeout-sec=0", "--flush-cache", "--disable-tqdm"),
        *("--output-details", f"--output-file={report_path}"),
        *["--apply-chat-template"] * load.use_chat_template,
        *load.client_arguments,
    ]
    outputs: list[Any] = []

    def calculate_metrics(**keywords: Any) -> Any:
        outputs.extend(keywords["outputs"])
        return server_traffic.calculate_metrics(**keywords)

    options = TrafficArgs.from_cli_args(create_client_parser().parse_args(arguments))
    report = server_traffic.run_benchmark(options, calculate_metrics=calculate_metrics)
    # The report's `accept_length` lacks the steps since the server's last log line, so divide the
    # requests' tokens by their verifications.
    lengths = [output.spec_accept_length for output in outputs]
    weights = [output.output_len for output in outputs]
    acceptance_length = statistics.harmonic_mean(lengths, weights) if all(lengths) else None
    return LoadResult(report, acceptance_length, min(output.start_time for output in outputs))
