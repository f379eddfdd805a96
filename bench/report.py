"""Reports from result rows: the summary of one run, and the regressions between two."""

import itertools
import math
from collections.abc import Iterator, Sequence
from statistics import geometric_mean
from typing import Any

from bench.results import (
    KERNEL_SUITES,
    OK,
    PLUGGED,
    SERVING_METRICS,
    SUITE_METRICS,
    Problem,
    Row,
    compute_ratios,
    get_interval,
    get_latencies,
    select_rows,
)

CHAIN = "flashmla-chain"
NOISE_RATIO, NOISE_US = 1.05, 0.1  # a slowdown within either is not a regression
MAX_LISTED_ROWS = 20
SIGNIFICANCE_LEVEL = 0.05
PAGE_OPS = ("paged_stage", "paged_step", "write_pages")

Series = dict[Problem, float]


def _format_mean(label: str, values: Series, unit: str = "x", worst: Any = min) -> Iterator[str]:
    """Yield a line with the geometric mean and the worst of `values`, unless there are none."""
    if values:
        problem = worst(values, key=values.get)
        yield (
            f"  {label:<47}{geometric_mean(values.values()):7.2f}{unit:<3}"
            f"worst{values[problem]:7.2f}{unit:<3}at {problem}, of {len(values)}"
        )


def _compute_speedups(
    rows: Sequence[Row], baseline: str, impl: str = "ours", **allowed: Any
) -> Series:
    return compute_ratios(*(get_latencies(rows, name, **allowed) for name in (baseline, impl)))


def _compute_engine_speedups(rows: Sequence[Row], op: str, impl: str, **allowed: Any) -> Series:
    """Compare with the fastest engine for each problem, at the best of its page sizes."""
    rows = select_rows(rows, op=[op], mode=["graph"], **allowed)
    engine_us: Series = {}
    for row in select_rows(rows, impl=["vllm", "vllm-v41", "sglang"]):
        key = row.problem._replace(width=0)
        engine_us[key] = min(row.metrics["median_us"], engine_us.get(key, math.inf))
    return {
        problem: engine_us[key] / latency
        for problem, latency in get_latencies(rows, impl).items()
        if (key := problem._replace(width=0)) in engine_us
    }


def _format_headlines(rows: Sequence[Row]) -> Iterator[str]:
    unsharded: dict[str, Any] = dict(suite=["attention"], dtype=["bfloat16"], heads=[64, 128])
    groups = {
        "H 64 and 128": unsharded,
        "H 64, G 1 to 32": unsharded | dict(heads=[64], batch=range(33)),
        "H 8 to 32": unsharded | dict(heads=[8, 16, 32]),
    }
    for label, allowed in groups.items():
        speedups = _compute_speedups(rows, CHAIN, **allowed)
        yield from _format_mean(f"attention over the chain, {label}", speedups)
    for impl in ("portable", "portable-99KB"):
        speedups = _compute_speedups(rows, CHAIN, impl, **unsharded)
        yield from _format_mean(f"{impl} kernel over the chain", speedups)
    for op, impl in itertools.product(PAGE_OPS, ("ours", "ours-fp8", "portable")):
        speedups = _compute_engine_speedups(rows, op, impl, suite=["pages"])
        yield from _format_mean(f"{op}, {impl} over the faster engine", speedups)
    fractions = _compute_speedups(rows, "floor", **unsharded, batch=range(200, 257))
    yield from _format_mean("share of the floor rate, G 200 to 256", fractions, "")
    latencies = get_latencies(rows, "ours", **unsharded, batch=[1])
    yield from _format_mean("attention at G 1", latencies, "us", max)
    latencies = get_latencies(rows, "ours", suite=["fill"])
    slowdowns = {
        problem: latency / latencies[full]
        for problem, latency in latencies.items()
        if problem.fill < 128 and (full := problem._replace(fill=128)) in latencies
    }
    yield from _format_mean("time of a partly filled over a full window", slowdowns, worst=max)
    speedups = _compute_speedups(rows, "flashmla", suite=["sparse"])
    yield from _format_mean("sparse_attn over FlashMLA", speedups)
    speedups = {problem: value for problem, value in speedups.items() if problem.heads < 64}
    yield from _format_mean("the same at H 8 to 32", speedups)
    speedups = _compute_speedups(rows, "flashmla", suite=["dropin"])
    yield from _format_mean("ring form over FlashMLA", speedups)
    for impl in sorted({row.impl for row in rows if row.impl.startswith("paged")}):
        slowdowns = _compute_speedups(rows, impl)
        yield from _format_mean(f"time of {impl} over the ring form", slowdowns, worst=max)


