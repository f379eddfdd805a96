"""The kernel variants that `pytest --compiler` compiles, and the subset of them that CI compiles.

There are three selections:

- `shipped`: every op at V4-Flash, and each variant that the models and the engines call.
- `unaligned`: every op's fallback for unaligned tensors, at V4-Flash.
- `tile_configs`: every tile configuration that a plan can select, and the largest geometries.
"""

import collections
import contextlib
import functools
import itertools
from typing import NamedTuple

import torch
from cases import FLASH, OP_DB, PRO, Geometry, get_compile_key, list_compiled_launches, make_case

from dspark.kernels.runtime.errors import ArgumentError
from dspark.kernels.runtime.launch import Launch
from dspark.kernels.runtime.target import TARGETS
from dspark.kernels.runtime.triton_compat import TRITON_VERSION
from dspark.ops.checks import LIMITS
from dspark.ops.markov import LUT_SIZE, NUM_COUNTERS

VERSION = f"{TRITON_VERSION.major}.{TRITON_VERSION.minor}"
SELECTIONS = "shipped", "unaligned", "tile_configs"

# An attention kernel takes 10 CPU seconds to compile, so `--ci-matrix` distributes each kernel's
# variants over a list of (Triton version, target) pairs. Each pair gets at least one variant of
# every kernel. The share of a `None` is compiled only by the full matrix.
CI_VERSIONS = "3.6", "3.8", "3.9"
CI_SHARDS = [
    ("shipped", [(version, "sm_90") for version in CI_VERSIONS]),
    (
        "shipped",
        [
            ("3.9", "sm_120"), ("3.9", "sm_100"), ("3.8", "sm_89"),
            ("3.8", "gfx942"), ("3.6", "sm_100"), ("3.6", "sm_80"), *[None] * 6,
        ],
    ),
    ("tile_configs", [("3.9", "sm_120"), *[None] * 7]),
]  # fmt: skip
# Failures that showed on only one pair: (version, selection, target, op, label).
CI_REGRESSIONS = [
    ("3.8", "shipped", "sm_90", "verify_lens.device", "V4-Flash"),  # a spill
    ("3.6", "shipped", "sm_80", "markov_draft", "V 129,280"),  # a spill
    ("3.6", "unaligned", "sm_90", "paged_window_attention", "V4-Flash"),  # a compiler error
]
# At 3 CPU seconds each on average, these take at most 9 of CI's 30 minutes on two slow cores.
MAX_CI_COMPILES = 340

FULL_VOCABULARY = FLASH._replace(heads=202)  # a Markov case's vocabulary is 5·H·W, and its rank D/2


class Variant(NamedTuple):
    op: str
    label: str
    launch: Launch
    aligned: bool

    @property
    def key(self):
        return get_compile_key(self.launch, self.aligned)


@functools.cache
def collect_variants(selection, arch, op):
    """Return the distinct variants of `op` in `selection` on the target named `arch`."""
    target, aligned = TARGETS[arch], selection != "unaligned"
    if selection == "tile_configs":
        cases = [*_select_tile_config_cases(op, target), *_iter_largest_cases(op)]
    else:
        cases = _get_shipped_cases(op)[: None if aligned else 1]
    return _deduplicate(
        Variant(op, label, launch, aligned)
        for label, case in cases
        for launch in list_compiled_launches(case.plan(target), aligned)
    )


def _deduplicate(variants):
    by_key = {}
    for variant in variants:
        by_key.setdefault(variant.key, variant)
    return list(by_key.values())


def _collect_shard(selection, arch, index, num_shards):
    by_kernel = collections.defaultdict(list)
    for variant in _deduplicate(v for op in OP_DB for v in collect_variants(selection, arch, op)):
        by_kernel[variant.launch.kernel.fn].append(variant)
    return [v for group in by_kernel.values() for v in group[index % len(group) :: num_shards]]


@functools.cache
def collect_ci_variants(version):
    """Return the variants that CI compiles on Triton `version`, by (selection, target, op)."""
    variants = collections.defaultdict(list)
    for selection, pairs in CI_SHARDS:
        for index, pair in enumerate(pairs):
            if pair and pair[0] == version:
                for variant in _collect_shard(selection, pair[1], index, len(pairs)):
                    variants[selection, pair[1], variant.op].append(variant)
    for regression_version, *key, label in CI_REGRESSIONS:
        if regression_version == version:
            matches = [variant for variant in collect_variants(*key) if variant.label == label]
            assert matches, f"CI_REGRESSIONS: expected a variant of {key} labeled {label}"
            variants[tuple(key)] += matches
    return {key: _deduplicate(group) for key, group in variants.items()}


def get_ci_launcher_ops(version):
    """Return the ops whose launcher CI tests on Triton `version`, with their unaligned variants."""
    return list(OP_DB)[CI_VERSIONS.index(version) :: len(CI_VERSIONS)]


def _make_empty_case(op, geometry, dtype=torch.bfloat16, **options):
    return make_case(op, "cpu", 0, geometry, dtype, **options)


@functools.cache
def _get_shipped_cases(op):
    return list(_iter_shipped_cases(op))


