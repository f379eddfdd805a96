"""The start-up check, on the engine's own loader, metadata and callers."""

import contextlib
import functools
import gc
import importlib
import re
import weakref
from unittest import mock

import pytest
import torch
from rank_processes import run_ranks
from rank_scenarios import draft_after_unequal_checks
from small_drafter import ATTENTION_OPS, HEAD_OPS, SMALL, make_head_inputs, randn, run_attention
from startup_faults import add_gpu_delay, set_batch_sizes

import dspark
from bench.engines.drafter import BLOCK_SIZE, MAX_REQUESTS
from dspark import ops
from dspark.patching import heads, startup
from dspark.patching.attention_trial import ScratchCache

V41 = SMALL._replace(is_v41=True)
pytestmark = pytest.mark.usefixtures("batch_size_patch", "_empty_timing_cache", "_freeze_objects")


@pytest.fixture
def batch_size_patch(engine):
    """Check at two batch sizes. `close()` restores the engine's own."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(set_batch_sizes(engine, [1, 3]))
        yield stack


@pytest.fixture
def _freeze_objects(engine):
    """Keep the engine's modules out of the check's garbage collections, which then take no time."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def _empty_timing_cache(monkeypatch, tmp_path):
    """Whether a drafter this small wins is arbitrary, so it may take 10 times as long."""
    monkeypatch.setattr("dspark.patching.startup._get_cache_directory", lambda: tmp_path)
    monkeypatch.setattr("dspark.patching.startup.MIN_SPEEDUP", 0.1)


def load_checked(engine, shape=SMALL, is_sampled=False, disable=""):
    return engine.load_drafter(shape, is_sampled, disable, force="")


def run_step(drafter, num_requests):
    block = randn(num_requests * BLOCK_SIZE, SMALL.hidden_size)
    run_attention(drafter, [2] * num_requests, randn(2, SMALL.hidden_size), block)
    drafter.draft(*make_head_inputs(num_requests))


def test_check_runs_the_kernels_and_passes(engine, pop_op_calls, log_lines):
    with set_batch_sizes(engine, [1]):
        load_checked(engine, is_sampled=True)
    assert log_lines[0].endswith("attention: ours; head: ours")
    assert set(pop_op_calls()) == {*ATTENTION_OPS, "write_pages", *HEAD_OPS}


def test_check_covers_the_batch_sizes_that_the_engine_captures(engine, batch_size_patch):
    batch_size_patch.close()
    with mock.patch.object(startup, "run_startup_check") as check:
        check.return_value = []
        load_checked(engine, disable="head")
    sizes = set(check.call_args.args[-1])
    assert {1, 2, 4, 8, 16, 32} < sizes and max(sizes) == MAX_REQUESTS


@pytest.mark.gpu
@pytest.mark.parametrize("chip", [None, "sm_120"])
@pytest.mark.parametrize("is_sampled", [False, True])
def test_check_passes_at_the_engines_batch_sizes(
    engine, chip, is_sampled, log_lines, batch_size_patch
):
    batch_size_patch.close()
    shape = SMALL._replace(vocab_size=129280, markov_rank=256)
    with dspark.planning_for(chip) if chip else contextlib.nullcontext():
        load_checked(engine, shape, is_sampled)
    assert re.search("attention: ours.*; head: ours", log_lines[0])


@pytest.mark.host_logic
@pytest.mark.parametrize(("shape", "is_sampled"), [(SMALL, False), (V41, True)], ids=["v4", "v41"])
def test_check_leaves_no_state_or_scratch_memory(engine, device, shape, is_sampled, log_lines):
    unchecked, pages = engine.load_drafter(shape, is_sampled), []
    get_rng_state = torch.cuda.get_rng_state if device.type == "cuda" else torch.get_rng_state

    def record_pages(cache, hidden, fill_windows=ScratchCache.fill_windows):
        pages.append(weakref.ref(cache.pages[0].untyped_storage()))
        fill_windows(cache, hidden)

    states = []
    run_trial = dspark.patching.plugins.Plugin._run_trial

    def record_state(*arguments):
        states.append(get_rng_state())
        timings = run_trial(*arguments)
        states.append(get_rng_state())
        return timings

    with (
        mock.patch.object(ScratchCache, "fill_windows", record_pages),
        mock.patch.object(dspark.patching.plugins.Plugin, "_run_trial", record_state),
    ):
        checked = load_checked(engine, shape, is_sampled)
    assert log_lines[-1].endswith("attention: ours; head: ours")
    assert pages and not any(storage() for storage in pages)
    assert len(states) == 4 and all(torch.equal(state, states[0]) for state in states)
    torch.testing.assert_close(*map(engine.get_state, (checked, unchecked)), rtol=0, atol=0)
    (head,) = (head for head in heads.get_heads() if head.w1.data_ptr() == checked.w1.data_ptr())
    assert head._num_calls == 0  # or the ranks would rebuild their tables in different steps
    head.refresh()
    assert not any(head.get_counters())


def change_scale(*args, run_op=ops.paged_window_attention, **options):
    return run_op(*args[:10], 1.25 * args[10], *args[11:], **options)


def drop_bias(logits, anchors, w1, w2, top_tokens, top_biases, *args, run_op=ops.markov_draft):
    return run_op(logits, anchors, 0 * w1, w2, top_tokens, torch.zeros_like(top_biases), *args)


