"""Ops that call back into a `Worker`, for `torch.compile` and tensor subclasses.

The callbacks keep the worker's argument checks and fence. Every op declares that it mutates
`report`, which orders the ops among themselves and before the next read of `report`.
"""

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from dspark.ops.checks import allocate_contiguous_like
from dspark.ops.registry import Function, register_op

_workers: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_worker_ids = itertools.count()


def register_worker(worker: Any) -> int:
    worker_id = next(_worker_ids)
    _workers[worker_id] = worker
    return worker_id


def _define_callback_op(method_name: str) -> Callable[[Function], Function]:
    """Register an op that forwards its arguments to `method_name` of the worker `worker_id`."""

    def call_method(worker_id: int, *arguments: Any) -> Any:
        return getattr(_workers[worker_id], method_name)(*arguments)

    op_name = f"_worker{method_name}"
    return lambda fake_impl: register_op(fake_impl, call_method, fake_impl, ["report"], op_name)


@_define_callback_op("_commit")
def commit(
    worker_id: int,
    kv: Tensor,
    offsets: Tensor | None,
    num_accepted: Tensor,
    input_positions: Tensor,
    num_rows: int,
    report: Tensor,
) -> None:
    """Run `Worker.commit`."""


@_define_callback_op("_attend")
def attend(
    worker_id: int, q: Tensor, block_kv: Tensor, stage: int, num_rows: int, report: Tensor
) -> Tensor:
    """Run `Worker.attend`."""
    return allocate_contiguous_like(q)


@_define_callback_op("_copy_metadata")
def copy_metadata(worker_id: int, num_fields: int, report: Tensor) -> Tensor:
    """Copy the batch metadata that `Worker.slots` and `Worker.scalars` return."""
    return report.new_empty(num_fields, len(report))
