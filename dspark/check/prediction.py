"""The status of each component in an engine: the plug-in's rules, and then the ops' own checks."""

import contextlib
import importlib.metadata
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from dspark.check import sglang, vllm
from dspark.check.drafter import Drafter, HeadSpec
from dspark.check.inputs import make_attention_arguments
from dspark.config import Config
from dspark.head import allocate_table, allocate_workspace
from dspark.kernels.runtime.errors import ArgumentError, UnsupportedError
from dspark.kernels.runtime.launch import Plan
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.window_attention.plan import get_hopper_unsupported_reasons
from dspark.ops.checks import ArgumentChecker
from dspark.ops.markov import check_weights
from dspark.ops.registry import OPS
from dspark.patching import UnknownUpstreamError, require
from dspark.patching.envs import is_disabled

LARGE_BATCH_SIZE = 4096  # it selects a fused attention kernel on every GPU
ENGINES: dict[str, ModuleType] = dict(vllm=vllm, sglang=sglang)


class Status(NamedTuple):
    state: str  # "ours" or "stock" as in the plug-ins' log line, or "unknown"
    reason: str = ""  # why it is not ours, or why `kernel` is not the fastest
    kernel: str | None = None  # of attention
    details: tuple[str, ...] = ()


def predict_components(
    engine: ModuleType, drafter: Drafter, head: HeadSpec, target: TargetInfo
) -> dict[str, Status]:
    return dict(
        attention=predict_attention(engine, drafter, target),
        head=_predict_head(engine, drafter, head, target),
    )


def predict_attention(engine: ModuleType, drafter: Drafter, target: TargetInfo) -> Status:
    def check_component() -> Status:
        engine.require_attention(drafter, target)
        return _plan_attention(drafter, engine.PAGE_SIZES[drafter.architecture], target)

    return _get_status(engine, "attention", check_component)


def _predict_head(
    engine: ModuleType, drafter: Drafter, head: HeadSpec, target: TargetInfo
) -> Status:
    def check_component() -> Status:
        engine.require_head(drafter, head, target)
        memory = _describe_head_memory(drafter, head, engine.get_w2_dtype(drafter), target)
        return Status("ours", details=(memory, *engine.get_head_notes(head)))

    if engine.get_drafter_class(drafter, target) is None:
        reason = f"dspark does not know whether or how it loads {drafter.architecture}"
        return Status("unknown", reason)
    return _get_status(engine, "head", check_component)


def _get_status(engine: ModuleType, component: str, check: Callable[[], Status]) -> Status:
    try:
        require(not is_disabled(component), "switched off by DSPARK_DISABLE")
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            engine.PLUGIN.require_version(component)
        return check()
    except UnknownUpstreamError as error:
        return Status("stock", f"unknown version: {error}")
    except (UnsupportedError, ArgumentError) as error:
        return Status("stock", str(error))


def _plan_attention(drafter: Drafter, page_size: int, target: TargetInfo) -> Status:
    config = Config(**drafter.attention_fields)

    def plan_batch(num_requests: int) -> Plan:
        with torch.device("meta"):
            arguments = make_attention_arguments(config, drafter.dtype, page_size, num_requests)
        return OPS["paged_window_attention"].plan(target, *arguments.values())

    launch = plan_batch(LARGE_BATCH_SIZE).launches[-1]
    reasons = get_hopper_unsupported_reasons(target, launch.arguments)
    details = (f"memory: up to {_format_size(plan_batch(1).scratch)} of scratch for each request",)
    return Status("ours", "; ".join(reasons), launch.kernel.__name__, details)


def _describe_head_memory(
    drafter: Drafter, head: HeadSpec, w2_dtype: torch.dtype, target: TargetInfo
) -> str:
    """Allocate and plan on meta tensors, which also raises for sizes that the ops reject."""
    w1 = torch.empty(head.target_vocab_size, head.rank, dtype=drafter.dtype, device="meta")
    w2 = w1.new_empty(head.vocab_size, head.rank, dtype=w2_dtype)
    check_weights(checker := ArgumentChecker(), w1, w2)
    checker.check_size("block_size", "B", drafter.block_size)
    logits, anchors = (
        w1.new_empty(1, drafter.block_size, len(w2)),
        w1.new_empty(1, dtype=torch.int64),
    )
    table, target_ids = allocate_table(w1, w2), anchors.new_empty(len(w2))
    scratch = OPS["markov_draft"].plan(target, logits, anchors, w1, w2, *table, target_ids).scratch
    return (
        f"memory on each GPU: {_format_size(table)} for the table, "
        f"{_format_size([allocate_workspace(w1, w2)])} of workspace, and "
        f"{_format_size(scratch)} of scratch for each request"
    )


def _format_size(tensors: Iterable[Tensor]) -> str:
    num_bytes = sum(tensor.nbytes for tensor in tensors)
    return f"{num_bytes / 1e6:.0f} MB" if num_bytes >= 1e7 else f"{num_bytes / 1e3:,.0f} KB"
