"""The launch plan of sparse attention: kernel selection and tile sizes."""

import torch
import triton

from dspark.kernels.common.tiling import (
    HOPPER_BLOCK_D,
    HOPPER_BLOCK_M,
    HOPPER_HEAD_DIM,
    HOPPER_NUM_CHUNKS,
    ProblemShape,
    choose_num_splits,
    choose_tile_config,
    get_mma_dim,
)
from dspark.kernels.runtime.launch import Launch, Plan, make_aligned_arg, make_tensor_arg
from dspark.kernels.runtime.target import TargetInfo
from dspark.kernels.sparse_attn.portable import SparseAttnArgs, sparse_attn_portable


def plan_sparse_attn(
    target: TargetInfo,
    q: torch.Tensor,
    kv: torch.Tensor,
    attn_sink: torch.Tensor,
    topk_idxs: torch.Tensor,
    softmax_scale: float,
    out: torch.Tensor,
) -> Plan:
    num_requests, num_queries, num_heads, head_dim = q.shape
    num_indices = topk_idxs.shape[2]
    # One specialization covers up to 144 indices, so a growing window triggers no recompilation.
    block_n_main = max(128, triton.next_power_of_2(num_indices) // 2)
    block_n_tail = get_mma_dim(num_indices - block_n_main)
    args = SparseAttnArgs(
        make_aligned_arg(q),
        make_aligned_arg(kv),
        make_tensor_arg(topk_idxs),
        num_queries,
        kv.shape[1],
        num_indices,
        num_heads,
    )
    common_arguments = dict(
        attn_sink=attn_sink, out=make_aligned_arg(out), softmax_scale=softmax_scale
    )
    key_tiles = dict(BLOCK_N_MAIN=block_n_main, BLOCK_N_TAIL=block_n_tail)

    def split_tiles(num_tiles: int, max_splits: int) -> SparseAttnArgs:
        num_splits = choose_num_splits(target, num_tiles, max_splits)
        return args._replace(num_splits=num_splits, num_work_tiles=num_tiles * num_splits)

    num_groups, num_keys = num_requests * num_queries, block_n_main + block_n_tail
    problem = ProblemShape(num_groups, num_heads, num_keys, head_dim, q.element_size())
    block_m, block_d, num_tiles, options = choose_tile_config(target, problem)
    args = split_tiles(num_tiles, triton.cdiv(head_dim, block_d))
    arguments = dict(common_arguments, args=args, D=head_dim, BLOCK_M=block_m, BLOCK_D=block_d)
    portable = Plan(
        [Launch(sparse_attn_portable, args.num_work_tiles, arguments | key_tiles, options)]
    )
    if not (target.arch == 90 and q.element_size() == 2 and head_dim == HOPPER_HEAD_DIM):
        return portable

    # Imported here, so that `import dspark` does not import Gluon.
    from dspark.kernels.sparse_attn.hopper import sparse_attn_hopper
    from dspark.kernels.sparse_attn.transposed import sparse_attn_transposed

    if num_heads <= 8 or num_indices > (144 if num_heads <= 16 else 256):
        kernel, heads_per_tile, max_splits = sparse_attn_transposed, 8 if num_heads <= 8 else 16, 1
        constants = dict(BLOCK_H=heads_per_tile)
    else:
        kernel, heads_per_tile = sparse_attn_hopper, HOPPER_BLOCK_M
        max_splits = HOPPER_NUM_CHUNKS // 2
        chunk_bytes = (HOPPER_BLOCK_M + num_keys) * HOPPER_BLOCK_D * 2
        # 10240 bytes are reserved for the output's layout conversion and for the mask.
        max_stages = (target.max_shared_memory - 10240) // chunk_bytes
        constants = dict(key_tiles, NUM_STAGES=min(HOPPER_NUM_CHUNKS, max_stages))
    args = split_tiles(num_groups * triton.cdiv(num_heads, heads_per_tile), max_splits)
    num_waves = triton.cdiv(args.num_work_tiles, target.num_sms)
    num_programs = triton.cdiv(args.num_work_tiles, num_waves or 1)  # the minimum for num_waves
    arguments = dict(common_arguments, args=args, **constants)
    return Plan(
        [Launch(kernel, num_programs, arguments, dict(launch_pdl=True))], unaligned=portable
    )
