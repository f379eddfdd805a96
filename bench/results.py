"""The result schema, and its reader and writer. This module needs neither a GPU nor PyTorch."""

import csv
import itertools
import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from bench import migration
from bench.csv_reader import Record, parse_bool, parse_integer, parse_number, read_records

OK = "ok"
STOCK, PLUGGED = "stock", "plugged"  # an engine without and with its plug-in
FAILURE_PREFIXES = ("wrong", "failed", "skipped")  # of every other status


class Problem(NamedTuple):
    """What a row measures. A field that does not apply to `op` keeps its default."""

    suite: str
    op: str
    batch: int
    heads: int = 0
    block: int = 5
    fill: int = 128  # valid rows of each window
    width: int = 0  # indices per query, rows or tokens per request, vocabulary size or page size
    dtype: str = "bfloat16"
    rank: int = 0  # of the Markov head
    inputs: str = "random"
    model: str = ""
    ranks: int = 0  # tensor-parallel size
    gemms: bool = False  # whether an engine's projections are timed
    case: str = ""  # the overlap loop's workload
    steps: int = 0  # of a soak test
    server: str = ""  # the engine of the suite `serving`
    settings: str = ""  # its model, prompt file and way of drafting

    def __str__(self) -> str:
        sizes = dict(TP=self.ranks, G=self.batch, H=self.heads, B=self.block)
        sizes |= dict(width=self.width, rank=self.rank, steps=self.steps)
        labels = [self.server, self.settings, self.model, self.case]
        labels += [f"{name}{size}" for name, size in sizes.items() if size]
        labels += [f"fill{self.fill}"] * (self.fill != 128) + [self.inputs] * (self.rank > 0)
        labels += [self.dtype] * (self.dtype != "bfloat16") + ["gemms"] * self.gemms
        return " ".join(filter(None, labels))


class RowKey(NamedTuple):
    problem: Problem
    impl: str
    mode: str = "graph"

    def __str__(self) -> str:
        return f"{self.problem.suite} {self.problem.op} {self.problem} {self.impl} {self.mode}"

    def to_dict(self) -> dict[str, Any]:
        return self.problem._asdict() | dict(impl=self.impl, mode=self.mode)


class Environment(NamedTuple):
    card: str = ""  # the GPU's name
    torch: str = ""
    triton: str = ""
    commit: str = ""

    def __str__(self) -> str:
        return f"{self.card}, torch {self.torch}, Triton {self.triton}, commit {self.commit}"


class Row(NamedTuple):
    problem: Problem
    impl: str
    mode: str
    metrics: Mapping[str, float]
    status: str = OK
    environment: Environment = Environment()  # suites leave it to the writer
    engine_version: str = ""  # of a server
    components: str = ""  # dspark's status lines in a server's log

    @property
    def key(self) -> RowKey:
        return RowKey(self.problem, self.impl, self.mode)


LATENCY_METRICS = ("median_us", "p10_us", "p90_us")
# Each has a confidence interval. A plugged row also has its ratio to stock, with an interval.
SERVING_METRICS = ("tokens_per_s", "tpot_ms", "acceptance_length", "step_ms")
INTERVAL_SUFFIXES = ("", "_low", "_high")
INTERVAL_COLUMNS, RATIO_COLUMNS = (
    [name + infix + suffix for name in SERVING_METRICS for suffix in INTERVAL_SUFFIXES]
    for infix in ("", "_ratio")
)
# The metrics that a passing row of a suite must have, besides those of its mode.
SUITE_METRICS: dict[str, tuple[str, ...]] = dict(
    stage=(),
    whole_step=("rest_us", "attention_us", "head_us"),
    vllm=("speedup", "saved_us"),
    sglang=("speedup", "saved_us"),
    trtllm=("speedup",),
    tokenspeed=("speedup",),
    layer=("speedup",),
    overlap=("step_us", "idle_us", "host_us", "update_us", "syncs", "launches"),
    soak=(
        *("requests", "rows", "mismatches", "host_mib", "host_growth_mib"),
        *("device_mib", "device_growth_mib", "seconds"),
    ),
    serving=("rounds", *SERVING_METRICS),
)
METRICS = tuple(
    dict.fromkeys(
        itertools.chain(
            LATENCY_METRICS,
            ("error", "launches", "extra_bytes"),
            *SUITE_METRICS.values(),
            INTERVAL_COLUMNS,
            RATIO_COLUMNS,
            ("gpu_busy", "texts", "different_texts", "texts_p_value"),
        )
    )
)
TEXT_COLUMNS = ("engine_version", "components")
COLUMNS = (
    *Problem._fields,
    "impl",
    "mode",
    *METRICS,
    *TEXT_COLUMNS,
    "status",
    *Environment._fields,
)
# The columns of the first release. A file may lack the others.
REQUIRED_COLUMNS = (
    *("suite", "op", "batch", "heads", "block", "fill", "width", "dtype", "impl", "mode"),
    *(*METRICS[:6], "status", *Environment._fields),
)

