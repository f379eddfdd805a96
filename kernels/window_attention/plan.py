"""The launch plans of window attention: one per KV cache type, with shared kernel selection."""

from typing import Any

import torch
from torch import Tensor

from dspark.kernels.common.norm_rope import make_cos_sin_arg
from dspark.kernels.common.tiling import (
    HOPPER_BLOCK_D,
    HOPPER_HEAD_DIM,
    HOPPER_NUM_CHUNKS,
)
from dspark.kernels.runtime.launch import Launch, Plan, make_aligned_arg, make_tensor_arg
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.window_attention.kv_cache import (
    DraftBlock,
    KVCache,
    PagedCache,
    RingCache,
    RotatedBlock,
    UnrotatedBlock,
    get_rope_dim,
)
from dspark.kernels.window_attention.output import DenseOutput, OutputArgs
from dspark.kernels.window_attention.portable.plan import plan_portable, plan_split
from dspark.kernels.window_attention.tile_scheduler import (
    MAX_BLOCK_SIZE,
    WINDOW_SIZE,
    get_tiles_per_request,
    partition_batch,
)

PAGED_WINDOW_SIZE = 128  # fixed in TensorRT-LLM's paged op, which has no such argument
# Up to so many query rows in a batch, the split kernels are faster than the fused portable kernel,
# or than the Hopper kernel.
MAX_SPLIT_ROWS_PER_SM, MAX_HOPPER_SPLIT_ROWS_PER_SM = 14, 4


def plan_window_attention(
    target: TargetInfo,
    q: Tensor,
    block_kv: Tensor,
    kv_window: Tensor,
    slots: Tensor,
    start_pos: Tensor,
    valid_len: Tensor | None,
    attn_sink: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor,
    softmax_scale: float,
    eps: float,
    q_norm: bool,
    kv_rounding: str | None,
    out: Tensor,
) -> Plan:
    block = make_unrotated_block(q, block_kv, freqs, kv_norm_weight, eps, q_norm, kv_rounding)
    cache = _make_ring_cache(kv_window, slots, start_pos, valid_len)
    output = DenseOutput(make_aligned_arg(out))
    return plan_attention(target, cache, block, attn_sink, softmax_scale, output)


def plan_rotated_ring_attention(
    target: TargetInfo, q: Tensor, block_kv: Tensor, *rest: Any
) -> Plan:
    return _plan_rotated_attention(target, _make_ring_cache(*rest[:4]), q, block_kv, *rest[4:])


def plan_rotated_paged_attention(
    target: TargetInfo, q: Tensor, block_kv: Tensor, pool: Tensor, *rest: Any
) -> Plan:
    block_tables = rest[0]
    sizes = len(pool), block_tables.shape[1], pool.shape[1], PAGED_WINDOW_SIZE
    cache = PagedCache(make_aligned_arg(pool), *map(make_tensor_arg, rest[:4]), *sizes)  # type: ignore[call-arg]
    return _plan_rotated_attention(target, cache, q, block_kv, *rest[4:])


def _plan_rotated_attention(
    target: TargetInfo,
    cache: KVCache,
    q: Tensor,
    block_kv: Tensor,
    attn_sink: Tensor,
    cos_sin: Tensor,
    softmax_scale: float,
    out: Tensor,
) -> Plan:
    block = RotatedBlock(make_aligned_arg(q), make_aligned_arg(block_kv), make_cos_sin_arg(cos_sin))
    output = DenseOutput(make_aligned_arg(out))
    return plan_attention(target, cache, block, attn_sink, softmax_scale, output)


def make_unrotated_block(
    q: Tensor,
    block_kv: Tensor,
    freqs: Tensor,
    kv_norm_weight: Tensor,
    eps: float,
    q_norm: bool,
    rounding: str | None,
) -> UnrotatedBlock:
    tensor_args = (
        make_aligned_arg(q),
        make_aligned_arg(block_kv),
        make_cos_sin_arg(freqs),
        None,
        make_aligned_arg(kv_norm_weight),
    )
    return UnrotatedBlock(*tensor_args, len(freqs), eps, q_norm, rounding)


def _make_ring_cache(
    windows: Tensor, slots: Tensor, start_pos: Tensor, valid_len: Tensor | None
) -> RingCache:
    extent = make_tensor_arg(start_pos), None if valid_len is None else make_tensor_arg(valid_len)
    return RingCache(
        make_aligned_arg(windows), make_tensor_arg(slots), *extent, len(windows), windows.shape[1]
    )


