"""Check and time dspark beside its baselines, or report on results. See docs/benchmarks.md."""

import argparse
import shlex
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from bench import report
from bench.results import ALLOWED_VALUES, KERNEL_SUITES, OK, Row, read_results
from bench.selection import FILTERS, get_dependencies, is_selected

# SGLang's load generator rejects fewer than 4 output tokens.
MINIMUM_VALUES = dict(
    steps=1, rounds=1, requests_per_client=1, output_tokens=4, start_timeout=1, time_limit=1
)


def create_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    add = parser.add_argument_group(
        "filters",
        "A filter keeps the rows with the listed values, also when reading files. "
        f"The default suites are {', '.join(KERNEL_SUITES)}.",
    ).add_argument
    size_help = dict(
        heads="attention heads per rank: 8, 16, 32, 64, 128, or 0 for an op without heads",
        block="draft tokens per request: 5, 6, 7, or the block size of --drafter",
        batch="requests; the suites that run only when named take any size",
        ranks="tensor-parallel size of whole_step: 1, 2, 4, 8",
    )
    for name in FILTERS:
        if name in size_help:
            add(f"--{name}", nargs="+", type=int, metavar="N", help=size_help[name])
        else:
            choices = list(filter(None, ALLOWED_VALUES[name]))
            add(f"--{name}", nargs="+", choices=choices, metavar="X", help=", ".join(choices))
    add("--quick", action="store_true", help="few sizes, and no torch.compile rows")

    add = parser.add_argument_group("running").add_argument
    add(
        "--out",
        type=Path,
        metavar="CSV",
        help="the result file (default: sweep.csv, or SUITE.csv for a single non-default suite)",
    )
    add("--flashmla", type=Path, metavar="PATH", help="its library (default: an installed vLLM's)")
    add("--drafter", type=Path, metavar="PATH", help="the Markov head's weights and inputs")
    add("--no-warm-up", action="store_true", help="skip the parallel compilation")
    add("--gemms", action="store_true", help="vllm, sglang: also time the projections, in bf16")
    for draft, impls in (
        ("greedy", ["sglang", "pytorch"]),
        ("sampled", ["vllm", "sglang", "pytorch"]),
    ):
        help_text = f"whole_step: the baseline's head (default: {impls[0]})"
        add(f"--{draft}-head", choices=impls, default=impls[0], help=help_text)
    add("--steps", type=int, help="of soak (default: 100000) or --train-drafter (default: 4000)")
    add("--seed", type=int, default=0, help="of soak, serving or --train-drafter (default: 0)")
    add("--target", metavar="MODEL", help="of --train-drafter: a model's name or directory")
    add("--time-limit", type=float, metavar="SECONDS", help="of the steps of --train-drafter")

    add = parser.add_argument_group(
        "serving", "python -m bench --suite serving --server X --prompts JSONL -- COMMAND ..."
    ).add_argument
    add("command", nargs="*", metavar="COMMAND", help="the server's command line, after --")
    add("--prompts", type=Path, metavar="JSONL", help='a file with a field "prompt" in each line')
    add("--no-chat-template", action="store_true", help="send the prompts as they are")
    add("--keep-servers", action="store_true", help="keep both in memory, instead of restarting")
    for name, default, help_text in (
        ("rounds", 6, "measurements of each arm"),
        ("requests-per-client", 2, "a load has this many times --batch requests"),
        ("output-tokens", 256, "of each request"),
        ("start-timeout", 1800, "seconds for a server to get ready"),
    ):
        help_text += f" (default: {default})"
        add(f"--{name}", type=int, default=default, metavar="N", help=help_text)
    add(
        "--client-args",
        type=shlex.split,
        default=[],
        metavar="TEXT",
        help="further options of the engine's load generator, as in --client-args='--top-p 0.9'",
    )

    add = (
        parser.add_argument_group("instead of running").add_mutually_exclusive_group().add_argument
    )
    add("--summary", type=Path, nargs="+", metavar="CSV", help="summarize files; needs no GPU")
    add(
        "--compare",
        type=Path,
        nargs=2,
        metavar=("OLD", "NEW"),
        help="list regressions and missing rows; needs no GPU",
    )
    add("--train-drafter", type=Path, metavar="PATH", help="write a file for --drafter, and models")
    return parser


