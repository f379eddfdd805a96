"""The counters of `markov_draft`, and the totals and the warning that the head derives."""

import pytest
import torch
from cases import assert_same_bits, make_case, make_strided, record_kernel_names

import dspark
from dspark import head_counters
from dspark.head import CHECK_INTERVAL
from dspark.head_counters import WINDOW_DRAFTS, HeadCounters
from dspark.testing import capture_graph, count_host_syncs

V, RANK, NUM_TARGETS, BLOCK_SIZE = 2560, 16, 4, 2


@pytest.fixture
def head(device):
    w1, w2 = (torch.randint(-2, 3, (n, RANK)).to(device, torch.bfloat16) for n in (NUM_TARGETS, V))
    return dspark.MarkovHead(w1, w2, torch.arange(V, device=device) % NUM_TARGETS)


def make_inputs(head, num_requests, unpruned=()):
    """The requests in `unpruned` need the dense fallback, and the others 32 candidates a token."""
    logits = head.w2.new_zeros(num_requests, BLOCK_SIZE, V)
    logits[..., 0] = 200
    for request in unpruned:
        logits[request, 0] = -(head.w2 @ head.w1[0])
        logits[request, 0, -1] += 1
    return logits, logits.new_zeros(num_requests, dtype=torch.int64)


def get_device_counters(head):
    return head._counters.device_counters


def simulate_replays(head, num_drafts, is_slow):
    """Add what `num_drafts` replays of one request add, and deliver it to the host."""
    counts = torch.tensor([1, 1, 0, is_slow, is_slow]) * num_drafts
    get_device_counters(head).add_(counts.to(head.w2.device))
    head.refresh()


@pytest.mark.version_dependent
@pytest.mark.parametrize(("unpruned", "is_slow"), [([1], 1), ([2], 0)])
def test_markov_draft_adds_to_counters(head, unpruned, is_slow):
    """An unpruned request in the second half of the batch may be padding, and is not slow."""
    counters = make_strided(torch.full((5,), 2**40, device=head.w2.device))
    table = head.top_tokens, head.top_biases, head.draft_to_target
    inputs = make_inputs(head, 3, unpruned)
    dspark.ops.markov_draft(*inputs, head.w1, head.w2, *table, counters=counters)
    num_candidates = 32 * BLOCK_SIZE * (3 - len(unpruned))
    assert (counters - 2**40).tolist() == [1, 3, num_candidates, len(unpruned), is_slow]


@pytest.mark.host_logic
def test_markov_draft_declares_and_checks_counters(device):
    counters = torch.zeros(5, dtype=torch.int64, device=device)
    case = make_case("markov_draft", device, 2).replace(counters=counters)
    torch.library.opcheck(case.overload, tuple(case.keywords.values()), test_utils="test_schema")
    for invalid, message in [
        (counters.int(), "dtype torch.int64"),
        (counters[:4], "size 5"),
        (counters[:1].expand(5), "memory of its own"),
    ]:
        with pytest.raises((TypeError, ValueError), match=f"^counters: expected {message}"):
            case.replace(counters=invalid)()


def test_draft_counts_without_another_launch_and_pruning_does_not(head, device):
    inputs = make_inputs(head, 2)
    head.draft(*inputs)
    head.pruning(*inputs)
    head.draft(*make_inputs(head, 0))
    assert head.get_counters() == HeadCounters()
    head.refresh()
    assert head.get_counters() == HeadCounters(1, 2, 2 * 32 * BLOCK_SIZE, 0, 0)
    assert len(record_kernel_names(lambda: head.draft(*inputs), device)) == 3


@pytest.mark.host_logic
def test_reference_counts_every_request_as_unpruned_without_warning(monkeypatch, caplog):
    monkeypatch.setattr("dspark.head.INTERPRETED", False)
    monkeypatch.setattr(head_counters, "WINDOW_DRAFTS", 8)
    head = dspark.MarkovHead(*torch.ones(2, 4, 2))
    for _ in range(2 * CHECK_INTERVAL):
        head.draft(torch.zeros(3, 1, 4), torch.zeros(3, dtype=torch.int64))
    num_drafts = CHECK_INTERVAL - 1  # those before the first snapshot
    assert head.get_counters() == (num_drafts, 3 * num_drafts, 0, 3 * num_drafts, 0)
    assert not caplog.records


