"""Sparse attention in plain Triton. A program processes a tile of one query's heads.

Like the portable window kernel, it loops over the head dimension twice, in chunks: for the scores
and for the output. The indices are split into two tiles, so 133 indices cost 144 keys, not 256.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from dspark.kernels.common.addressing import (
    RowPointers,
    get_pointer,
    get_row_pointers,
    is_in_range,
    load_tile,
    store_tile,
)
from dspark.kernels.common.softmax import compute_sink_softmax, mask_scores
from dspark.kernels.runtime.interpreter import as_loop_bound, dot, round_to
from dspark.kernels.runtime.launch import TensorArg


class SparseAttnArgs(NamedTuple):
    """The inputs of the kernels. A work tile is one split of the output channels of one tile."""

    q: TensorArg
    kv: TensorArg
    topk_idxs: TensorArg
    num_queries: tl.tensor
    num_keys: tl.tensor
    num_indices: tl.tensor
    H: tl.constexpr
    num_splits: tl.tensor = 1
    num_work_tiles: tl.tensor = 0


class WorkTile(NamedTuple):
    request: tl.tensor
    query: tl.tensor
    first_head: tl.tensor
    split: tl.tensor


@triton.jit
def get_work_tile(args: SparseAttnArgs, work_id: tl.tensor, BLOCK_M: tl.constexpr) -> WorkTile:
    NUM_TILES: tl.constexpr = (args.H + BLOCK_M - 1) // BLOCK_M
    num_queries, num_splits = args.num_queries.to(tl.int32), args.num_splits.to(tl.int32)
    split, tile_id = work_id % num_splits, work_id // num_splits
    return WorkTile(
        tile_id // NUM_TILES // num_queries,
        tile_id // NUM_TILES % num_queries,
        tile_id % NUM_TILES * BLOCK_M,
        split,
    )


@triton.jit
def load_indices(args: SparseAttnArgs, tile: WorkTile, offs_n: tl.tensor) -> tl.tensor:
    pointers = get_pointer(args.topk_idxs, (tile.request, tile.query, offs_n))
    return tl.load(pointers, offs_n < args.num_indices, other=-1)


@triton.jit
def get_key_rows(args: SparseAttnArgs, tile: WorkTile, index: tl.tensor) -> RowPointers:
    return get_row_pointers(args.kv, (tile.request, index), is_in_range(index, args.num_keys))


@triton.jit
def sparse_attn_portable(
    args: SparseAttnArgs,
    attn_sink: TensorArg,
    out: TensorArg,
    softmax_scale: tl.tensor,
    D: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N_MAIN: tl.constexpr,
    BLOCK_N_TAIL: tl.constexpr,
) -> None:
    dtype: tl.constexpr = out.pointer.dtype.element_ty
    H: tl.constexpr = args.H
    tile, num_splits = get_work_tile(args, tl.program_id(0), BLOCK_M), args.num_splits.to(tl.int32)
    request, query, first_head, split = tile
    head, offs_d = first_head + tl.arange(0, BLOCK_M), tl.arange(0, BLOCK_D)
    main_index = load_indices(args, tile, tl.arange(0, BLOCK_N_MAIN))
    tail_index = load_indices(args, tile, BLOCK_N_MAIN + tl.arange(0, BLOCK_N_TAIL))
    main_rows = get_key_rows(args, tile, main_index)
    tail_rows = get_key_rows(args, tile, tail_index)
    q_rows = get_row_pointers(args.q, (request, query, head), head < H)

    main_scores = tl.zeros((BLOCK_M, BLOCK_N_MAIN), tl.float32)
    tail_scores = tl.zeros((BLOCK_M, BLOCK_N_TAIL), tl.float32)
    for start_d in range(0, D, BLOCK_D):
        q = load_tile(q_rows, start_d + offs_d, D)
        main_scores = dot(q, tl.trans(load_tile(main_rows, start_d + offs_d, D)), main_scores)
        tail_scores = dot(q, tl.trans(load_tile(tail_rows, start_d + offs_d, D)), tail_scores)

    main_probs, tail_probs, inv_row_sum = compute_sink_softmax(
        mask_scores(main_scores, main_rows.mask),
        mask_scores(tail_scores, tail_rows.mask),
        tl.zeros((BLOCK_M,), tl.float32) + softmax_scale,
        tl.load(get_pointer(attn_sink, (head,)), head < H, other=0.0),
    )
    out_of_bounds = tl.maximum(tl.max(main_index), tl.max(tail_index)) >= args.num_keys
    inv_row_sum = tl.where(out_of_bounds, float("nan"), inv_row_sum)[:, None]
    main_probs, tail_probs = round_to(main_probs, dtype), round_to(tail_probs, dtype)

    out_rows = get_row_pointers(out, (request, query, head), head < H)
    for chunk in range(
        as_loop_bound(split), (D + BLOCK_D - 1) // BLOCK_D, as_loop_bound(num_splits)
    ):
        offs_dv = chunk * BLOCK_D + offs_d
        acc = dot(main_probs, load_tile(main_rows, offs_dv, D))
        acc = dot(tail_probs, load_tile(tail_rows, offs_dv, D), acc)
        store_tile(out_rows, offs_dv, D, acc * inv_row_sum)
