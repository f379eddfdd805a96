"""TokenSpeed's real modules, before and after the patch."""

import copy
import functools
import importlib.util
import inspect
import sys
from unittest import mock

import pytest
import torch
from adapter_harness import (
    NARROW_FLASH,
    OpRecorder,
    get_fallback_messages,
    make_layer_arguments,
    needs_tokenspeed,
)
from cases import assert_accurate, assert_same_bits

from bench.models.fake_engines import tokenspeed as real_tokenspeed
from bench.models.fake_engines.model import DSv4DSparkDraftModel, ModelShape
from bench.suites import layer as benchmark
from dspark import Config, reference, tokenspeed
from dspark.head import CHECK_INTERVAL
from dspark.testing import Latency, compute_relative_error

has_kernels = importlib.util.find_spec("tokenspeed_kernel") is not None
pytestmark = [
    needs_tokenspeed,
    pytest.mark.skipif(
        torch.cuda.is_available() and not has_kernels,
        reason="on a GPU, needs `pip install --no-deps tokenspeed-kernel==0.1.4`",
    ),
]

# The smallest sizes that its FP8 groups divide.
SMALL = ModelShape(Config(n_heads=4, head_dim=72, rope_head_dim=8, window_size=8), 128, 128, 2, 64)
parametrize_shapes = pytest.mark.parametrize(
    "shape", [pytest.param(SMALL, id="small"), pytest.param(NARROW_FLASH, marks=pytest.mark.gpu)]
)
POSITIONS = [0, 3, 127, 390]


@pytest.fixture(autouse=True)
def _engine_modules():
    with real_tokenspeed.install_modules():
        yield


@pytest.fixture
def attention():
    return sys.modules[tokenspeed.ATTENTION]


def call_layer(arguments):
    """Call the layer through the name that the model has imported."""
    return sys.modules[tokenspeed.MODEL].dspark_attention_forward_batched(**arguments)


def record_dspark_ops(call):
    with OpRecorder() as recorder:
        result = call()
    return result, [name[8:] for name in recorder.op_names if name.startswith("dspark::")]


def assert_same_keys(patched, unpatched, before, config):
    """The FP8 channels are equal, except where the summation order flips a rounding."""
    written = (unpatched != before).any(-1)
    assert torch.equal((patched != before).any(-1), written) and written.any()
    patched, unpatched, nope_dim = (
        patched[written],
        unpatched[written],
        config.head_dim - config.rope_head_dim,
    )
    assert (patched != unpatched)[:, :nope_dim].float().mean() < 1e-3
    assert_accurate(patched[:, nope_dim:], unpatched[:, nope_dim:])


@parametrize_shapes
def test_layer_matches_unpatched(attention, device, shape, caplog):
    patched = make_layer_arguments(DSv4DSparkDraftModel(shape, device), POSITIONS)
    unpatched, before = copy.deepcopy(patched), patched["kv_cache"].clone()
    fp8 = attention.dspark_fp8_quant_dequant
    with mock.patch.object(attention, fp8.__name__, wraps=fp8) as spy:
        expected = call_layer(unpatched)
        expected_low_rank = spy.call_args.args[0]
        type(spy).__module__ = real_tokenspeed.__name__  # or the patch would yield to this override
        tokenspeed.patch()
        out, names = record_dspark_ops(lambda: call_layer(patched))
    assert names == ["cute_dsl_dspark_rmsnorm_rope", "write_windows", "window_attention"]
    assert get_fallback_messages(caplog) == []
    assert_same_keys(patched["kv_cache"], unpatched["kv_cache"], before, shape.config)
    # TokenSpeed rounds q and the heads to bf16 up to seven times, and dspark once. Any one FP8
    # rounding that is omitted changes this by 2% or more.
    assert compute_relative_error(spy.call_args.args[0], expected_low_rank) < 1e-2
    # A difference of 1e-2 moves 1 value in 9 to the next FP8 value, which is 9% away.
    assert compute_relative_error(out, expected) < 0.09 * 9**-0.5 + 1e-2


def test_layer_matches_unpatched_in_float32(device):
    patched = make_layer_arguments(DSv4DSparkDraftModel(SMALL, device, torch.float32), POSITIONS)
    expected = call_layer(copy.deepcopy(patched))
    tokenspeed.patch()
    out, names = record_dspark_ops(lambda: call_layer(patched))
    assert "window_attention" in names and compute_relative_error(out, expected) < 1e-4


