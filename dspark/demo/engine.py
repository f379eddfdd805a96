"""A minimal engine for the demo: static input buffers, and a CUDA graph for each batch size."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from dspark.config import Config
from dspark.demo.trace import TraceStep, get_max_chunk_length
from dspark.testing import capture_graph


class DemoInputs:
    """Random tensors in place of the outputs of an engine's projections and of its verifier."""

    def __init__(self, config: Config, num_slots: int, device: torch.device) -> None:
        num_stages, block_size, head_dim = config.n_stages, config.block_size, config.head_dim
        randn = functools.partial(torch.randn, dtype=torch.bfloat16, device=device)
        self.weights = (
            1 + 0.1 * randn(num_stages, head_dim),
            randn(num_stages, config.n_heads).float(),
        )
        self.prompt_kv = randn(num_slots * get_max_chunk_length(config), num_stages, head_dim)
        self.kv = randn(num_slots, block_size + 1, num_stages, head_dim)
        self.q = randn(num_stages, num_slots, block_size, config.n_heads, head_dim)
        self.block_kv = randn(num_stages, num_slots, block_size, head_dim)
        self.verifier_output = torch.ones(2, num_slots, dtype=torch.int64, device=device)

    def randomize(self, step: TraceStep) -> None:
        for tensor in (self.prompt_kv, self.kv, self.q, self.block_kv):
            tensor.normal_()
        self.verifier_output.copy_(torch.tensor([step.num_accepted, step.positions]))

    def prefill(self, worker: Any, step: TraceStep) -> None:
        if step.prefill_ids:
            kv = self.prompt_kv[: sum(step.chunk_lengths)]
            worker.prefill(step.prefill_ids, step.chunk_starts, step.chunk_lengths, kv)

    def commit(self, worker: Any, batch_size: int) -> None:
        worker.commit(self.kv[:batch_size], *self.verifier_output[:, :batch_size])

    def attend(self, worker: Any, rows: slice) -> list[Tensor]:
        stages = enumerate(zip(self.q[:, rows], self.block_kv[:, rows], strict=True))
        return [worker.attend(stage, q, block_kv) for stage, (q, block_kv) in stages]


class DemoEngine:
    """Runs `trace` on `worker`. On a GPU, every decode step is one CUDA graph replay."""

    def __init__(self, worker: Any, inputs: DemoInputs, trace: Sequence[TraceStep]) -> None:
        self._worker, self._inputs, self._trace = worker, inputs, trace
        self._verifier_outputs = [
            inputs.verifier_output.new_tensor([step.num_accepted, step.positions]) for step in trace
        ]
        batch_sizes = {step.padded_batch_size for step in trace} - {0}
        self._decode_functions = {size: self._make_decode_function(size) for size in batch_sizes}

    def _make_decode_function(self, batch_size: int) -> Callable[[], list[Tensor]]:
        def decode() -> list[Tensor]:
            self._inputs.commit(self._worker, batch_size)
            return self._inputs.attend(self._worker, slice(batch_size))

        if not self._inputs.kv.is_cuda:
            return decode
        self._worker.prepare([], pad_to=batch_size)
        decode()
        graph, [outputs] = capture_graph([decode])

        def replay() -> list[Tensor]:
            graph.replay()
            return outputs

        return replay

    def run_step(self, step: TraceStep) -> list[Tensor]:
        """Run `step`, and return each stage's attention output."""
        outputs = []
        self._inputs.prefill(self._worker, step)
        if step.decode_ids:
            self._worker.prepare(step.decode_ids, pad_to=step.padded_batch_size)
            outputs = self._decode_functions[step.padded_batch_size]()
        self._worker.release(step.finished_ids)
        return outputs

    def run_trace(self) -> None:
        for step, output in zip(self._trace, self._verifier_outputs, strict=True):
            self._inputs.verifier_output.copy_(output)
            self.run_step(step)
