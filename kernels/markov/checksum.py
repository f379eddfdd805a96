"""A checksum of a matrix, by which the host detects changes to the weights or to the table."""

import triton
import triton.language as tl
from torch import Tensor

from dspark.kernels.common.addressing import get_row_pointers, load_tile, next_power_of_2
from dspark.kernels.markov.common import hash_index
from dspark.kernels.runtime.launch import Launch, TensorArg, make_aligned_arg
from dspark.kernels.runtime.target import TargetInfo

ROWS_PER_CHECKSUM = tl.constexpr(256)


@triton.jit
def markov_checksum_kernel(
    words: TensorArg, checksums: TensorArg, num_rows: tl.tensor, NUM_COLUMNS: tl.constexpr
) -> None:
    BLOCK_N: tl.constexpr = next_power_of_2(NUM_COLUMNS)
    BLOCK_M: tl.constexpr = min(ROWS_PER_CHECKSUM, 4096 // BLOCK_N)
    column, total = tl.arange(0, BLOCK_N), tl.zeros((BLOCK_M,), tl.int64)
    for start in range(0, ROWS_PER_CHECKSUM, BLOCK_M):
        row = tl.program_id(0) * ROWS_PER_CHECKSUM + start + tl.arange(0, BLOCK_M)
        values = load_tile(get_row_pointers(words, (row,), row < num_rows), column, NUM_COLUMNS)
        index = row[:, None] * NUM_COLUMNS + column[None, :]
        hashes = hash_index(index, values.to(tl.int32).to(tl.uint32, bitcast=True))
        mask = (row < num_rows)[:, None] & (column < NUM_COLUMNS)[None, :]
        total += tl.sum(tl.where(mask, hashes.to(tl.int64), 0), 1)
    tl.store(checksums.pointer + tl.program_id(0), tl.sum(total))


def plan_checksum(target: TargetInfo, words: Tensor, checksums: Tensor) -> Launch:
    arguments = dict(
        words=make_aligned_arg(words),
        checksums=checksums,
        num_rows=len(words),
        NUM_COLUMNS=words.shape[1],
    )
    return Launch(markov_checksum_kernel, len(checksums), arguments, dict(num_warps=8))
