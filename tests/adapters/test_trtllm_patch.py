"""What `dspark.trtllm.patch` replaces, skips, falls back on and rejects, on the fake engine."""

import functools
import inspect
import operator
import textwrap
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from adapter_harness import (
    TINY_SHAPE,
    FakeExecutor,
    OpRecorder,
    get_fallback_messages,
    make_layer_arguments,
)
from cases import assert_same_bits

from bench.models import fake_engines
from bench.models.fake_engines import model, worker
from dspark import trtllm
from dspark.ops.registry import OPS
from dspark.patching import overrides

ATTENTION = "dspark_attention_forward_batched"
OWNERS = model, model.DSv4DSparkDraftModel, worker.DSv4DSparkWorker, worker.DSparkSpecMetadata
OWNERS += (model.DSv4DSparkForCausalLM,)


@pytest.fixture(autouse=True)
def _engine_modules():
    with fake_engines.install_modules():
        yield


@pytest.fixture(autouse=True)
def _trust_this_module(monkeypatch):
    """The functions that these tests put into the engine simulate other versions of it."""
    monkeypatch.setattr(overrides, "TRUSTED_PACKAGES", {*overrides.TRUSTED_PACKAGES, __name__})


@pytest.fixture
def arguments(device):
    layer = make_layer_arguments(
        model.DSv4DSparkDraftModel(TINY_SHAPE, device, torch.float32), [3, 20]
    )
    return layer | dict(valid_len=layer["start_pos"])


def get_functions():
    members = (member for owner in OWNERS for member in vars(owner).items())
    return {name: value for name, value in members if inspect.isfunction(value)}


def is_layer_patched(arguments):
    with OpRecorder() as recorder:
        model.dspark_attention_forward_batched(**arguments)
    return "dspark::window_attention" in recorder.op_names


def replace_parameters(function, change):
    """Wrap `function` with another signature. The wrapper drops the new keywords."""
    signature = inspect.signature(function)

    def changed(*args, **kwargs):
        return function(*args, **{k: v for k, v in kwargs.items() if k in signature.parameters})

    changed.__signature__ = inspect.Signature(change(list(signature.parameters.values())))
    return functools.wraps(function)(changed)


def make_option(name, default):
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default)


def test_patch_is_idempotent_and_reversible():
    originals = get_functions()
    report = trtllm.patch()
    patched = get_functions()
    changed = {name for name in originals if patched[name] is not originals[name]}
    assert changed == {name.rpartition(".")[2] for name in report.replaced}
    assert changed == {
        ATTENTION,
        "write_context_windows",
        "write_context_windows_batched",
        "_advance_generation_state",
        "_assign_slot",
        "_seed_context_windows",
        "prepare",
        "dspark_propose",
        "forward_head",
        "load_weights",
    }
    assert (trtllm.patch(), get_functions()) == (report, patched)
    assert (trtllm.unpatch(), get_functions()) == (report.replaced, originals)
    assert trtllm.unpatch() == ()


def test_patched_step_calls_dspark_ops(device):
    trtllm.patch()
    engine = FakeExecutor(device)
    engine.load_batch(decodes={1: (5, 2)})
    with OpRecorder() as recorder:
        engine.run_batch()
    dspark_ops = [name.removeprefix("dspark::") for name in recorder.op_names if "dspark::" in name]
    stage = ["cute_dsl_dspark_rmsnorm_rope", "write_windows", "window_attention"]
    assert dspark_ops == [
        *["reset_slots"] * 3,
        "advance_slots",
        "cute_dsl_dspark_backfill",
        *stage * 3,
    ]


def _assign_with_new_state(self, req_id, reset):
    self._draft_history[req_id] = []
    return self._release_slot(req_id)


def _release_with_new_state(self, request):
    self._ages.pop()


_release_with_new_state.__module__ = worker.__name__  # only the engine's helpers are followed


def _advance_without_valid_len(self, slots, num_accepted_tokens, input_positions):
    return self._ctx_len[slots], self._position_initialized[slots] % self._win


