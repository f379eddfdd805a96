"""A fake H100 that runs nothing: Triton's own launcher, linked against `recording_driver.c`."""

import contextlib
import ctypes
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import triton
from cases import H100
from triton.backends.nvidia import driver as nvidia

from dspark.kernels.runtime.launch import Launch


class RecordedLaunch(NamedTuple):
    """A launch as the driver receives it."""

    kernel: str
    grid: tuple
    stream: int
    uses_pdl: bool  # it may start before the previous kernel has finished
    parameters: list  # of bytes


class _LaunchRecord(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_uint64 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_uint64) for name in ("shared_bytes", "stream", "function", "uses_pdl")),
        ("parameters", ctypes.POINTER(ctypes.c_void_p)),
    )


class RecordingDriver:
    def __init__(self, library):
        self.load_status = ctypes.c_int.in_dll(library, "load_status")
        self.stream, self.compiled, self._launches = 0, [], []
        self.num_hook_calls = 0

    def record_launches(self, call):
        """Return the results and the launches of `call`, and check each launch against its PTX."""
        self._launches.clear()
        results = call()
        for launch, block, shared_bytes, kernel in self._launches:
            assert block == (int(re.search(r"\.reqntid (\d+)", kernel.asm["ptx"])[1]), 1, 1)
            assert shared_bytes == kernel.metadata.shared
            assert launch.uses_pdl == ("griddepcontrol.wait" in kernel.asm["ptx"])
        return results, [launch for launch, *_ in self._launches]

    def get_carveouts(self):
        """Return the shared memory carve-out, in percent or 0, of each launch last recorded."""
        return [ctypes.c_int.from_address(kernel.function).value for *_, kernel in self._launches]

    def _count_compile(self, **_):
        self.num_hook_calls += 1

    def _record_launch(self, pointer):
        record = pointer.contents
        (kernel,) = (kernel for kernel in self.compiled if kernel.function == record.function)
        # Read the parameter sizes that the kernel declares, not those that the launcher assumes.
        declared = re.search(r"\.entry \w+\((.*?)\)", kernel.asm["ptx"], re.S)[1]
        sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.\D+(\d+)", declared)]
        values = [ctypes.string_at(record.parameters[i], size) for i, size in enumerate(sizes)]
        launch = RecordedLaunch(
            kernel.name, tuple(record.grid), record.stream, bool(record.uses_pdl), values
        )
        self._launches.append((launch, tuple(record.block), record.shared_bytes, kernel))


@contextlib.contextmanager
def install_driver(directory):
    """Within this block, compile ops on CPU tensors for sm_90 and launch them on the fake."""
    path, headers = directory / "libcuda.so.1", Path(nvidia.__file__).with_name("include")
    flags = "-shared", "-fPIC", f"-Wl,-soname,{path.name}", f"-I{headers}"
    subprocess.run(["cc", *flags, "-o", path, Path(__file__).with_suffix(".c")], check=True)
    library = ctypes.CDLL(path)  # once loaded, its soname resolves to it in this process
    driver, compile_kernel = RecordingDriver(library), Launch.compile
    listener = ctypes.CFUNCTYPE(None, ctypes.POINTER(_LaunchRecord))(driver._record_launch)
    ctypes.c_void_p.in_dll(library, "on_launch").value = ctypes.cast(
        listener, ctypes.c_void_p
    ).value
    for name in ("num_sms", "max_shared_memory"):
        ctypes.c_int.in_dll(library, name).value = getattr(H100, name)

    def compile_and_record(*args, **kwargs):
        driver.compiled.append(compile_kernel(*args, **kwargs))
        return driver.compiled[-1]

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_LIBCUDA_PATH", str(directory))
        patch.setattr(Launch, "compile", compile_and_record)
        # Triton calls a hook only if it can serialize the kernel's constexprs.
        patch.setattr(triton.knobs.runtime, "jit_post_compile_hook", driver._count_compile)
        patch.setattr(torch.cuda, "current_device", lambda: 0)
        patch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
        patch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: driver.stream, raising=False)
        # The only change to dspark's behavior: CPU tensors are not sent to the reference.
        patch.setattr("dspark.ops.registry.INTERPRETED", True)
        triton.runtime.driver.set_active(nvidia.CudaDriver())
        yield driver
