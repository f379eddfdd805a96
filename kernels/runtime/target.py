"""The device properties that launch planning depends on."""

import contextlib
import functools
from collections.abc import Iterator
from typing import NamedTuple

from dspark.kernels.runtime.errors import ArgumentValueError
from dspark.kernels.runtime.interpreter import INTERPRETED
from dspark.kernels.runtime.triton_compat import query_device


class TargetInfo(NamedTuple):
    arch: int | str  # 90 for Hopper, "gfx942" for MI300
    num_sms: int
    max_shared_memory: int  # in bytes per program

    @property
    def has_fp8(self) -> bool:
        """Whether the hardware converts e4m3. MI300's native FP8 is another format."""
        return isinstance(self.arch, int) and self.arch >= 89 and not INTERPRETED

    @property
    def has_pdl(self) -> bool:
        """Whether a kernel can start before the previous one has finished."""
        return isinstance(self.arch, int) and self.arch >= 90

    def get_maxnreg_option(self, max_registers: int) -> dict[str, int]:
        """Return the option that lets ptxas use up to `max_registers` registers per thread."""
        return dict(maxnreg=max_registers) if isinstance(self.arch, int) else {}


# The targets that the tests compile for, each with the properties of one representative GPU.
TARGETS = {
    "sm_80": TargetInfo(80, 108, 166912),
    "sm_86": TargetInfo(86, 84, 101376),
    "sm_89": TargetInfo(89, 142, 101376),
    "sm_90": TargetInfo(90, 132, 232448),
    "sm_100": TargetInfo(100, 148, 232448),
    "sm_120": TargetInfo(120, 170, 101376),
    "sm_121": TargetInfo(121, 48, 101376),
    "gfx942": TargetInfo("gfx942", 304, 65536),
}
# Few SMs, since the interpreter runs programs sequentially.
INTERPRETER = TargetInfo("interpreter", num_sms=4, max_shared_memory=232448)


_target_overrides: list[TargetInfo] = []


@contextlib.contextmanager
def planning_for(chip: TargetInfo | str) -> Iterator[None]:
    """Plan the launches of every thread's ops for `chip` within this block.

    For tests and benchmarks. The kernels are still compiled for the current GPU.
    """
    _target_overrides.append(get_target_by_name(chip) if isinstance(chip, str) else chip)
    try:
        yield
    finally:
        _target_overrides.pop()


def get_target_by_name(name: str) -> TargetInfo:
    if name not in TARGETS:
        raise ArgumentValueError(f"chip: expected one of {', '.join(TARGETS)}, got {name!r}")
    return TARGETS[name]


def get_target(device: int) -> TargetInfo:
    """Return the target that launches are planned for on the GPU with index `device`."""
    return _target_overrides[-1] if _target_overrides else _query_target(device)


@functools.cache
def _query_target(device: int) -> TargetInfo:
    return INTERPRETER if INTERPRETED else TargetInfo(*query_device(device))
