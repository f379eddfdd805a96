"""Two processes in the engine's own tensor-parallel group."""

from rank_processes import run_ranks
from rank_scenarios import draft_with_failures_on_rank_1


def test_ranks_draft_same_tokens_when_one_rank_fails(engine):
    """SGLang 38464, vLLM 18326."""
    (results, log), (peer_results, peer_log) = run_ranks(engine, 2, draft_with_failures_on_rank_1)
    assert results == peer_results
    assert [result[:3] for result in results] == [  # scenario, is_patched, is_point_mass
        ("disabled", False, False),
        ("no memory", False, False),
        ("patched", True, False),
        ("step 100 after an untracked write", True, True),
        ("step 127 after an untracked write", True, False),
        ("no memory to rebuild", True, False),
    ]
    assert "attention: ours; head: stock (rank 1: switched off by DSPARK_DISABLE)" in log
    assert "attention: ours; head: stock (rank 1: OutOfMemoryError: full)" in log
    assert "attention: ours; head: ours" in log and "attention: ours; head: ours" in peer_log
    assert "no memory to rebuild the Markov table" in peer_log
