"""Check the plug-ins' kernels against their references at given sizes, and time them."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch

from dspark import ops, reference
from dspark.check.drafter import Drafter, HeadSpec
from dspark.check.inputs import make_attention_arguments
from dspark.config import Config
from dspark.head import MarkovHead
from dspark.testing import baseline
from dspark.testing.comparison import BF16_TOLERANCE, compute_relative_error
from dspark.testing.timing import Call, measure_graph_latency

BATCH_SIZES = (1, 16, 64)


class KernelResult(NamedTuple):
    label: str
    is_correct: bool
    summary: str
    calls: dict[str, Call]  # to time, by name


def check_kernels(
    drafter: Drafter, head: HeadSpec, page_sizes: Collection[int], has_head: bool, on_gpu: bool
) -> bool:
    """Print a line for each check, and return whether all pass. Only a GPU is timed.

    Attention is checked for each of `page_sizes`, and the head if `has_head`.
    """
    is_correct = True
    with torch.device("cuda" if on_gpu else "cpu"):
        results = [
            check_attention(Config(**drafter.attention_fields), drafter.dtype, page_size)
            for page_size in page_sizes
        ]
        if has_head:
            results.append(
                check_head(
                    head.vocab_size, head.rank, drafter.block_size, drafter.dtype, BATCH_SIZES
                )
            )
        for result in itertools.chain(*results):
            print(f"  {_format_result(result, on_gpu)}", flush=True)
            is_correct &= result.is_correct
    return is_correct


def check_attention(config: Config, dtype: torch.dtype, page_size: int) -> Iterator[KernelResult]:
    return (_check_attention_batch(config, dtype, page_size, size) for size in BATCH_SIZES)


def _check_attention_batch(
    config: Config, dtype: torch.dtype, page_size: int, num_requests: int
) -> KernelResult:
    """Write full windows and attend to them, with random inputs on the default device."""
    arguments = make_attention_arguments(config, dtype, page_size, num_requests)
    slots, reference_pages = arguments["indices"].flatten(), arguments["pages"].clone()
    context = (
        [torch.randn(len(slots), config.head_dim, dtype=dtype)], [arguments["kv_norm_weight"]],
        arguments["freqs"], slots % config.window_size, [slots],
    )  # fmt: skip
    ops.write_pages(*context, [arguments["pages"]], page_size, config.eps)
    reference.write_pages(*context, [reference_pages], page_size, config.eps)
    attend = partial(ops.paged_window_attention, **arguments)
    float64_inputs = {name: arguments[name].double() for name in ("q", "block_kv")}
    expected = reference.paged_window_attention(
        **arguments | float64_inputs | dict(pages=reference_pages)
    )
    error = compute_relative_error(attend(), expected)
    summary = f"relative error {error:.1e} (tolerance {BF16_TOLERANCE:.0e})"
    label = f"attention, page size {page_size}, batch {num_requests}"
    return KernelResult(label, error <= BF16_TOLERANCE, summary, dict(dspark=attend))


def check_head(
    vocab_size: int, rank: int, block_size: int, dtype: torch.dtype, batch_sizes: Sequence[int]
) -> Iterator[KernelResult]:
    """Draft greedily for each batch size, with random inputs on the default device."""
    # Small integers make every sum exact, so the tokens must be equal.
    w1, w2 = torch.randint(-1, 2, (2, vocab_size, rank), dtype=dtype)
    head = MarkovHead(w1, w2)
    for num_requests in batch_sizes:
        logits = (2 * rank**0.5 * torch.randn(num_requests, block_size, vocab_size)).round()
        inputs = logits.to(dtype), torch.randint(vocab_size, (num_requests,))
        expected, _ = reference.markov_draft(*inputs, w1, w2)
        num_equal, num_tokens = int((head.draft(*inputs) == expected).sum()), expected.numel()
        summary = f"{num_equal} of {num_tokens} greedy tokens equal the dense reference's"
        calls: dict[str, Call] = dict(
            dspark=partial(head.draft, *inputs),
            PyTorch=partial(baseline.markov_draft, w1, w2, *inputs),
        )
        yield KernelResult(f"head, batch {num_requests}", num_equal == num_tokens, summary, calls)


def _format_result(result: KernelResult, is_timed: bool) -> str:
    """Return one line. With `is_timed`, measure a correct result's calls with a cold L2."""
    parts = [f"{result.label}: {'ok' if result.is_correct else 'MISMATCH'}", result.summary]
    if is_timed and result.is_correct:
        for name, call in result.calls.items():
            parts.append(f"{name} {measure_graph_latency([call] * 8, cold_l2=True).median:.0f} us")
    return ", ".join(parts)