def parse_options(
    parser: argparse.ArgumentParser, argv: Sequence[str] | None = None
) -> argparse.Namespace:
    options = parser.parse_args(argv)
    for name, minimum in MINIMUM_VALUES.items():
        if (value := getattr(options, name)) is not None and value < minimum:
            parser.error(f"--{name.replace('_', '-')}: expected at least {minimum}, got {value}")
    if options.batch and min(options.batch) < 1:
        parser.error(f"--batch: expected at least 1, got {min(options.batch)}")
    if options.command and "serving" not in (options.suite or ()):
        parser.error(f"unrecognized arguments: {shlex.join(options.command)}")
    for name in FILTERS:
        if values := getattr(options, name):
            setattr(options, name, list(dict.fromkeys(values)))
    suite, *other_suites = options.suite or KERNEL_SUITES
    is_sweep = other_suites or suite in KERNEL_SUITES
    options.out = options.out or Path("sweep.csv" if is_sweep else f"{suite}.csv")
    return options


def _read_selected_rows(paths: Sequence[Path], options: argparse.Namespace) -> list[Row]:
    rows = [row for row in read_results(paths) if is_selected(row.key, options)]
    if not rows:
        raise ValueError(f"no row of {', '.join(map(str, paths))} passes all of the filters")
    return rows


def _print_summary(rows: Sequence[Row]) -> int:
    print(report.format_summary(rows))
    return int(any(row.status != OK for row in rows))


def _print_comparison(options: argparse.Namespace) -> int:
    old_path, new_path = options.compare
    old_rows, new_rows = (_read_selected_rows([path], options) for path in options.compare)
    measured = get_dependencies(row.key for row in new_rows)
    for name in sorted(get_dependencies(row.key for row in old_rows) - measured):
        print(f"{name} was not measured in {new_path}, so its rows are skipped.")
    old_rows = [row for row in old_rows if get_dependencies([row.key]) <= measured]
    regressions, num_compared = report.find_regressions(old_rows, new_rows)
    if not num_compared:
        raise ValueError(f"{old_path} and {new_path} have no measurement in common")
    missing = report.find_missing_rows(old_rows, new_rows)
    for row in missing[: report.MAX_LISTED_ROWS]:
        print(f"{row.key}: missing")
    gpu_names = f"{old_rows[0].environment.card} -> {new_rows[0].environment.card}"
    total = f"{len(regressions)} regressions in {num_compared} common rows, {gpu_names}"
    print(*regressions, total, sep="\n")
    if missing:
        print(
            f"{len(missing)} rows are missing from {new_path}. "
            "If it ran with filters, pass them here too."
        )
    return int(bool(regressions or missing))


def _import_run_function(options: argparse.Namespace) -> Callable[[argparse.Namespace], None]:
    if "serving" not in (options.suite or ()):
        from bench.sweep import run_sweep

        return run_sweep
    if options.suite != ["serving"]:
        raise ValueError(f"--suite: expected serving alone, got {' '.join(options.suite)}")
    if len(options.server or ()) != 1:
        raise ValueError(f"--server: expected either vllm or sglang, got {options.server}")
    if not options.prompts or not options.command:
        raise ValueError(
            "--suite serving: expected --prompts JSONL, and a server's command after --"
        )
    from bench.suites.serving import run_serving

    return run_serving


def _run_command(options: argparse.Namespace) -> int:
    if options.summary:
        return _print_summary(_read_selected_rows(options.summary, options))
    if options.compare:
        return _print_comparison(options)
    # The rest imports PyTorch, which takes seconds and which reading results does not need.
    if options.train_drafter:
        from bench.models.drafter import write_trained_drafter

        write_trained_drafter(
            options.train_drafter,
            options.steps or 4000,
            options.seed,
            options.target,
            options.time_limit,
        )
        return 0
    run_benchmarks = _import_run_function(options)
    try:
        run_benchmarks(options)
    except KeyboardInterrupt:
        print(f"interrupted; the finished rows are in {options.out}", file=sys.stderr)
        return 130
    return _print_summary(read_results([options.out]))


def main(argv: Sequence[str] | None = None) -> int:
    parser = create_parser()
    try:
        return _run_command(parse_options(parser, argv))
    except (ModuleNotFoundError, OSError, ValueError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


if __name__ == "__main__":
    sys.exit(main())
