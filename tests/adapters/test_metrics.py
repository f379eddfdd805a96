"""The counters of one process."""

import json
import weakref
from unittest import mock

import pytest
import torch

import dspark
from dspark import metrics
from dspark.patching import Report, heads

pytestmark = pytest.mark.host_logic


@pytest.fixture(autouse=True)
def _clear_counters():
    with (
        mock.patch.dict(metrics.statuses, clear=True),
        mock.patch.dict(metrics.calls, clear=True),
        mock.patch.dict(metrics.fallbacks, clear=True),
        mock.patch.object(heads, "_heads", weakref.WeakSet()),
    ):
        yield


def test_count_call_counts_each_component():
    for component in "head", "attention", "head":
        metrics.count_call(component)
    assert metrics.calls == dict(head=2, attention=1)


def test_count_fallback_merges_reasons_that_differ_in_numbers():
    for num_rows in range(100):
        metrics.count_fallback("attention", f"q: expected [5, 64] on sm_90, got [{num_rows}, 8]")
    metrics.count_fallback("head", "")
    assert metrics.fallbacks == dict(
        attention={"q: expected [N, N] on sm_90, got [N, N]": 100}, head={"other": 1}
    )


def test_count_fallback_bounds_number_and_length_of_labels():
    for index in [*range(100), 0]:
        metrics.count_fallback("head", f"option_{index} is set" + "!" * 1000)
    first, *_ = counts = metrics.fallbacks["head"]
    assert len(counts) == metrics.MAX_REASONS + 1 and len(first) == metrics.MAX_REASON_LENGTH
    assert counts[first] == 2 and counts["other"] == 100 - metrics.MAX_REASONS


def test_set_status_keeps_latest_status_of_each_component():
    metrics.set_status(Report((), dict(attention="unmeasured"), ("head", "slots")))
    metrics.set_status(Report((), dict(head="switched off"), ()))
    assert metrics.statuses == dict(attention="stock", head="stock", slots="ours")


def test_get_counters_returns_copy_as_plain_data():
    metrics.set_status(Report((), {}, ("head",)))
    metrics.count_call("head")
    metrics.count_fallback("head", "bias is set")
    counters = dspark.get_counters()
    metrics.set_status(Report((), dict(head="switched off"), ()))
    metrics.count_call("head")
    metrics.count_fallback("head", "bias is set")
    assert json.loads(json.dumps(counters)) == counters
    assert set(counters.pop("head").values()) == {0}
    assert counters == dict(
        status=dict(head="ours"), calls=dict(head=1), fallbacks=dict(head={"bias is set": 1})
    )


def test_get_counters_sums_heads(device):
    owners = {size: torch.nn.Embedding(160, 16, device=device) for size in (2, 3)}
    for num_requests, owner in owners.items():
        head = heads.get_or_create_head(owner, lambda owner: [owner.weight] * 2)
        anchors = torch.arange(num_requests, device=device)
        head.draft(torch.randn(num_requests, 3, 160, device=device), anchors)
        head.refresh()
    counters = dspark.get_counters()["head"]
    assert (counters["num_drafts"], counters["num_requests"]) == (2, 5)
