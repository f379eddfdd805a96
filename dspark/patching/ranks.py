"""Let the ranks that must draft the same tokens agree on which components they patch.

They use their process group's key-value store and no collective, so a rank without dspark can
neither hang the others nor receive their message in one of its own collectives.
"""

import contextlib
import json
from datetime import timedelta
from typing import Any, NamedTuple

import dspark
from dspark.patching.dispatch import Timings

LOAD_TIMEOUT = timedelta(minutes=5)  # for the slowest rank to load its drafter
# For a rank that is known to have dspark. On a first start, trials compile the engine's kernels.
TRIAL_TIMEOUT = timedelta(hours=1)


class Vote(NamedTuple):
    reasons: dict[str, str]  # why each component cannot be patched, or empty for it
    required: list[str]  # the components that `DSPARK_REQUIRE` lists
    timings: dict[str, Timings]  # of each component


def agree_on_components(group: Any, vote: Vote, timeout: timedelta) -> Vote:
    """Return `vote`, with the objections and requirements of the other ranks added.

    `group` is a `torch.distributed.ProcessGroup`. A rank that can patch nothing waits for its peers
    too, since one of them may require a component.
    """
    store, rank = group.get_group_store(), group.rank()
    prefix = f"dspark/{store.add(f'dspark/num_agreements/{rank}', 1)}"
    store.set(f"{prefix}/{rank}", json.dumps([dspark.__version__, vote]))
    keys = [f"{prefix}/{peer}" for peer in range(group.size())]
    with contextlib.suppress(RuntimeError):  # a timeout; any other store error recurs below
        store.wait(keys, timeout)
    votes = [_read_vote(store, key, vote, timeout) for key in keys]
    proposal = dict.fromkeys(vote.reasons, "")
    for peer, (reasons, _, _) in enumerate(votes):
        for component, reason in reasons.items():
            proposal[component] = proposal[component] or (reason and f"rank {peer}: {reason}")
    # The first proposal is final, so a rank that arrives after another's timeout follows that one.
    decision = json.loads(store.compare_set(f"{prefix}/decision", "", json.dumps(proposal)))
    return Vote(
        {component: reason or decision[component] for component, reason in vote.reasons.items()},
        sorted({component for peer in votes for component in peer.required}),
        {name: [x for peer in votes for x in peer.timings.get(name, ())] for name in proposal},
    )


def _read_vote(store: Any, key: str, own_vote: Vote, timeout: timedelta) -> Vote:
    reason = f"no answer from dspark within {timeout.total_seconds():g} s"
    if store.check([key]):
        version, vote = json.loads(store.get(key))
        if version == dspark.__version__:
            return Vote(*vote)
        reason = f"expected dspark {dspark.__version__}, found {version}"
    return Vote(dict.fromkeys(own_vote.reasons, reason), [], {})
