"""What the tests of the start-up check change around it."""

import contextlib
from unittest import mock

import torch

from dspark import ops
from dspark.patching import startup
from dspark.testing import Latency


def set_batch_sizes(engine, sizes):
    """Check only at `sizes`, not at those that the engine captures."""
    return mock.patch(f"dspark.{engine.NAME.lower()}.trials.get_batch_sizes", lambda _: sizes)


@contextlib.contextmanager
def add_gpu_delay(op_names, batch_sizes):
    """Make the ops take 50 ms more at `batch_sizes`. Without a GPU, a counter is the clock."""
    elapsed_us = [0]

    def delay(run_op):
        def run_slowly(batch, *args, **kwargs):
            if len(batch) in batch_sizes:
                elapsed_us[0] += 50_000
                if batch.is_cuda:
                    torch.cuda._sleep(100_000_000)
            return run_op(batch, *args, **kwargs)

        return run_slowly

    def measure_call(call):
        elapsed_us[0] = 100
        call()
        return Latency(*elapsed_us * 3)

    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(ops, **{n: delay(getattr(ops, n)) for n in op_names})
        )
        if not torch.cuda.is_available():
            measure = lambda calls: {key: measure_call(call) for key, call in calls.items()}  # noqa: E731
            fake_gpu = dict(measure_queued_latencies=measure, _describe_gpu=lambda _: "fake")
            stack.enter_context(mock.patch.multiple(startup, **fake_gpu))
        yield