def _iter_shipped_cases(op):
    """Yield (label, case) pairs."""
    flash = _make_empty_case(op, FLASH)
    yield "V4-Flash", flash
    if OP_DB[op].tiled:
        yield "V4-Pro", _make_empty_case(op, PRO)
    if op.startswith("markov"):
        yield from _iter_markov_cases(_make_empty_case(op, FULL_VOCABULARY))
    if "round_norm" in flash.arguments:
        yield "round_norm", flash.replace(round_norm=True)
    if "lengths" in flash.arguments:
        for heads in (8, 16):
            case = _make_empty_case(op, FLASH._replace(heads=heads), page_size=64)
            yield f"vLLM H{heads}", case.replace(kv_norm_weight=None)
    if op == "paged_window_attention":
        for heads in (8, 16):
            case = _make_empty_case(op, FLASH._replace(heads=heads), page_size=256)
            yield f"SGLang H{heads}", case
    if op == "window_attention":
        yield "V4-Flash fp16", _make_empty_case(op, FLASH, torch.float16)
        yield "V4-Flash B6", _make_empty_case(op, FLASH._replace(block=6))
        for heads in (8, 16, 32, 64):
            case = _make_empty_case(op, FLASH._replace(heads=heads))
            yield f"V4.1-Flash H{heads}", case.replace(q_norm=False)
        for rounding in ("v4", "v41"):
            yield f"rounding {rounding}", flash.replace(kv_rounding=rounding)
    if op == "sparse_attn":
        yield "H8", _make_empty_case(op, FLASH._replace(heads=8))
        # Tiles have 16, 32 or 64 heads, and 16, 32, 64 or 128 indices past the first 128.
        for heads, width in itertools.product((16, 32, 64), (133, 160, 192, 256)):
            case = _make_empty_case(op, FLASH._replace(heads=heads), width=width)
            yield f"H{heads} width {width}", case


def _iter_markov_cases(case):
    if "counters" in case.arguments:  # `MarkovHead.draft` always passes them
        case = case.replace(counters=torch.zeros(NUM_COUNTERS, dtype=torch.int64))
    yield "V 129,280", case
    if "temperature" in case.arguments:
        yield "V 129,280 greedy", case.replace(temperature=None)
    if "fp32_sum" in case.arguments:
        yield (
            "V 129,280 fp32_sum",
            case.replace(fp32_sum=True).map(torch.Tensor.float, ["logits_out"]),
        )
    yield "V 129,280 bias_lut", case.replace(bias_lut=case["w2"].new_empty(LUT_SIZE))
    if "scatter_scores" in case.arguments:
        w1 = case["w1"][:1].expand(151936, -1)
        yield (
            "V 129,280 scatter_scores",
            case.replace(
                w1=w1,
                logits_out=case["logits"].new_empty(1, FLASH.block, len(w1)),
                rows=case["anchors"].int(),
                scatter_scores=True,
            ).map(lambda table: table[:1].expand(len(w1), -1), ["top_tokens", "top_biases"]),
        )


def _iter_attention_cases(op):
    """Yield a case for each rounded size that the plan distinguishes, with the most keys last."""
    sizes, dims = [2**n for n in range(4, 11)], (16, 32, LIMITS["D"][1])
    widths = sorted({main + tail for main in sizes[3:] for tail in sizes if tail <= main})
    for dtype in (torch.bfloat16, torch.float32):  # fp16 has the tiles of bf16
        if op == "window_attention":
            for window, block, heads, dim in itertools.product(sizes, (8, 16), (1, 2, 4, 8), dims):
                geometry = Geometry(block, heads, dim, min(dim, 64), window, 1)
                yield f"{geometry} {dtype}", _make_empty_case(op, geometry, dtype)
        elif op == "sparse_attn":
            for width, heads, dim in itertools.product(widths, (16, 32, 64), dims):
                geometry = FLASH._replace(heads=heads, dim=dim)
                case = _make_empty_case(op, geometry, dtype, width=width)
                yield f"H{heads} D{dim} width {width} {dtype}", case


def _select_tile_config_cases(op, target):
    """Return, for each tile configuration, the case with the most keys that selects it."""
    cases = {}
    for label, case in _iter_attention_cases(op):
        with contextlib.suppress(ArgumentError):  # fp32 with many keys exceeds some shared memories
            launch = case.plan(target).launches[-1]
            tile_shape = launch.arguments["BLOCK_M"], launch.arguments["BLOCK_D"]
            cases[(case["q"].dtype, *tile_shape, *launch.options.values())] = label, case
    return cases.values()


def _iter_largest_cases(op):
    if op.startswith("markov"):  # the largest geometry would exceed the vocabulary's limit
        for dtype in (torch.bfloat16, torch.float32):
            case = _make_empty_case(op, FULL_VOCABULARY._replace(dim=1024), dtype)
            yield f"V 129,280 rank 512 {dtype}", case
    else:
        block, heads, dim, window, stages = (LIMITS[name][1] for name in "BHDWS")
        yield "largest", _make_empty_case(op, Geometry(block, heads, dim, 64, window, stages))
