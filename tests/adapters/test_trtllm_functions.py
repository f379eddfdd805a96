"""`dspark.trtllm`'s functions, in the scenarios of upstream's attention and CUDA graph tests.

They are compared with the fake of TensorRT-LLM, not with the engine itself.
"""

import copy
import dataclasses

import pytest
import torch
from adapter_harness import (
    NARROW_FLASH,
    TINY_SHAPE,
    OpRecorder,
    make_layer_arguments,
    parametrize_shapes,
)
from cases import PORTABLE_KERNELS, assert_same_bits, record_kernel_names

from bench.models.fake_engines import model as fake_model
from dspark import trtllm
from dspark.patching.introspection import get_parameters
from dspark.testing import capture_graph, compute_relative_error, count_host_syncs, profile_launches

forward_batched = trtllm.dspark_attention_forward_batched


def make_arguments(device, positions=(1, 3, 20), shape=TINY_SHAPE, dtype=torch.float32):
    return make_layer_arguments(fake_model.DSv4DSparkDraftModel(shape, device, dtype), positions)


def test_layer_signatures_match_fake_engine():
    upstream_parameters = get_parameters(fake_model.dspark_attention_forward_batched)
    assert get_parameters(forward_batched)[: len(upstream_parameters)] == upstream_parameters
    without_slots = [p for p in upstream_parameters if p.name not in ("slots", "valid_len")]
    assert get_parameters(trtllm.dspark_attention_forward) == without_slots


@pytest.mark.parametrize(
    ("position", "window", "block"),
    [(1, 128, 5), (3, 128, 5), (10, 4, 5), (200, 128, 6), (5, 5, 5)],
)
def test_topk_idxs_scalar_matches_batched(device, position, window, block):
    keys = [*range(min(window, position + 1)), *range(window, window + block)]
    scalar = trtllm.get_dspark_topk_idxs(window, 2, block, position, device)
    assert scalar.dtype == torch.int32
    assert scalar.tolist() == [[keys] * block] * 2
    masked = trtllm.get_dspark_topk_idxs_batched(window, block, scalar.new_full([2], position))
    assert masked.shape == (2, block, window + block)
    assert_same_bits(masked[masked >= 0], scalar.flatten())


def test_topk_idxs_respects_valid_len(device):
    start, valid = torch.tensor([[3, 10, 20], [0, 3, 8]], device=device)
    rows = trtllm.get_dspark_topk_idxs_batched(8, 3, start, valid)[:, 0]
    expected = [[8, 9, 10], [0, 1, 2, 8, 9, 10], list(range(11))]
    assert [row[row >= 0].tolist() for row in rows] == expected


def test_topk_idxs_raises_upstream_error_at_position_zero():
    with pytest.raises(AssertionError, match="start_pos"):
        trtllm.get_dspark_topk_idxs(128, 1, 5, 0)


def test_sparse_attn_matches_sdpa(device):
    q, kv = torch.randn(2, 5, 4, 8, device=device), torch.randn(2, 13, 8, device=device)
    keys = torch.arange(13, device=device).repeat(2, 5, 1)
    keys[..., 12] = -1
    sink = torch.full([4], -torch.inf, dtype=torch.bfloat16, device=device)
    out = trtllm.dspark_sparse_attn(q, kv, sink, keys, 8**-0.5)
    shared = kv[:, None, :12].expand(-1, 5, -1, -1).double()
    expected = torch.nn.functional.scaled_dot_product_attention(q.double(), shared, shared)
    assert compute_relative_error(out, expected) < 1e-5
    out_with_sink = trtllm.dspark_sparse_attn(q, kv, torch.zeros_like(sink), keys, 8**-0.5)
    assert (out_with_sink.norm(dim=-1) < out.norm(dim=-1)).all()


@parametrize_shapes
@pytest.mark.parametrize(
    ("valid", "q_norm"), [(None, True), ([2, 0, 3, 128], True), ([2, 0, 3, 128], False)]
)
def test_layer_matches_fake_engine(device, shape, dtype, tolerance, valid, q_norm):
    actual_arguments = make_arguments(device, [1, 3, 20, 390], shape, dtype)
    valid_len = None if valid is None else torch.tensor(valid, device=device)
    actual_arguments |= dict(valid_len=valid_len, persist=True, q_b_norm_enabled=q_norm)
    expected_arguments = copy.deepcopy(actual_arguments)
    expected = fake_model.dspark_attention_forward_batched(**expected_arguments)
    assert compute_relative_error(forward_batched(**actual_arguments), expected) < tolerance
    rows = (
        arguments["kv_cache"].flatten(0, 1) for arguments in (actual_arguments, expected_arguments)
    )
    assert compute_relative_error(*rows) < tolerance


def test_layer_accepts_parameters_and_fp32_norm_weights(device):
    arguments = make_arguments(device, dtype=torch.bfloat16)
    for name in ("q_norm_w", "kv_norm_w"):
        arguments[name] = arguments[name].float()
    expected = fake_model.dspark_attention_forward_batched(**arguments)
    for name in ("q_norm_w", "kv_norm_w", "wq_b", "wo_a"):
        arguments[name] = torch.nn.Parameter(arguments[name])
    out = forward_batched(**arguments)
    assert (out.dtype, out.requires_grad) == (torch.bfloat16, False)
    assert compute_relative_error(out, expected) < 2e-2
    assert_same_bits(forward_batched(**arguments), out)


