"""Every use of Triton's private or version-dependent interfaces. Supports Triton 3.6 to 3.9.

`barrier`, `async_load` and `reinterpret` are Gluon functions that were renamed after Triton 3.6.
They are resolved on first access, so that `import dspark` does not import Gluon.
"""

import inspect
import json
import logging
import re
import sys
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from types import FunctionType, SimpleNamespace
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from packaging.version import Version
from triton.compiler import ASTSource, CompiledKernel, compiler
from triton.runtime import driver
from triton.runtime.jit import JITFunction, mangle_type

TRITON_VERSION = Version(triton.__version__)
IS_INTERPRETER_ENABLED: bool = triton.knobs.runtime.interpret

# Before 3.7.1 Triton does not fence the asynchronous MMAs of sm_90 (wgmma) and sm_100 (tcgen05)
# against its own pipelined copies. On sm_90, ptxas can also drop the arithmetic of wgmma's
# descriptors. Either gives wrong results, so on these architectures `tl.dot` must use mma.sync.
HAS_ASYNC_MMA_FENCES = Version("3.7.1") <= TRITON_VERSION
_MMA_SYNC_ARCHS = range(90, 100 if HAS_ASYNC_MMA_FENCES else 120)

_logger = logging.getLogger("dspark")


def __getattr__(name: str) -> Any:
    if name not in ("barrier", "async_load", "reinterpret"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from triton.experimental.gluon import language as gl
    from triton.experimental.gluon.language.nvidia.hopper import async_copy

    owner, name_in_3_6 = {
        "barrier": (gl, "thread_barrier"),
        "async_load": (async_copy, "async_copy_global_to_shared"),
        "reinterpret": (gl.shared_memory_descriptor, "_reinterpret"),
    }[name]
    return getattr(owner, name, None) or getattr(owner, name_in_3_6)


def query_device(device: int) -> tuple[int | str, int, int]:
    """Return the architecture, the number of SMs and the shared memory per block of `device`."""
    properties = driver.active.utils.get_device_properties(device)
    with torch.cuda.device(device):
        arch = driver.active.get_current_target().arch
    return arch, properties["multiprocessor_count"], properties["max_shared_mem"]


def get_stream_getter() -> Callable[[Any], int]:
    """Return the function that maps a device index to the raw handle of its current stream."""
    return driver.active.get_current_stream


def get_interpreted_int(scalar: tl.tensor) -> int:
    return int(scalar.handle.data.item())


def get_pointer_type(tensor: torch.Tensor) -> str:
    return mangle_type(tensor)


class Specialization(NamedTuple):
    """What a kernel is compiled for. A path is the indices of a value in the nested arguments."""

    types: tuple[Any, ...]  # nested like the arguments
    constants: dict[tuple[int, ...], Any]  # by path
    divisors: dict[tuple[int, ...], int]  # by path


def compile_kernel(
    kernel: Any, specialization: Specialization, options: dict[str, Any], target: Any = None
) -> CompiledKernel:
    """Compile `kernel` for the `GPUTarget` `target`, by default that of the current device.

    Changes no process-wide state, so other threads may compile at the same time.
    """
    _hash_kernels_in_order()
    device = None
    if target is None:
        device, target = driver.active.get_current_device(), driver.active.get_current_target()
    backend, source_type = compiler.make_backend(target), ASTSource
    if kernel.is_gluon():
        from triton.experimental.gluon._runtime import GluonASTSource

        source_type = GluonASTSource
    elif target.arch in _MMA_SYNC_ARCHS:
        _restrict_to_mma_sync(backend)
    signature = dict(zip(kernel.arg_names, specialization.types, strict=True))
    attrs = {path: [["tt.divisibility", n]] for path, n in specialization.divisors.items()}

    def call_hook(hook: Any) -> None:
        if not hook:
            return
        arguments = dict(
            key=f"{specialization}{options}",
            signature=signature,
            device=device,
            constants=specialization.constants,
            options=backend.parse_options(dict(options)),
            configs=[attrs],
            is_warmup=False,
        )
        if "target" in inspect.signature(kernel._call_hook).parameters:  # not in Triton 3.6
            arguments["target"] = target
        kernel._call_hook(hook, **arguments)

    compile_source = _replace_globals(
        compiler.compile, make_backend=lambda _: backend, get_cache_manager=_VerifiedCacheEntry
    )
    # If this hook returns True, Triton skips the compile and the launch. Here the result is
    # ignored, since an op would return uninitialized memory.
    call_hook(triton.knobs.runtime.jit_cache_hook)
    source = source_type(kernel, signature, specialization.constants, attrs)
    compiled = compile_source(source, target, options)
    call_hook(triton.knobs.runtime.jit_post_compile_hook)
    return compiled


def _replace_globals(function: Any, **replacements: Any) -> Callable[..., Any]:
    """Return a copy of `function` that sees `replacements` in place of its module's globals."""
    function = inspect.unwrap(function)
    if not replacements.keys() <= set(function.__code__.co_names):
        raise RuntimeError(
            f"{function.__module__}.{function.__qualname__}: expected it to use "
            f"{', '.join(replacements)} as in Triton 3.6 to 3.9, got other code in {TRITON_VERSION}"
        )
    scope = function.__globals__ | replacements
    return FunctionType(function.__code__, scope, None, function.__defaults__, function.__closure__)


def _restrict_to_mma_sync(backend: Any) -> None:
    """Make this instance of Triton's CUDA backend lower `tl.dot` to mma.sync.

    The code equals that under `DISABLE_MMA_V3` and `DISABLE_MMA_V5`, which are process-wide. The
    pass that selects the MMA reads the module's target, so that is sm_80 during this one pass.
    """
    from triton._C.libtriton import passes

    default_make_ttgir, default_hash = backend.make_ttgir, backend.hash()

    def make_ttgir(module: Any, metadata: dict[str, Any], options: Any, arch: int) -> Any:
        def add_set_target(pass_manager: Any, arch: int) -> None:
            # On a module that is already converted, this pass only sets the attributes.
            sizes = options.num_warps, options.warp_size, options.num_ctas
            passes.ttir.add_convert_to_ttgpuir(pass_manager, f"cuda:{arch}", *sizes)

        def add_accelerate_matmul(pass_manager: Any) -> None:
            add_set_target(pass_manager, 80)
            passes.ttgpuir.add_accelerate_matmul(pass_manager)
            add_set_target(pass_manager, arch)

        ttgpuir = _replace_attributes(passes.ttgpuir, add_accelerate_matmul=add_accelerate_matmul)
        stage = _replace_globals(
            default_make_ttgir, passes=_replace_attributes(passes, ttgpuir=ttgpuir)
        )
        module = stage(module, metadata, options, arch)
        if match := re.search(r"ttng\.(warp_group_dot|tc_gen5_mma)", str(module)):
            raise RuntimeError(
                f"tl.dot: expected mma.sync on sm_{arch}, got {match[0]} in Triton {TRITON_VERSION}"
            )
        return module

    backend.make_ttgir = make_ttgir
    backend.hash = lambda: f"{default_hash}-mma-sync"  # part of the key in the disk cache


def _replace_attributes(module: Any, **replacements: Any) -> SimpleNamespace:
    return SimpleNamespace(**vars(module) | replacements)


class _VerifiedCacheEntry:
    """Triton's cache manager for one kernel, for which a corrupt file is a cache miss.

    Triton does not verify its files: it would raise from a parser, or load a truncated binary.
    """

    def __init__(self, key: str) -> None:
        self._manager = compiler.get_cache_manager(key)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._manager, name)

    def put_group(self, filename: str, group: dict[str, str]) -> Any:
        self._manager.put(_compute_checksums(group), f"{filename}.crc32")
        return self._manager.put_group(filename, group)

    def get_group(self, filename: str) -> dict[str, str] | None:
        path = self._manager.get_file(f"{filename}.crc32")
        if path is None:
            return None
        try:
            group = self._manager.get_group(filename)
            if group is None or _compute_checksums(group) == Path(path).read_bytes():
                return group
        except (OSError, ValueError, TypeError, AttributeError):  # not a JSON object of paths
            pass
        _logger.warning("dspark: recompiling the corrupt Triton cache entry %s", Path(path).parent)
        return None


