"""vLLM's opt-in decode backend has a drafter of its own, which bypasses the patched functions."""

from typing import Any

from dspark.patching import require


def require_default_backend(config: Any) -> None:
    extra = config.additional_config
    backend = extra.get("decode_backend", "auto") if isinstance(extra, dict) else "auto"
    require(backend == "auto", f"decode_backend: expected auto, got {backend}")