# These run by default. Each other suite runs only if it is named.
KERNEL_SUITES = (
    *("attention", "fill", "gemm", "sparse", "dropin"),
    *("ops", "worker", "head", "pages", "large"),
)
# The values of each categorical column. A retired value stays, so that old files still open.
ALLOWED_VALUES = dict(
    suite=[*KERNEL_SUITES, *SUITE_METRICS],
    op="""window_attention sparse_attn fused_dsv4_dspark_attention reset_slots reset_slots+windows
        window_mask topk_idxs advance_slots advance_slots+topk write_windows verify_lens
        rmsnorm_rope draft_block cache_write backfill step commit attend prefill
        head_greedy head_sampled paged_stage paged_step write_pages
        step_greedy step_sampled layer context head serve_greedy serve_sampled""".split(),  # noqa: SIM905
    impl="""ours ours-compiled ours-function ours-new-layout ours-unfenced portable paged-16
        paged-64 paged-256 pytorch pytorch-compiled flashmla flashmla-chain floor gemm
        ours-op ours-fp8 ours-v41 ours-sm_120 portable-99KB sglang vllm vllm-v41
        stock plugged unpatched patched
        flashmla-chain+sglang flashmla-chain+vllm flashmla-chain+pytorch
        assignment zero_() ours-fence-reads ours-fence-step""".split(),  # noqa: SIM905
    # A "launches" row has no time: the profiler slows later launches, so it runs after all timing.
    mode=["graph", "eager", "host", "launches", "loop"],
    dtype=["bfloat16", "float16", "float32"],
    inputs=["random", "trained", "padded", "hostile"],
    model=["", "v4-flash", "v4-pro", "small"],
    case=["", "steady", "reorder", "churn", "churn in two calls", "two streams"],
    server=["", "vllm", "sglang"],
)


def get_status(error: float, tolerance: float) -> str:
    return OK if error <= tolerance else f"wrong: error above {tolerance:g}"


def make_latency_metrics(latency: Iterable[float]) -> dict[str, float]:
    return dict(zip(LATENCY_METRICS, latency, strict=True))


def read_results(paths: Iterable[Path]) -> list[Row]:
    """Read result files of any release. Of rows with the same key, the last is kept."""
    rows = {row.key: row for path in paths for row in _read_file(path)}
    if len(gpu_names := {row.environment.card for row in rows.values()}) != 1:
        raise ValueError(
            f"card: expected the results of one GPU model, got {sorted(gpu_names) or 'no rows'}"
        )
    return list(rows.values())


def _read_file(path: Path) -> Iterator[Row]:
    header, records = read_records(path, Environment._fields, METRICS + migration.NUMERIC_COLUMNS)
    try:
        old_format = migration.detect_format(header, records.values())
        required_columns, migrate = old_format or (REQUIRED_COLUMNS, dict)
        if missing := [name for name in required_columns if name not in header]:
            raise ValueError(f"header: expected the columns {', '.join(missing)} too")
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from error
    for line_number, record in records.items():
        try:
            yield _parse_row(migrate(record))
        except ValueError as error:
            raise ValueError(f"{path}, line {line_number}: {error}") from error