def _compute_checksums(group: dict[str, str]) -> bytes:
    checksums = {name: zlib.crc32(Path(path).read_bytes()) for name, path in group.items()}
    return json.dumps(checksums, sort_keys=True).encode()


def _hash_kernels_in_order() -> None:
    """Hash the imported kernels in a fixed order.

    In Triton 3.6 a kernel's key in the disk cache depends on which others were hashed first.
    `sys.modules` lists a module after those that it imports.
    """
    for name in [name for name in list(sys.modules) if name.startswith("dspark.kernels.")]:
        for value in vars(sys.modules[name]).values():
            if isinstance(value, JITFunction):
                hash(value)


def load_kernel(compiled: CompiledKernel, parameter_types: Sequence[str]) -> None:
    """Load `compiled` on the current device, with a launcher that takes `parameter_types`."""
    # Triton builds its launcher from `src.signature`.
    compiled.src = SimpleNamespace(signature=dict(enumerate(parameter_types)))
    compiled._init_handles()


def format_launch_call(
    compiled: CompiledKernel, device: int, grid_size: str, parameters: Sequence[str]
) -> tuple[str, dict[str, Any]]:
    """Return a Python expression that launches `compiled` on the current stream, and its globals.

    `grid_size` and `parameters` are expressions. Like Inductor, it skips Triton's launch hooks.
    """
    handles = f"get_stream({device}), {compiled.function}, metadata, None, None, None"
    scope = dict(
        run=compiled.run, get_stream=get_stream_getter(), metadata=compiled.packed_metadata
    )
    return f"run({grid_size}, 1, 1, {handles}, {', '.join(parameters)})", scope
