"""The attention layers of vLLM's V4 and V4.1 drafters, on scratch pages."""

import contextlib
import copy
from collections.abc import Iterator, Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.v1.attention.backend import CommonAttentionMetadata

from dspark.patching.attention_trial import AttentionTrial, ScratchCache


@contextlib.contextmanager
def open_trial(speculator: Any, max_requests: int) -> Iterator[AttentionTrial]:
    cache = VllmScratchCache(speculator)
    with contextlib.ExitStack() as stack:
        for layer in cache.layers:
            for owner, values in (
                (layer.swa_cache_layer, dict(kv_cache=None)),
                # These switch off the collectives, for which another rank could wait forever.
                (layer.wo_b, dict(reduce_results=False)),
                (layer, dict(gemm_rs=None, shard_fused_wqa_wkv=False)),  # only V4.1 has them
            ):
                stack.enter_context(mock.patch.multiple(owner, create=True, **values))
        yield AttentionTrial(cache, max_requests, speculator.dtype)


class VllmScratchCache(ScratchCache):
    def __init__(self, speculator: Any) -> None:
        self.speculator, self.config = speculator, speculator.vllm_config
        self.layers = [stage.attn for stage in speculator.model.model.layers]
        self.device = self.layers[0].attn_sink.device
        self.block_size, self.max_position = speculator.num_query_per_req, speculator.max_model_len

    def allocate_pages(self, max_requests: int, max_length: int) -> None:
        """Also bind the pages to the layers."""
        caches = [layer.swa_cache_layer for layer in self.layers]
        spec = caches[0].get_kv_cache_config(self.config).spec
        page_size, row_bytes = spec.block_size, caches[0].packed_bytes_per_token
        self.slots = self.make_shuffled_slots(max_requests, max_length, page_size)
        self.block_table = (self.slots[:, ::page_size] // page_size).int()
        shape = len(caches), self.block_table.numel() + 1, spec.page_size_bytes
        self.pages = list(torch.zeros(shape, dtype=torch.uint8, device=self.device))
        for cache, pages in zip(caches, self.pages, strict=True):
            cache.kv_cache = pages[:, : page_size * row_bytes].unflatten(1, (-1, row_bytes))
        builder_class = caches[0].get_attn_backend().get_builder_cls()
        with set_current_vllm_config(self.config):
            self.builder = builder_class(spec, [c.prefix for c in caches], self.config, self.device)

    def build_metadata(self, lengths: Sequence[int]) -> None:
        num_requests, block_size, device = len(lengths), self.block_size, self.device
        starts = torch.arange(num_requests + 1, device="cpu").int() * block_size
        ends = torch.tensor(lengths, device="cpu").int() + block_size
        positions = ends.to(device)[:, None] + torch.arange(-block_size, 0, device=device)
        self.positions = positions.flatten()
        common = CommonAttentionMetadata(
            query_start_loc=starts.to(device), query_start_loc_cpu=starts, num_reqs=num_requests,
            seq_lens=ends.to(device), seq_lens_cpu_upper_bound=ends, max_seq_len=int(ends.max()),
            num_actual_tokens=positions.numel(), max_query_len=block_size,
            block_table_tensor=self.block_table[:num_requests],
            slot_mapping=self.slots.gather(1, positions).where(positions[:, :1] > 0, -1).flatten(),
            causal=not self.speculator.requires_non_causal,
        )  # fmt: skip
        self.metadata = self.builder.build(0, common)

    def write_context(self, hidden: Tensor, positions: Tensor, slots: Tensor) -> None:
        model = self.speculator.model
        with set_current_vllm_config(self.config):
            model.precompute_and_store_context_kv(hidden, positions, [slots] * len(self.layers))

    def attend(self, hidden: Tensor) -> list[Tensor]:
        metadata = copy.copy(self.metadata)
        metadata.tile_sched_swaonly = copy.copy(metadata.tile_sched_swaonly)  # not yet planned
        by_layer = {layer.swa_cache_layer.prefix: metadata for layer in self.layers}
        # Without these counts, vLLM would exchange them with the other data-parallel ranks.
        counts = torch.full((self.speculator.dp_size,), len(hidden), device="cpu").int()
        with set_forward_context(by_layer, self.config, len(hidden), counts):
            return [layer(self.positions, hidden, None) for layer in self.layers]
