"""The attention layers of SGLang's V4 and V4.1 drafters, with a scratch pool and backend."""

import contextlib
from collections.abc import Iterator, Sequence
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from sglang.kernels.ops.speculative.dspark.dspark_draft_model import _STACKED_WEIGHT_CACHE
from sglang.srt.layers.attention import deepseek_v4_backend as backends
from sglang.srt.layers.deep_gemm_wrapper import compile_utils
from sglang.srt.mem_cache.deepseek_v4_memory_pool import DeepSeekV4TokenToKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner import model_capture_mode
from sglang.srt.models import deepseek_v4_dspark as v4
from sglang.srt.runtime_context import get_resources
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from torch import Tensor

from dspark.patching.attention_trial import AttentionTrial, ScratchCache
from dspark.sglang.rules import PAGE_SIZE
from dspark.sglang.trials import enter_local_draft_scope


@contextlib.contextmanager
def open_trial(proposer: Any, max_requests: int) -> Iterator[AttentionTrial]:
    cache = SglangScratchCache(proposer)
    with contextlib.ExitStack() as stack:
        stack.enter_context(enter_local_draft_scope())
        # An error in that long compile would leave DeepGEMM in a mode that launches nothing.
        precompile = mock.patch.object(compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", False)
        stack.enter_context(precompile)
        # The first call leaves buffers in these, and copies of weights that an update would miss.
        for state in _STACKED_WEIGHT_CACHE, get_resources().buffers, *map(vars, cache.layers):
            stack.enter_context(mock.patch.dict(state))
        yield AttentionTrial(cache, max_requests, torch.bfloat16)


class SglangScratchCache(ScratchCache):
    def __init__(self, proposer: Any, **pool_options: Any) -> None:
        self.model, self.pool_options = proposer.draft_model, pool_options
        self.model_config = proposer.draft_model_runner.model_config
        self.layers = [stage.self_attn for stage in self.model.stages]
        self.device, self.block_size = self.layers[0].attn_sink.device, proposer.query_token_num
        self.max_position = self.model_config.context_len

    def allocate_pages(self, max_requests: int, max_length: int) -> None:
        slots, full_slots = (
            self.make_shuffled_slots(max_requests, max_length, PAGE_SIZE, seed) for seed in (0, 1)
        )
        layer, num_layers = self.layers[0], len(self.layers)
        self.pool = pool = DeepSeekV4TokenToKVPool(
            max_num_reqs=max_requests, swa_size=slots.numel(), c4_size=0, c128_size=0,
            c4_state_pool_size=0, c128_state_pool_size=0, page_size=PAGE_SIZE,
            swa_page_size=PAGE_SIZE, dtype=torch.float8_e4m3fn, c4_state_dtype=torch.float32,
            c128_state_dtype=torch.float32, qk_nope_head_dim=layer.head_dim - layer.rope_head_dim,
            qk_rope_head_dim=layer.rope_head_dim, indexer_head_dim=128, layer_num=num_layers,
            device=self.device.type, enable_memory_saver=False, is_draft_worker=True,
            compression_ratios=[0] * num_layers, **self.pool_options,
        )  # fmt: skip
        self.pages = [pool.get_swa_raw_buffer(layer.layer_id) for layer in self.layers]
        pool.full_to_swa_index_mapping = slots.new_zeros(PAGE_SIZE + slots.numel() + 1)
        pool.full_to_swa_index_mapping[full_slots] = slots
        self.req_to_token = torch.cat([0 * full_slots[:1], full_slots]).int()  # row 0 is padding
        if ring_size := pool.swa_req_ring_size:
            rows = torch.arange(1, max_requests + 1, device=self.device)[:, None]
            slots = rows * ring_size + torch.arange(slots.shape[1], device=self.device) % ring_size
        self.slots = slots.int()  # as SGLang's worker passes them
        runner = SimpleNamespace(
            device=self.device.type, page_size=PAGE_SIZE, dtype=torch.bfloat16,
            token_to_kv_pool=pool, hisparse_coordinator=None, is_draft_worker=True,
            spec_algorithm=SpeculativeAlgorithm.DSPARK, model_config=self.model_config,
            req_to_token_pool=SimpleNamespace(
                req_to_token=self.req_to_token, row_width=slots.shape[1], size=max_requests
            ),
        )  # fmt: skip
        self.backend = backends.DeepseekV4AttnBackend(runner)

    def build_metadata(self, lengths: Sequence[int]) -> None:
        ends = torch.tensor(lengths, device=self.device)
        rows = torch.arange(1, len(lengths) + 1, device=self.device) * (ends > 0)
        ends = ends.clamp(min=1)
        positions = ends[:, None] + torch.arange(self.block_size, device=self.device)
        self.positions = positions.flatten()
        self.batch = SimpleNamespace(
            forward_mode=ForwardMode.TARGET_VERIFY, batch_size=len(lengths), seq_lens=ends,
            req_pool_indices=rows, positions=self.positions,
            spec_info=SimpleNamespace(draft_token_num=self.block_size),
            out_cache_loc=self.req_to_token[rows[:, None], positions].flatten().long(),
        )  # fmt: skip
        self.backend.forward_metadata = self.backend.init_forward_metadata_dspark_draft_block(
            max(lengths), rows, ends, None, self.batch.out_cache_loc, self.block_size
        )
        self.backend.init_forward_metadata_in_graph(self.batch)

    def write_context(self, hidden: Tensor, positions: Tensor, slots: Tensor) -> None:
        self.model.store_commit_kv(
            kvs=self.project_context_kv(hidden), swa_loc=slots, positions=positions, pool=self.pool
        )

    def project_context_kv(self, hidden: Tensor) -> list[Tensor]:
        linears = [layer.wkv for layer in self.layers]
        return v4.CommitKvProj.execute(
            main_x=hidden, wkv_linears=linears, allow_strided_output=v4.get_platform().is_blackwell
        )

    def attend(self, hidden: Tensor) -> list[Tensor]:
        """Return this rank's partial sums, so that no other rank waits for an all-reduce."""
        self.backend.forward_metadata.core_attn_metadata.c0_flashmla_metadata = (
            backends._create_flashmla_metadata()  # not yet planned
        )
        # As in a captured step, where SGLang stores the block's rows on a second stream.
        with forward_context(ForwardContext(self.backend)), model_capture_mode():
            outputs = [
                layer(self.positions, hidden, self.batch, defer_all_reduce=True)
                for layer in self.layers
            ]
        return [out if isinstance(out, Tensor) else out.partial for out in outputs]
