"""What each process of test_ranks.py runs. A scenario takes the engine's harness and the rank."""

import contextlib
import os
import tempfile
from unittest import mock

import torch
from small_drafter import SMALL, fill_head_weights, make_head_inputs
from startup_faults import add_gpu_delay, set_batch_sizes

from dspark import ops

SHAPE = SMALL._replace(num_heads=16)


def draft_with_failures_on_rank_1(engine, rank):
    """Return (scenario, is_patched, is_point_mass, tokens) for each scenario."""
    os.environ["SGLANG_DSPARK_OPT_MARKOV_W2_TP_SHARD"] = "0"
    inputs, results = make_head_inputs(4), []
    torch.manual_seed(rank)  # the drafts must not depend on PyTorch's generator

    def fail_on_rank_1():
        error = torch.OutOfMemoryError("full")
        return (
            mock.patch.object(torch.Tensor, "topk", side_effect=error)
            if rank
            else contextlib.nullcontext()
        )

    def record_draft(scenario, drafter):
        drafter.start_batch([9] * 4, [1.0] * 4)
        with mock.patch.object(ops, "markov_draft", wraps=ops.markov_draft) as spy:
            tokens = drafter.draft(*inputs).tolist()
        results.append((scenario, spy.called, bool(drafter.get_scores().min() < -1e9), tokens))

    record_draft("disabled", engine.load_drafter(SHAPE, True, "head" if rank else ""))
    with fail_on_rank_1():
        drafter = engine.load_drafter(SHAPE, True)
    record_draft("no memory", drafter)
    drafter = engine.load_drafter(SHAPE, True)
    record_draft("patched", drafter)
    fill_head_weights(drafter.w1, drafter.w2)
    for step in range(128):
        engine.run_step_hook(drafter)
        if step in (100, 127):
            record_draft(f"step {step} after an untracked write", drafter)
    with fail_on_rank_1():
        engine.reload_weights(drafter, lambda: fill_head_weights(drafter.w1, drafter.w2, seed=1))
    record_draft("no memory to rebuild", drafter)
    return results


def draft_after_unequal_checks(engine, rank):
    """Return (is_patched, tokens) for 1 and for 3 requests. SGLang's head is sharded."""
    with (
        tempfile.TemporaryDirectory() as directory,  # as on two nodes
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=directory),
        set_batch_sizes(engine, [1, 3]),
        add_gpu_delay(["markov_draft"], [3] * rank),
        mock.patch("dspark.patching.startup.MIN_SPEEDUP", 1),
        mock.patch.object(ops, "write_pages", None if rank else ops.write_pages),
    ):
        drafter, results = engine.load_drafter(SHAPE, True, force=""), []
    for num_requests in 1, 3:
        drafter.start_batch([9] * num_requests, [1.0] * num_requests)
        logits, tokens = make_head_inputs(num_requests)
        with mock.patch.object(ops, "markov_draft", wraps=ops.markov_draft) as spy:
            drafts = drafter.draft(engine.get_local_logits(drafter, logits), tokens)
        results.append((spy.called, drafts.tolist()))
    return results


@contextlib.contextmanager
def record_gathered_bytes(group):
    """Yield a list that gets the size of the result of each `all_gather` of `group`."""
    sizes, all_gather = [], group.all_gather

    def gather_and_record(*args, **kwargs):
        sizes.append((result := all_gather(*args, **kwargs)).nbytes)
        return result

    with mock.patch.object(group, "all_gather", gather_and_record):
        yield sizes


def draft_with_sharded_head(engine, rank, vocab_size, temperatures):
    """Return the inputs, and the results of SGLang's own head and of ours with `vocab_size` split.

    A result is (tokens, scores, the bytes that each all-gather returned).
    """
    logits, tokens = make_head_inputs(len(temperatures), vocab_size)
    torch.manual_seed(rank)
    shape, results = SHAPE._replace(vocab_size=vocab_size), []
    for disable in "head", "":
        drafter = engine.load_drafter(shape, True, disable)
        engine.reload_weights(drafter, lambda d=drafter: fill_head_weights(d.w1, d.w2))
        drafter.start_batch([9] * len(temperatures), temperatures)
        group = drafter.model.markov_head.vocab_shard.gather.group
        with record_gathered_bytes(group) as gathered_bytes:
            drafts = drafter.draft(engine.get_local_logits(drafter, logits), tokens)
        results.append((drafts, drafter.get_scores(), gathered_bytes))
    engine.load_drafter(shape, False)  # greedy drafts
    engine.make_proposer_in_own_group(drafter, rank)
    return (logits, tokens[:, 0], drafter.w1.data, drafter.w2.data), *results
