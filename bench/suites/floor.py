"""The memory-bound floor: an elementwise kernel with the minimum memory traffic of an op."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.case import DEVICE, BenchmarkCase, bind_input_sets
from dspark.testing import compute_relative_error

BLOCK_SIZE = 2048


@triton.jit
def _sum_chunks_kernel(
    source: tl.tensor,
    out: tl.tensor,
    num_read: tl.tensor,
    num_written: tl.tensor,
    NUM_CHUNKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    index = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    accumulator = tl.zeros((BLOCK_SIZE,), tl.float16)
    offset = index
    for _ in tl.static_range(NUM_CHUNKS):
        accumulator += tl.load(
            source + offset, (index < num_written) & (offset < num_read), other=0.0
        )
        offset += num_written
    tl.store(out + index, accumulator, index < num_written)


def _sum_chunks(source: Tensor, out: Tensor, num_read: int) -> Tensor:
    """Sum `source[:num_read]` in consecutive chunks of `len(out)` elements."""
    grid, num_chunks = (triton.cdiv(len(out), BLOCK_SIZE),), triton.cdiv(num_read, len(out))
    _sum_chunks_kernel[grid](
        source, out, num_read, len(out), NUM_CHUNKS=num_chunks, BLOCK_SIZE=BLOCK_SIZE
    )
    return out


def make_floor_case(read_bytes: int, written_bytes: int, num_sets: int) -> BenchmarkCase:
    # Multiples of 16 elements, so that every set is aligned and all share one specialization.
    num_read, num_written = (16 * triton.cdiv(size, 32) for size in (read_bytes, written_bytes))
    sources = torch.randn(num_sets, max(num_read, 16), dtype=torch.float16, device=DEVICE)
    outs = sources.new_full((num_sets, num_written), torch.nan)

    def compute_error(out: Tensor) -> float:
        index = torch.linspace(0, num_written - 1, 4096, dtype=torch.float64, device=DEVICE).long()
        offsets = (
            index + num_written * torch.arange(num_read // num_written + 1, device=DEVICE)[:, None]
        )
        terms = sources[0, offsets * (offsets < num_read)].double() * (offsets < num_read)
        return compute_relative_error(out[index][None], terms.sum(0)[None])

    return BenchmarkCase(
        bind_input_sets(_sum_chunks, sources.unbind(), outs.unbind(), num_read), compute_error
    )
