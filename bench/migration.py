"""Convert the records of dspark 0.1 and 0.2, where each benchmark command had its own columns.

Their sweep files need no conversion: they have a subset of today's columns. The constants here
describe those releases, and must not follow later changes to the suites.
"""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from bench.csv_reader import Record, parse_bool, parse_number

NUMERIC_COLUMNS = ("worst_error",)  # besides today's metrics
V4_FLASH_HEAD = dict(width="129280", rank="256")  # the only head that these commands ran
OVERLAP_IMPLS = {
    "assignment": "assignment",
    "zero_()": "zero_()",
    "ours": "ours",
    "ours, fence=reads": "ours-fence-reads",
    "ours, fence=step": "ours-fence-step",
    "ours, fence=None": "ours-unfenced",
}


class OldFormat(NamedTuple):
    columns: list[str]
    migrate: Callable[[Record], Record]


def detect_format(header: Collection[str], records: Iterable[Record]) -> OldFormat | None:
    """Identify a format by a column that only it has. Return None for today's schema."""
    timing = "batch median_us p10_us p90_us correct"
    migrate: Callable[[Record], Record]
    if "suite" in header:
        return None
    if "engine" in header:
        columns = f"engine heads draft inputs gemms impl speedup saved_us error {timing}"
        migrate = _migrate_engine_step
    elif "rest_us" in header:
        columns = f"ranks draft inputs attention head rest_us attention_us head_us {timing}"
        migrate = _migrate_whole_step
    elif "scope" in header:
        columns = f"model scope mode impl speedup error {timing}"
        migrate = functools.partial(_migrate_layer, _infer_layer_suite(records))
    elif "arm" in header:
        columns = "arm case step_us idle_us host_us update_us syncs launches error"
        migrate = _migrate_overlap
    elif "mismatches" in header:
        columns = """model steps requests rows mismatches worst_error host_mib host_growth_mib
            device_mib device_growth_mib seconds"""
        migrate = _migrate_soak
    else:
        return None
    return OldFormat(f"{columns} card torch triton commit".split(), migrate)


def _get_choice(record: Record, name: str, choices: Collection[str]) -> str:
    if record[name] not in choices:
        raise ValueError(f"{name}: expected one of {list(choices)}, got {record[name]!r}")
    return record[name]


def _get_status(is_correct: bool) -> str:
    return "ok" if is_correct else "wrong: error above the tolerance"


def _migrate_draft_step(record: Record) -> Record:
    op = f"step_{_get_choice(record, 'draft', ['greedy', 'sampled'])}"
    status = _get_status(parse_bool(record, "correct"))
    return record | V4_FLASH_HEAD | dict(op=op, mode="graph", status=status)


def _migrate_engine_step(record: Record) -> Record:
    suite = _get_choice(record, "engine", ["vllm", "sglang"])
    return _migrate_draft_step(record) | dict(suite=suite)


def _migrate_whole_step(record: Record) -> Record:
    impl = _get_choice(record, "attention", ["ours", "flashmla-chain"])
    head = _get_choice(
        record, "head", ["ours"] if impl == "ours" else ["sglang", "vllm", "pytorch"]
    )
    impl = impl if impl == "ours" else f"{impl}+{head}"
    return _migrate_draft_step(record) | dict(suite="whole_step", impl=impl)


def _infer_layer_suite(records: Iterable[Record]) -> str:
    """Infer the engine, which the file does not name, from the scope that only it has.

    A file with neither scope gets the suite name `layer`.
    """
    scopes = {record["scope"] for record in records}
    if {"step", "context"} <= scopes:
        raise ValueError(
            "scope: expected the rows of one engine, got both TensorRT-LLM's step and "
            "TokenSpeed's context; keep them in separate files"
        )
    return "trtllm" if "step" in scopes else "tokenspeed" if "context" in scopes else "layer"


def _migrate_layer(suite: str, record: Record) -> Record:
    op = _get_choice(record, "scope", ["layer", "step", "context", "head"])
    return record | dict(suite=suite, op=op, status=_get_status(parse_bool(record, "correct")))


def _migrate_overlap(record: Record) -> Record:
    impl = OVERLAP_IMPLS[_get_choice(record, "arm", OVERLAP_IMPLS)]
    status = _get_status(parse_number(record, "error") <= (4e-3 if "ours" in impl else 2e-2))
    problem = dict(suite="overlap", op="step", batch="64", model="v4-flash")
    return record | problem | dict(impl=impl, mode="loop", status=status)


def _migrate_soak(record: Record) -> Record:
    status = _get_status(parse_number(record, "mismatches") == 0)
    host_mib, device_mib = (parse_number(record, f"{x}_growth_mib") for x in ("host", "device"))
    if status == "ok" and (host_mib > 16 or device_mib > 0):
        status = "failed: memory grew"
    dtype = "float32" if record["model"] == "small" else "bfloat16"
    problem = dict(suite="soak", op="step", batch="0", dtype=dtype)
    error = str(parse_number(record, "worst_error"))
    return record | problem | dict(impl="ours", mode="loop", error=error, status=status)
