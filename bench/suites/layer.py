"""The suites `trtllm` and `tokenspeed`: that engine's drafter, unpatched and patched.

A layer has its bf16 GEMMs and a full window. The head is greedy, on random weights. TensorRT-LLM
is a fake; its step is the slot update, the backfill, the capture projection and three layers, and
an eager step also has `prepare`. TokenSpeed runs its real modules; its context is the capture
projection and the window writes. Results are first compared with the unpatched engine in float32.
"""

import argparse
import functools
import itertools
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from types import ModuleType, SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.case import DEVICE, BenchmarkGroup, get_unique_values
from bench.models import fake_engines
from bench.models.drafter_file import DrafterFile
from bench.models.fake_engines import tokenspeed as real_tokenspeed
from bench.models.fake_engines.model import (
    NUM_EMBEDDINGS,
    V4_FLASH,
    V4_PRO,
    DSv4DSparkDraftModel,
    ModelShape,
    VanillaMarkov,
)
from bench.models.fake_engines.worker import DSparkSpecMetadata, DSv4DSparkWorker
from bench.results import OK, Problem, Row, RowKey, make_latency_metrics
from dspark import tokenspeed, trtllm
from dspark.testing import (
    Call,
    compute_relative_error,
    measure_eager_latency,
    measure_graph_latency,
)

MODELS = {"v4-flash": V4_FLASH, "v4-pro": V4_PRO}
BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)
MAX_SEQ_LEN = 2**16
HEAD_INPUT_SETS = 8  # of logits and anchors, so that a call finds neither in the L2 cache


class LayerCase(NamedTuple):
    graph_calls: Sequence[Call]
    eager_call: Call  # the work of one of `graph_calls`
    windows: Tensor | None = None