def drop_scores_bias(logits, anchors, tokens, w1, w2, logits_out, *_):
    logits_out.copy_(logits)


def fail_to_compile(*_, **__):
    raise RuntimeError("ptxas\n  failed")


@pytest.mark.host_logic
@pytest.mark.parametrize(
    ("op", "fault", "component", "reason"),
    [
        ("paged_window_attention", change_scale, "attention", "relative error .* got 0"),
        ("write_pages", lambda *_, **__: None, "attention", "relative error"),
        ("paged_window_attention", fail_to_compile, "attention", "RuntimeError: ptxas failed"),
        ("markov_draft", drop_bias, "head", r"\d+ of 15 tokens differ"),
        ("markov_checked_scores", drop_scores_bias, "head", r"\d+ of \d+ scores differ"),
    ],
    ids=["scale", "write", "compile", "tokens", "scores"],
)
def test_check_catches_a_faulty_kernel(
    engine, op, fault, component, reason, pop_op_calls, log_lines
):
    with mock.patch.object(ops, op, fault):
        drafter = load_checked(engine, SMALL._replace(markov_rank=4), is_sampled=True)
    assert re.search(rf"{component}: stock \(start-up check: .*{reason}", log_lines[0])
    assert log_lines[0].count("ours") == 1
    pop_op_calls()
    run_step(drafter, 1)
    assert pop_op_calls() == (
        HEAD_OPS if op in ("write_pages", *ATTENTION_OPS) else [*ATTENTION_OPS, "write_pages"]
    )


@pytest.mark.host_logic
def test_check_catches_a_hook_that_the_engine_never_calls(engine, log_lines):
    """The layer's class still has `forward`, but a call no longer reaches that of the instance."""
    layer_class = type(engine.load_drafter(SMALL, False, "all").layers[0])
    call_class_method = lambda self, *args, **options: layer_class.forward(self, *args, **options)  # noqa: E731
    with mock.patch.object(layer_class, "__call__", call_class_method):
        load_checked(engine, disable="head")
    assert re.search(r"attention: stock .*did not call our \w+.forward", log_lines[1])


@pytest.mark.host_logic
def test_check_catches_an_attribute_that_only_a_step_lacks(engine, log_lines):
    """Only the class of the metadata is known before a step, and that still declares the field."""
    adapter = importlib.import_module(f"dspark.{engine.NAME.lower()}.trials.attention")
    (cache_class,) = (c for c in ScratchCache.__subclasses__() if c.__module__ == adapter.__name__)

    def build_without_lengths(cache, lengths, build_metadata=cache_class.build_metadata):
        build_metadata(cache, lengths)
        delattr(*engine.get_lengths_field(cache))

    with mock.patch.object(cache_class, "build_metadata", build_without_lengths):
        load_checked(engine, disable="head")
    assert re.search(r"attention: stock \(start-up check: (Attribute|Type)Error", log_lines[0])


@pytest.mark.host_logic
@pytest.mark.parametrize("slow_sizes", [[3], [1, 3]])
def test_check_keeps_the_engine_where_a_kernel_is_slow(engine, slow_sizes, pop_op_calls, log_lines):
    with add_gpu_delay(["paged_window_attention", "markov_draft"], slow_sizes):
        drafter = load_checked(engine)
    status = r"ours \(stock at batch sizes 3\)" if slow_sizes == [3] else r"stock \(.*speedup: "
    assert re.search(f"attention: {status}.* head: {status}", log_lines[0])
    pop_op_calls()
    for num_requests in 1, 2:
        run_step(drafter, num_requests)
        is_ours = num_requests < slow_sizes[0] - 1
        assert [op for op in pop_op_calls() if op != "write_pages"] == (
            ATTENTION_OPS + HEAD_OPS
        ) * is_ours


@pytest.mark.host_logic
@pytest.mark.parametrize("is_faulty", [False, True])
def test_newer_release_is_patched_only_after_the_check(engine, is_faulty, log_lines):
    """`DSPARK_FORCE` does not skip the check there."""
    plugin = importlib.import_module(f"dspark.{engine.NAME.lower()}").PLUGIN
    fault = functools.partial(mock.patch.object, ops, "write_pages", fail_to_compile)
    with (
        mock.patch.dict(plugin.versions, attention=">=0.1,<0.2"),
        fault() if is_faulty else contextlib.nullcontext(),
    ):
        engine.load_drafter(SMALL, False, force="all")
    assert re.match(rf"dspark is untested with {engine.NAME} \d", log_lines[0])
    assert ("attention: stock (start-up check" if is_faulty else "attention: ours") in log_lines[1]


def test_ranks_with_different_results_end_up_alike(engine):
    """Rank 1's head is slow at 3 requests, and its attention fails in the midst of the check."""
    (results, log), (peer_results, peer_log) = run_ranks(engine, 2, draft_after_unequal_checks)
    assert results == peer_results and [is_patched for is_patched, _ in results] == [True, False]
    assert "head: ours (stock at batch sizes 3); attention: stock (rank 1: start-up check" in log
    assert "head: ours (stock at batch sizes 3); attention: stock (start-up check" in peer_log
