import numpy as np
import pytest
import torch
from cases import H100, UncachedTarget
from torch.utils._python_dispatch import TorchDispatchMode

from dspark import reference
from dspark.testing import capture_graph

verify_lens = torch.ops.dspark.verify_lens


def compute_expected_lengths(confidences, budget, slots=None, min_len=1, max_len=0, eps=1e-6):
    """Compute the lengths from their definition, by sorting the candidates on the host."""
    survival = np.cumprod(confidences.float().cpu().numpy(), 1, dtype=np.float32)
    active_mask = [True] * len(survival) if slots is None else (slots >= 0).tolist()
    candidates = sorted(
        (-value, column, row)
        for (row, column), value in np.ndenumerate(survival[:, : max_len or None])
        if active_mask[row] and column >= min_len and value >= np.float32(eps)
    )
    lengths = [min_len * is_active for is_active in active_mask]
    for *_, row in candidates[: max(int(budget), 0)]:
        lengths[row] += 1
    return lengths


def assert_expected_lengths(*arguments):
    expected = compute_expected_lengths(*arguments)
    for implementation in (verify_lens, reference.verify_lens):
        lengths = implementation(*arguments)
        assert lengths.dtype == torch.int32
        assert lengths.tolist() == expected


@pytest.fixture(params=["default", "buckets"])
def device(device, request, monkeypatch):
    """Run each test twice, the second time with bucket selection forced at every batch size."""
    if request.param == "buckets":
        monkeypatch.setattr("dspark.kernels.verify_lens.MAX_RANKED_CANDIDATES", 0)
        uncached_target = UncachedTarget(*H100)
        monkeypatch.setattr("dspark.ops.registry.get_target", lambda _: uncached_target)
    return device


def make_tied_confidences(num_rows, block_size, device):
    """Sample from few distinct values, so that products tie or differ by a rounding error."""
    values = torch.tensor([0, 0.1, 0.3, 0.5, 0.7, 0.9, 1, 1], device=device)
    return values[torch.randint(len(values), (num_rows, block_size), device=device)]


@pytest.mark.parametrize(
    ("budget", "expected"),
    [(-3, [1, 1, 1]), (0, [1, 1, 1]), (2, [2, 2, 1]), (4, [3, 2, 2]), (2**40, [5, 5, 5])],
)
def test_verify_lens_breaks_ties_by_position_then_row(device, budget, expected):
    assert verify_lens(torch.ones(3, 5, device=device), budget).tolist() == expected


# One row; both sides of BLOCK_M=4; both sides of BLOCK_CANDIDATES=256; three tiles of candidates.
@pytest.mark.parametrize("num_rows", [0, 1, 4, 5, 64, 65, 130])
def test_verify_lens_matches_sort_at_tile_boundaries(device, num_rows):
    assert_expected_lengths(make_tied_confidences(num_rows, 5, device), num_rows + 1)


@pytest.mark.parametrize(
    ("block_size", "min_len", "max_len"),
    [(1, 1, 0), (6, 1, 0), (16, 1, 0), (5, 2, 4), (5, 3, 3), (5, 1, 9), (16, 0, 0), (5, 0, 1)],
)
def test_verify_lens_respects_length_bounds(device, block_size, min_len, max_len):
    assert_expected_lengths(make_tied_confidences(9, block_size, device), 7, None, min_len, max_len)


@pytest.mark.parametrize(
    ("budget", "expected"), [(0, [0] * 4), (3, [2, 1, 0, 0]), (99, [5, 5, 0, 0])]
)
def test_verify_lens_ranks_first_position_with_zero_minimum(device, budget, expected):
    rows = [[0.9, 0.9, 0.1, 1, 1], [0.5] * 5, [0, 1, 1, 1, 1], [1] * 5]
    arguments = (
        torch.tensor(rows, device=device),
        budget,
        torch.tensor([0, 1, 2, -1], device=device),
        0,
    )
    assert (
        verify_lens(*arguments).tolist() == reference.verify_lens(*arguments).tolist() == expected
    )


def test_verify_lens_matches_sort_for_every_budget(device):
    confidences = make_tied_confidences(6, 5, device)
    for budget in range(26):
        assert_expected_lengths(confidences, budget)


def test_verify_lens_multiplies_from_left_to_right(device):
    row = torch.tensor([0.9, 0.7, 0.3, 0.6, 0.8])
    permutations = torch.stack([row[torch.randperm(5)] for _ in range(24)])
    assert len(set(np.cumprod(permutations.numpy(), 1)[:, -1])) > 1
    assert_expected_lengths(permutations.to(device), 3 * 24 + 9)


