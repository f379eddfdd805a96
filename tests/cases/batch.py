"""The requests of one step, from which every op's arguments are built.

Memory that an op must not read holds NaN or Inf. Random values are drawn on the CPU, so a GPU
and the interpreter get the same inputs.
"""

import math
from typing import NamedTuple

import torch

from cases.tensors import make_poisoned_tensor, make_rope_table


class Geometry(NamedTuple):
    block: int
    heads: int
    dim: int
    rope: int
    window: int
    stages: int = 3

    def __str__(self):
        return "B{}-H{}-D{}-R{}-W{}-S{}".format(*self)


TINY = Geometry(block=3, heads=4, dim=8, rope=4, window=8)
ODD = Geometry(block=5, heads=3, dim=72, rope=20, window=11)  # no size is a power of two
FLASH = Geometry(block=5, heads=64, dim=512, rope=64, window=128)
PRO = FLASH._replace(heads=128)

NUM_POSITIONS = 4096  # rows of the RoPE table
INT32_MAX = 2**31 - 1
NUM_ROW_KINDS = 13  # a mixed batch of this size has a row of every kind


class Batch:
    """Active requests and, if `mixed`, padding and every kind of invalid row. Row 0 is active."""

    def __init__(self, device, num_rows, geometry, dtype, index, mixed):
        self.device, self.num_rows, self.geometry, self.dtype = device, num_rows, geometry, dtype
        self.index = lambda values: values.to(device, index)
        self.num_slots = num_rows + 2
        window, max_start = geometry.window, NUM_POSITIONS - 1 - geometry.block
        self.slots = torch.randperm(self.num_slots)[:num_rows]
        self.start = torch.randint(window, max_start, (num_rows,))
        self.valid = torch.randint(1, window + 1, (num_rows,))
        self.valid[::3] = window
        self.kind = torch.arange(num_rows) % NUM_ROW_KINDS * mixed
        for kind, values, value in [
            (2, self.slots, -1),  # padding
            (3, self.valid, 0),  # an empty window
            (4, self.slots, self.num_slots),  # the first slot past the end
            (5, self.start, max_start),  # the block ends on the table's last row
            (5, self.valid, window + 9),
            (6, self.start, max_start + 1),  # and one row past it
            (7, self.start, -1),  # the block begins at RoPE position 0
            (7, self.valid, -3),
            (9, self.slots, -INT32_MAX),  # padding, with a position out of range
            (9, self.start, INT32_MAX // 2),
            (10, self.slots, INT32_MAX),
            (11, self.start, -2 - geometry.block),  # before the table
            (12, self.valid, 1),
        ]:
            values[self.kind == kind] = value

    def randn(self, *shape, dtype=None):
        return torch.randn(shape).to(self.device, dtype or self.dtype)

    def make_projection(self, *shape):
        """Return rows of widely varying magnitude, to expose a missing norm. Padding holds NaN."""
        values = torch.randn(self.num_rows, *shape) * (
            0.25 + 3 * torch.rand(self.num_rows, *shape[:-1], 1)
        )
        values[self.slots < 0] = math.nan
        return values.to(self.device, self.dtype)

    def make_norm_weight(self, *shape):
        return (1 + 0.2 * torch.randn(shape)).to(self.device, self.dtype)

    def cycle_values(self, *values):
        """Return one element per row, cycling through `values`."""
        return torch.tensor(values)[torch.arange(self.num_rows) % len(values)]

    def make_rope_table(self):
        return make_rope_table(NUM_POSITIONS, self.geometry.rope, self.device)

    def gather_cos_sin(self, *shape):
        """Return randomly gathered rows of the RoPE table."""
        return self.make_rope_table()[torch.randint(NUM_POSITIONS, shape)]

    def make_windows(self):
        shape = (self.num_slots, self.geometry.stages, self.geometry.window, self.geometry.dim)
        return make_poisoned_tensor(shape, self.dtype, self.device)
