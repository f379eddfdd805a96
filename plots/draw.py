"""Draw the plots from result files alone. Run `python -m plots.draw` from a checkout."""

import argparse
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

from bench.results import (
    KERNEL_SUITES,
    OK,
    PLUGGED,
    Problem,
    Row,
    compute_ratios,
    get_interval,
    get_latencies,
    read_results,
    select_rows,
)
from bench.selection import ENGINES

PLOT_DIRECTORY = Path(__file__).parent
RESULT_DIRECTORY = PLOT_DIRECTORY.parent / "bench" / "results"
ENGINE_FILES = "engines-vllm.csv", "engines-sglang.csv"
BLUE, ORANGE, GREEN, GRAY, PINK = "#0072B2", "#E69F00", "#009E73", "#777777", "#CC79A7"
ATTENTION: dict[str, Any] = dict(suite=["attention"], dtype=["bfloat16"], block=[5])
LEGEND: dict[str, Any] = dict(loc="outside lower center", ncols=5, frameon=False, columnspacing=1)
CURVE_STYLES = {
    "pytorch": ("PyTorch sequence", GRAY, "o-"),
    "pytorch-compiled": ("its torch.compile", PINK, "o-"),
    "flashmla-chain": ("FlashMLA chain", ORANGE, "o-"),
    "ours": ("dspark", BLUE, "o-"),
    "floor": ("memory floor", "black", "--"),
}


def _create_figure(title: str, rows: Sequence[Row], height: float, note: str = "") -> Figure:
    figure = Figure(figsize=(8, height), dpi=150, layout="constrained")
    figure.suptitle(f"{title}\n{rows[0].environment.card}{note}")
    return figure


def _draw_curve(
    axes: Any, values: dict[Problem, float], label: str, color: str, style: str
) -> None:
    if values:
        xs, ys = zip(*sorted((problem.batch, y) for problem, y in values.items()), strict=True)
        axes.plot(xs, ys, style, label=label, color=color, markersize=3)
    axes.set_xscale("log", base=2)
    axes.set_xlabel("requests in the batch")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(True, alpha=0.3)


def _draw_bars(axes: Any, series: dict[str, dict[str, float]], colors: Sequence[str]) -> None:
    """Draw a group of labeled horizontal bars for each key of the series."""
    groups = list(dict.fromkeys(group for values in series.values() for group in values))
    height = 0.85 / len(series)
    for i, ((label, values), color) in enumerate(zip(series.items(), colors, strict=True)):
        positions = [groups.index(group) + (i - (len(series) - 1) / 2) * height for group in values]
        bars = axes.barh(positions, list(values.values()), height, label=label, color=color)
        axes.bar_label(bars, fmt="{:,.0f}", padding=3)
    axes.set_yticks(range(len(groups)), groups)
    axes.invert_yaxis()
    axes.margins(x=0.08)
    axes.figure.legend(**LEGEND)


def plot_latency(rows: Sequence[Row]) -> Figure:
    figure = _create_figure("Window attention: bf16, block 5, full windows", rows, 4.2)
    left, right = figure.subplots(1, 2, sharey=True)
    for axes, heads, model in ((left, 64, "V4-Flash"), (right, 128, "V4-Pro")):
        for impl, style in CURVE_STYLES.items():
            _draw_curve(axes, get_latencies(rows, impl, heads=[heads], **ATTENTION), *style)
        axes.set_title(f"{heads} heads ({model})", fontsize="medium")
    left.set(yscale="log", ylabel="µs per call, in a CUDA graph")
    left.yaxis.set_major_formatter("{x:g}")
    handles, labels = left.get_legend_handles_labels()
    figure.legend(handles, labels, **LEGEND)
    return figure


def plot_speedup(rows: Sequence[Row]) -> Figure:
    figure = _create_figure("Window attention against the FlashMLA chain: bf16, block 5", rows, 3.8)
    axes = figure.subplots()
    for heads, color in {128: ORANGE, 64: BLUE, 32: GREEN, 16: PINK, 8: GRAY}.items():
        latencies = (
            get_latencies(rows, impl, heads=[heads], **ATTENTION)
            for impl in ("flashmla-chain", "ours")
        )
        _draw_curve(axes, compute_ratios(*latencies), f"{heads} heads", color, "o-")
    axes.axhline(1, color="black", linewidth=1)
    axes.set(ylim=(0, 1.1 * axes.get_ylim()[1]), ylabel="speed-up")
    axes.yaxis.set_major_formatter("{x:g}x")
    figure.legend(**LEGEND)
    return figure