class DecodeState:
    """A worker in mid-decode. Its state and inputs depend only on `batch`, not on the dtype."""

    def __init__(self, model: DSv4DSparkDraftModel, batch: int) -> None:
        embedding, block, hidden = model.embedding, model.block_size, model.shape.hidden_size
        torch.manual_seed(batch)
        randint = functools.partial(torch.randint, device=embedding.device)

        def randn(*size: int) -> Tensor:
            return torch.randn(size, device=embedding.device).bfloat16().to(embedding.dtype)

        captured = randn(batch * (block + 1), 3 * hidden)
        self.metadata = DSparkSpecMetadata(batch, list(range(1, batch + 1)), batch, captured)
        self.attention = SimpleNamespace(max_seq_len=MAX_SEQ_LEN, num_contexts=0, num_ctx_tokens=0)
        self.worker = worker = DSv4DSparkWorker()
        worker._lazy_init(model, self.metadata, self.attention)
        self.metadata.prepare()
        self.windows = worker._kv_windows.copy_(randn(*worker._kv_windows.shape))
        worker._ctx_len.copy_(randint(worker._win, MAX_SEQ_LEN // 2, (batch + 1,)))
        worker._valid_len.fill_(worker._win)
        worker._position_initialized.fill_(True)
        self.slots, self.start_pos = worker._batch_to_slot, worker._ctx_len[:batch]
        self.inputs = randn(batch, block, hidden), randn(batch, 1, hidden), self.start_pos
        self.tokens = randint(NUM_EMBEDDINGS, (batch, block + 1))
        self.num_accepted = randint(1, block + 2, (batch,))

    def make_layer_case(self, stages: Sequence[Any], layer: Callable[..., Tensor]) -> LayerCase:
        """Rotate through the stages, so that their weights are evicted from L2."""
        calls = [
            functools.partial(layer, stage, *self.inputs, window, self.slots)
            for stage, window in zip(stages, self.windows.unbind(1), strict=True)
        ]
        return LayerCase(calls, calls[0], self.windows)


def build_trtllm_layer(model: DSv4DSparkDraftModel, batch: int) -> LayerCase:
    state = DecodeState(model, batch)
    layer = functools.partial(model._forward_stage, valid_len=state.worker._valid_len[:batch])
    return state.make_layer_case(model.mtp_layers, layer)


def build_trtllm_step(model: DSv4DSparkDraftModel, batch: int) -> LayerCase:
    state = DecodeState(model, batch)
    positions = torch.zeros_like(state.tokens)  # read only at a request's first step

    def step() -> Tensor:
        return state.worker._draft_gen_block_batched(
            model, state.metadata, state.attention, state.tokens, state.num_accepted, positions
        )

    def prepare_and_step() -> Tensor:
        state.metadata.prepare()
        return step()

    return LayerCase([step], prepare_and_step, state.windows)


def build_tokenspeed_layer(model: DSv4DSparkDraftModel, batch: int) -> LayerCase:
    state, engine_model = DecodeState(model, batch), real_tokenspeed.make_draft_model(model)

    def layer(stage: Any, *inputs: Tensor) -> Tensor:
        return sys.modules[tokenspeed.MODEL].dspark_attention_forward_batched(
            *inputs,
            freqs_cis=engine_model.freqs_cis,
            **stage._dspark_attn,
            **engine_model.attention_params,
        )

    return state.make_layer_case(engine_model.stages, layer)


def build_tokenspeed_context(model: DSv4DSparkDraftModel, batch: int) -> LayerCase:
    state, engine_model = DecodeState(model, batch), real_tokenspeed.make_draft_model(model)
    offsets = torch.arange(model.block_size, device=state.slots.device)
    hidden = state.metadata.captured_hidden_states.unflatten(0, (batch, -1))[:, :-1]
    positions, valid = state.start_pos[:, None] + offsets, offsets < state.num_accepted[:, None]

    def write_context() -> Tensor:
        engine_model.write_context_windows_batched(
            hidden, positions, state.slots, valid, state.windows, batch
        )
        return state.windows

    return LayerCase([write_context], write_context, state.windows)


@functools.lru_cache(1)
def _make_markov_head(shape: ModelShape, device: torch.device, dtype: torch.dtype) -> VanillaMarkov:
    """Use small integers, which make every sum exact, so the tokens must be equal."""
    with device:
        markov = VanillaMarkov(shape.vocab_size, shape.markov_rank).to(dtype)
    for weight in markov.parameters():
        weight.data.random_(-1, 2)
    return markov


def _make_head_case(
    model: DSv4DSparkDraftModel, batch: int, dtype: torch.dtype, draft: Callable[..., Tensor]
) -> LayerCase:
    """Give the base logits the variance of the bias, which is the hardest ratio to prune."""
    shape, device = model.shape, model.embedding.device
    torch.manual_seed(batch)
    logits = torch.randn(HEAD_INPUT_SETS, batch, model.block_size, shape.vocab_size, device=device)
    logits = logits.mul_(2 / 3 * shape.markov_rank**0.5).round_().to(dtype)
    anchors = torch.randint(shape.vocab_size, (HEAD_INPUT_SETS, batch), device=device)
    calls = [functools.partial(draft, *pair) for pair in zip(logits, anchors, strict=True)]
    return LayerCase(calls, calls[0])


def build_trtllm_head(model: DSv4DSparkDraftModel, batch: int) -> LayerCase:
    markov = _make_markov_head(model.shape, model.embedding.device, torch.float32)

    def draft(logits: Tensor, anchors: Tensor) -> Tensor:
        return model.forward_head(logits, bonus_token_ids=anchors, markov_head=markov)[0]

    return _make_head_case(model, batch, torch.bfloat16, draft)


@functools.lru_cache(1)
def _make_tokenspeed_head_arguments(shape: ModelShape, device: torch.device) -> dict[str, Any]:
    w1, w2 = _make_markov_head(shape, device, torch.bfloat16).parameters()
    return real_tokenspeed.make_head_arguments(w1, w2, shape.vocab_size)


def build_tokenspeed_head(model: DSv4DSparkDraftModel, batch: int) -> LayerCase:
    heads, device = sys.modules[tokenspeed.HEADS], model.embedding.device
    static_arguments = _make_tokenspeed_head_arguments(model.shape, device)
    candidates, _ = heads.dspark_greedy_workspace(1, batch, model.shape.vocab_size, device)
    output = torch.empty(batch, model.block_size, dtype=torch.int32, device=device)

    def draft(*inputs: Tensor) -> Tensor:
        return heads.sample_dspark_block_greedy(
            *inputs, candidates=candidates, output=output, **static_arguments
        )

    return _make_head_case(model, batch, torch.float32, draft)


class EngineSpec(NamedTuple):
    adapter: ModuleType
    install_modules: Callable[[], AbstractContextManager[None]]
    case_builders: dict[str, Callable[[DSv4DSparkDraftModel, int], LayerCase]]
    tolerance: float  # of every scope but the head, which must be exact


ENGINES = dict(
    # TensorRT-LLM's own tolerance for the layer; every GEMM rounds to bf16.
    trtllm=EngineSpec(
        trtllm,
        fake_engines.install_modules,
        dict(layer=build_trtllm_layer, step=build_trtllm_step, head=build_trtllm_head),
        2e-2,
    ),
    # A rounding to bf16 can move a value to the next FP8 value, 9% away on average, so the
    # unpatched engine's own error is 4 to 6%.
    tokenspeed=EngineSpec(
        tokenspeed,
        real_tokenspeed.install_modules,
        dict(
            layer=build_tokenspeed_layer,
            context=build_tokenspeed_context,
            head=build_tokenspeed_head,
        ),
        8e-2,
    ),
)


def measure_scopes(
    engine: EngineSpec,
    shape: ModelShape,
    batch_sizes: Sequence[int],
    device: torch.device,
    scopes: Sequence[str],
) -> Iterator[dict[str, Any]]:
    """Yield the result of each batch size, scope, implementation and mode."""
    model, fp32_model = (
        DSv4DSparkDraftModel(shape, device, dtype) for dtype in (torch.bfloat16, torch.float32)
    )
    adapter = engine.adapter
    for batch, scope in itertools.product(batch_sizes, scopes):
        adapter.unpatch()
        fp32_case = engine.case_builders[scope](fp32_model, batch)
        expected, tolerance = fp32_case.eager_call(), 0 if scope == "head" else engine.tolerance
        for impl, activate in (("unpatched", adapter.unpatch), ("patched", adapter.patch)):
            activate()
            case = engine.case_builders[scope](model, batch)
            error = compute_relative_error(case.eager_call(), expected)
            if case.windows is not None and fp32_case.windows is not None:
                keys = case.windows.flatten(0, 2), fp32_case.windows.flatten(0, 2)
                error = max(error, compute_relative_error(*keys))
            latencies = {
                "graph": measure_graph_latency(case.graph_calls),
                "eager": measure_eager_latency(case.eager_call, calls_per_sample=5),
            }
            if impl == "unpatched":
                unpatched = latencies
            for mode, latency in latencies.items():
                yield dict(
                    scope=scope, batch=batch, mode=mode, impl=impl, latency=latency, error=error,
                    speedup=unpatched[mode].median / latency.median, correct=error <= tolerance,
                )  # fmt: skip


def measure_rows(keys: Sequence[RowKey]) -> Iterator[Row]:
    problem = keys[0].problem
    engine, shape = ENGINES[problem.suite], MODELS[problem.model]
    batch_sizes, scopes = (get_unique_values(keys, name) for name in ("batch", "op"))
    with engine.install_modules(), torch.inference_mode():
        for result in measure_scopes(engine, shape, batch_sizes, DEVICE, scopes):
            metrics = make_latency_metrics(result["latency"])
            yield Row(
                problem._replace(op=result["scope"], batch=result["batch"]),
                result["impl"],
                result["mode"],
                metrics | dict(speedup=result["speedup"], error=result["error"]),
                OK if result["correct"] else "wrong: error above the tolerance",
            )


def generate_groups(
    suite: str, options: argparse.Namespace, drafter_file: DrafterFile | None
) -> Iterator[BenchmarkGroup]:
    axes = options.batch or BATCH_SIZES, ENGINES[suite].case_builders, ("unpatched", "patched")
    for model in MODELS:
        keys = [
            RowKey(Problem(suite, op, batch, model=model), impl, mode)
            for batch, op, impl, mode in itertools.product(*axes, ("graph", "eager"))
        ]
        yield BenchmarkGroup(keys, measure_rows)
