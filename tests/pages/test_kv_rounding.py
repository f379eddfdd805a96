"""`kv_rounding` in the ring buffer ops and the worker: it rounds keys like the models' code."""

import pytest
import torch
from cases import FLASH, ODD, TINY, assert_accurate, assert_same_bits, make_case

import dspark
from dspark import reference
from dspark.oracle import Oracle

parametrize_rounding = pytest.mark.parametrize("rounding", ["v4", "v41"])
PARTIAL_GROUPS = ODD._replace(
    dim=200
)  # full groups, a partial one, and one with some RoPE channels


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [(None, [448, 17, 1e-3, 17]), ("v4", [448, 16, 2**-9, 17]), ("v41", [448, 16, 2**-10, 16])],
)
def test_write_windows_groups_channels_by_kv_rounding(device, rounding, expected):
    case, channels = make_case("write_windows", device, 1, FLASH, torch.float32), [0, 1, 32, 448]
    case["kv"].fill_(1), case["frames"].zero_(), case["norm_weight"].zero_()
    case["norm_weight"][:, channels] = torch.tensor([448, 17, 1e-3, 17], device=device)
    case.replace(kv_rounding=rounding, eps=0.0)()
    assert case["kv_windows"][case["slots"][0], 0, 0, channels].tolist() == pytest.approx(expected)


@parametrize_rounding
@pytest.mark.parametrize("geometry", [TINY, PARTIAL_GROUPS], ids=str)
def test_write_windows_matches_reference_bits_with_kv_rounding(device, geometry, rounding):
    case = make_case("write_windows", device, 3, geometry).replace(kv_rounding=rounding)
    reference_case = case.clone()
    reference.write_windows(**reference_case.keywords)
    case()
    assert_same_bits(
        case["kv_windows"] + 0, reference_case["kv_windows"] + 0
    )  # + 0 turns -0 into 0


@parametrize_rounding
@pytest.mark.parametrize(
    "geometry", [PARTIAL_GROUPS, pytest.param(FLASH, marks=pytest.mark.gpu)], ids=str
)
def test_window_attention_rounds_block_with_kv_rounding(device, geometry, rounding):
    case = make_case("window_attention", device, 2, geometry).replace(kv_rounding=rounding)
    case["valid_len"].fill_(1)
    expected = reference.window_attention(**case.map(torch.Tensor.float, ["q"]).keywords).double()
    assert_accurate(case(), expected)
    with pytest.raises(AssertionError, match="relative error"):
        assert_accurate(case.replace(kv_rounding=None)(), expected)


@parametrize_rounding
def test_worker_rounds_prefilled_committed_and_drafted_rows(device, rounding):
    config = dspark.Config(4, 96, 32, 8, 3, 1, max_position=99, kv_rounding=rounding)
    weights = torch.rand(1, 96, device=device) + 0.5, torch.randn(1, 4, device=device)
    shapes = (5, 1, 96), (1, 4, 1, 96), (1, 3, 4, 96), (1, 3, 96)
    prompt, kv, q, block_kv = (torch.randn(shape).to(device, torch.bfloat16) for shape in shapes)

    def run_draft_step(worker):
        worker.prefill(["a"], [0], [5], prompt)
        worker.prepare(["a"])
        worker.commit(kv, *torch.tensor([[3], [5]], device=device))
        return worker.attend(0, q, block_kv)

    assert_accurate(
        run_draft_step(dspark.Worker(config, *weights, dtype=q.dtype)),
        run_draft_step(Oracle(config, *weights)),
    )


@pytest.mark.parametrize("op", ["write_windows", "window_attention"])
def test_kv_rounding_rejects_unknown_value(device, op):
    message = "^kv_rounding: expected None, 'v4' or 'v41', got 'fp8'"
    with pytest.raises(ValueError, match=message):
        make_case(op, device).replace(kv_rounding="fp8")()
    with pytest.raises(ValueError, match=message):
        dspark.Config(kv_rounding="fp8")
