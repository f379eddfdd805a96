"""Window attention in Gluon for Hopper: 16-bit data, D 512, R 64, W 128, B at most 8.

A program processes a range of output chunks, and keeps the current request's keys in shared memory.
Its three warpgroups synchronize only through mbarriers:

- the producer copies q and the window, chunk by chunk, and dequantizes FP8 rows;
- the KV producer writes a request's mask, and computes the keys of its draft block;
- the consumer computes the scores of each chunk as it arrives, the softmax and the output.

Registers must not spill: a reload queues behind the copies in flight, and costs 15% or more. So the
tile loops set `disable_licm`. Each warpgroup calls `gdc_wait` before its first load.

With SINGLE_TILE, no program has more than one tile, and most code for further tiles is omitted. On
FP8 pages that brings the kernel below 64 KB, past which cold code costs about 4 µs.
"""

import triton.language as tl
from packaging.version import Version
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from dspark.kernels.runtime.launch import TensorArg
from dspark.kernels.runtime.triton_compat import TRITON_VERSION
from dspark.kernels.window_attention.hopper.consumer import run_consumer
from dspark.kernels.window_attention.hopper.kv_producer import run_kv_producer
from dspark.kernels.window_attention.hopper.producer import run_producer
from dspark.kernels.window_attention.hopper.smem import (
    allocate_pipeline_barriers,
    allocate_shared_storage,
)
from dspark.kernels.window_attention.kv_cache import DraftBlock, KVCache
from dspark.kernels.window_attention.output import OutputArgs
from dspark.kernels.window_attention.tile_scheduler import get_work_range

# The consumer gets the remaining registers. With Triton 3.9's ptxas it needs 8 more.
KV_PRODUCER_NUM_REGS = gl.constexpr(120 if Version("3.9") <= TRITON_VERSION else 128)


@gluon.jit
def window_attention_hopper(
    cache: KVCache,
    block: DraftBlock,
    attn_sink: TensorArg,
    output: OutputArgs,
    softmax_scale: tl.tensor,
    units_per_program: tl.tensor,
    num_extra_units: tl.tensor,
    chunks_per_unit: tl.tensor,
    B: gl.constexpr,
    H: gl.constexpr,
    SINGLE_TILE: gl.constexpr,
) -> None:
    work_range = get_work_range(units_per_program, num_extra_units, chunks_per_unit, SINGLE_TILE)
    smem = allocate_shared_storage(block.q.pointer.dtype.element_ty)
    barriers = allocate_pipeline_barriers(cache.KIND == "fp8")
    gl.warp_specialize(
        [
            (
                run_consumer,
                (
                    block,
                    attn_sink,
                    output,
                    softmax_scale,
                    work_range,
                    smem,
                    barriers,
                    B,
                    H,
                    SINGLE_TILE,
                ),
            ),
            # Triton 3.6 fails to compile the producer for a constant tile count.
            (run_producer, (cache, block, work_range, smem, barriers, B, H)),
            (run_kv_producer, (cache, block, work_range, smem, barriers, B, H, SINGLE_TILE)),
        ],
        worker_num_warps=[4, 4],
        worker_num_regs=[136, KV_PRODUCER_NUM_REGS],
    )