def _format_stage_headlines(rows: Sequence[Row]) -> Iterator[str]:
    few_heads: dict[str, Any] = dict(suite=["stage"], heads=[8, 16], batch=range(17))
    for impl in ("ours", "ours-fp8", "ours-v41", "ours-sm_120"):
        speedups = _compute_engine_speedups(rows, "paged_stage", impl, **few_heads)
        yield from _format_mean(f"cold stage, H 8 and 16, G 1 to 16, {impl}", speedups)


def _format_batch_table(title: str, table: dict[str, Series]) -> Iterator[str]:
    """Yield a table with a line for each series and a column for each batch size."""
    batch_sizes = sorted({problem.batch for series in table.values() for problem in series})
    width = max([30, *map(len, table)])
    if batch_sizes:
        yield f"{title:<{width + 2}}" + "".join(f"{batch:>6}" for batch in batch_sizes)
    for label, series in table.items():
        cells = {
            problem.batch: f"{value:.3g}" if value < 999 else f"{value:.0f}"
            for problem, value in series.items()
        }
        if cells:
            yield f"  {label:<{width}}" + "".join(f"{cells.get(g, ''):>6}" for g in batch_sizes)


def _group_latencies(rows: Sequence[Row], suite: str, label_format: str) -> dict[str, Series]:
    """Group a suite's graph latencies by `label_format`, whose fields are column names."""
    table: dict[str, Series] = {}
    for row in select_rows(rows, suite=[suite], mode=["graph"]):
        label = label_format.format(**row.key.to_dict()).replace("head_", "")
        table.setdefault(label, {})[row.problem] = row.metrics["median_us"]
    return dict(sorted(table.items()))


def _format_kernel_tables(rows: Sequence[Row]) -> Iterator[str]:
    table = {}
    for heads, block in itertools.product((64, 128, 32, 16, 8), (5, 6)):
        allowed: Any = dict(suite=["attention"], dtype=["bfloat16"], heads=[heads], block=[block])
        table[f"H{heads} B{block} ours, us"] = get_latencies(rows, "ours", **allowed)
        table[f"H{heads} B{block} over the chain"] = _compute_speedups(rows, CHAIN, **allowed)
    yield from _format_batch_table("Attention at G", table)

    table = {}
    for heads, impl in itertools.product((64, 128), ("ours", CHAIN)):
        allowed = dict(suite=["gemm"], heads=[heads])
        gemm_us, total_us = (get_latencies(rows, name, **allowed) for name in ("gemm", impl))
        table[f"H{heads} {impl}"] = {p: total_us[p] - gemm_us[p] for p in total_us if p in gemm_us}
    yield from _format_batch_table("Added to the q GEMM, us, at G", table)

    table = _group_latencies(rows, "pages", "{op} H{heads:<3} {impl} P{width}")
    yield from _format_batch_table("FP8 pages, us, at G", table)

    ops = dict.fromkeys(row.problem.op for row in rows if row.problem.suite in ("ops", "worker"))
    allowed = dict(suite=["ops", "worker", "large"], heads=[0, 64], width=range(128))
    table = {op: get_latencies(rows, "ours", op=[op], **allowed) for op in ops}
    yield from _format_batch_table("Ours in a graph, us, at G", table)

    table = _group_latencies(rows, "head", "V{width} rank{rank} B{block} {op} {inputs} {impl}")
    yield from _format_batch_table("Markov head, us, at G", table)


def _format_baseline_speedups(rows: Sequence[Row]) -> Iterator[str]:
    groups = dict.fromkeys(
        (row.problem.op, row.impl, row.mode, row.problem.suite == "large")
        for row in rows
        if row.impl.startswith(("pytorch", "flashmla", "floor", "sglang", "vllm"))
        and row.mode in ("graph", "eager")
    )
    speedups = {}
    for op, baseline, mode, is_large in groups:
        suites = {"large"} if is_large else set(KERNEL_SUITES) - {"large", "gemm"}
        label = f"{op[:19]}, {baseline}{', eager' * (mode == 'eager')}{', large' * is_large}"
        speedups[label] = _compute_speedups(rows, baseline, mode=mode, op=[op], suite=suites)
    for label in sorted(speedups, key=lambda label: min(speedups[label].values(), default=0)):
        yield from _format_mean(label, speedups[label])


