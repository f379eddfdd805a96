"""Which rows a command covers: the filters, `--quick`, and the optional dependencies."""

import argparse
import re
from collections.abc import Collection, Iterable

from bench.results import RowKey

FILTERS = (
    *("suite", "op", "impl", "mode", "heads", "block", "batch"),
    *("dtype", "inputs", "model", "ranks", "case", "server"),
)
QUICK_BATCH_SIZES = (1, 7, 16, 32, 200)
FLASHMLA, DRAFTER = "FlashMLA", "The --drafter file"
ENGINES = {"sglang": "SGLang", "vllm": "vLLM", "tokenspeed": "TokenSpeed"}  # by module name


def is_selected(
    key: RowKey, options: argparse.Namespace, quick_block_sizes: Collection[int] = (5,)
) -> bool:
    problem, fields = key.problem, key.to_dict()
    if options.quick and key.mode != "loop":  # a loop has a single size
        is_quick = problem.batch in QUICK_BATCH_SIZES and problem.heads in (0, 64)
        is_slow = problem.suite == "large" or "compiled" in key.impl
        if is_slow or not is_quick or problem.block not in quick_block_sizes:
            return False
    return all(fields[name] in values for name in FILTERS if (values := getattr(options, name)))


def get_dependencies(keys: Iterable[RowKey]) -> set[str]:
    """Return the optional dependencies that measuring all of `keys` needs."""
    dependencies = set()
    for problem, impl, _ in keys:
        names = problem.suite, problem.server, *re.split("[+-]", impl)
        dependencies |= {ENGINES[name] for name in names if name in ENGINES}
        if impl.startswith("flashmla"):
            dependencies.add(FLASHMLA)
        if problem.inputs in ("trained", "padded"):
            dependencies.add(DRAFTER)
    return dependencies