def _make_layer_variant(change):
    return replace_parameters(model.dspark_attention_forward_batched, change)


@pytest.mark.parametrize(
    ("owner", "name", "value", "difference"),
    [
        (worker, "DSv4DSparkWorker", None, "has no class DSv4DSparkWorker"),
        (OWNERS[2], "_assign_slot", _assign_with_new_state, "_assign_slot uses _draft_history"),
        (OWNERS[2], "_release_slot", _release_with_new_state, "prepare uses _ages"),
        (OWNERS[2], "_advance_generation_state", _advance_without_valid_len, "not use _valid_len"),
        (OWNERS[1], "_forward_stage", lambda self: None, "not called by .*_forward_stage"),
        (model, ATTENTION, _make_layer_variant(lambda p: p[:6] + p[7:]), "differ in wq_a"),
        (
            model,
            ATTENTION,
            _make_layer_variant(lambda p: [*p[:5], p[5].replace(name="lengths"), *p[6:]]),
            "differ in lengths=None",
        ),
        (model, ATTENTION, _make_layer_variant(lambda p: [p[1], p[0], *p[2:]]), "their order"),
        (
            model,
            ATTENTION,
            _make_layer_variant(lambda p: [*p, make_option("yarn", 4.0)]),
            "yarn=4.0",
        ),
        (
            model,
            ATTENTION,
            _make_layer_variant(lambda p: [*p[:-1], make_option(p[-1].name, False)]),
            "q_b_n",
        ),
    ],
    ids="class state helper missing caller removed renamed order option default".split(),  # noqa: SIM905
)
def test_patch_raises_and_changes_nothing_on_unknown_upstream(
    monkeypatch, owner, name, value, difference
):
    monkeypatch.setattr(owner, name, value)
    before = get_functions()
    with pytest.raises(trtllm.UnknownUpstreamError, match=difference):
        trtllm.patch()
    assert get_functions() == before


def test_patch_raises_import_error_without_engine(monkeypatch):
    with monkeypatch.context() as context, pytest.raises(ModuleNotFoundError, match="absent"):
        context.setattr(trtllm.patches, "MODEL", "absent.models")
        trtllm.patch()


def test_patch_raises_on_missing_engine_module(monkeypatch):
    monkeypatch.setattr(trtllm.patches, "WORKER", "bench.models.fake_engines.absent")
    with pytest.raises(trtllm.UnknownUpstreamError, match=r"module .*absent is missing"):
        trtllm.patch()
    monkeypatch.undo()


def test_patch_supports_release_without_q_b_norm_enabled(monkeypatch, arguments):
    monkeypatch.setattr(model, ATTENTION, _make_layer_variant(lambda p: p[:-1]))
    trtllm.patch()
    assert is_layer_patched(arguments)


def test_layer_falls_back_when_unknown_option_is_set(monkeypatch, arguments, caplog):
    monkeypatch.setattr(
        model, ATTENTION, _make_layer_variant(lambda p: [*p, make_option("qkv_proj", None)])
    )
    trtllm.patch()
    assert is_layer_patched(arguments) and is_layer_patched(arguments | dict(qkv_proj=None))
    assert not any(is_layer_patched(arguments | dict(qkv_proj=print)) for _ in range(2))
    (line,) = get_fallback_messages(caplog)
    assert ATTENTION in line and "qkv_proj" in line


def test_layer_falls_back_on_unsupported_dtype(arguments, caplog):
    arguments["freqs_cis"] = arguments["freqs_cis"].to(torch.complex128)
    expected = model.dspark_attention_forward_batched(**arguments)
    trtllm.patch()
    assert_same_bits(model.dspark_attention_forward_batched(**arguments), expected)
    (line,) = get_fallback_messages(caplog)
    assert "freqs_cis: expected dtype torch.complex64" in line