def _format_metric_by_op(rows: Sequence[Row], mode: str, metric: str) -> Iterator[str]:
    entries: dict[str, list[str]] = {}
    for row in select_rows(rows, mode=[mode]):
        entries.setdefault(row.problem.op, []).append(f"{row.impl} {row.metrics[metric]:.4g}")
    return (f"  {op}: {', '.join(values)}" for op, values in entries.items())


def _format_integration_table(rows: Sequence[Row]) -> Iterator[str]:
    """Return a line for each row of one integration suite, with all of its metrics."""
    metrics = list(dict.fromkeys(name for row in rows for name in row.metrics))
    table = [["", *metrics]] * bool(rows)
    for row in rows:
        label = f"{row.problem.op} {row.problem} {row.impl} {row.mode}"
        values = (f"{row.metrics[name]:.8g}" if name in row.metrics else "" for name in metrics)
        table.append([label, *values])
    return _align_columns(table)


def _format_serving_tables(rows: Sequence[Row]) -> Iterator[str]:
    """Yield a table for each server, with a line for each row and for its ratio to stock."""
    groups: dict[str, list[Row]] = {}
    for row in select_rows(rows, suite=["serving"]):
        problem = row.problem
        title = f"{problem.server} {row.engine_version}, {problem.settings}, {problem.width} tokens"
        groups.setdefault(title, []).append(row)
    for title, group in groups.items():
        yield f"  {title}"
        table = [["", *SERVING_METRICS, "gpu_busy", "rounds"]]
        for row in group:
            label = f"{row.problem.op.removeprefix('serve_')} G{row.problem.batch}"
            busy = f"{row.metrics['gpu_busy']:.0%}" if "gpu_busy" in row.metrics else ""
            cells = [_format_interval(row, name, ".5g") for name in SERVING_METRICS]
            table.append([f"{label} {row.impl}", *cells, busy, f"{row.metrics['rounds']:.0f}"])
            if row.impl == PLUGGED:
                cells = [_format_interval(row, f"{name}_ratio", ".3f") for name in SERVING_METRICS]
                table.append([f"{label} ratio", *cells, "", ""])
        yield from _align_columns(table)
        yield from sorted({f"  {row.impl}: {row.components}" for row in group if row.components})
        yield from _format_text_counts(group)


def _format_interval(row: Row, name: str, spec: str) -> str:
    return "{:{spec}} [{:{spec}}, {:{spec}}]".format(*get_interval(row, name), spec=spec)


def _format_text_counts(rows: Sequence[Row]) -> Iterator[str]:
    for row in rows:
        if {"texts", "different_texts"} <= row.metrics.keys():
            metrics, label = (
                row.metrics,
                "with dspark" if row.impl == PLUGGED else "stock, repeated",
            )
            line = f"  Greedy texts that differ from stock at G{row.problem.batch}, {label}: "
            line += f"{metrics['different_texts']:.0f} of {metrics['texts']:.0f}"
            if (p_value := metrics.get("texts_p_value", 1)) < SIGNIFICANCE_LEVEL:
                line += f", MORE THAN BETWEEN TWO STOCK RUNS (p={p_value:.2g})"
            yield line


