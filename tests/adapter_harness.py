"""Drafters for the tests of the engine adapters, built from the fake of TensorRT-LLM."""

import dataclasses
import importlib.util
import itertools
from types import SimpleNamespace

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from bench.models.fake_engines.model import (
    NUM_EMBEDDINGS,
    V4_FLASH,
    DSv4DSparkDraftModel,
    ModelShape,
)
from bench.models.fake_engines.worker import DSparkSpecMetadata, DSv4DSparkWorker
from dspark import Config

# The shape of upstream's unit tests, with the block size of its worker tests.
TINY_SHAPE = ModelShape(Config(n_heads=4, head_dim=8, rope_head_dim=4, window_size=8), 12, 6, 2, 5)
# V4-Flash's attention between small projections.
NARROW_FLASH = dataclasses.replace(V4_FLASH, hidden_size=256, q_rank=128, o_rank=32)

needs_tokenspeed = pytest.mark.skipif(
    importlib.util.find_spec("tokenspeed") is None,
    reason="needs `pip install --no-deps tokenspeed==0.1.1`",
)
parametrize_shapes = pytest.mark.parametrize(
    ("shape", "dtype", "tolerance"),
    [
        pytest.param(TINY_SHAPE, torch.float32, 1e-4, id="tiny"),
        pytest.param(NARROW_FLASH, torch.bfloat16, 2e-2, id="flash", marks=pytest.mark.gpu),
    ],
)


def make_layer_arguments(model, positions, stage=1):
    """Return the arguments of `dspark_attention_forward_batched`, on one stage's windows."""
    config, embedding, num_rows = model.shape.config, model.embedding, len(positions)
    windows = torch.randn(num_rows + 1, config.n_stages, config.window_size, config.head_dim).to(
        embedding
    )
    model._runtime_position_ceiling = 512
    return dict(
        x=torch.randn(num_rows, config.block_size, model.shape.hidden_size).to(embedding),
        main_x=torch.randn(num_rows, 1, model.shape.hidden_size).to(embedding),
        start_pos=torch.tensor(positions, dtype=torch.int64, device=embedding.device),
        kv_cache=windows[:, stage],
        slots=torch.arange(num_rows, device=embedding.device).flip(0),
        freqs_cis=model._dspark_freqs_table(embedding.device),
        **model.mtp_layers[stage]._dspark_attn,
        **model._attn_params,
    )


def get_fallback_messages(caplog):
    """Return the log messages about calls that fell back to the engine."""
    return [line for line in caplog.messages if line.startswith("dspark falls back")]


class OpRecorder(TorchDispatchMode):
    """Records the names of dispatched ops, except views and uninitialized allocations."""

    def __init__(self):
        super().__init__()
        self.op_names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        name = op.name().partition(".")[0]
        if not (op.is_view or "empty" in name or name == "aten::_unsafe_view"):
            self.op_names.append(name)
        return op(*args, **kwargs or {})


class FakeExecutor:
    """Drives a worker as TensorRT-LLM's executor does. Its random inputs are deterministic."""

    def __init__(
        self, device, shape=TINY_SHAPE, dtype=torch.float32, num_slots=4, max_seq_len=8192
    ):
        self.device, self.generator = device, torch.Generator().manual_seed(1)
        self.model = DSv4DSparkDraftModel(shape, device, dtype)
        self.metadata, self.worker = DSparkSpecMetadata(num_slots), DSv4DSparkWorker(True)
        self.attention = SimpleNamespace(max_seq_len=max_seq_len, num_contexts=0, num_ctx_tokens=0)
        self.worker._lazy_init(self.model, self.metadata, self.attention)

    def make_tensor(self, values):
        return torch.tensor(values, dtype=torch.int64, device=self.device)

    def prepare(self, ids, num_generations):
        self.metadata.request_ids, self.metadata.num_generations = list(ids), num_generations
        self.metadata.prepare()
        return self.worker._batch_to_slot[: len(ids)]

    def load_batch(self, chunks=None, decodes=None, width=6):
        """Stage a batch: {id: positions} of prompt chunks, then {id: (position, accepted)}."""
        self.chunks, self.decodes = chunks or {}, decodes or {}
        verified = (range(first, first + width) for first, _ in self.decodes.values())
        positions = list(itertools.chain(*self.chunks.values(), *verified))
        self.positions = self.make_tensor([positions]).int()
        self.num_accepted = self.make_tensor([count for _, count in self.decodes.values()])
        tokens = torch.randint(NUM_EMBEDDINGS, (len(self.decodes), width), generator=self.generator)
        self.tokens = tokens.to(self.device)
        captured = torch.randn(
            len(positions), 3 * self.model.shape.hidden_size, generator=self.generator
        )
        self.metadata.captured_hidden_states = captured.to(self.model.embedding)
        lengths = [len(chunk) for chunk in self.chunks.values()]
        self.attention._seq_lens = torch.tensor(lengths + [width] * len(self.decodes))
        self.attention.num_contexts, self.attention.num_ctx_tokens = len(lengths), sum(lengths)

    def forward(self):
        step_arguments = self.model, self.metadata, self.attention
        self.worker._lazy_init(*step_arguments)
        if self.chunks:
            self.worker._seed_context_windows(
                *step_arguments, self.positions, self.positions.numel()
            )
        if not self.decodes:
            return None
        return self.worker._draft_gen_block_batched(
            *step_arguments, self.tokens, self.num_accepted, self.positions
        )

    def run_batch(self, capture_lens=None):
        self.prepare([*self.chunks, *self.decodes], len(self.decodes))
        self.metadata.context_capture_lens = capture_lens
        return self.forward()

    def run_step(self, chunks=None, decodes=None, width=6, capture_lens=None):
        self.load_batch(chunks, decodes, width)
        return self.run_batch(capture_lens)

    def get_counters(self, slot):
        return tuple(counter[slot].item() for counter in self.worker._get_counters())

    def get_lengths(self, *ids):
        """Return the (ctx_len, valid_len) of each request."""
        return [self.get_counters(self.worker._req_to_slot[request])[:2] for request in ids]

    def copy_state(self):
        """Copy all device state by request id, excluding free slots and the scratch slot."""
        worker = self.worker
        tensors = *worker._get_counters(), worker._kv_windows, worker._confidence_logits
        return {
            request: [tensor[slot].clone() for tensor in tensors]
            for request, slot in worker._req_to_slot.items()
        }
