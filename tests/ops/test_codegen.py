"""The kernels compile for each target and fit its resources, which Triton checks only at launch."""

import itertools
import re
import subprocess
import tempfile

import pytest
import sass
import triton
from cases import OP_DB
from compile_matrix import (
    CI_VERSIONS,
    MAX_CI_COMPILES,
    SELECTIONS,
    VERSION,
    collect_ci_variants,
    collect_variants,
)
from triton.backends.compiler import GPUTarget

from dspark.kernels.runtime.target import TARGETS
from dspark.kernels.runtime.triton_compat import HAS_ASYNC_MMA_FENCES

# Known register spills in shipped variants: (Triton versions, prefix of "kernel op label", targets,
# bytes). The first entry that matches applies.
MMA_SYNC = ["sm_80", "sm_86", "sm_89", "sm_120", "sm_121", *["sm_100"] * (not HAS_ASYNC_MMA_FENCES)]
KNOWN_SPILLS = [
    ("3.6 3.7 3.8 3.9", "window_attention_portable paged_window_attention_fp8", MMA_SYNC, 96),
    ("3.6 3.7 3.8 3.9", "window_attention_portable paged_window_attention", MMA_SYNC, 48),
    ("3.6 3.7 3.8 3.9", "window_attention_portable", MMA_SYNC, 32),
    ("3.7 3.8", "sparse_attn_portable", ["sm_120", "sm_121"], 8),
    ("3.9", "window_attention_hopper paged_window_attention_fp8", ["sm_90"], 24),
]
# On FP8 pages with a cold L2, an H100 takes about 4 µs more for a kernel whose code is longer.
MAX_SINGLE_TILE_CODE_BYTES = 65536


def pytest_generate_tests(metafunc):
    if "selection" in metafunc.fixturenames:
        keys = itertools.product(SELECTIONS, TARGETS, OP_DB)
        if metafunc.config.getoption("--ci-matrix"):
            keys = collect_ci_variants(VERSION)
        metafunc.parametrize(("selection", "arch", "op"), list(keys))


def compile_variant(variant, arch, words_aligned=True):
    arch = TARGETS[arch].arch
    target = GPUTarget("hip", arch, 64) if isinstance(arch, str) else GPUTarget("cuda", arch, 32)
    return variant.launch.compile(target, variant.aligned, words_aligned)


def run_binary_tool(tool, kernel, *flags):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        return subprocess.check_output([tool.path, *flags, binary.name], text=True)


def get_spill_bytes(kernel):
    if "amdgcn" in kernel.asm:
        return int(re.search(r"ScratchSize: (\d+)", kernel.asm["amdgcn"])[1])
    usage = run_binary_tool(triton.knobs.nvidia.cuobjdump, kernel, "-res-usage")
    return int(re.search(r"STACK:(\d+)", usage)[1])


def get_max_spill_bytes(selection, arch, name, launch):
    if selection == "tile_configs":
        key_counts = "BLOCK_N", "NUM_BLOCK_KEYS", "BLOCK_N_MAIN", "BLOCK_N_TAIL"
        sizes = launch.arguments
        if "scratch" in sizes:
            sizes = sizes["scratch"]._asdict()
        num_keys = sum(sizes.get(count, 0) for count in key_counts)
        # All of a tile's scores are in registers, which more than 512 keys exceed.
        return 512 if num_keys <= 512 else 10240
    for versions, prefix, archs, spill_bytes in KNOWN_SPILLS:
        if VERSION in versions.split() and name.startswith(prefix) and arch in archs:
            return spill_bytes
    return 0


def iter_violations(selection, arch, name, launch, kernel):
    if kernel.metadata.shared > TARGETS[arch].max_shared_memory:
        yield f"uses {kernel.metadata.shared} bytes of shared memory"
    if selection != "unaligned":
        spill_bytes = get_spill_bytes(kernel)
        if spill_bytes > get_max_spill_bytes(selection, arch, name, launch):
            yield f"spills {spill_bytes} bytes"
    ptx = kernel.asm.get("ptx", "")
    if sass.is_proxy_fence_missing(ptx):
        yield "has no proxy fence between cp.async and an asynchronous MMA"
    if access := sass.find_access_before_pdl_wait(ptx):
        yield f"runs {access} before its PDL wait"
    if ("wgmma" in ptx) != launch.kernel.is_gluon():
        yield "must use wgmma if and only if it is a Gluon kernel"
    if kernel.name.startswith("window_attention") and re.search(
        r"kWidth = (8|16)", kernel.asm["ttgir"]
    ):
        yield "permutes channels between MMAs, and so rounds unlike the other attention kernels"
    if "wgmma" in ptx and selection != "tile_configs":
        listing = run_binary_tool(triton.knobs.nvidia.nvdisasm, kernel, "-c")
        if sass.has_serialized_mmas(listing):
            yield "waits for each wgmma"
        is_single_tile = launch.arguments.get("SINGLE_TILE")
        if is_single_tile and launch.arguments["cache"].KIND == "fp8" and selection == "shipped":
            code_bytes = sass.count_code_bytes(listing)
            if code_bytes > MAX_SINGLE_TILE_CODE_BYTES:
                yield f"has {code_bytes} bytes of code"
        for instruction in sass.find_operand_overwrites(listing):
            yield f"overwrites an operand of a wgmma in flight: {instruction}"


