"""The launches, host synchronizations and peak GPU memory of a call."""

import warnings

import torch
from torch.profiler import ProfilerActivity, profile

from dspark.testing.timing import Call


def profile_launches(call: Call) -> list[str]:
    """Return the names of the kernels, memcpys and memsets that `call` launches."""
    torch.cuda.synchronize()
    with profile(activities=[ProfilerActivity.CUDA], acc_events=True) as profiler:
        call()
        torch.cuda.synchronize()
    return [e.name for e in profiler.events() if e.device_type == torch.autograd.DeviceType.CUDA]


def count_host_syncs(call: Call) -> int:
    """Count the host synchronizations that PyTorch performs during `call`."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            call()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return sum("called a synchronizing" in str(warning.message) for warning in caught)


def measure_peak_memory(call: Call) -> int:
    """Return the peak bytes of GPU memory that `call` allocates, including its results."""
    torch.cuda.reset_peak_memory_stats()
    initial_bytes = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - initial_bytes
