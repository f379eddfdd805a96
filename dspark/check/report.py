"""The text of `dspark check`."""

import importlib.metadata
import os
import platform
from collections.abc import Iterator, Mapping

import torch
import triton

import dspark
from dspark.check.drafter import Drafter, HeadSpec
from dspark.check.prediction import ENGINES, Status

UNKNOWNS = """\
This predicts the engine's default settings. Without the engine, it cannot know:
  - the server's options, such as LoRA, context parallelism, or another cache format or block size;
  - whether the start-up check finds a component faster than the engine's code on this GPU;
  - whether another plug-in has changed the engine's code, or another rank fails;
  - whether the engine itself can serve this model on this GPU.
The line "dspark in ..." in the server's log says what was patched."""


def format_report(
    drafter: Drafter, head: HeadSpec, chip: str, predictions: Mapping[str, Mapping[str, Status]]
) -> str:
    """`predictions` has the status of each component, by the name of the engine."""
    sections = [
        [*_describe_drafter(drafter, head), f"GPU: {chip}, tensor-parallel size {drafter.tp_size}"],
        *(_describe_engine(name, statuses) for name, statuses in predictions.items()),
        [UNKNOWNS],
        _describe_environment(),
    ]
    return "\n\n".join("\n".join(lines) for lines in sections)


def _describe_drafter(drafter: Drafter, head: HeadSpec) -> Iterator[str]:
    dtype = str(drafter.dtype).removeprefix("torch.")
    yield f"Drafter: {drafter.architecture} in {dtype}, block size {drafter.block_size}"
    if drafter.attention_fields:
        template = (
            "{n_stages} stages, {n_heads} heads of {head_dim} on each GPU, window {window_size}"
        )
        yield f"Attention: {template.format_map(drafter.attention_fields)}"
    vocabulary = f"{head.vocab_size:,}"
    if head.vocab_size != head.target_vocab_size:
        vocabulary += f" (the target's is {head.target_vocab_size:,})"
    yield f"Markov head: {head.head_type}, rank {head.rank}, vocabulary {vocabulary}"


def _describe_engine(name: str, statuses: Mapping[str, Status]) -> Iterator[str]:
    engine, version = ENGINES[name], _get_version(name)
    assumption = f"(not installed; assuming {name}{engine.PLUGIN.versions['head']})"
    yield f"{engine.PLUGIN.engine} {version or assumption}"
    for component, (state, reason, kernel, details) in statuses.items():
        remark = ": ".join(filter(None, [kernel, reason]))
        yield f"  {component}: {state}" + f" ({remark})" * bool(remark)
        yield from (f"    {line}" for line in details)


def _describe_environment() -> Iterator[str]:
    versions = dict(
        dspark=dspark.__version__,
        Python=platform.python_version(),
        torch=torch.__version__,
        CUDA=torch.version.cuda,
        triton=triton.__version__,
        **{name: _get_version(name) for name in ("safetensors", *ENGINES)},
    )
    yield "For a bug report:"
    yield "  " + ", ".join(f"{name} {version or 'none'}" for name, version in versions.items())
    gpu_name = torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"
    yield f"  {platform.platform()}, {gpu_name}"
    for variable, value in sorted(os.environ.items()):
        if variable.startswith(("DSPARK_", "SGLANG_DSPARK_")):
            yield f"  {variable}={value}"


def _get_version(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None