@pytest.mark.host_logic
@pytest.mark.parametrize(("method", "expected"), [("refresh", 2), ("reset_counters", 0)])
def test_snapshot_in_flight_is_not_counted_again(head, method, expected):
    inputs = make_inputs(head, 1)
    head.draft(*inputs)
    for _ in range(CHECK_INTERVAL):
        head.refresh_if_stale()
    head.draft(*inputs)
    getattr(head, method)()
    assert head.get_counters().num_drafts == expected
    head.draft(*inputs)
    for _ in range(2 * CHECK_INTERVAL):
        head.refresh_if_stale()
    assert head.get_counters().num_drafts == expected + 1


@pytest.mark.host_logic
def test_counters_include_only_rebuilds_after_first_build(head):
    head.refresh()
    assert head.get_counters().num_table_rebuilds == 0
    head.w2.data.neg_()
    head.refresh()
    assert head.get_counters().num_table_rebuilds == 1
    head.reset_counters()
    assert head.get_counters() == HeadCounters()


@pytest.mark.host_logic
@pytest.mark.parametrize("byte", [0, 0x01, 0x7F, 0x80, 0xFF])
def test_counters_survive_overwritten_device_memory(head, byte, caplog):
    for num_drafts in (10, 20):
        simulate_replays(head, 10, is_slow=False)
        get_device_counters(head).untyped_storage().fill_(byte)
        head.refresh()
        assert head.get_counters() == HeadCounters(num_drafts, num_drafts)
    assert not caplog.records


@pytest.mark.host_logic
def test_head_warns_once_if_most_drafts_of_a_window_are_slow(head, caplog):
    def simulate_window(num_slow_drafts):
        simulate_replays(head, num_slow_drafts, is_slow=True)
        simulate_replays(head, WINDOW_DRAFTS - num_slow_drafts, is_slow=False)

    for num_slow_drafts in (500, 0, 0, 1536):  # the first are an engine's warm-up
        simulate_window(num_slow_drafts)
    assert not caplog.records
    simulate_window(1537)
    simulate_window(WINDOW_DRAFTS)
    (record,) = caplog.records
    assert (record.name, record.levelname) == ("dspark", "WARNING")
    assert "1537 of the last 2048 drafts" in record.message


@pytest.mark.gpu
def test_graph_replays_are_counted_without_host_sync(head):
    inputs = make_inputs(head, 300, unpruned=[0, 299])  # 600 positions are two blocks of the sum
    expected = head.draft(*inputs)
    graph, (tokens,) = capture_graph([lambda: head.draft(*inputs)])
    head.reset_counters()

    def run_steps():
        for _ in range(2 * CHECK_INTERVAL):
            graph.replay()
            head.refresh_if_stale()
            head.get_counters()

    def compute_totals(num_drafts):
        return *(num_drafts * count for count in (1, 300, 298 * 32 * BLOCK_SIZE, 2)), 0

    assert count_host_syncs(run_steps) == 0
    totals = head.get_counters()
    assert 0 < totals.num_drafts <= CHECK_INTERVAL and totals == compute_totals(totals.num_drafts)
    head.refresh()
    assert head.get_counters() == compute_totals(2 * CHECK_INTERVAL)
    assert_same_bits(tokens, expected)


@pytest.mark.gpu
@pytest.mark.parametrize(("unpruned", "num_warnings"), [([0], 1), ([5, 6, 7], 0)])
def test_graph_replays_warn_unless_only_padding_is_unpruned(head, caplog, unpruned, num_warnings):
    inputs = make_inputs(head, 8, unpruned)
    head.draft(*inputs)
    graph, _ = capture_graph([lambda: head.draft(*inputs)])
    for _ in range(3 * WINDOW_DRAFTS):
        graph.replay()
        head.refresh_if_stale()
    assert caplog.text.count("scored the whole vocabulary") == num_warnings
    assert head.get_counters().num_unpruned_requests > 2 * WINDOW_DRAFTS
