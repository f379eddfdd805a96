"""Unregistered ops that exercise the launch layer with one small kernel."""

import gc

import torch
import triton
import triton.language as tl
from torch import Tensor

from dspark.kernels.common.addressing import get_pointer
from dspark.kernels.runtime.launch import Launch, Plan, get_token_count, make_tensor_arg
from dspark.ops.checks import FLOAT_DTYPES, ArgumentChecker, allocate_contiguous_like
from dspark.ops.registry import Op


@triton.jit
def sum_kernel(parts, out):
    row, total = tl.program_id(0), 0.0
    for i in tl.static_range(len(parts)):
        total += tl.load(get_pointer(parts[i], (row,)))
    tl.store(get_pointer(out, (row,)), total)


def plan_sum(parts, out, grid_size=None):
    return Launch(sum_kernel, grid_size or len(out), dict(parts=parts, out=make_tensor_arg(out)))


def make_unary_op(planner):
    """Return an op whose result has the shape and dtype of its one argument."""

    def fake_impl(x: Tensor):
        return allocate_contiguous_like(x)

    return Op(fake_impl, lambda target, x, out: planner(x, out), None, token_params=())


def make_sum_op():
    """Return an op that computes `out = sum(parts)` for any token count."""

    def fake_impl(parts: list[Tensor], out: Tensor):
        checker = ArgumentChecker()
        for i, part in enumerate(parts):
            checker.check_tensor(f"parts[{i}]", part, "T", FLOAT_DTYPES)
        checker.check_tensor("out", out, "T", FLOAT_DTYPES)

    def plan(target, parts, out):
        return plan_sum(parts, out, get_token_count)

    return Op(fake_impl, plan, None, token_params=["parts", "out"])


def make_read_scales_op():
    """Return an op that reads the fp32 value in bytes 8 to 11 of each row of `pages`."""

    def fake_impl(pages: Tensor):
        return pages.new_empty(len(pages), dtype=torch.float32)

    def plan(target, pages, out):
        return plan_sum([pages[:, 8:12].view(torch.float32)[:, 0]], out)

    return Op(fake_impl, plan, None, token_params=())


def make_times_five_op():
    """Return an op with three launches, which uses both halves of its scratch memory."""

    def plan(x, out):
        scratch = x.new_empty(2, len(x))
        two_x, three_x = scratch
        steps = ([x, x], two_x), ([two_x, x], three_x), ([two_x, three_x], out)
        return Plan([plan_sum(*step) for step in steps], [scratch])

    return make_unary_op(plan)


def clear_cache_and_count_cycles(op):
    """Clear `op`'s plan cache, and return the number of objects that were in reference cycles."""
    assert op.plan_cache
    gc.collect()
    op.plan_cache.clear()
    return gc.collect()
