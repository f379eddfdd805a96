"""The launch plan of the worker's attention, which finds each window by its slot handle."""

from torch import Tensor

from dspark.kernels.runtime.launch import Plan, make_aligned_arg, make_tensor_arg
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.window_attention.kv_cache import WorkerCache
from dspark.kernels.window_attention.output import DenseOutput
from dspark.kernels.window_attention.plan import make_unrotated_block, plan_attention


def plan_worker_attention(
    target: TargetInfo,
    q: Tensor,
    block_kv: Tensor,
    stage: int,
    attn_sink: Tensor,
    softmax_scale: float,
    q_norm: bool,
    slot_handles: Tensor,
    counters: Tensor,
    kv_windows: Tensor,
    norm_weight: Tensor,
    freqs: Tensor,
    eps: float,
    kv_rounding: str | None,
    block_size: int,
    out: Tensor,
) -> Plan:
    num_slots, _, window_size, _ = kv_windows.shape
    tensor_args = (
        make_aligned_arg(kv_windows[:, stage]),
        make_tensor_arg(slot_handles),
        make_tensor_arg(counters[:, stage]),
    )
    cache = WorkerCache(*tensor_args, num_slots, window_size)
    block = make_unrotated_block(q, block_kv, freqs, norm_weight[stage], eps, q_norm, kv_rounding)
    output = DenseOutput(make_aligned_arg(out))
    return plan_attention(target, cache, block, attn_sink[stage], softmax_scale, output)
