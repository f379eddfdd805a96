"""The suite of the Markov head, with its weights, its table and the logits all cold in L2."""

import functools
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from bench.case import (
    DEVICE,
    REDUCED_INPUT_SETS,
    BenchmarkCase,
    BenchmarkJob,
    bind_input_sets,
    compile_static,
    make_grid,
    make_jobs,
    randn,
)
from bench.engines.heads import make_sglang_head, make_vllm_head
from bench.models.drafter_file import DrafterFile, load_head_inputs
from bench.results import Problem
from dspark import MarkovHead, reference
from dspark.reference.markov import compute_gumbel_noise, generate_random_bits
from dspark.testing import baseline, compute_relative_error

NUM_POOL_REQUESTS = 1024  # that the calls rotate through
MAX_CHECKED_REQUESTS = 64
TOLERANCE = 2**-7  # one flipped rounding of a bf16 score
V4_FLASH_SIZES = dict(width=129280, rank=256, block=5)
# Other models' sizes, which are reached by enlarging a drafter of V4-Flash's sizes.
ENLARGED_SIZES = dict(rank=512), dict(width=151936, block=7), dict(width=262272)


class HeadWorkload(NamedTuple):
    head: MarkovHead
    logits: Tensor
    anchors: Tensor
    temperature: float


def get_problem_fields(drafter_file: DrafterFile | None) -> dict[str, Any]:
    """Return the sizes of `drafter_file`, or without one V4-Flash's sizes and random inputs."""
    if drafter_file is None:
        return dict(V4_FLASH_SIZES, inputs="random")
    _, width, rank, block, _ = drafter_file
    return dict(width=width, rank=rank, block=block, inputs="trained")


@functools.lru_cache(1)
def _make_workload(problem: Problem, num_requests: int, drafter_path: Path | None) -> HeadWorkload:
    if problem.inputs in ("trained", "padded"):
        assert drafter_path is not None
        sizes = problem.width, problem.rank, problem.block
        w1, w2, logits, anchors = load_head_inputs(drafter_path, DEVICE, *sizes)
        if problem.inputs == "padded":  # half of the rows, alternating zeros and NaN
            logits[1::4], logits[3::4], anchors[1::2] = 0, torch.nan, -1
        return HeadWorkload(MarkovHead(w1, w2), logits, anchors, 1.0)
    # Among normal inputs, a base and a bias of equal variance leave the most candidates.
    w1 = randn(problem, problem.width, problem.rank) * problem.rank**-0.5
    w2 = randn(problem, problem.width, problem.rank)
    logits = randn(problem, num_requests, problem.block, problem.width)
    anchors = torch.randint(problem.width, (num_requests,), device=DEVICE)
    if problem.inputs == "random":
        return HeadWorkload(MarkovHead(w1, w2), logits, anchors, 1.0)
    w1[1:] = w1[0].clone()
    return HeadWorkload(MarkovHead(w1, w2), logits.mul_(0.01).sub_(w2 @ w1[0]), anchors, 0.02)


def _compute_draft_error(
    head: MarkovHead, inputs: list[Any], tokens: Tensor, has_reference_noise: bool
) -> float:
    """Return the larger of a token's score gap to the best token and the error of `logits_out`."""
    active_rows = (inputs[1][:MAX_CHECKED_REQUESTS] >= 0).nonzero()[:, 0]
    checked: Any = (tensor if tensor is None else tensor[active_rows] for tensor in inputs)
    logits, anchors, temperature, seeds, positions, logits_out = checked
    scores = torch.empty_like(logits if logits_out is None else logits_out)
    tokens = tokens[active_rows].long()
    fp32_sum = scores.dtype != logits.dtype  # as in SGLang's sampler
    reference.markov_scores(logits, anchors, tokens, head.w1, head.w2, scores, fp32_sum)
    error = 0.0
    if logits_out is not None:
        error = compute_relative_error(logits_out - logits, scores - logits)
    perturbed_scores = scores.float()
    if temperature is not None:
        if not has_reference_noise:
            return error
        bits = [
            generate_random_bits(seeds, positions, k, len(head.w2)) for k in range(tokens.shape[1])
        ]
        noise = temperature[:, None, None] * compute_gumbel_noise(torch.stack(bits, 1))
        perturbed_scores = perturbed_scores + noise
    gap = perturbed_scores.amax(2) - perturbed_scores.gather(2, tokens[..., None])[..., 0]
    return max(error, (gap / (logits.abs() + scores.abs()).amax(2)).max().item())


def _make_op_head(head: MarkovHead, _: Problem) -> Any:
    weights = head.w1, head.w2, head.top_tokens, head.top_biases
    return lambda logits, anchors: torch.ops.dspark.markov_draft(logits, anchors, *weights)[0]


