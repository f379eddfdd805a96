"""The launch plans of the portable kernels: prepare the rows, then attend in one launch or two."""

from dataclasses import replace
from typing import Any

import torch
import triton

from dspark.kernels.common.tiling import (
    ProblemShape,
    choose_num_splits,
    choose_tile_config,
    get_mma_dim,
)
from dspark.kernels.runtime.interpreter import INTERPRETED
from dspark.kernels.runtime.launch import Launch, Plan, make_aligned_arg
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.window_attention.kv_cache import get_rope_dim, get_rope_headroom
from dspark.kernels.window_attention.output import OUTPUT_GROUP_SIZE
from dspark.kernels.window_attention.portable.attend import window_attention_portable
from dspark.kernels.window_attention.portable.prepare import window_attention_prepare
from dspark.kernels.window_attention.portable.scratch import Scratch, get_q_scratch_start
from dspark.kernels.window_attention.portable.split import (
    window_attention_output,
    window_attention_scores,
)

# The tokens, queries and window columns of a program that prepares rows. The interpreter runs
# programs sequentially, so it gets fewer.
PREPARE_TILES = (8, 16, 32) if INTERPRETED else (4, 16, 4)
SCORE_TILE = 32, 32  # rows and keys
OUTPUT_TILE = 16, OUTPUT_GROUP_SIZE.value  # rows and channels
SCORE_PIPELINE = dict(BLOCK_D=64, NUM_STAGES=9)  # all loads are in flight at once
SCORE_OPTIONS, OUTPUT_OPTIONS = dict(num_warps=4), dict(num_warps=8)


def plan_portable(target: TargetInfo, arguments: dict[str, Any]) -> Plan:
    """Plan the fused kernel. `arguments` are those that the Hopper kernel shares."""
    prepare, tensors = _plan_prepare(target, arguments)
    fused = _plan_fused(target, arguments, prepare.arguments["scratch"])
    return _chain_launches(target, [prepare, fused], tensors)


def plan_split(target: TargetInfo, arguments: dict[str, Any]) -> Plan:
    prepare, tensors = _plan_prepare(target, arguments)
    scratch, q, output = prepare.arguments["scratch"], arguments["block"].q, arguments["output"]
    num_requests, num_keys, _ = scratch.keys.pointer.shape
    num_rows = scratch.B * scratch.H
    scores = scratch.window_bias.pointer.new_empty(num_requests, num_rows, num_keys)
    shared = dict(scratch=scratch, scores=make_aligned_arg(scores))

    def count_tiles(tile: tuple[int, int], num_columns: int) -> int:
        return num_requests * triton.cdiv(num_rows, tile[0]) * triton.cdiv(num_columns, tile[1])

    launches = [
        Launch(
            window_attention_scores,
            count_tiles(SCORE_TILE, num_keys),
            dict(shared | SCORE_PIPELINE, q=q, BLOCK_M=SCORE_TILE[0], BLOCK_KEYS=SCORE_TILE[1]),
            SCORE_OPTIONS,
        ),
        Launch(
            window_attention_output,
            count_tiles(OUTPUT_TILE, scratch.D),
            dict(shared, output=output, BLOCK_M=OUTPUT_TILE[0], BLOCK_DV=OUTPUT_TILE[1]),
            OUTPUT_OPTIONS | target.get_maxnreg_option(128),  # or ptxas serializes the loads
        ),
    ]
    return _chain_launches(target, [prepare, *launches], [*tensors, scores])


def _chain_launches(
    target: TargetInfo, launches: list[Launch], scratch: list[torch.Tensor]
) -> Plan:
    """Let each of `launches` start beside the previous one, if `target` can."""
    return Plan(
        [replace(x.enable_pdl(target), max_carveout=target.has_pdl) for x in launches], scratch
    )


def _plan_prepare(
    target: TargetInfo, arguments: dict[str, Any]
) -> tuple[Launch, list[torch.Tensor]]:
    """Return the launch, and the tensors of its `Scratch`."""
    cache, block = arguments["cache"], arguments["block"]
    q, rope_dim = block.q.pointer, get_rope_dim(block)
    num_requests, block_size, num_heads, head_dim = q.shape
    block_n, num_block_keys = get_mma_dim(cache.W), get_mma_dim(2 * block_size)
    num_rows, num_columns = block_size * num_heads, block_n * (cache.KIND == "fp8")
    num_keys = num_block_keys + num_columns
    tensors = [
        torch.empty(num_requests, *shape, dtype=dtype, device="meta")
        for dtype, *shape in (
            (q.dtype, num_keys, head_dim),
            (torch.float32, block_n),
            (q.dtype, num_rows, head_dim - get_q_scratch_start(head_dim, rope_dim)),
            (torch.float32, triton.cdiv(3 * num_rows, 4) * 4),
            (torch.float32, num_block_keys // 2, max(rope_dim, 4)),
        )
    ]
    headroom = get_rope_headroom(q.dtype == torch.float16, block.APPLY_ROPE and rope_dim > 0)
    constants = block_size, num_heads, head_dim, rope_dim, block_n, num_block_keys, headroom
    tiles = *PREPARE_TILES[:2], min(PREPARE_TILES[2], block_n)
    num_programs = sum(map(triton.cdiv, (num_block_keys // 2, num_rows, num_columns), tiles))
    launch_arguments = {
        **{name: arguments[name] for name in ("cache", "block", "attn_sink", "softmax_scale")},
        **dict(zip(("BLOCK_TOKENS", "BLOCK_QUERIES", "BLOCK_COLUMNS"), tiles, strict=True)),
        "scratch": Scratch(*map(make_aligned_arg, tensors), *constants),  # type: ignore[call-arg]
        "PROGRAMS_PER_REQUEST": num_programs,
    }
    launch = Launch(window_attention_prepare, num_requests * num_programs, launch_arguments)
    return launch, tensors


def _plan_fused(target: TargetInfo, arguments: dict[str, Any], scratch: Scratch) -> Launch:
    q, is_fp8_output = arguments["block"].q.pointer, arguments["output"].IS_FP8
    num_requests, block_size, num_heads, head_dim = q.shape
    num_rows, num_keys = block_size * num_heads, scratch.BLOCK_N + scratch.NUM_BLOCK_KEYS
    problem = ProblemShape(num_requests, num_rows, num_keys, head_dim, q.element_size())
    block_m, block_d, num_tiles, options = choose_tile_config(target, problem)

    score_stages, block_dv = options["num_stages"], block_d
    if q.element_size() == 2 and num_keys <= 192 and block_d < min(head_dim, 64):
        # The scores are dead during the output loop, which frees registers for a larger BLOCK_DV.
        score_stages, block_dv = score_stages + 1, block_d if is_fp8_output else 2 * block_d
    store_width = OUTPUT_GROUP_SIZE.value if is_fp8_output else block_dv
    if is_fp8_output:
        # All pipeline stages but one buffer store_width channels of every key.
        buffer_bytes = num_keys * store_width * q.element_size()
        num_buffers = target.max_shared_memory * 4 // 5 // buffer_bytes
        options["num_stages"] = min(options["num_stages"], num_buffers + 1)
    num_splits = choose_num_splits(target, num_tiles, triton.cdiv(head_dim, store_width))
    launch_arguments = {name: arguments[name] for name in ("cache", "block", "output")} | dict(
        scratch=scratch,
        num_splits=num_splits,
        BLOCK_M=block_m,
        BLOCK_D=block_d,
        BLOCK_DV=block_dv,
        SCORE_STAGES=score_stages,
    )
    return Launch(window_attention_portable, num_tiles * num_splits, launch_arguments, options)
