"""A user's own server with and without dspark, in alternation, under its engine's load generator.

Unlike the other suites it runs in the main process, which must stop the servers on any exit.
"""

import argparse
import contextlib
import functools
import importlib
import importlib.metadata
import random
import re
import shutil
import signal
import sys
import tempfile
import traceback
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from bench.results import PLUGGED, STOCK, Problem, Row, RowKey, open_result_writer
from bench.runner import get_environment
from bench.selection import is_selected
from bench.serving import analysis
from bench.serving.load import Load, LoadResult, measure_gpu_busy, read_prompts
from bench.serving.server import Server, bypass_proxies, run_server

BATCH_SIZES = (1, 16, 64)
TEMPERATURES = dict(serve_greedy=0.0, serve_sampled=1.0)
# The plugged arm keeps the user's values, so that one component can be measured alone.
ARM_VARIABLES = {STOCK: dict(DSPARK_DISABLE="all", DSPARK_REQUIRE=""), PLUGGED: {}}
REPEATED = "repeated"  # the stock engine's second run of a round, the control for greedy texts
WARM_UP_ROUND = -1


def list_problems(options: argparse.Namespace) -> list[Problem]:
    (server,) = options.server
    problems = [
        Problem("serving", op, batch, block=0, width=options.output_tokens, server=server)
        for batch in options.batch or BATCH_SIZES
        for op in TEMPERATURES
    ]
    return [
        problem
        for problem in problems
        if any(is_selected(RowKey(problem, arm, "loop"), options) for arm in ARM_VARIABLES)
    ]


def read_components(log: str) -> str:
    """Return the distinct status lines of a server's ranks, and the calls that fell back."""
    pattern = r"dspark (?:in \w+ \[pid \d+\] |(?=falls back ))(.*)"
    return "; ".join(dict.fromkeys(re.findall(pattern, log)))