def test_layer_writes_one_column_only_with_persist(device):
    arguments = make_arguments(device)
    before = arguments["kv_cache"].clone()
    out_without_persist = forward_batched(**arguments)
    assert_same_bits(arguments["kv_cache"], before)
    assert_same_bits(forward_batched(**arguments, persist=True), out_without_persist)
    assert (arguments["kv_cache"] != before).any(-1).nonzero().tolist() == [[0, 4], [1, 3], [2, 1]]


def get_scalar_arguments(arguments, row):
    slot, rest = arguments["slots"][row].item(), dict(arguments)
    del rest["slots"]
    return rest | dict(
        x=arguments["x"][row : row + 1],
        main_x=arguments["main_x"][row : row + 1],
        start_pos=arguments["start_pos"][row].item(),
        kv_cache=arguments["kv_cache"][slot : slot + 1],
    )


def test_scalar_layer_matches_batched_fake_engine(device):
    actual_arguments = make_arguments(device) | dict(persist=True, q_b_norm_enabled=False)
    expected_arguments = copy.deepcopy(actual_arguments)
    outs = [
        trtllm.dspark_attention_forward(**get_scalar_arguments(actual_arguments, row))
        for row in range(3)
    ]
    assert (
        compute_relative_error(
            torch.cat(outs), fake_model.dspark_attention_forward_batched(**expected_arguments)
        )
        < 1e-4
    )
    assert (
        compute_relative_error(actual_arguments["kv_cache"], expected_arguments["kv_cache"]) < 1e-5
    )


@pytest.mark.parametrize(("position", "name"), [(0, "start_pos"), (507, "freqs_cis")])
def test_scalar_layer_rejects_position_outside_rope_table(device, position, name):
    with pytest.raises(ValueError, match=f"^{name}: expected"):
        trtllm.dspark_attention_forward(
            **get_scalar_arguments(make_arguments(device, [position]), 0)
        )


def test_layer_supports_empty_batch(device):
    assert forward_batched(**make_arguments(device, [])).shape == (0, 5, TINY_SHAPE.hidden_size)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("window_size", lambda size: size + 1),
        ("valid_len", lambda t: t[1:]),
        ("attn_sink", lambda t: t[1:]),
        ("freqs_cis", torch.view_as_real),
        ("kv_cache", lambda t: t.half()),
        ("wo_a", lambda t: t[:, 1:]),
        ("wo_b", lambda t: t[:, 1:]),
        ("softmax_scale", lambda _: torch.nan),
    ],
)
def test_layer_names_invalid_argument_and_writes_nothing(device, name, change):
    arguments = make_arguments(device)
    arguments |= dict(valid_len=arguments["start_pos"], persist=True)
    arguments[name] = change(arguments[name])
    before = arguments["kv_cache"].clone()
    with pytest.raises((TypeError, ValueError), match=name):
        forward_batched(**arguments)
    assert_same_bits(arguments["kv_cache"], before)


def test_layer_launches_only_three_ops_and_gemms(device):
    arguments = make_arguments(device) | dict(persist=True)
    with OpRecorder() as recorder:
        forward_batched(**arguments)
    op_names = ["cute_dsl_dspark_rmsnorm_rope", "write_windows", "window_attention"]
    expected = [*(f"dspark::{name}" for name in op_names), *["aten::mm"] * 5, "aten::bmm"]
    assert sorted(recorder.op_names) == sorted(expected)
    prefixes = "rmsnorm_rope", "write_windows", "window_attention"
    kernels = record_kernel_names(lambda: forward_batched(**arguments), device)
    assert sum(name.startswith(prefixes) for name in kernels) == 2 + len(PORTABLE_KERNELS)


@pytest.mark.gpu
@pytest.mark.parametrize("num_rows", [1, 27])
def test_layer_launches_no_native_kernel_inside_gemms(device, num_rows):
    shape = dataclasses.replace(NARROW_FLASH, o_rank=128)
    arguments = make_arguments(device, [390] * num_rows, shape, torch.bfloat16) | dict(persist=True)
    forward_batched(**arguments)
    kernels = profile_launches(lambda: forward_batched(**arguments))
    assert len(kernels) >= 9
    assert [name for name in kernels if "at::native" in name or "Memcpy" in name] == []
    assert count_host_syncs(lambda: forward_batched(**arguments)) == 0


@pytest.mark.gpu
def test_layer_graph_replay_matches_eager_fake_engine(device):
    arguments = make_arguments(device, [257, 5, 390], NARROW_FLASH, torch.bfloat16)
    arguments |= dict(valid_len=torch.full([3], 128, device=device), persist=True)
    forward_batched(**arguments)
    graph, (out,) = capture_graph([lambda: forward_batched(**arguments)])
    arguments["valid_len"].copy_(torch.tensor([3, 2, 7]))
    arguments["start_pos"] += 3
    eager = copy.deepcopy(arguments)
    graph.replay()
    assert compute_relative_error(out, fake_model.dspark_attention_forward_batched(**eager)) < 2e-2
    assert compute_relative_error(arguments["kv_cache"], eager["kv_cache"]) < 4e-3
