"""The agreement between ranks, on real process groups. `tests/engines` uses the engines' groups."""

import functools
import json
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch.distributed as dist

from dspark.patching import ranks

ALL = dict(attention="", head="")


def agree_on_reasons(group, reasons, timeout_seconds=0.2):
    vote, timeout = ranks.Vote(reasons, [], {}), timedelta(seconds=timeout_seconds)
    return ranks.agree_on_components(group, vote, timeout).reasons


@pytest.fixture
def groups():
    store = dist.HashStore()
    return [dist.ProcessGroup(store, rank, 3) for rank in range(3)]


def test_agreement_skips_a_component_that_one_rank_lacks(groups):
    agree = functools.partial(agree_on_reasons, timeout_seconds=60)
    with ThreadPoolExecutor(3) as pool:
        first = list(pool.map(agree, groups, [ALL, ALL | dict(head="full"), ALL]))
        second = list(pool.map(agree, groups, [ALL] * 3))
    assert [reasons["head"] for reasons in first] == ["rank 1: full", "full", "rank 1: full"]
    assert [reasons["attention"] for reasons in first] == [""] * 3 and second == [ALL] * 3


def test_agreement_binds_a_rank_that_arrives_after_the_timeout(groups):
    """The last rank sees every other rank's consent, but those have already given up."""
    expected = dict.fromkeys(ALL, "rank 1: no answer from dspark within 0.2 s")
    assert [agree_on_reasons(group, ALL) for group in groups] == [expected] * 3


def test_agreement_skips_all_for_another_dspark_version(groups):
    for rank in 1, 2:
        groups[0].get_group_store().set(f"dspark/1/{rank}", json.dumps(["0.0.1", ALL]))
    assert all("found 0.0.1" in r for r in agree_on_reasons(groups[0], ALL).values())