@pytest.mark.parametrize("index_dtype", [torch.int32, torch.int64])
def test_verify_lens_ignores_padding_rows(device, index_dtype):
    confidences = torch.tensor([[1.0] * 5, [0.5] * 5, [torch.nan] * 5, [0.4] * 5], device=device)
    slots = torch.tensor([-1, 0, -7, 3], dtype=index_dtype, device=device)
    assert verify_lens(confidences, 3, slots).tolist() == [0, 3, 0, 2]
    assert_expected_lengths(confidences, 100, slots)


def test_verify_lens_excludes_nan_and_survival_below_eps(device):
    rows = [[1, 1, 1e-7, 1, 1], [1, 1, 1, torch.nan, 1], [1, 1e-6, 1, 1, 1], [1, -0.0, 1, 1, 1]]
    confidences = torch.tensor(rows, device=device)
    assert verify_lens(confidences, 100).tolist() == [2, 3, 5, 1]
    assert_expected_lengths(confidences, 11, None, 1, 0, 0.0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_verify_lens_accepts_strided_16_bit_confidences(device, dtype):
    assert_expected_lengths(torch.rand(10, 14, device=device).to(dtype).T[1::2, ::2], 9)


@pytest.mark.parametrize("shape", [(), (1,)])
def test_verify_lens_does_not_read_tensor_budget_on_host(device, shape):
    dispatched_ops = []

    class RecordingMode(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args, kwargs):
            dispatched_ops.append(op)
            return op(*args, **kwargs)

    confidences, budget = make_tied_confidences(7, 5, device), torch.full(shape, 6, device=device)
    with RecordingMode():
        lengths = verify_lens(confidences, budget)
    assert dispatched_ops == [verify_lens.device]
    assert lengths.tolist() == compute_expected_lengths(confidences, 6)


def test_verify_lens_selects_overload_when_compiled(device):
    confidences, budget = make_tied_confidences(7, 5, device), torch.tensor(6, device=device)
    compiled = torch.compile(lambda *a: verify_lens(*a), fullgraph=True, backend="aot_eager")
    for budget_value in (budget, 6, 8):
        assert compiled(confidences, budget_value).tolist() == compute_expected_lengths(
            confidences, budget_value
        )


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("confidences", torch.ones(3, 17), ValueError),
        ("confidences", torch.ones(3, 5, dtype=torch.int32), TypeError),
        ("budget", torch.tensor(2.0), TypeError),
        ("budget", torch.tensor([2, 2]), ValueError),
        ("min_verify_len", -1, ValueError),
        ("min_verify_len", 6, ValueError),
        ("max_verify_len", -1, ValueError),
        ("survival_eps", float("nan"), ValueError),
    ],
)
def test_verify_lens_error_names_invalid_argument(device, name, value, error):
    arguments = {"confidences": torch.ones(3, 5, device=device), "budget": 2}
    arguments[name] = value.to(device) if isinstance(value, torch.Tensor) else value
    with pytest.raises(error, match=f"^{name}: expected"):
        verify_lens(**arguments)


@pytest.mark.parametrize(
    "num_rows", [1025, *(pytest.param(size, marks=pytest.mark.gpu) for size in (1000, 4096, 65536))]
)
def test_verify_lens_matches_sort_for_large_batches(device, num_rows):
    slots = torch.randint(-1, 9, (num_rows,), device=device)
    for confidences in (
        make_tied_confidences(num_rows, 5, device),
        torch.rand(num_rows, 5, device=device),
    ):
        assert_expected_lengths(confidences, 3 * num_rows // 2, slots)


# The interpreter takes 5 s for 128 buckets, so it runs them at one budget and four buckets at all.
@pytest.mark.parametrize(
    ("device", "budget"),
    [
        *(("default", budget) for budget in (0, 1, 1500, 10**6)),
        ("buckets", 1500),
        *(pytest.param("buckets", budget, marks=pytest.mark.gpu) for budget in (0, 1, 10**6)),
    ],
    indirect=["device"],
)
def test_verify_lens_uses_one_bucket_when_all_samples_are_padding(device, budget):
    """Of 1,100 rows, an H100's 128 buckets sample every 9th, and four buckets every 275th."""
    row = torch.arange(1100, device=device)
    slots = torch.where((row % 9 == 0) | (row % 275 == 0), -1, row)
    assert_expected_lengths(make_tied_confidences(1100, 5, device), budget, slots)


@pytest.mark.gpu
def test_verify_lens_replay_reads_updated_budget(device):
    confidences, budget = make_tied_confidences(32, 5, device), torch.tensor(6, device=device)
    verify_lens(confidences, budget)
    graph, [lengths] = capture_graph([lambda: verify_lens(confidences, budget)])
    budget.fill_(40)
    graph.replay()
    assert lengths.tolist() == compute_expected_lengths(confidences, 40)