@parametrize_shapes
@pytest.mark.parametrize("num_rows", [5, 1])
def test_context_write_matches_unpatched(device, shape, num_rows, caplog):
    weights, config = DSv4DSparkDraftModel(shape, device), shape.config
    weights._runtime_position_ceiling = 512
    model, embedding = real_tokenspeed.make_draft_model(weights), weights.embedding
    before = torch.randn(5, config.n_stages, config.window_size, config.head_dim).to(embedding)
    hidden = torch.randn(4, 6, 3 * shape.hidden_size).to(embedding)[:, :num_rows]
    steps = torch.arange(num_rows, device=device)
    positions = torch.tensor(POSITIONS, device=device)[:, None] + steps
    valid = steps < torch.tensor([5, 0, 2, 4], device=device)[:, None]
    inputs = hidden, positions, torch.tensor([3, 1, 0, 4], device=device), valid
    model.write_context_windows_batched(*inputs, unpatched := before.clone(), 4)
    tokenspeed.patch()
    patched = before.clone()
    _, names = record_dspark_ops(lambda: model.write_context_windows_batched(*inputs, patched, 4))
    assert names == ["write_windows"] and get_fallback_messages(caplog) == []
    assert_same_keys(patched, unpatched, before, config)


class HeadHarness:
    """200 tokens in rows of 256, whose padding would win. Small integers make every sum exact."""

    def __init__(self, device):
        self.w1, self.w2 = torch.randint(-2, 3, (2, 256, 16), device=device).bfloat16()
        self.logits = torch.randint(-40, -10, (3, 5, 256), device=device).float()
        self.logits[..., 200:] = 0
        self.anchors = torch.tensor([[7, 0], [-1, 0], [199, 0]], device=device).int()[:, 0]
        self.arguments = real_tokenspeed.make_head_arguments(self.w1, self.w2, 200) | dict(
            candidates=torch.empty(2, 1, 3, 1, device=device, dtype=torch.int64),
            output=torch.empty(3, 5, device=device, dtype=torch.int32),
        )

    def sample(self, **changes):
        sample = sys.modules[tokenspeed.HEADS].sample_dspark_block_greedy
        return sample(self.logits, self.anchors, **self.arguments | changes)

    def compute_expected(self):
        weights = self.w1[:200], self.w2[:200]
        return reference.markov_draft(self.logits[..., :200], self.anchors, *weights)[0].int()

    def reload_weights(self):
        self.w2.data.neg_()
        sys.modules[tokenspeed.DRAFTER].BaseDrafter.on_target_weights_updated(None)


def test_head_matches_reference_before_and_after_reload(device, caplog):
    head = HeadHarness(device)
    tokenspeed.patch()
    head.sample()
    for _ in range(2):
        out, names = record_dspark_ops(head.sample)
        assert out is head.arguments["output"] and names == ["markov_draft"]
        assert_same_bits(out, head.compute_expected())
        head.reload_weights()
    assert get_fallback_messages(caplog) == []


@pytest.mark.gpu
def test_head_matches_unpatched_on_replay_after_reload(device):
    head, graph = HeadHarness(device), torch.cuda.CUDAGraph()
    tokenspeed.patch()
    before = head.sample().clone()
    with torch.cuda.graph(graph):
        out = head.sample()
    head.reload_weights()
    graph.replay()
    tokenspeed.unpatch()
    assert_same_bits(out, head.sample(output=torch.empty_like(out)))
    assert not torch.equal(out, before)


def test_head_falls_back_when_sharded(device, monkeypatch, caplog):
    engine = mock.Mock()
    for name in "dspark_block_greedy_step", "dspark_block_greedy_resolve":
        monkeypatch.setattr(sys.modules[tokenspeed.HEADS], name, getattr(engine, name))
        type(getattr(engine, name)).__module__ = real_tokenspeed.__name__
    candidates = torch.empty(2, 2, 3, 1, device=device, dtype=torch.int64)
    tokenspeed.patch()
    _, names = record_dspark_ops(
        lambda: HeadHarness(device).sample(candidates=candidates, partials=candidates[0, 0])
    )
    assert names == [] and engine.dspark_block_greedy_step.call_count == 5
    (line,) = get_fallback_messages(caplog)
    assert "sharded by vocabulary" in line


