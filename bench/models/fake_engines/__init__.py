"""A fake of TensorRT-LLM's V4 drafter, whose components the patch replaces.

It has upstream's names, signatures and state around the code of `dspark.testing.baseline`.
A stage is its attention alone: there is no MoE or residual stream, and a step ends before the head.
"""

import contextlib
import sys
from collections.abc import Iterator

from bench.models.fake_engines import model, worker
from dspark import trtllm
from dspark.patching.overrides import TRUSTED_PACKAGES
from dspark.trtllm.patches import MODEL, WORKER

TRUSTED_PACKAGES.add("bench")  # its functions replace the engines' own, and are not overrides


@contextlib.contextmanager
def install_modules() -> Iterator[None]:
    """Register the fake under upstream's module names. On exit, unpatch and remove it."""
    sys.modules.update({MODEL: model, WORKER: worker})
    try:
        yield
    finally:
        trtllm.unpatch()
        del sys.modules[MODEL], sys.modules[WORKER]