def install_spy(monkeypatch, owner, name):
    """Replace the engine's function with a spy that passes the checks and only records calls."""
    calls = []
    spy = functools.wraps(getattr(owner, name))(lambda *args, **kwargs: calls.append(name))
    monkeypatch.setattr(owner, name, spy)
    return calls


# What an engine holds instead of a weight that it has fused, quantized or packed.
parametrize_unsupported_weights = pytest.mark.parametrize(
    "change",
    [lambda _: None, lambda _: torch.nn.Identity(), lambda w: w.char(), lambda w: w[None]],
    ids=["None", "callable", "dtype", "shape"],
)


@parametrize_unsupported_weights
def test_layer_falls_back_on_any_unsupported_tensor(monkeypatch, arguments, caplog, change):
    calls, before = install_spy(monkeypatch, model, ATTENTION), arguments["kv_cache"].clone()
    names = [name for name, value in arguments.items() if torch.is_tensor(value)]
    names.remove("valid_len")  # which may be None
    trtllm.patch()
    for name in names:
        changed = {name: change(arguments[name].real)}
        model.dspark_attention_forward_batched(**arguments | changed, persist=True)
        assert f": {name}: expected" in get_fallback_messages(caplog)[-1]
    assert len(calls) == len(names) == 14
    assert_same_bits(arguments["kv_cache"], before)


@parametrize_unsupported_weights
@pytest.mark.parametrize("name", ["wkv", "kv_norm_w"])
def test_window_write_falls_back_on_unsupported_weight(monkeypatch, device, caplog, name, change):
    calls = install_spy(monkeypatch, model.DSv4DSparkDraftModel, "write_context_windows_batched")
    engine = FakeExecutor(device)
    weights = engine.model.mtp_layers[-1]._dspark_attn
    weights[name] = change(weights[name])
    trtllm.patch()
    engine.run_step({1: range(3)})
    (line,) = get_fallback_messages(caplog)
    assert f": {name}: expected" in line
    assert len(calls) == 1 and not engine.worker._kv_windows.any()


@pytest.mark.parametrize("error", [TypeError, ValueError])
@pytest.mark.parametrize("location", ["adapter", "plan"])
def test_patch_propagates_internal_error_without_fallback(
    monkeypatch, arguments, caplog, error, location
):
    bug = mock.Mock(side_effect=error("a bug"))
    if location == "adapter":
        monkeypatch.setattr("dspark.patching.layer.linear", bug)
    else:
        monkeypatch.setattr(OPS["window_attention"], "planner", bug)
        monkeypatch.setattr(OPS["window_attention"], "plan_cache", {})
    trtllm.patch()
    with pytest.raises(error, match="a bug"):
        model.dspark_attention_forward_batched(**arguments)
    assert get_fallback_messages(caplog) == []


def test_slots_fall_back_with_parallel_drafting(device, caplog):
    trtllm.patch()
    engine = FakeExecutor(device)
    engine.worker._parallel = SimpleNamespace(enabled=True)
    engine.run_step({1: range(3)})
    assert engine.get_lengths(1) == [(3, 3)]
    assert len(get_fallback_messages(caplog)) == 3
    assert all("parallel drafting" in line for line in get_fallback_messages(caplog))


def test_seeding_raises_engine_error_on_invalid_capture_length(device):
    trtllm.patch()
    engine = FakeExecutor(device)
    with pytest.raises(ValueError, match="context_capture_lens: expected at most 3, got 4"):
        engine.run_step({1: range(3)}, capture_lens=(4,))
    assert engine.worker._req_to_slot == {}