def _parse_row(record: Record) -> Row:
    record = {name: str(value) for name, value in Problem._field_defaults.items()} | record

    def check_field(name: str, is_valid: bool, expected: str) -> None:
        if not is_valid:
            raise ValueError(f"{name}: expected {expected}, got {record.get(name, '')!r}")

    for name, values in ALLOWED_VALUES.items():
        check_field(name, record[name] in values, f"one of {', '.join(filter(None, values))}")
    status, mode = record["status"], record["mode"]
    is_valid = status == OK or status.startswith(FAILURE_PREFIXES)
    check_field("status", is_valid, " or ".join([OK, *FAILURE_PREFIXES]))
    parsers: dict[type, Any] = {int: parse_integer, bool: parse_bool, str: dict.get}
    problem = Problem(
        *(parsers[kind](record, name) for name, kind in Problem.__annotations__.items())
    )
    metrics = {name: parse_number(record, name) for name in METRICS if record.get(name)}
    if status == OK:
        is_loop = problem.suite in ("overlap", "soak", "serving")
        expected = "loop in overlap, soak and serving, and only there"
        check_field("mode", (mode == "loop") == is_loop, expected)
        if mode == "launches":
            check_field("launches", 0 <= metrics.get("launches", math.nan) < math.inf, "a count")
        elif mode != "loop":
            for name in LATENCY_METRICS:
                check_field(name, 0 < metrics.get(name, math.nan) < math.inf, "a positive time")
        for name in SUITE_METRICS.get(problem.suite, ()):
            check_field(name, math.isfinite(metrics.get(name, math.nan)), "a finite number")
        if problem.suite == "serving":  # the interval of a single round is 0 to infinity
            for name in INTERVAL_COLUMNS + RATIO_COLUMNS * (record["impl"] == PLUGGED):
                check_field(name, metrics.get(name, math.nan) >= 0, "a non-negative number")
    environment = Environment(*(record[name] for name in Environment._fields))
    texts = (record.get(name, "") for name in TEXT_COLUMNS)
    return Row(problem, record["impl"], mode, metrics, status, environment, *texts)


def prepare_output_file(path: Path) -> None:
    """Create the directory of `path`, and rename an existing file there to the next free number.

    An earlier result is the baseline of `--compare`, and took minutes to measure.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.is_file():
        candidates = (path.with_suffix(f".{number}{path.suffix}") for number in itertools.count(1))
        backup = path.rename(next(name for name in candidates if not name.exists()))
        print(f"Renamed the existing {path} to {backup}.", file=sys.stderr)


@contextmanager
def open_result_writer(path: Path, environment: Environment) -> Iterator[Callable[[Row], None]]:
    """Yield a function that appends a row to `path` at once, so an interrupted run keeps it."""
    prepare_output_file(path)
    with path.open("w", newline="", encoding="utf-8", buffering=1) as file:
        writer = csv.DictWriter(file, COLUMNS, lineterminator="\n")
        writer.writeheader()

        def write_row(row: Row) -> None:
            metrics = {k: f"{v:.5g}" if isinstance(v, float) else v for k, v in row.metrics.items()}
            texts = {name: getattr(row, name) for name in (*TEXT_COLUMNS, "status")}
            writer.writerow(row.key.to_dict() | metrics | texts | environment._asdict())

        yield write_row


def select_rows(rows: Iterable[Row], **allowed: Sequence[Any]) -> list[Row]:
    """Return the passing rows in which each column of `allowed` has one of its values."""
    return [
        row
        for row in rows
        if row.status == OK
        and all(
            getattr(row if name in RowKey._fields else row.problem, name) in values
            for name, values in allowed.items()
        )
    ]


def get_latencies(
    rows: Iterable[Row], impl: str, mode: str = "graph", **allowed: Any
) -> dict[Problem, float]:
    """Return `median_us` of the rows that `select_rows` selects."""
    selected = select_rows(rows, impl=[impl], mode=[mode], **allowed)
    return {row.problem: row.metrics["median_us"] for row in selected}


def get_interval(row: Row, name: str) -> list[float]:
    """Return a serving metric's estimate, lower bound and upper bound."""
    return [row.metrics[name + suffix] for suffix in INTERVAL_SUFFIXES]


def compute_ratios(
    numerators: Mapping[Problem, float], denominators: Mapping[Problem, float]
) -> dict[Problem, float]:
    return {key: numerators[key] / denominators[key] for key in numerators if key in denominators}