@pytest.mark.compiler
def test_kernels_compile_within_target_limits(pytestconfig, selection, arch, op):
    variants, violations = collect_variants(selection, arch, op), []
    has_tile_configs = selection == "tile_configs" and op in ("window_attention", "sparse_attn")
    assert len(variants) > (5 if has_tile_configs else 0)
    if pytestconfig.getoption("--ci-matrix"):
        variants = collect_ci_variants(VERSION)[selection, arch, op]
    for variant in variants:
        kernel = compile_variant(variant, arch)
        name = f"{kernel.name} {op} {variant.label}"
        messages = iter_violations(selection, arch, name, variant.launch, kernel)
        violations += [f"{name}: {message}" for message in messages]
    assert not violations, "\n".join(violations)


@pytest.mark.compiler
@pytest.mark.parametrize(
    ("op", "target_name", "kernel_name", "instruction"),
    [
        ("paged_window_attention_fp8", "sm_90", "window_attention_hopper", "LDGSTS.E.64"),
        ("paged_window_attention", "sm_120", "window_attention_prepare", "LDG.E.64"),
        ("write_pages", "sm_90", "write_pages_kernel", "STG.E.64"),
    ],
)
def test_kernels_use_8_byte_vectors_on_pool_aligned_to_8_bytes(
    op, target_name, kernel_name, instruction
):
    variants = collect_variants("shipped", target_name, op)
    variant = next(v for v in variants if v.launch.kernel.__name__ == kernel_name)
    kernel = compile_variant(variant, target_name, words_aligned=False)
    name = f"{kernel.name} {op}"
    assert not list(iter_violations("shipped", target_name, name, variant.launch, kernel))
    listing = run_binary_tool(triton.knobs.nvidia.nvdisasm, kernel, "-c")
    assert instruction in listing
    assert not re.search(r"LDG\.E\.U(8|16)", listing)


@pytest.mark.compiler
def test_shipped_selection_includes_every_gluon_kernel():
    kernels = [v.launch.kernel for op in OP_DB for v in collect_variants("shipped", "sm_90", op)]
    names = {kernel.__name__ for kernel in kernels if kernel.is_gluon()}
    assert names == {"window_attention_hopper", "sparse_attn_hopper", "sparse_attn_transposed"}


@pytest.mark.compiler
@pytest.mark.skipif(CI_VERSIONS[-1] != VERSION, reason="the same on every Triton version")
def test_ci_matrix_compiles_every_shipped_variant_within_budget():
    compiled = [
        (arch, variant)
        for version in CI_VERSIONS
        for (_, arch, _), variants in collect_ci_variants(version).items()
        for variant in variants
    ]
    on_hopper = {variant.key for arch, variant in compiled if arch == "sm_90"}
    assert on_hopper >= {v.key for op in OP_DB for v in collect_variants("shipped", "sm_90", op)}
    num_compiles = len(compiled)
    assert num_compiles <= MAX_CI_COMPILES, (
        f"CI_SHARDS: expected at most {MAX_CI_COMPILES} compiles, so that CI takes under 30 "
        f"minutes, got {num_compiles}. Remove variants or targets in tests/compile_matrix.py."
    )


@pytest.mark.parametrize(("num_in_flight", "expected"), [(0, []), (1, ["LDSM.16.M88.4 R8, [R0] "])])
def test_find_operand_overwrites_follows_back_edge(num_in_flight, expected):
    listing = f"""
.L_x_0:
        /*0000*/ LDSM.16.M88.4 R8, [R0] ;
        /*0010*/ HGMMA.64x16x16.F32.BF16 R24, R8, gdesc[UR4], R24, gsb0 ;
        /*0020*/ WARPGROUP.DEPBAR.LE gsb0, {num_in_flight:#x} ;
        /*0030*/ @P0 BRA `(.L_x_0) ;
        /*0040*/ EXIT ;
    """
    assert sass.find_operand_overwrites(listing) == expected
    assert sass.has_serialized_mmas(listing)


@pytest.mark.parametrize("mma", ["wgmma.mma_async.sync", "tcgen05.mma.cta_group::1"])
def test_proxy_fence_check_requires_fence_between_copy_and_mma(mma):
    copy, fence = "cp.async.cg.shared.global", "fence.proxy.async.shared::cta"
    wait, arrive = "mbarrier.try_wait.parity", "mbarrier.arrive.shared"
    valid = [copy, fence, mma], [copy, "mma.sync.aligned"], [mma], [mma, copy, wait, fence, arrive]
    invalid = [copy, mma], [fence, copy, mma], [copy, mma, fence], [mma, copy, wait, arrive]
    assert not any(sass.is_proxy_fence_missing(";\n".join(code)) for code in valid)
    assert all(sass.is_proxy_fence_missing(";\n".join(code)) for code in invalid)
