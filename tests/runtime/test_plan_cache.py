"""An op's plan cache. A false hit would run a kernel with another call's strides."""

import gc
import weakref

import pytest
import torch
import toy_ops
from cases import OP_DB, make_case
from torch import Tensor

from dspark.kernels.runtime.launch import Plan
from dspark.ops import registry


@pytest.fixture
def op():
    def fake_impl(rows: Tensor, index: Tensor | None, extra: list[Tensor], size: int, eps: float):
        pass

    return registry.Op(fake_impl, lambda *_: Plan([]), None, token_params=())


def make_arguments(device):
    rows, index = torch.zeros(4, 1, 6, device=device), torch.zeros(4, device=device).long()
    return [rows, index, [rows.clone()], 8, 0.5]


@pytest.mark.parametrize(
    ("position", "transform"),
    [
        (0, lambda rows: rows[:3]),
        (0, lambda rows: rows[:, 0]),
        (0, lambda rows: rows.repeat(1, 1, 2)[..., :6]),
        (0, lambda rows: rows.as_strided(rows.shape, (6, 0, 1))),
        (0, lambda rows: rows.half()),
        (1, lambda index: index.int()),
        (1, lambda index: index[:1].expand(4)),
        (1, lambda _: None),
        (2, lambda _: []),
        (2, lambda extra: extra * 2),
        (2, lambda extra: [extra[0][:3]]),
        (3, lambda _: 9),
        (4, lambda _: 0.25),
    ],
)
def test_plan_cache_misses_on_any_layout_difference(device, op, position, transform):
    op(*make_arguments(device))
    arguments = make_arguments(device)
    op(*arguments)
    assert len(op.plan_cache) == 1
    arguments[position] = transform(arguments[position])
    op(*arguments)
    assert len(op.plan_cache) == 2


def test_plan_cache_misses_on_other_device(device, op):
    rows, index, *rest = make_arguments(device)
    op(rows, index, *rest)
    with pytest.raises(ValueError, match=r"^index: expected device"):
        op(rows, index.to("meta"), *rest)


@pytest.mark.parametrize("token_counts", [(3, 1, 0, 7), (0, 2), (1, 5)], ids=str)
def test_plan_cache_key_excludes_token_count(device, token_counts):
    op, x = toy_ops.make_sum_op(), torch.arange(1.0, 9.0, device=device)
    for num_tokens in token_counts:
        out = torch.zeros_like(x)
        op([x[:num_tokens], x[:num_tokens]], out[:num_tokens])
        assert out.tolist() == (2 * x * (x <= num_tokens)).tolist()
    assert len(op.plan_cache) == 1


def test_op_rejects_mismatched_token_counts_after_valid_calls(device):
    op, x = toy_ops.make_sum_op(), torch.ones(4, device=device)
    for num_tokens in (3, 4):
        op([x[:num_tokens], x[:num_tokens]], x[:num_tokens])
    with pytest.raises(ValueError, match=r"^parts\[1\]: expected T = 4 as in parts\[0\], got 3"):
        op([x, x[:3]], x)
    with pytest.raises(ValueError, match=r"^out: expected T = 3 as in parts\[0\], got 4"):
        op([x[:3], x[:3]], x)


@pytest.mark.parametrize("name", [name for name in OP_DB if registry.OPS[name].token_params])
def test_plan_cache_shares_entry_across_prompt_lengths(device, name, monkeypatch):
    op, case = registry.OPS[name], make_case(name, device, 9)
    monkeypatch.setattr(op, "plan_cache", {})
    token_arguments = case.expand_names(*op.token_params)
    for num_tokens in (1, 3, 2):
        case.map(lambda tensor, num_tokens=num_tokens: tensor[:num_tokens], token_arguments)()
    assert len(op.plan_cache) == 1


def test_plan_cache_evicts_only_oldest_entry_when_full(device, op, monkeypatch):
    monkeypatch.setattr(registry, "MAX_CACHED_LAYOUTS", 3)
    *tensors, _, eps = make_arguments(device)
    for size in range(3):
        op(*tensors, size, eps)
    before = list(op.plan_cache.values())
    op(*tensors, 3, eps)
    *remaining, _ = op.plan_cache.values()
    assert remaining == before[1:]


def test_plan_cache_holds_no_tensor_and_no_reference_cycle(device):
    """Cycles would accumulate and cause garbage collection pauses in a server."""
    op, x = toy_ops.make_times_five_op(), torch.ones(3, device=device)
    storages = [weakref.ref(tensor.untyped_storage()) for tensor in (x, op(x))]
    del x
    gc.collect()
    assert [storage() for storage in storages] == [None, None]
    assert toy_ops.clear_cache_and_count_cycles(op) == 0