def test_standalone_functions_match_tokenspeed(attention, device):
    start_pos = torch.tensor([-1, 0, 1, 126, 127, 128, 1_000_000], device=device)
    indices = attention.get_dspark_topk_idxs_batched(128, 5, start_pos)
    assert_same_bits(tokenspeed.get_dspark_topk_idxs_batched(128, 5, start_pos), indices)
    q, kv, sink = (torch.randn(size, device=device) for size in [(7, 5, 4, 16), (7, 133, 16), (4,)])
    arguments = q, kv, sink, indices, 0.25
    expected = attention.dspark_sparse_attn(*arguments)
    assert_accurate(tokenspeed.dspark_sparse_attn(*arguments), expected)


def get_functions():
    owners = [sys.modules[name] for name in real_tokenspeed.MODULES]
    owners += [owners[0].DeepseekV4DSparkModel, owners[3].BaseDrafter]
    return [[f for f in vars(owner).values() if inspect.isfunction(f)] for owner in owners]


def test_patch_is_idempotent_and_reversible():
    originals = get_functions()
    report = tokenspeed.patch()
    patched = get_functions()
    assert report.ours == ("attention", "slots", "head") and patched != originals
    assert (tokenspeed.patch(), get_functions()) == (report, patched)
    assert (tokenspeed.unpatch(), get_functions()) == (report.replaced, originals)


def test_layer_falls_back_and_logs_once_on_unsupported_dtype(device, caplog):
    arguments = make_layer_arguments(DSv4DSparkDraftModel(SMALL, device), POSITIONS)
    arguments["freqs_cis"] = arguments["freqs_cis"].cdouble()
    expected = call_layer(arguments)
    tokenspeed.patch()
    for _ in range(2):
        assert_same_bits(call_layer(arguments), expected)
    (line,) = get_fallback_messages(caplog)
    assert "torch.complex128" in line


@pytest.mark.parametrize(
    ("old", "new", "difference"),
    [
        ("_quantize_dspark_non_rope(", "_quantize_all(", "does not use _quantize_dspark_non_rope"),
        ("slots: torch.Tensor,", "slots: torch.Tensor, lengths=None,", "differ in lengths"),
    ],
)
def test_patch_raises_or_skips_attention_on_unknown_layer(attention, old, new, difference):
    source = inspect.getsource(attention.dspark_attention_forward_batched)
    exec(source.replace(old, new), vars(attention))
    before = get_functions()
    with pytest.raises(tokenspeed.UnknownUpstreamError, match=difference):
        tokenspeed.patch()
    assert get_functions() == before
    assert tokenspeed.patch(strict=False).ours == ("slots", "head")


def test_patch_skips_all_components_on_unknown_release(monkeypatch):
    monkeypatch.setattr("importlib.metadata.version", lambda _: "0.2.0")
    before, report = get_functions(), tokenspeed.patch(strict=False)
    assert get_functions() == before and "found 0.2.0" in report.left["head"]


def test_benchmark_checks_every_patched_row(device, monkeypatch):
    for function_name in "measure_graph_latency", "measure_eager_latency":
        monkeypatch.setattr(benchmark, function_name, lambda *_, **__: Latency(1, 1, 1))
    engine = benchmark.ENGINES["tokenspeed"]

    def get_correct_flags():
        rows = benchmark.measure_scopes(engine, SMALL, [2], device, ["layer", "context"])
        return [row["correct"] for row in rows if row["impl"] == "patched"]

    assert get_correct_flags() == [True] * 4
    monkeypatch.setattr("dspark.ops.write_windows", lambda *_: None)
    assert get_correct_flags() == [False] * 4


def test_patch_yields_to_a_wrapped_helper(attention):
    normalize = attention._normalize_query_per_head
    attention._normalize_query_per_head = functools.wraps(normalize)(lambda *a: 2 * normalize(*a))
    report = tokenspeed.patch()
    assert report.ours == ("slots", "head")
    assert "_normalize_query_per_head is overridden by" in report.left["attention"]


def test_step_hook_rebuilds_table_after_untracked_write(device):
    head, buffers = HeadHarness(device), sys.modules[tokenspeed.INPUT_BUFFERS].InputBuffers
    buffers.fill_input_buffers = lambda self: None
    tokenspeed.patch()
    head.sample()
    head.w2.data.neg_()
    for _ in range(2 * CHECK_INTERVAL):
        buffers.fill_input_buffers(None)
    assert_same_bits(head.sample(), head.compute_expected())