def plan_attention(
    target: TargetInfo,
    cache: KVCache,
    block: DraftBlock,
    attn_sink: Tensor,
    softmax_scale: float,
    output: OutputArgs,
) -> Plan:
    """Plan the fastest kernels that support the call. All round alike, so the batch may choose."""
    num_requests, block_size, num_heads, _ = block.q.pointer.shape
    common_arguments = dict(
        cache=cache,
        block=block,
        attn_sink=attn_sink,
        output=output,
        softmax_scale=softmax_scale,
        B=block_size,
        H=num_heads,
    )
    # Each plan that supports the call, and whether the batch is small enough for it.
    plans = [(portable := plan_portable(target, common_arguments), True)]
    is_fp8_cache, max_split_rows = cache.KIND == "fp8", MAX_SPLIT_ROWS_PER_SM * target.num_sms
    if not get_hopper_unsupported_reasons(target, common_arguments):
        plans = [(_plan_hopper(target, common_arguments, portable, single_tile=False), True)]
        max_split_rows = MAX_HOPPER_SPLIT_ROWS_PER_SM * target.num_sms
        num_tiles = num_requests * get_tiles_per_request(block_size, num_heads)
        plan = _plan_hopper(target, common_arguments, portable, single_tile=True)
        plans.append((plan, num_tiles <= target.num_sms))
    if is_fp8_cache and WINDOW_SIZE.value >= cache.W and block.q.pointer.itemsize == 2:
        num_rows = num_requests * block_size * num_heads
        plans.append((plan_split(target, common_arguments), num_rows <= max_split_rows))
    best = [plan for plan, is_eligible in plans if is_eligible][-1]
    return best._replace(alternatives=[plan for plan, _ in plans if plan is not best])


def get_hopper_unsupported_reasons(target: TargetInfo, arguments: dict[str, Any]) -> list[str]:
    """Return the reasons, other than alignment, why the Hopper kernel does not support a call.

    `arguments` are the launch arguments of either fused kernel.
    """
    cache, block = arguments["cache"], arguments["block"]
    _, block_size, _, head_dim = block.q.pointer.shape
    dtype, rope_dim = block.q.pointer.dtype, get_rope_dim(block)
    requirements = {
        "sm_90": target.arch == 90,
        "16-bit data": dtype.itemsize == 2,
        "bf16 data with FP8 pages": dtype == torch.bfloat16 or cache.KIND != "fp8",
        f"B up to {MAX_BLOCK_SIZE.value}, not {block_size}": block_size <= MAX_BLOCK_SIZE.value,
        f"D {HOPPER_HEAD_DIM}, not {head_dim}": head_dim == HOPPER_HEAD_DIM,
        f"R {HOPPER_BLOCK_D}, not {rope_dim}": rope_dim == HOPPER_BLOCK_D,
        f"W {WINDOW_SIZE.value}, not {cache.W}": WINDOW_SIZE.value == cache.W,
    }
    return [
        f"the Hopper kernel needs {name}" for name, is_met in requirements.items() if not is_met
    ]


def _plan_hopper(
    target: TargetInfo, common_arguments: dict[str, Any], portable: Plan, single_tile: bool
) -> Plan:
    # Imported here, so that `import dspark` does not import Gluon.
    from dspark.kernels.window_attention.hopper.kernel import window_attention_hopper

    num_requests, block_size, num_heads, _ = common_arguments["block"].q.pointer.shape
    num_programs, chunks_per_unit = partition_batch(target, num_requests, block_size, num_heads)
    num_chunks = num_requests * get_tiles_per_request(block_size, num_heads) * HOPPER_NUM_CHUNKS
    units_per_program, num_extra_units = divmod(num_chunks // chunks_per_unit, num_programs or 1)
    arguments = common_arguments | dict(
        units_per_program=units_per_program,
        num_extra_units=num_extra_units,
        chunks_per_unit=chunks_per_unit,
        SINGLE_TILE=single_tile,
    )
    options = dict(num_warps=4, launch_pdl=True)
    launch = Launch(window_attention_hopper, num_programs, arguments, options)
    return Plan([launch], unaligned=portable)
