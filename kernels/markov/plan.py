"""The launch plans of the Markov head."""

from typing import Any

import torch
import triton
from torch import Tensor

from dspark.kernels.common.tiling import MIN_MMA_DIM, get_mma_dim
from dspark.kernels.markov.bucket_topk import (
    BUCKETS_PER_PROGRAM,
    allocate_bucket_topk,
    markov_shortlist_kernel,
)
from dspark.kernels.markov.candidate_scan import QUEUE_CAPACITY
from dspark.kernels.markov.common import DraftInputs, MarkovWeights, TopBiasTable
from dspark.kernels.markov.counters import DraftCounters
from dspark.kernels.markov.dense import FallbackQueue, markov_dense_kernel
from dspark.kernels.markov.scores import ScoreTensors, markov_scores_kernel
from dspark.kernels.markov.table_check import markov_table_check_kernel
from dspark.kernels.markov.walk import markov_walk_kernel
from dspark.kernels.runtime.launch import (
    Launch,
    Plan,
    TensorArg,
    make_aligned_arg,
    make_tensor_arg,
)
from dspark.kernels.runtime.target import TargetInfo

# The slow path's budget for each step. One request may use its whole budget while another needs the
# dense fallback, and the two together must stay near the time of that fallback alone.
MAX_CANDIDATES = 1200
MAX_SPLITS = 512  # of the vocabulary among programs of the scores kernel; above any SM count


