"""vLLM's server options and its load generator, which is that of `vllm bench serve`."""

import argparse
import json
import re
import uuid
from pathlib import Path

# vLLM reads prompt files with it, but would report its absence only once a server has started.
import pandas  # noqa: F401
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser

from bench.serving.load import Load, LoadResult, write_json_lines


def get_server_arguments(seed: int) -> list[str]:
    return ["--seed", str(seed)]


def read_server_settings(log: str) -> dict[str, str]:
    """Read the parsed options from the log, which also covers `--config` and dotted options."""
    if not (line := re.search(r"non-default args: .*", log)):
        return dict(draft_sample_method="unknown")
    match = re.search(r"'draft_sample_method': '(\w+)'", line[0])
    return dict(draft_sample_method=match[1] if match else "greedy")


def create_client_parser() -> argparse.ArgumentParser:
    parser = FlexibleArgumentParser(prog="vllm bench serve")
    serve.add_cli_args(parser)
    return parser


def run_load(url: str, load: Load, prompt_path: Path, report_path: Path) -> LoadResult:
    write_json_lines(prompt_path, [dict(prompt=prompt) for prompt in load.prompts])
    # A new salt hides earlier loads' prefixes. `/reset_prefix_cache` needs the development mode.
    extra_body = json.dumps(dict(cache_salt=uuid.uuid4().hex))
    arguments = [
        *(f"--base-url={url}", "--dataset-name=custom", f"--dataset-path={prompt_path}"),
        *(f"--num-prompts={len(load.prompts)}", f"--max-concurrency={load.concurrency}"),
        *(f"--output-len={load.num_output_tokens}", "--ignore-eos"),
        *(f"--temperature={load.temperature}", "--extra-body", extra_body, "--disable-tqdm"),
        *("--save-result", "--save-detailed", f"--result-filename={report_path}"),
        *["--skip-chat-template"] * (not load.use_chat_template),
        *load.client_arguments,
    ]
    report = serve.main(create_client_parser().parse_args(arguments))
    acceptance_length = report.get("spec_decode_acceptance_length")
    return LoadResult(report, acceptance_length, min(report["start_times"]))