@pytest.mark.parametrize(
    ("attention", "preparation", "replace_fused", "is_patched"),
    [
        (True, True, False, False),  # Blackwell
        (True, True, True, True),
        (False, True, False, True),  # Hopper, or 64 heads
        (True, False, False, True),
    ],
)
def test_layer_falls_back_to_upstream_fused_kernels_unless_replaced(
    monkeypatch, arguments, caplog, attention, preparation, replace_fused, is_patched
):
    def is_attention_supported(q, kv_cache, valid_len, attn_sink, inverse_rope_freqs):
        assert (q.shape, inverse_rope_freqs.shape) == ((2, 5, 4, 8), (2, 5, 2, 2))
        return attention

    def is_preparation_supported(main_x, block_x, weight, main_freqs, block_freqs, *ring):
        shapes = [tensor.shape for tensor in (main_x, block_x, weight, main_freqs, block_freqs)]
        assert (shapes, len(ring)) == ([(2, 1, 8), (2, 5, 8), (8,), (2, 2, 2), (10, 2, 2)], 3)
        return preparation

    for name, value in [
        ("IS_CUTLASS_DSL_AVAILABLE", True),
        ("is_fused_dsv4_dspark_attention_supported", is_attention_supported),
        ("is_fused_dspark_attention_preparation_supported", is_preparation_supported),
    ]:
        monkeypatch.setattr(model, name, value, raising=False)
    trtllm.patch(replace_fused=replace_fused)
    assert is_layer_patched(arguments) == is_patched
    assert ["replace_fused" in line for line in get_fallback_messages(caplog)] == [True] * (
        not is_patched
    )
    assert is_layer_patched(arguments | dict(valid_len=None))  # upstream's kernel needs valid_len


def _make_prepare_with_pauses(lookup):
    """Return a version of the fake's `prepare` that keeps the windows of paused requests."""
    source = textwrap.dedent(inspect.getsource(worker.DSparkSpecMetadata.prepare))
    changed = source.replace("req_id not in ids", f"req_id not in [*ids, *{lookup}]")
    assert changed != source
    exec(changed, vars(worker), defined := {})
    return defined["prepare"]


@pytest.mark.parametrize(
    "lookup", ["self.paused_ids", "getattr(self, 'paused_ids', ())", "paused_ids(self)"]
)
def test_patch_skips_slots_when_engine_pauses_requests(monkeypatch, device, arguments, lookup):
    monkeypatch.setattr(worker.DSparkSpecMetadata, "prepare", _make_prepare_with_pauses(lookup))
    monkeypatch.setattr(worker, "paused_ids", operator.attrgetter("paused_ids"), raising=False)
    with pytest.raises(trtllm.UnknownUpstreamError, match=r"slots: .*prepare uses paused_ids"):
        trtllm.patch()
    assert trtllm.patch(strict=False).ours == ("attention", "head")
    assert is_layer_patched(arguments)
    engine = FakeExecutor(device)
    engine.metadata.paused_ids = {1}
    engine.run_step({1: range(3), 2: range(4)})
    before = engine.copy_state()[1]
    engine.run_step(decodes={2: (4, 1)})
    for actual, expected in zip(engine.copy_state()[1], before, strict=True):
        assert_same_bits(actual, expected)


def test_patch_applies_attention_and_head_on_newest_version(monkeypatch, arguments, caplog):
    """It passes every new option in every call: two as tensors, and the rest disabled."""
    hints = dict.fromkeys(["rope_metadata", "ring_attention_metadata"], (arguments["slots"],))
    disabled_options = dict(qkv_proj=None, block_tables=None, use_fused_output_projection=False)
    options = [make_option(name, None) for name in hints | disabled_options]
    monkeypatch.setattr(model, ATTENTION, _make_layer_variant(lambda p: [*p, *options]))
    fused = lambda self, slots, accepted_tokens, num_accepted_tokens, gen_start: 0  # noqa: E731
    monkeypatch.setattr(worker.DSv4DSparkWorker, "_advance_generation_state", fused)
    report = trtllm.patch()
    assert report.ours == ("attention", "head") and "fused kernel" in report.left["slots"]
    assert (
        is_layer_patched(arguments | hints | disabled_options)
        and get_fallback_messages(caplog) == []
    )
    assert not is_layer_patched(
        arguments | hints | disabled_options | dict(block_tables=arguments["slots"])
    )
    assert "block_tables" in get_fallback_messages(caplog)[0]
