"""`Launch.compile` and the rest of Triton: the disk cache, the compile hooks and other threads."""

import os
import re
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from dspark.kernels.runtime.launch import Launch
from dspark.kernels.runtime.triton_compat import HAS_ASYNC_MMA_FENCES

pytestmark = pytest.mark.compiler

SM_90 = GPUTarget("cuda", 90, 32)


@triton.jit
def square_kernel(x, SIZE: tl.constexpr):
    offsets = tl.arange(0, SIZE)
    pointers = x.pointer + offsets[:, None] * x.strides[0] + offsets[None, :]
    tile = tl.load(pointers)
    tl.store(pointers, tl.dot(tile, tile).to(tl.bfloat16))


@triton.jit
def fill_kernel(x, VALUE: tl.constexpr):
    tl.store(x.pointer, VALUE)


X = torch.empty(64, 64, dtype=torch.bfloat16, device="meta")
SQUARE = Launch(square_kernel, 1, dict(x=X, SIZE=64))
FILL = Launch(fill_kernel, 1, dict(x=X, VALUE=7), dict(num_warps=2))


@pytest.fixture(autouse=True)
def _empty_disk_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.fixture
def cache_hits(monkeypatch):
    """For each compile, whether it was read from the disk cache."""
    hits = []
    monkeypatch.setattr(
        triton.knobs.compilation, "listener", lambda cache_hit, **_: hits.append(cache_hit)
    )
    return hits


def compile_with_triton(launch, target):
    """Compile `launch` as another library would, with the same source and options."""
    types, constants, _ = launch.get_specialization(aligned=True)
    signature = dict(zip(launch.kernel.arg_names, types, strict=True))
    return triton.compile(ASTSource(launch.kernel, signature, constants), target, launch.options)


def get_mma_instructions(kernel):
    return set(re.findall(r"\b(mma\.sync|wgmma|tcgen05)\.", kernel.asm["ptx"]))


CORRUPTIONS = dict(
    empty=lambda data: b"",
    truncated=lambda data: data[: len(data) // 2],
    zeroed=lambda data: bytes(len(data)),
    one_digit=lambda data: re.sub(rb"(?s)(.*)[0-8]", rb"\g<1>9", data, count=1),
    other_json=lambda data: b"[]",
    deleted=None,
)


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
def test_compile_repairs_each_corrupt_cache_file(corrupt, tmp_path, cache_hits):
    expected = FILL.compile(SM_90)
    paths = sorted(tmp_path.glob("*/*"))
    assert {".json", ".ptx", ".cubin"} <= {path.suffix for path in paths}
    for path in paths:
        if corrupt:
            path.write_bytes(corrupt(path.read_bytes()))
        else:
            path.unlink()
        cache_hits.clear()
        for actual in (FILL.compile(SM_90), FILL.compile(SM_90)):
            assert actual.asm == expected.asm, path.name
            assert actual.metadata == expected.metadata, path.name
        assert cache_hits == [False, True], path.name


def test_compile_logs_path_of_corrupt_cache_entry(tmp_path, caplog):
    FILL.compile(SM_90)
    assert not caplog.messages
    (path,) = tmp_path.glob("*/*.cubin")
    path.write_bytes(b"")
    FILL.compile(SM_90)
    (message,) = caplog.messages
    assert str(path.parent) in message


def test_compile_calls_hooks_before_and_after(monkeypatch, cache_hits):
    calls = []

    def record_call(*, key, repr, fn, compile, is_manual_warmup, already_compiled):
        assert (fn.name, fn.jit_function) == ("fill_kernel", fill_kernel)
        assert (compile["key"], compile["num_warps"]) == (key, 2)
        assert compile["constants"] == {(1,): 7}
        assert list(compile["signature"]) == ["x", "VALUE"]
        calls.append(len(cache_hits))

    for hook in ("jit_cache_hook", "jit_post_compile_hook"):
        monkeypatch.setattr(triton.knobs.runtime, hook, record_call)
    FILL.compile(SM_90)
    FILL.compile(SM_90)  # Triton also calls them when it reads the disk cache
    assert calls == [0, 1, 1, 2]


def test_compile_does_not_affect_concurrent_compile(monkeypatch):
    environment, observed = dict(os.environ), []

    def compile_in_other_thread(**_):
        monkeypatch.setattr(triton.knobs.compilation, "listener", None)
        with ThreadPoolExecutor(1) as pool:
            kernel = pool.submit(compile_with_triton, SQUARE, SM_90).result()
        observed.append((get_mma_instructions(kernel), os.environ == environment))

    # Triton calls the listener before its compile returns.
    monkeypatch.setattr(triton.knobs.compilation, "listener", compile_in_other_thread)
    assert get_mma_instructions(SQUARE.compile(SM_90)) == {"mma.sync"}
    assert observed == [({"wgmma"}, True)]


@pytest.mark.parametrize(
    ("arch", "default", "expected"),
    [
        (90, "wgmma", "mma.sync"),
        (100, "tcgen05", "tcgen05" if HAS_ASYNC_MMA_FENCES else "mma.sync"),
    ],
)
def test_compile_avoids_unsafe_mma_despite_cached_default(arch, default, expected):
    target = GPUTarget("cuda", arch, 32)
    assert get_mma_instructions(compile_with_triton(SQUARE, target)) == {default}
    assert get_mma_instructions(SQUARE.compile(target)) == {expected}
    assert get_mma_instructions(compile_with_triton(SQUARE, target)) == {default}


def test_compile_matches_code_of_disable_mma_variable(monkeypatch):
    actual = SQUARE.compile(SM_90)
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    assert actual.asm["ptx"] == compile_with_triton(SQUARE, SM_90).asm["ptx"]