# Each returns a function with the parameters of `MarkovHead.draft`.
HEAD_FACTORIES: dict[str, Callable[[MarkovHead, Problem], Any]] = {
    "ours": lambda head, _: head.draft,
    "ours-op": _make_op_head,
    "pytorch": lambda head, _: functools.partial(baseline.markov_draft, head.w1, head.w2),
    "sglang": make_sglang_head,
    "vllm": make_vllm_head,
}


def build_case(impl: str, drafter_path: Path | None, problem: Problem) -> BenchmarkCase:
    batch = problem.batch
    num_requests = max(NUM_POOL_REQUESTS, batch) if DEVICE.type == "cuda" else 2 * batch
    workload = _make_workload(problem._replace(op="", batch=0), num_requests, drafter_path)
    head, logits, anchors, _ = workload
    if len(logits) < batch:
        raise ValueError(f"{drafter_path}: expected at least {batch} requests, got {len(logits)}")
    num_sets = min(REDUCED_INPUT_SETS, len(logits) // batch)
    inputs: list[Any] = [tensor.split(batch)[:num_sets] for tensor in (logits, anchors)]
    if problem.op == "head_sampled":
        rows = torch.arange(batch, device=DEVICE)
        temperature = torch.full_like(rows, workload.temperature, dtype=torch.float32)
        inputs += [temperature, rows, rows, torch.empty_like(inputs[0][0])]
    draft = HEAD_FACTORIES[impl.removesuffix("-compiled")](head, problem)
    function = compile_static(lambda *tensors: draft(*tensors)) if "compiled" in impl else draft
    first_set = [
        *(value[0] if isinstance(value, tuple) else value for value in inputs),
        *[None] * 4,
    ]

    def compute_error(result: Any) -> float:
        tokens, logits_out = result if isinstance(result, tuple) else (result, first_set[5])
        return _compute_draft_error(head, [*first_set[:5], logits_out], tokens, "ours" in impl)

    return BenchmarkCase(bind_input_sets(function, *inputs), compute_error, TOLERANCE, cold_l2=True)


def generate_jobs(drafter_file: DrafterFile | None = None) -> Iterator[BenchmarkJob]:
    """Give the `trained` and `padded` problems the sizes of `drafter_file`.

    A file that has V4-Flash's sizes but for a larger block is also timed at V4-Flash's block size.
    """
    drafter_path = drafter_file.path if drafter_file else None
    trained = get_problem_fields(drafter_file) | dict(inputs="trained")
    truncated = trained | dict(block=min(trained["block"], V4_FLASH_SIZES["block"]))
    has_v4_flash_sizes = V4_FLASH_SIZES.items() <= truncated.items()
    block_sizes = {trained["block"], (truncated if has_v4_flash_sizes else trained)["block"]}

    def get_builders(*impls: str) -> dict[str, Any]:
        return {impl: functools.partial(build_case, impl, drafter_path) for impl in impls}

    def make_problems(batch_sizes: Sequence[int], **overrides: Any) -> list[list[Problem]]:
        axes = {name: [value] for name, value in (trained | overrides).items()}
        if "block" not in overrides:
            axes["block"] = sorted(block_sizes)
        ops = "head_greedy", "head_sampled"
        return [make_grid("head", op, **axes, batch=batch_sizes) for op in ops]

    greedy, sampled = make_problems((1, 3, 8, 16, 27, 64, 256, 1024))
    yield from make_jobs(greedy + sampled, get_builders("ours"))
    greedy, sampled = make_problems([16])
    yield from make_jobs(greedy + sampled, get_builders("ours", "pytorch"), "eager", "host")
    yield from make_jobs(greedy, get_builders("ours-op"), "graph", "host")
    compiled_builders = get_builders("ours-compiled", "pytorch-compiled")
    yield from make_jobs(greedy + sampled, compiled_builders, "graph", "eager")
    greedy, sampled = make_problems((1, 16, 64, 256))
    yield from make_jobs(greedy + sampled, get_builders("pytorch", "sglang"))
    yield from make_jobs(sampled, get_builders("vllm"))
    for inputs in ("padded", "random", "hostile"):
        sizes = {} if inputs == "padded" else V4_FLASH_SIZES
        greedy, sampled = make_problems((1, 16, 64, 256), inputs=inputs, **sizes)
        yield from make_jobs(greedy + sampled, get_builders("ours"))
    if has_v4_flash_sizes:
        for sizes in ENLARGED_SIZES:
            greedy, sampled = make_problems((1, 16, 64), **V4_FLASH_SIZES | sizes)
            yield from make_jobs(greedy + sampled, get_builders("ours", "pytorch"))
