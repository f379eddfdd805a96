"""The baseline must compute the same results as the ops, or speedups over it are meaningless."""

import pytest
import torch

from dspark import reference
from dspark.testing import baseline, capture_graph, compute_relative_error

G, B, H, D, R, W, S, N = 3, 3, 4, 8, 4, 8, 2, 5


def make_cos_sin(device):
    angle = 7 * torch.rand(64, R // 2, device=device)
    return torch.stack([angle.cos(), angle.sin()], -1)


def make_slot_state(device):
    return [
        torch.tensor([9, 0, 30, 4, 50], device=device),
        torch.tensor([8, 0, 2, 4, 8], device=device),
        torch.tensor([True, False, True, True, True], device=device),
        torch.randn(N, S, W, D, device=device),
    ]


def make_commit_arguments(device):
    per_row = torch.tensor([[2, 1, 0], [1, 4, 3], [30, 21, 9]], device=device)
    kv, weight = torch.randn(G, B + 1, S, D, device=device), torch.randn(S, D, device=device)
    return kv, weight, make_cos_sin(device), *per_row


@pytest.mark.parametrize("valid_len", [None, [-1, 3, 99]])
def test_topk_idxs_matches_reference(device, valid_len):
    start = torch.tensor([3, 10, 20], device=device)
    valid = valid_len and torch.tensor(valid_len, device=device)
    indices = baseline.topk_idxs(start, valid, W, B)
    torch.testing.assert_close(indices, reference.topk_idxs(start, valid, W, B), rtol=0, atol=0)


@pytest.mark.parametrize("q_norm", [True, False])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 2e-2)])
def test_window_attention_matches_reference(device, dtype, tolerance, q_norm):
    data = [torch.randn(s, device=device).to(dtype) for s in [(G, B, H, D), (G, B, D), (N, W, D)]]
    per_row = torch.tensor([[4, 0, 2], [3, 10, 20], [0, 3, 8]], device=device)
    sink, weight = torch.randn(H, device=device), torch.randn(D, device=device)
    other_arguments = *per_row, sink, make_cos_sin(device), weight, D**-0.5, 1e-6, q_norm
    expected = reference.window_attention(*[x.double() for x in data], *other_arguments)
    assert (
        compute_relative_error(baseline.window_attention(*data, *other_arguments), expected)
        < tolerance
    )


def test_commit_stores_accepted_rows(device):
    kv, weight, freqs, slots, num_accepted, positions = arguments = make_commit_arguments(device)
    actual = make_slot_state(device)
    *counters, windows = expected = [tensor.clone() for tensor in actual]
    start, valid = baseline.commit(*arguments, *actual, 1e-6)

    old_pos, *window_range = reference.advance_slots(slots, num_accepted, positions, *counters, W)
    for row, count in enumerate(num_accepted.tolist()):
        rope_positions = old_pos[row] + 1 + torch.arange(count, device=device)
        row_slots = slots[row].expand(count)
        reference.write_windows(
            kv[row, :count], weight, freqs, row_slots, rope_positions, windows, 1e-6
        )
    reference.reset_slots(torch.tensor([N - 1], device=device), *counters)
    torch.testing.assert_close([start, valid, *actual], window_range + expected)


@pytest.mark.parametrize("assign", [False, True])
def test_clear_slot_matches_reference(device, assign):
    actual = make_slot_state(device)
    expected = [tensor.clone() for tensor in actual]
    baseline.clear_slot(2, *actual, assign=assign)
    reference.reset_slots(torch.tensor([2], device=device), *expected)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.gpu
def test_commit_matches_eager_in_cuda_graph(device):
    arguments, replayed = make_commit_arguments(device), make_slot_state(device)
    eager = [tensor.clone() for tensor in replayed]
    baseline.commit(*arguments, *eager, 1e-6)
    graph, _ = capture_graph([lambda: baseline.commit(*arguments, *replayed, 1e-6)])
    graph.replay()
    torch.testing.assert_close(replayed, eager, rtol=0, atol=0)
