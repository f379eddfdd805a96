"""The KV producer warpgroup: it writes a request's mask and the keys of its draft block."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.language.extra.cuda import gdc_wait

from dspark.kernels.common.addressing import get_row_pointers, get_tile_pointers, load_tile
from dspark.kernels.common.fp8 import round_key
from dspark.kernels.common.hopper import BLOCK_D, D, exit_warpgroup
from dspark.kernels.common.norm_rope import apply_rope
from dspark.kernels.common.softmax import compute_score_bias
from dspark.kernels.window_attention.hopper.smem import (
    LINEAR_LAYOUT,
    NUM_PAIRS,
    ROPE_CHUNK,
    STATUS_INVALID,
    STATUS_PADDING,
    Barriers,
    SharedStorage,
    W,
)
from dspark.kernels.window_attention.kv_cache import (
    DraftBlock,
    KVCache,
    compute_block_inverse_rms,
    get_block_positions,
    get_window_rows,
    load_block_cos_sin,
    load_norm_weight,
    load_request_info,
    normalize_keys,
    split_key_pairs,
    sum_block_squares,
)
from dspark.kernels.window_attention.tile_scheduler import (
    MAX_BLOCK_SIZE,
    WorkRange,
    get_work_tile,
    specialize_work_range,
)


@gluon.jit
def run_kv_producer(
    cache: KVCache,
    block: DraftBlock,
    work_range: WorkRange,
    smem: SharedStorage,
    barriers: Barriers,
    B: gl.constexpr,
    H: gl.constexpr,
    SINGLE_TILE: gl.constexpr,
) -> None:
    work_range = specialize_work_range(work_range, SINGLE_TILE)
    dtype: gl.constexpr = smem.q.dtype
    HEAD_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0])
    ROPE_LAYOUT: gl.constexpr = gl.BlockedLayout([1, 4], [2, 16], [4, 1], [1, 0])
    token = gl.arange(0, MAX_BLOCK_SIZE, gl.SliceLayout(1, HEAD_LAYOUT))
    offs_d = gl.arange(0, D, gl.SliceLayout(0, HEAD_LAYOUT))
    rope_token = gl.arange(0, MAX_BLOCK_SIZE, gl.SliceLayout(1, ROPE_LAYOUT))
    offs_rope = gl.arange(0, BLOCK_D, gl.SliceLayout(0, ROPE_LAYOUT))
    first_request = get_work_tile(work_range, 0, B, H).request
    last_request = get_work_tile(work_range, work_range.num_tiles - 1, B, H).request
    for step in range(gl.abs(last_request - first_request) + 1):
        request = first_request + step * work_range.direction
        gdc_wait()
        # Volatile, or ptxas delays these loads until they queue behind the producer's copies.
        norm_weight = load_norm_weight(block, offs_d, D, VOLATILE=True)
        pointers, mask = get_tile_pointers(
            get_row_pointers(block.block_kv, (request, token), token < B), offs_d, D
        )
        keys = gl.load(pointers, mask, other=0.0, volatile=True)
        request_info = load_request_info(cache, block, request, B)
        inactive_status = gl.where(request_info.is_invalid, STATUS_INVALID, STATUS_PADDING)
        status = gl.where(
            request_info.is_active, request_info.first_position.to(gl.int32), inactive_status
        )
        window, out_of_bounds = get_window_rows(
            cache, request, request_info, gl.arange(0, W, LINEAR_LAYOUT)
        )
        rope_position = get_block_positions(
            block, request, request_info.first_position, rope_token, B
        )
        mbarrier.wait(barriers.pair_empty.index(0), (step - 1) & 1, step > 0)
        smem.status.store(gl.full((1,), status, gl.int32, LINEAR_LAYOUT))
        smem.bias.store(compute_score_bias(window.mask, out_of_bounds))
        mbarrier.arrive(barriers.mask_full)

        # A redundant wait: its branch keeps ptxas from moving the arithmetic below before the mask.
        mbarrier.wait(barriers.pair_empty.index(0), (step - 1) & 1, step > 0)
        squares = gl.convert_layout(sum_block_squares(keys), token.type.layout, assert_trivial=True)
        inverse_rms = compute_block_inverse_rms(block, squares, token < B, D)
        keys = normalize_keys(block, keys, inverse_rms, norm_weight)
        keys = round_key(keys, offs_d >= 0, dtype, block.ROUNDING)
        key_pairs = split_key_pairs(keys, dtype)
        mbarrier.wait(barriers.pair_empty.index(NUM_PAIRS - 1), (step - 1) & 1, step > 0)
        smem.block_unchunked.store(key_pairs)
        fence_async_shared()
        mbarrier.arrive(barriers.block_full)

        if block.APPLY_ROPE:
            # The RoPE channels are stored separately: the fence above waits for every load in
            # flight, and cos_sin needs a second round trip to memory.
            rows = get_row_pointers(block.block_kv, (request, rope_token), rope_token < B)
            rope_keys = load_tile(rows, ROPE_CHUNK * BLOCK_D + offs_rope, D)
            rope_weight = load_norm_weight(block, ROPE_CHUNK * BLOCK_D + offs_rope, D)
            row_mask = request_info.is_active & (rope_token < B)
            cos_sin = load_block_cos_sin(
                block, request, rope_position, row_mask, offs_rope, BLOCK_D
            )
            inverse_rms = gl.convert_layout(
                inverse_rms, rope_token.type.layout, assert_trivial=True
            )
            rope_keys = apply_rope(
                normalize_keys(block, rope_keys, inverse_rms, rope_weight), cos_sin
            )
            rope_keys = round_key(rope_keys, offs_rope < 0, dtype, block.ROUNDING)
            smem.block.index(ROPE_CHUNK).store(split_key_pairs(rope_keys, dtype))
            fence_async_shared()
        mbarrier.arrive(barriers.block_rope_full)
    exit_warpgroup()
