"""Turn the results of paired rounds into the metrics of a stock row and a plugged row."""

import math
import statistics
from collections.abc import Sequence

from scipy import stats

from bench.results import SERVING_METRICS
from bench.serving.load import LoadResult

CONFIDENCE = 0.95


def estimate_mean(name: str, samples: Sequence[float]) -> dict[str, float]:
    """Return the geometric mean of `samples`, and Student's interval for it from their logs."""
    mean, factor = statistics.geometric_mean(samples), math.inf
    if len(samples) > 1:
        standard_error = statistics.stdev(map(math.log, samples)) / math.sqrt(len(samples))
        factor = math.exp(stats.t.ppf((1 + CONFIDENCE) / 2, len(samples) - 1) * standard_error)
    return {name: mean, f"{name}_low": mean / factor, f"{name}_high": mean * factor}


def _get_samples(results: Sequence[LoadResult]) -> dict[str, Sequence[float]]:
    """Return each of `SERVING_METRICS`, with a value for each round."""
    rounds = []
    for report, acceptance_length, *_ in results:
        assert acceptance_length
        tpot_ms = report["mean_tpot_ms"]
        rounds.append(
            (report["output_throughput"], tpot_ms, acceptance_length, tpot_ms * acceptance_length)
        )
    return dict(zip(SERVING_METRICS, zip(*rounds, strict=True), strict=True))


def summarize_arm(results: Sequence[LoadResult]) -> dict[str, float]:
    metrics: dict[str, float] = dict(rounds=len(results))
    metrics["requests"] = sum(result.report["completed"] for result in results)
    for name, samples in _get_samples(results).items():
        metrics |= estimate_mean(name, samples)
    if busy_shares := [result.gpu_busy for result in results if result.gpu_busy is not None]:
        metrics["gpu_busy"] = statistics.mean(busy_shares)
    return metrics


def compare_arms(stock: Sequence[LoadResult], plugged: Sequence[LoadResult]) -> dict[str, float]:
    """Estimate the ratios of `plugged` to `stock`. Pairing cancels each round's prompts."""
    metrics: dict[str, float] = {}
    baselines = _get_samples(stock)
    for name, samples in _get_samples(plugged).items():
        ratios = [a / b for a, b in zip(samples, baselines[name], strict=True)]
        metrics |= estimate_mean(f"{name}_ratio", ratios)
    return metrics


def compare_texts(
    stock: Sequence[LoadResult], repeated: Sequence[LoadResult], plugged: Sequence[LoadResult]
) -> tuple[dict[str, float], dict[str, float]]:
    """Count the texts of `repeated` and of `plugged` that differ from those of `stock`.

    `repeated` is the stock engine's second run of the first rounds. The p-value is that of Fisher's
    exact test, for the hypothesis that `plugged` differs no more often than `repeated`.
    """
    table = []
    for results in repeated, plugged:
        matches = [
            text == expected
            for result, baseline in zip(results, stock, strict=False)
            for text, expected in zip(
                result.report["generated_texts"], baseline.report["generated_texts"], strict=True
            )
        ]
        table.append([matches.count(False), matches.count(True)])
    stock_metrics, plugged_metrics = (
        dict[str, float](texts=num_different + num_equal, different_texts=num_different)
        for num_different, num_equal in table
    )
    p_value = float(stats.fisher_exact(table, alternative="less").pvalue)
    return stock_metrics, plugged_metrics | dict(texts_p_value=p_value)