class Experiment:
    """The rounds of one command. Invalid options raise here, before a server starts."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.problems = options, list_problems(options)
        if not self.problems:
            raise ValueError("no benchmark passes all of the filters")
        self.prompts = read_prompts(options.prompts)
        max_batch = max(problem.batch for problem in self.problems)
        if len(self.prompts) < (min_prompts := options.requests_per_client * max_batch):
            raise ValueError(
                f"--prompts: expected at least {min_prompts} distinct prompts for --batch "
                f"{max_batch} and --requests-per-client {options.requests_per_client}, "
                f"got {len(self.prompts)}"
            )
        if not shutil.which(options.command[0]):
            raise ValueError(f"COMMAND: expected a program, got {options.command[0]!r}")
        self.engine = importlib.import_module(f"bench.serving.{options.server[0]}")
        self.engine.create_client_parser().parse_args(options.client_args)
        self.engine_version = importlib.metadata.version(options.server[0])
        # By problem and arm, with an entry for each round.
        self.results: dict[tuple[Problem, str], list[LoadResult]] = defaultdict(list)
        self.components: dict[str, str] = {}  # by arm
        self.settings = ""
        options.out.parent.mkdir(parents=True, exist_ok=True)
        prefix = f"{options.out.stem}-logs-"
        self.log_directory = Path(tempfile.mkdtemp(prefix=prefix, dir=options.out.parent))

    def run_rounds(self) -> None:
        with contextlib.ExitStack() as stack:
            servers: dict[str, Server] = {}
            for round_index in range(self.options.rounds):
                # The order alternates, so that a drift favors neither arm. The plugged arm starts
                # first, because it has more ways to fail.
                for arm in (STOCK, PLUGGED) if round_index % 2 else (PLUGGED, STOCK):
                    print(
                        f"Round {round_index + 1} of {self.options.rounds}: {arm}", file=sys.stderr
                    )
                    if arm not in servers:
                        servers[arm] = stack.enter_context(self._start_server(arm, round_index))
                    self._measure_arm(servers[arm], round_index)
                    if not self.options.keep_servers:
                        stack.close()
                        servers.clear()

    @contextlib.contextmanager
    def _start_server(self, arm: str, round_index: int) -> Iterator[Server]:
        """Yield a server that is patched as `arm` requires, and has run each problem once."""
        options, log_path = self.options, self.log_directory / f"{round_index + 1}-{arm}-server.log"
        command = [*options.command, *self.engine.get_server_arguments(options.seed + round_index)]
        with run_server(
            arm, command, ARM_VARIABLES[arm], log_path, options.start_timeout
        ) as server:
            components = read_components(server.read_log())
            if (": ours" in components) != (arm == PLUGGED):
                expected = "a patched component" if arm == PLUGGED else "no patched component"
                actual = repr(components) if components else "no status line of dspark"
                raise server.make_error(f"is invalid: expected {expected}, got {actual}")
            settings = dict(
                model=Path(server.fetch_model_name()).name, prompts=options.prompts.name
            )
            settings |= self.engine.read_server_settings(server.read_log())
            self.settings = " ".join(f"{name}={value}" for name, value in settings.items())
            for problem in self.problems:
                self._run_load(server, problem, WARM_UP_ROUND, f"{round_index + 1}-{arm}-warm-up")
            yield server

    def _measure_arm(self, server: Server, round_index: int) -> None:
        runs = [(problem, server.name, round_index) for problem in self.problems]
        if server.name == STOCK and round_index:
            greedy_problems = (problem for problem in self.problems if not TEMPERATURES[problem.op])
            runs += [(problem, REPEATED, round_index - 1) for problem in greedy_problems]
        for problem, arm, index in runs:
            result = self._run_load(server, problem, index, f"{index + 1}-{arm}")
            self.results[problem, arm].append(result)
            self.components[server.name] = read_components(server.read_log())

    def _run_load(
        self, server: Server, problem: Problem, round_index: int, label: str
    ) -> LoadResult:
        options = self.options
        generator = random.Random(f"{options.seed} {round_index} {problem.batch}")
        load = Load(
            generator.sample(self.prompts, options.requests_per_client * problem.batch),
            problem.batch,
            TEMPERATURES[problem.op],
            problem.width,
            not options.no_chat_template,
            options.client_args,
        )
        stem = self.log_directory / f"{label}-{problem.op}-{problem.batch}"
        log_path, *paths = (Path(f"{stem}.{suffix}") for suffix in ("log", "prompts.jsonl", "json"))
        with log_path.open("w", encoding="utf-8") as log, contextlib.redirect_stdout(log):
            try:
                result = measure_gpu_busy(
                    functools.partial(self.engine.run_load, server.url, load, *paths)
                )
                if (num_completed := result.report["completed"]) != len(load.prompts):
                    cause = next(filter(None, result.report["errors"]), "").strip()
                    raise ValueError(
                        f"expected {len(load.prompts)} completed requests, got {num_completed}: "
                        + cause.rpartition("\n")[2]
                    )
                if not result.acceptance_length:
                    raise ValueError("expected an acceptance length in the server's statistics")
            except (Exception, SystemExit) as error:  # SGLang's generator calls `sys.exit`
                traceback.print_exc(file=log)
                server.check_running()
                cause = " ".join(f"{type(error).__name__}: {error}".split())[:300]
                raise server.make_error(f"failed a load ({cause}), logged in {log_path}") from error
        return result

    def generate_rows(self) -> Iterator[Row]:
        """Yield the rows of each problem, from the rounds that both arms have finished."""
        for problem in self.problems:
            num_rounds = min(len(self.results[problem, arm]) for arm in ARM_VARIABLES)
            if not num_rounds:
                continue
            stock, repeated, plugged = (
                self.results[problem, arm][:num_rounds] for arm in (STOCK, REPEATED, PLUGGED)
            )
            stock_metrics = analysis.summarize_arm(stock)
            plugged_metrics = analysis.summarize_arm(plugged)
            plugged_metrics |= analysis.compare_arms(stock, plugged)
            if not TEMPERATURES[problem.op]:
                stock_texts, plugged_texts = analysis.compare_texts(stock, repeated, plugged)
                stock_metrics |= stock_texts
                plugged_metrics |= plugged_texts
            for arm, metrics in (STOCK, stock_metrics), (PLUGGED, plugged_metrics):
                yield Row(
                    problem._replace(settings=self.settings),
                    arm,
                    "loop",
                    metrics,
                    engine_version=self.engine_version,
                    components=self.components[arm],
                )


@contextlib.contextmanager
def _interrupt_on_termination() -> Iterator[None]:
    """Treat SIGTERM and SIGHUP as Ctrl-C, unless they are ignored, as under `nohup`."""
    with contextlib.ExitStack() as stack:
        for number in signal.SIGTERM, signal.SIGHUP:
            if signal.getsignal(number) == signal.SIG_DFL:
                stack.callback(signal.signal, number, signal.SIG_DFL)
                signal.signal(number, signal.default_int_handler)
        yield


def run_serving(options: argparse.Namespace) -> None:
    experiment = Experiment(options)
    print(f"The logs are in {experiment.log_directory}.", file=sys.stderr)
    bypass_proxies()
    with (
        _interrupt_on_termination(),
        open_result_writer(options.out, get_environment()) as write_row,
    ):
        try:
            experiment.run_rounds()
        finally:
            for row in experiment.generate_rows():
                write_row(row)