def _align_columns(table: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for label, *cells in table:
        yield "  ".join(["", label.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])


def _format_patch_speedups(rows: Sequence[Row]) -> Iterator[str]:
    groups: dict[str, list[Row]] = {}
    for row in select_rows(rows, impl=[PLUGGED, "patched"], mode=["graph", "eager"]):
        problem = row.problem
        label = f"{problem.suite} {problem.op}, {row.mode}{', with GEMMs' * problem.gemms}"
        groups.setdefault(label, []).append(row)
    for label, group in groups.items():
        (line,) = _format_mean(label, {row.problem: row.metrics["speedup"] for row in group})
        saved_us = [row.metrics["saved_us"] for row in group if "saved_us" in row.metrics]
        yield f"{line}; {min(saved_us):.0f} to {max(saved_us):.0f} us saved" if saved_us else line


def _format_failures(rows: Sequence[Row]) -> Iterator[str]:
    failed = sorted((r for r in rows if r.status != OK), key=lambda r: r.status.startswith("skip"))
    for row in failed[:MAX_LISTED_ROWS]:
        error = f" ({row.metrics['error']:.2g})" if "error" in row.metrics else ""
        yield f"  {row.key}: {row.status}{error}"
    if failed:
        yield f"  {len(failed)} of {len(rows)} rows failed or were skipped, and are excluded above"


def format_summary(rows: Sequence[Row]) -> str:
    """Put the headlines and the failures last, where a terminal still shows them."""
    kernel_rows = [row for row in rows if row.problem.suite in KERNEL_SUITES]
    sections = {
        "The baseline's time over ours, worst first": _format_baseline_speedups(kernel_rows),
        "Launches of a call": _format_metric_by_op(kernel_rows, "launches", "launches"),
        "Host time of an eager call, us": _format_metric_by_op(kernel_rows, "host", "median_us"),
        "By batch size": _format_kernel_tables(kernel_rows),
        "Suite stage": _format_batch_table(
            "Added to the projections, us, at G",
            _group_latencies(rows, "stage", "H{heads:<3} B{block} {op} {impl}"),
        ),
        **{
            f"Suite {suite}": _format_integration_table(select_rows(rows, suite=[suite]))
            for suite in SUITE_METRICS
            if suite not in ("stage", "serving")
        },
        "Suite serving, with 95% confidence intervals": _format_serving_tables(rows),
        "Headlines, as geometric means": itertools.chain(
            _format_stage_headlines(rows),
            _format_headlines(kernel_rows),
            _format_patch_speedups(rows),
        ),
        "FAILURES": _format_failures(rows),
    }
    lines = []
    for title, section in sections.items():
        if body := list(section):
            lines += [title, *body, ""]
    if kernel_rows and not any(row.impl.startswith("flashmla") for row in rows):
        lines.append("FlashMLA was not measured. It comes from vLLM, or from --flashmla PATH.")
    return "\n".join(lines + sorted({str(row.environment) for row in rows}))


def _find_serving_regression(old_row: Row, new_row: Row) -> tuple[float, str] | None:
    """Report a metric whose new interval lies wholly below the old one."""
    for name in "tokens_per_s_ratio", "acceptance_length_ratio", "tokens_per_s":
        if new_row.impl == PLUGGED or not name.endswith("_ratio"):
            old, old_lower, _ = get_interval(old_row, name)
            new, _, new_upper = get_interval(new_row, name)
            if new_upper < old_lower:
                return old / new, f"{old:.5g} -> {new:.5g} {name}"
    return None


def _find_regression(old_row: Row, new_row: Row) -> tuple[float, str] | None:
    """Return the severity and the description of the regression, if there is one."""
    old, new = old_row.metrics, new_row.metrics
    if new_row.status != OK:
        return math.inf, new_row.status
    if new_row.problem.suite == "serving":
        return _find_serving_regression(old_row, new_row)
    for name in ("launches", "syncs"):
        if name in old and name in new and new[name] > old[name]:
            return math.inf, f"{old[name]:.0f} -> {new[name]:.0f} {name}"
    if new_row.mode in ("graph", "eager", "host"):
        metric, old_upper, new_lower = "median_us", old["p90_us"], new["p10_us"]
    elif new_row.problem.suite == "overlap":  # it records medians only
        metric, old_upper, new_lower = "step_us", old["step_us"], new["step_us"]
    else:
        return None
    if new_lower <= max(old_upper * NOISE_RATIO, old_upper + NOISE_US):
        return None
    ratio = new[metric] / old[metric]
    return ratio, f"{old[metric]:.5g} -> {new[metric]:.5g} us, {ratio:.2f}x"


def find_regressions(old_rows: Sequence[Row], new_rows: Sequence[Row]) -> tuple[list[str], int]:
    """Return a line for each regression, worst first, and the number of rows compared."""
    passed = {row.key: row for row in select_rows(old_rows)}
    common = [row for row in new_rows if row.key in passed]
    regressions = [
        (regression[0], f"{row.key}: {regression[1]}")
        for row in common
        if (regression := _find_regression(passed[row.key], row))
    ]
    return [line for _, line in sorted(regressions, reverse=True)], len(common)


def find_missing_rows(old_rows: Sequence[Row], new_rows: Sequence[Row]) -> list[Row]:
    """Return the passing rows of `old_rows` that `new_rows` lacks."""
    measured = {row.key for row in new_rows}
    return [row for row in select_rows(old_rows) if row.key not in measured]