def plan_markov_draft(
    target: TargetInfo,
    logits: Tensor,
    anchors: Tensor,
    w1: Tensor,
    w2: Tensor,
    top_tokens: Tensor,
    top_biases: Tensor,
    draft_to_target: Tensor | None,
    temperature: Tensor | None,
    seeds: Tensor | None,
    positions: Tensor | None,
    fp32_sum: bool,
    totals: Tensor | None,
    bias_lut: Tensor | None,
    tokens: Tensor,
    work: Tensor,
) -> Plan:
    num_requests, block_size, _ = logits.shape
    topk, best_keys = allocate_bucket_topk(logits), tokens.new_empty(tokens.shape)
    shapes = (4,), (num_requests,), (num_requests, QUEUE_CAPACITY.value)
    counters, requests, queue = (tokens.new_empty(shape, dtype=torch.int32) for shape in shapes)
    is_sampled, is_nvidia = temperature is not None, isinstance(target.arch, int)
    temperature_arg, seeds_arg, positions_arg = (
        _make_optional_arg(tensor if is_sampled else None)
        for tensor in (temperature, seeds, positions)
    )
    shared: dict[str, Any] = dict(
        weights=_make_weights(w1, w2, draft_to_target, bias_lut, fp32_sum),
        inputs=DraftInputs(
            make_aligned_arg(logits), make_tensor_arg(anchors),
            temperature_arg, seeds_arg, positions_arg, block_size, is_nvidia,
        ),
        fallback=FallbackQueue(*map(make_tensor_arg, (counters, requests, best_keys))),
    )  # fmt: skip
    # To save registers, ptxas would spread the walk's loads over several round trips to memory.
    maxnreg = target.get_maxnreg_option(255)
    # With sampling, BLOCK_CANDIDATES=128 spills registers on NVIDIA targets other than sm_90.
    has_register_pressure = is_nvidia and target.arch != 90 and is_sampled
    walk_arguments = dict(
        table=_make_table(top_tokens, top_biases),
        topk=topk,
        queue=queue,
        tokens=tokens,
        work=work,
        budget=MAX_CANDIDATES * block_size,
        BLOCK_CANDIDATES=min(64 if has_register_pressure else 128, 2**16 // _get_row_bytes(w2)),
        NUM_ROUNDS=3 if is_sampled else 2,  # noise leaves more candidates, but seldom many
    )
    dense_arguments: dict[str, Any] = dict(tokens=tokens, draft_counters=None)
    if totals is not None:
        tensors = make_tensor_arg(totals), make_tensor_arg(work.flatten())
        dense_arguments["draft_counters"] = DraftCounters(*tensors, num_requests)
    launches = [
        Launch(
            markov_shortlist_kernel,
            num_requests * block_size * topk.NUM_BUCKETS // BUCKETS_PER_PROGRAM.value,
            shared | dict(topk=topk),
            dict(num_warps=1, **(maxnreg if has_register_pressure else {})),
        ),
        Launch(
            markov_walk_kernel, num_requests, shared | walk_arguments, dict(num_warps=8, **maxnreg)
        ),
        Launch(
            markov_dense_kernel,
            3 * target.num_sms * (num_requests > 0),
            shared | dense_arguments | _choose_tiles(target, logits, w2, 32, 32),
            dict(num_warps=4, **target.get_maxnreg_option(168)),  # the most for 3 programs per SM
        ),
    ]
    scratch = [topk.candidates.pointer, counters, requests, queue, best_keys]
    return Plan([launch.enable_pdl(target) for launch in launches], scratch)


def plan_markov_scores(
    target: TargetInfo,
    logits: Tensor,
    anchors: Tensor,
    tokens: Tensor,
    w1: Tensor,
    w2: Tensor,
    logits_out: Tensor,
    fp32_sum: bool,
    rows: Tensor | None,
    bias_lut: Tensor | None,
    top_tokens: Tensor | None = None,
    top_biases: Tensor | None = None,
    draft_to_target: Tensor | None = None,
    scatter_scores: bool = False,
) -> Plan:
    num_requests, block_size, vocab_size = logits.shape
    # With the pointers into `bias_lut`, BLOCK_V=128 spills registers on sm_90.
    tiles = _choose_tiles(target, logits, w2, 64, 128 if bias_lut is None else 64)
    num_positions = num_requests * block_size
    num_tiles = triton.cdiv(num_positions, tiles["BLOCK_M"])
    # One wave of programs, or else enough waves that the last one hardly matters.
    num_waves = 1 if 8 * num_tiles <= target.num_sms else 16
    num_splits = max(1, num_waves * target.num_sms // max(num_tiles, 1))
    num_splits = min(num_splits, triton.cdiv(vocab_size, tiles["BLOCK_V"]), MAX_SPLITS)
    weights = _make_weights(w1, w2, draft_to_target, bias_lut, fp32_sum)
    tensors = ScoreTensors(
        make_aligned_arg(logits), make_tensor_arg(anchors), make_tensor_arg(tokens),
        make_aligned_arg(logits_out), _make_optional_arg(rows), len(logits_out), num_positions,
        block_size,
    )  # fmt: skip
    table, checks, scratch = None, [], []
    scatter: dict[str, Any] = dict(scatter_tensors=None, NUM_TARGETS=None)
    if scatter_scores:  # the scores go to scratch memory first, in the columns of `logits`
        scatter = dict(scatter_tensors=tensors, NUM_TARGETS=len(w1))
        scratch = [logits_out.new_empty(logits.shape)]
        tensors = tensors._replace(logits_out=make_aligned_arg(scratch[0]), rows=None)
    shared: dict[str, Any] = dict(weights=weights, tensors=tensors, partial_sums=None)
    if top_tokens is not None and top_biases is not None:
        scratch.append(logits.new_empty(num_positions, num_splits, dtype=torch.int32))
        table, shared["partial_sums"] = _make_table(top_tokens, top_biases), scratch[-1]
        arguments = shared | scatter | dict(num_splits=num_splits, MAX_SPLITS=MAX_SPLITS)
        options = dict(num_warps=8 if scatter_scores else 1)
        checks = [Launch(markov_table_check_kernel, num_positions, arguments, options)]
    arguments = shared | tiles | dict(table=table, USE_PTX=isinstance(target.arch, int))
    # Shared memory allows one program per SM, yet ptxas would spill to stay within 128 registers.
    options = dict(num_warps=8, **target.get_maxnreg_option(255))
    scores = Launch(markov_scores_kernel, num_tiles * num_splits, arguments, options)
    return Plan([launch.enable_pdl(target) for launch in (scores, *checks)], scratch)


def _make_weights(
    w1: Tensor, w2: Tensor, draft_to_target: Tensor | None, bias_lut: Tensor | None, fp32_sum: bool
) -> MarkovWeights:
    vocab_size, rank = w2.shape
    return MarkovWeights(
        make_aligned_arg(w1), make_aligned_arg(w2), _make_optional_arg(draft_to_target),
        _make_optional_arg(bias_lut), len(w1), vocab_size, rank, fp32_sum,
    )  # fmt: skip


def _make_table(top_tokens: Tensor, top_biases: Tensor) -> TopBiasTable:
    return TopBiasTable(
        make_tensor_arg(top_tokens), make_tensor_arg(top_biases), top_tokens.shape[1]
    )


def _make_optional_arg(tensor: Tensor | None) -> TensorArg | None:
    return None if tensor is None else make_tensor_arg(tensor)


def _get_row_bytes(w2: Tensor) -> int:
    return get_mma_dim(w2.shape[1]) * w2.itemsize


def _choose_tiles(
    target: TargetInfo, logits: Tensor, w2: Tensor, block_m: int, block_v: int
) -> dict[str, int]:
    """Shrink the tile `block_m` x `block_v` of a product with `w2` until it fits shared memory."""
    row_bytes, num_stages = _get_row_bytes(w2), 3
    if w2.itemsize == 4:  # an fp32 product runs on the FMA units, fully unrolled
        block_m = block_v = MIN_MMA_DIM

    def compute_shared_memory() -> int:
        stage_bytes = block_v * (row_bytes + block_m * logits.itemsize)
        async_mma_bytes = block_v * row_bytes * (target.arch in range(100, 120))
        resident_bytes = block_m * (row_bytes + 4 * block_v)
        return resident_bytes + max(num_stages - 1, 1) * stage_bytes + async_mma_bytes

    while compute_shared_memory() > target.max_shared_memory and num_stages > 1:
        if max(block_m, block_v) == MIN_MMA_DIM:
            num_stages -= 1
        elif block_v >= block_m:
            block_v //= 2
        else:
            block_m //= 2
    return dict(BLOCK_M=block_m, BLOCK_V=block_v, NUM_STAGES=num_stages)
