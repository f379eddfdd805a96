"""What a plan may pass to its kernels, and the target that it is made for."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import toy_ops
from cases import SMALL_TARGET, make_strided, record_kernel_names
from torch import Tensor

import dspark
from dspark.kernels.runtime.errors import ArgumentError
from dspark.kernels.runtime.launch import Launch, Plan
from dspark.kernels.runtime.target import TARGETS, get_target
from dspark.ops.registry import Op

pytestmark = pytest.mark.version_dependent


@pytest.fixture
def x(device):
    return torch.tensor([1.0, 2.0, 4.0], device=device)


def test_plan_accepts_view_with_offset_and_other_dtype(device):
    values, op = torch.arange(13.0, device=device), toy_ops.make_read_scales_op()
    for start, expected in [(0, [2, 6, 10]), (1, [3, 7, 11])]:  # one layout at two addresses
        assert op(values[start : start + 12].view(torch.uint8).view(3, 16)).tolist() == expected
    assert len(op.plan_cache) == 1


def test_op_rejects_wider_dtype_at_misaligned_address(device):
    memory, op = torch.zeros(50, dtype=torch.uint8, device=device), toy_ops.make_read_scales_op()
    op(memory[:48].view(3, 16))
    with pytest.raises(
        ArgumentError, match=r"^pages: expected an address that is a multiple of 4 bytes"
    ):
        op(memory[2:].view(3, 16))


def test_plan_accepts_list_of_tensors(x):
    op, out = toy_ops.make_sum_op(), torch.empty_like(x)
    for parts, factor in [
        ([x], 1),
        ([x, 10 * x], 11),
        ([x, x], 2),
        ([x, make_strided(10 * x), x], 12),
    ]:
        assert op(parts, out) is None
        assert out.tolist() == (factor * x).tolist()
    with pytest.raises(TypeError, match=r"^parts\[1\]: expected a tensor, got None"):
        op([x, None], out)


def test_plan_runs_launches_in_order_with_shared_scratch(device, x):
    op = toy_ops.make_times_five_op()
    assert [op(x).tolist(), op(-x).tolist()] == [[5, 10, 20], [-5, -10, -20]]
    assert record_kernel_names(lambda: op(x), device) == ["sum_kernel"] * 3


@pytest.mark.parametrize("compute", [torch.neg, Tensor.contiguous, Tensor.half, torch.empty_like])
def test_bind_rejects_tensor_computed_by_plan(x, compute):
    op = toy_ops.make_unary_op(lambda x, out: toy_ops.plan_sum([compute(x)], out))
    with pytest.raises(RuntimeError, match=r"expected a view of .* shape \[3\]") as raised:
        op(make_strided(x))
    assert not isinstance(raised.value, ArgumentError) and not op.plan_cache


def test_launch_rejects_unknown_argument(x):
    with pytest.raises(TypeError, match=r"^arguments: expected parameters of sum_kernel, got N$"):
        Launch(toy_ops.sum_kernel, 1, dict(parts=[x], out=x, N=3))


def test_plan_cache_does_not_retain_argument_aliasing(x):
    op, out = toy_ops.make_sum_op(), torch.empty_like(x)
    op([x, x], x)
    op([x, torch.ones_like(x)], out)
    assert (x.tolist(), out.tolist(), len(op.plan_cache)) == ([2, 4, 8], [3, 5, 9], 1)


def test_planning_for_applies_to_all_threads_within_block(x):
    targets, actual = [], get_target(x.get_device())

    def fake_impl(x: Tensor):
        pass

    op = Op(fake_impl, lambda target, x: targets.append(target) or Plan([]), None, token_params=())
    with dspark.planning_for("gfx942"), ThreadPoolExecutor(1) as pool:
        with pytest.raises(KeyError), dspark.planning_for(SMALL_TARGET):
            op(x)
            raise KeyError
        pool.submit(op, x).result()
    op(x)
    assert targets == list(dict.fromkeys([SMALL_TARGET, TARGETS["gfx942"], actual]))


def test_planning_for_lists_known_targets_in_error():
    with pytest.raises(ValueError, match=r"^chip: .*sm_90.*'H100'"), dspark.planning_for("H100"):
        pass