def plot_launches(rows: Sequence[Row]) -> Figure:
    figure = _create_figure("GPU launches", rows, 3.4)
    labels = {"step": "key write, 3 attentions", "window_attention": "one attention"}
    series = {
        CURVE_STYLES[impl][0]: {
            label: row.metrics["launches"]
            for op, label in labels.items()
            for row in select_rows(rows, op=[op], impl=[impl], mode=["launches"])
        }
        for impl in ("pytorch", "ours")
    }
    _draw_bars(figure.subplots(), series, [GRAY, BLUE])
    return figure


def plot_idle(rows: Sequence[Row]) -> Figure:
    figure = _create_figure("GPU idle time in an overlap loop, µs per step", rows, 3.4)
    impl_labels = {
        "assignment": "PyTorch sequence, tensor[slot] = 0",
        "zero_()": "PyTorch sequence, zero_()",
        "ours": "dspark",
    }
    case_labels = {"steady": "steady decode", "churn": "churn"}
    series = {
        label: {
            case_labels[row.problem.case]: row.metrics["idle_us"]
            for row in select_rows(rows, impl=[impl], case=list(case_labels))
        }
        for impl, label in impl_labels.items()
    }
    _draw_bars(figure.subplots(), series, [GRAY, ORANGE, BLUE])
    return figure


def plot_engines(rows: Sequence[Row]) -> Figure | None:
    """Return None if `rows` lack the configurations that the plot shows."""
    # With fewer heads SGLang would shard its Markov head, which was not timed.
    labels = {("vllm", 8): "vLLM, 8 heads", ("sglang", 64): "SGLang, 64 heads"}
    series: dict[str, dict[str, float]] = {"stock": {}, "with dspark": {}}
    for row in select_rows(rows, op=["step_greedy"], gemms=[False]):
        if label := labels.get((row.problem.suite, row.problem.heads)):
            bars = series["stock" if row.impl == "stock" else "with dspark"]
            bars[f"{label}, batch {row.problem.batch}"] = row.metrics["median_us"]
    if not any(series.values()):
        expected = " or ".join(labels.values())
        print(f"Skipped engines.png: no greedy row without GEMMs of {expected}.", file=sys.stderr)
        return None
    title = "Key write, attention and head of a greedy draft step, in µs"
    figure = _create_figure(title, rows, 4.4, ", V4-Flash sizes, random weights, no GEMMs")
    _draw_bars(figure.subplots(), series, [GRAY, BLUE])
    return figure


def plot_whole_step(rows: Sequence[Row]) -> Figure:
    components = {
        "rest_us": ("GEMMs, experts and the rest", "#C8C8C8"),
        "attention_us": ("attention", ORANGE),
        "head_us": ("Markov head", BLUE),
    }
    rows = select_rows(rows, op=["step_greedy"])
    if not rows:
        raise ValueError("--whole-step: expected a passing row of step_greedy, got none")
    title = "A greedy draft step in µs: V4-Flash sizes, random weights, no communication"
    figure = _create_figure(title, rows, 3.9)
    tp_sizes = sorted({row.problem.ranks for row in rows}, reverse=True)
    batch_sizes = sorted({row.problem.batch for row in rows})
    subplots = figure.subplots(1, len(tp_sizes), squeeze=False)[0]
    for axes, ranks in zip(subplots, tp_sizes, strict=True):
        subplot_rows = select_rows(rows, ranks=[ranks])
        positions = [
            batch_sizes.index(row.problem.batch) + 0.4 * (row.impl == "ours")
            for row in subplot_rows
        ]
        totals = np.zeros(len(subplot_rows))
        for metric, (label, color) in components.items():
            widths = [row.metrics[metric] for row in subplot_rows]
            bars = axes.barh(positions, widths, 0.36, totals, label=label, color=color)
            totals = totals + widths
        axes.bar_label(bars, [f"{total:,.0f}" for total in totals], padding=3)
        labels = [
            "with dspark" if row.impl == "ours" else f"batch {row.problem.batch}, without"
            for row in subplot_rows
        ]
        axes.set_yticks(positions, labels)
        axes.set_title("one GPU" if ranks == 1 else f"one rank of {ranks}", fontsize="medium")
        axes.set_xlim(0, 1.3 * totals.max())
        axes.invert_yaxis()
    figure.legend(*axes.get_legend_handles_labels(), **LEGEND)
    return figure


