"""The step of examples/draft_step.py at V4-Flash's size, with dspark and with the baselines.

See "The whole step" in docs/benchmarks.md.
"""

import argparse
import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton
import triton.language as tl
from torch import Tensor

from bench.case import BASELINE_TOLERANCE, DEVICE, BenchmarkGroup, get_unique_values
from bench.engines import flashmla
from bench.models.drafter_file import DrafterFile
from bench.results import OK, Problem, Row, RowKey, get_status, make_latency_metrics
from bench.suites import head
from dspark.testing import Call, baseline, compute_relative_error, measure_graph_latencies
from examples import draft_step
from examples.draft_step import Drafter, ModelConfig, Stage

TP_SIZES = [1, 2, 4, 8]
FP8_WEIGHTS = ("wq_a", "wq_b", "wkv", "wo_b", "main_proj", "shared_experts")
COMPILED_METHODS = {
    Stage: ("project_qkv", "run_post_attention"),
    Drafter: ("project_context_kv", "embed_block", "compute_base_logits", "predict_confidences"),
}
STEPS_PER_GRAPH, NUM_SAMPLES = 4, 15

AttendFunction = Callable[[int, Tensor, Tensor], Any]


def make_sharded_drafter(sizes: ModelConfig, ranks: int, max_requests: int) -> Drafter:
    """Build one tensor-parallel rank's shard, with as many bytes of weights as the checkpoint."""

    def read_weight(name: str, *shape: int) -> Tensor:
        if ".experts." in name:  # bf16 at a quarter of the width has the size of FP4
            shape = (shape[0], shape[1] // 4) if ".w2." in name else (shape[0] // 4, shape[1])
        if name == "head.weight":
            shape = (shape[0] // ranks, shape[1])
        weight = draft_step.make_random_weight(name, *shape)
        return weight.to(torch.float8_e4m3fn) if any(n in name for n in FP8_WEIGHTS) else weight

    shard_sizes = sizes._replace(
        config=dataclasses.replace(sizes.config, n_heads=sizes.config.n_heads // ranks),
        o_groups=sizes.o_groups // ranks,
        moe_intermediate_size=sizes.moe_intermediate_size // ranks,
    )
    with DEVICE:
        return Drafter(read_weight, shard_sizes, max_requests)


@triton.jit
def _sinkhorn_kernel(
    scores: tl.tensor, out: tl.tensor, EPS: tl.constexpr, NUM_ITERATIONS: tl.constexpr
) -> None:
    offsets = 16 * tl.program_id(0) + 4 * tl.arange(0, 4)[:, None] + tl.arange(0, 4)[None, :]
    matrix = tl.load(scores + offsets)
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = matrix / tl.sum(matrix, 1)[:, None] + EPS
    matrix /= tl.sum(matrix, 0)[None, :] + EPS
    for _ in range(NUM_ITERATIONS - 1):
        matrix /= tl.sum(matrix, 1)[:, None] + EPS
        matrix /= tl.sum(matrix, 0)[None, :] + EPS
    tl.store(out + offsets, matrix)


def apply_fused_sinkhorn(scores: Tensor) -> Tensor:
    out, constants = (
        scores.new_empty(scores.shape),
        (draft_step.EPS, draft_step.NUM_SINKHORN_ITERATIONS),
    )
    _sinkhorn_kernel[(len(scores),)](scores.contiguous(), out, *constants, num_warps=1)
    return out


@contextlib.contextmanager
def patch_engine_kernels() -> Iterator[None]:
    """Run the rest of the step with FP8 GEMMs and fused kernels, as an engine does."""
    unit_scale = torch.ones((), device=DEVICE)

    def linear(x: Tensor, weight: Tensor) -> Tensor:
        if weight.dtype == x.dtype:
            return x @ weight.T
        return torch._scaled_mm(
            x.to(weight.dtype), weight.T, unit_scale, unit_scale, out_dtype=x.dtype
        )

    torch.compiler.reset()  # many batch sizes would exceed the recompilation limit
    options: dict[str, Any] = {"triton.autotune_pointwise": False}
    compile_method = functools.partial(
        torch.compile, fullgraph=True, dynamic=False, options=options
    )
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            mock.patch.multiple(draft_step, linear=linear, sinkhorn=apply_fused_sinkhorn)
        )
        for cls, names in COMPILED_METHODS.items():
            methods: Any = {name: compile_method(getattr(cls, name)) for name in names}
            stack.enter_context(mock.patch.multiple(cls, **methods))
        yield


class DraftStep:
    """A step of one batch, whose attention and head can be replaced or omitted.

    Whatever they return, the step continues with the results of its first run, so that every
    variant routes its tokens to the same experts.
    """

    def __init__(self, drafter: Drafter, batch: int) -> None:
        self.drafter, self.worker, self.config = drafter, drafter.worker, drafter.sizes.config
        with DEVICE, torch.compiler.set_stance("force_eager"):
            self.arguments = draft_step.prefill_requests(drafter, [self.config.window_size] * batch)
            self.tokens = torch.randint(drafter.sizes.vocab_size, (batch, self.config.block_size))
        self.recorded: dict[int, tuple[Tensor, Tensor, Tensor]] = {}  # q, block_kv and the result
        self(_do_nothing, _do_nothing)

    def __call__(self, attend: AttendFunction, draft: Call) -> None:
        def attention(stage: int, q: Tensor, block_kv: Tensor) -> Tensor:
            if stage not in self.recorded:
                self.recorded[stage] = q, block_kv, self.worker.attend(stage, q, block_kv)
            attend(stage, q, block_kv)
            return self.recorded[stage][2]

        def tokens(*_: Tensor) -> Tensor:
            draft()
            return self.tokens

        worker = SimpleNamespace(
            commit=self.worker.commit, slots=self.worker.slots, attend=attention
        )
        markov = SimpleNamespace(w1=self.drafter.head.w1, draft=tokens)
        with mock.patch.multiple(self.drafter, worker=worker, head=markov):
            self.drafter.step(*self.arguments)

    def make_flashmla_chain(self) -> AttendFunction:
        """Build the indices, `cos_sin` and keys outside the timing, which favors the chain."""
        _, num_accepted, positions, *_ = self.arguments
        drafter, (G, B) = self.drafter, self.tokens.shape
        rope_positions = (positions + num_accepted)[:, None] + torch.arange(1, B + 1, device=DEVICE)
        cos_sin = self.config.phases(rope_positions)
        windows = self.worker.export(range(G)).kv_windows
        keys = []
        for stage, (_, block_kv, _) in self.recorded.items():
            block = baseline.apply_rms_norm(block_kv, drafter.kv_norm[stage], self.config.eps)
            keys.append(torch.cat([windows[:, stage], baseline.apply_rope(block, cos_sin)], 1))
        key_indices = torch.arange(keys[0].shape[1], device=DEVICE)
        (indices,), lengths = flashmla.make_pool_indices(
            key_indices.expand(1, G, B, -1), len(key_indices)
        )
        return lambda stage, q, _: flashmla.run_chain(
            q, cos_sin, keys[stage], indices, lengths, drafter.attn_sink[stage]
        )

    def compute_attention_error(self, attend: AttendFunction) -> float:
        return max(
            compute_relative_error(attend(stage, q.clone(), block_kv), attended)
            for stage, (q, block_kv, attended) in self.recorded.items()
        )


def _do_nothing(*_: Any) -> None:
    """Replace a component that is omitted."""


def measure_batch(
    drafter: Drafter, keys: Sequence[RowKey], drafter_path: Path | None = None
) -> Iterator[Row]:
    """Yield the rows of `keys`, which share a batch size, from alternating graphs."""
    step = DraftStep(drafter, keys[0].problem.batch)

    def bind_steps(attend: AttendFunction, drafts: Sequence[Call] = (_do_nothing,)) -> list[Call]:
        return [
            functools.partial(step, attend, drafts[i % len(drafts)]) for i in range(STEPS_PER_GRAPH)
        ]

    variants: dict[Any, list[Call]] = {"rest": bind_steps(_do_nothing)}
    attend_functions: dict[str, AttendFunction] = {"ours": step.worker.attend}
    statuses = {}
    for key in keys:
        attention, head_impl = _split_impl(key.impl)
        if attention not in attend_functions:
            attend_functions[attention] = step.make_flashmla_chain()
        attend = attend_functions[attention]
        variants.setdefault(attention, bind_steps(attend))
        head_problem = key.problem._replace(op=key.problem.op.replace("step", "head"))
        case = head.build_case(head_impl, drafter_path, head_problem)
        statuses[key] = get_status(case.compute_error(case.calls[0]()), case.tolerance)
        if statuses[key] == OK:
            statuses[key] = get_status(step.compute_attention_error(attend), BASELINE_TOLERANCE)
        variants[key] = bind_steps(attend, case.calls)

    # A graph's time drifts by more than the differences that matter, so the graphs alternate.
    latencies = measure_graph_latencies(variants, NUM_SAMPLES, replays_per_sample=1)
    for key, status in statuses.items():
        rest_us = latencies["rest"].median
        without_head_us = latencies[_split_impl(key.impl)[0]].median
        parts = dict(
            rest_us=rest_us,
            attention_us=without_head_us - rest_us,
            head_us=latencies[key].median - without_head_us,
        )
        yield Row(*key, parts | make_latency_metrics(latencies[key]), status)


def _split_impl(impl: str) -> tuple[str, str]:
    """Return the implementations of attention and of the head."""
    attention, _, head_impl = impl.partition("+")
    return attention, head_impl or attention


def get_model_sizes(problem: Problem) -> ModelConfig:
    """Return V4-Flash's sizes, with the vocabulary size, rank and block size of `problem`."""
    sizes = ModelConfig()
    return sizes._replace(
        config=dataclasses.replace(sizes.config, block_size=problem.block),
        vocab_size=problem.width,
        dspark_markov_rank=problem.rank,
        dspark_noise_token_id=min(sizes.dspark_noise_token_id, problem.width - 1),
    )


def measure_rows(drafter_path: Path | None, keys: Sequence[RowKey]) -> Iterator[Row]:
    torch.set_float32_matmul_precision("high")  # for the router and the hyper-connections
    torch.manual_seed(0)
    problem, batch_sizes = keys[0].problem, get_unique_values(keys, "batch")
    drafter = make_sharded_drafter(get_model_sizes(problem), problem.ranks, max(batch_sizes))
    for batch in batch_sizes:
        with patch_engine_kernels():
            batch_keys = [key for key in keys if key.problem.batch == batch]
            yield from measure_batch(drafter, batch_keys, drafter_path)
        torch.cuda.empty_cache()


def generate_groups(
    suite: str, options: argparse.Namespace, drafter_file: DrafterFile | None
) -> Iterator[BenchmarkGroup]:
    variants = [
        ("step_greedy", f"flashmla-chain+{options.greedy_head}"),
        ("step_sampled", f"flashmla-chain+{options.sampled_head}"),
        ("step_greedy", "ours"),
        ("step_sampled", "ours"),
    ]
    fields = head.get_problem_fields(drafter_file)
    drafter_path = drafter_file.path if drafter_file else None
    for ranks in options.ranks or (1, 8):
        if ranks not in TP_SIZES:
            raise ValueError(f"--ranks: expected one of {TP_SIZES}, got {ranks}")
        keys = [
            RowKey(Problem(suite, op, batch, ranks=ranks, **fields), impl)
            for batch in options.batch or (1, 16, 64)
            for op, impl in variants
        ]
        yield BenchmarkGroup(keys, functools.partial(measure_rows, drafter_path))
