"""The workers' counters in vLLM's `/metrics` and `collective_rpc`.

With one API server, vLLM serves only that process's own registry. A stat-logger plug-in would
affect every server: it overrides `--disable-log-stats`, and the Rust frontend rejects it. A
`collective_rpc` in each scrape would stall the engine's loop. So the workers write files.
"""

import contextlib
import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from prometheus_client import REGISTRY

from dspark.import_hook import run_after_import
from dspark.metrics.export import DIRECTORY_VARIABLE, FileCollector, log_export_errors
from dspark.metrics.snapshot import Counters, get_counters
from dspark.patching import PatchTarget, import_owner
from dspark.patching.introspection import Function
from dspark.patching.patch import install_patch

_ASYNC_LLM_MODULE = "vllm.v1.engine.async_llm"


class WorkerExtension:
    """Pass its qualified name as `worker_extension_cls` to call its method by `collective_rpc`."""

    def get_dspark_counters(self) -> Counters:
        return get_counters()


def register_collector_hook() -> None:
    """Make each `AsyncLLM` of this process collect the counters of the workers that it starts."""
    run_after_import(_ASYNC_LLM_MODULE, _install_collector_hook)


@log_export_errors()
def _install_collector_hook() -> None:
    owner = import_owner(_ASYNC_LLM_MODULE, "AsyncLLM")
    target = PatchTarget(owner, "__init__", _start_engine, wraps_original=True)
    install_patch("vLLM", "metrics hook", target)


def _start_engine(original: Function, /, *args: Any, **kwargs: Any) -> Any:
    """`original` starts the workers, and returns after they have loaded their drafters."""
    with contextlib.ExitStack() as stack:
        with log_export_errors():
            stack.enter_context(_collect_worker_files())
        return original(*args, **kwargs)


@contextlib.contextmanager
def _collect_worker_files() -> Iterator[None]:
    """Keep the files open and delete their directory, so that a killed server leaves nothing."""
    with tempfile.TemporaryDirectory(prefix="dspark-", ignore_cleanup_errors=True) as directory:
        os.environ[DIRECTORY_VARIABLE] = directory
        try:
            yield
        finally:
            os.environ.pop(DIRECTORY_VARIABLE, None)
        with log_export_errors():
            if paths := list(Path(directory).glob("*.db")):
                _get_or_register_collector().open_files(paths)


@functools.cache
def _get_or_register_collector() -> FileCollector:
    REGISTRY.register(collector := FileCollector())
    return collector