def plot_serving(rows: Sequence[Row]) -> Figure:
    """Skip rows of a single round, whose interval is unbounded."""
    rows = [row for row in select_rows(rows, impl=[PLUGGED]) if row.metrics["rounds"] > 1]
    if not rows:
        raise ValueError("--serving: expected a plugged row of at least 2 rounds, got none")
    groups: dict[str, list[Row]] = {}
    for row in rows:
        title = f"{ENGINES[row.problem.server]} {row.engine_version}, {row.problem.width} tokens"
        groups.setdefault(f"{title}\n{row.problem.settings}", []).append(row)
    title = "Gain in tokens per second over the stock server, with 95% confidence intervals"
    figure = _create_figure(title, rows, 1.2 + 0.7 * len(groups) + 0.3 * len(rows))
    row_counts = [len(group) for group in groups.values()]
    subplots = figure.subplots(len(groups), sharex=True, squeeze=False, height_ratios=row_counts)
    for (axes,), (title, group) in zip(subplots, groups.items(), strict=True):
        group.sort(key=lambda row: (row.problem.op, row.problem.batch))
        gains, lows, highs = np.array([get_interval(r, "tokens_per_s_ratio") for r in group]).T - 1
        positions = range(len(group))
        axes.errorbar(gains, positions, xerr=[gains - lows, highs - gains], fmt="o", color=BLUE)
        labels = [f"{r.problem.op.removeprefix('serve_')}, batch {r.problem.batch}" for r in group]
        axes.set_yticks(positions, labels)
        labels = [
            f"{gain:+.1%} ({row.metrics['tokens_per_s']:,.0f} tokens/s)"
            for gain, row in zip(gains, group, strict=True)
        ]
        axes.secondary_yaxis("right").set_yticks(positions, labels)
        axes.set_ylim(len(group) - 0.5, -0.5)
        axes.axvline(0, color="black", linewidth=1)
        axes.set_title(title, fontsize="small", parse_math=False)
        axes.xaxis.set_major_formatter(PercentFormatter(1))
        axes.grid(True, axis="x", alpha=0.3)
    return figure


def _read_suite_rows(paths: Sequence[Path], *suites: str) -> list[Row]:
    """Return the rows of `suites`, and report those that no plot shows because they failed."""
    rows = [row for row in read_results(paths) if row.problem.suite in suites]
    names = ", ".join(map(str, paths))
    if not rows:
        raise ValueError(f"{names}: expected rows of the suite {' or '.join(suites)}, got none")
    if num_failed := sum(row.status != OK for row in rows):
        print(f"{names}: {num_failed} rows did not pass, and are not plotted.", file=sys.stderr)
    return rows


def create_figures(options: argparse.Namespace) -> dict[str, Figure]:
    rows = _read_suite_rows(options.sweep, *KERNEL_SUITES)
    figures = dict(
        latency=plot_latency(rows),
        speedup=plot_speedup(rows),
        launches=plot_launches(rows),
        idle=plot_idle(_read_suite_rows([options.overlap], "overlap")),
    )
    get_sibling = options.sweep[0].with_name
    paths = options.engines or [path for path in map(get_sibling, ENGINE_FILES) if path.exists()]
    rows = [row for path in paths for row in _read_suite_rows([path], "vllm", "sglang")]
    if rows and (figure := plot_engines(rows)):
        figures["engines"] = figure
    path = options.whole_step or get_sibling("whole_step.csv")
    if options.whole_step or path.exists():
        figures["whole_step"] = plot_whole_step(_read_suite_rows([path], "whole_step"))
    if paths := options.serving or sorted(options.sweep[0].parent.glob("serving*.csv")):
        figures["serving"] = plot_serving(_read_suite_rows(paths, "serving"))
    return figures


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m plots.draw", description=__doc__)
    add = parser.add_argument
    add(
        "--sweep",
        type=Path,
        nargs="+",
        default=[RESULT_DIRECTORY / "sweep.csv"],
        help="of one GPU model",
    )
    add("--overlap", type=Path, default=RESULT_DIRECTORY / "overlap.csv")
    add(
        "--engines",
        type=Path,
        nargs="+",
        help=f"default: {' and '.join(ENGINE_FILES)} beside the sweep, if any",
    )
    add("--whole-step", type=Path, help="default: whole_step.csv beside the sweep, if any")
    add("--serving", type=Path, nargs="+", help="default: serving*.csv beside the sweep, if any")
    add("--out", type=Path, default=PLOT_DIRECTORY, help="the output directory")
    options = parser.parse_args(argv)
    try:
        figures = create_figures(options)
    except (OSError, ValueError) as error:
        parser.error(str(error))
    options.out.mkdir(parents=True, exist_ok=True)
    for name, figure in figures.items():
        figure.savefig(options.out / f"{name}.png")
        print(options.out / f"{name}.png")


if __name__ == "__main__":
    main()
