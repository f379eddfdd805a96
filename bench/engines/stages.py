"""The launches of a draft stage and a context write in vLLM 0.36.0 and SGLang 1.0.1 on Hopper.

These call the engines' own kernels in their order, without the layers around them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from bench.case import CONFIG, D, R, get_rope_table
from bench.suites.page_inputs import ROW_BYTES, PageInputs, StageInputs

MIN_HEADS = 64  # of FlashMLA's kernel for these pages
MAX_SIDE_STREAM_ROWS = 64  # SGLang overlaps the store of such a block with the q projection


def make_planar_rope_table() -> Tensor:
    """Return the RoPE table in vLLM's layout: a row is 32 cosines, then 32 sines."""
    return get_rope_table().mT.flatten(1).contiguous()


class _EngineKernels:
    interface: Any  # the engine's own wrapper of FlashMLA
    q_norm = True

    def __init__(self, inputs: PageInputs) -> None:
        self.inputs, self.num_heads = inputs, inputs.problem.heads
        self.num_padded_heads = max(self.num_heads, MIN_HEADS)
        self.sink = torch.nn.functional.pad(
            inputs.sink, (0, self.num_padded_heads - self.num_heads)
        )
        self.rows = inputs.pages[:, : inputs.page_size * ROW_BYTES]
        self.reset_plan()

    def reset_plan(self) -> None:
        """Make the next attention call run FlashMLA's planner first."""
        self.plan = self.interface.get_mla_metadata()[0]

    def run_attention(self, q: Tensor, stage: StageInputs) -> Tensor:
        out, _ = self.interface.flash_mla_with_kvcache(
            q[:, None], self.rows.unflatten(1, (-1, 1, ROW_BYTES)), None, None, D, self.plan,
            softmax_scale=CONFIG.softmax_scale, is_fp8_kvcache=True, attn_sink=self.sink,
            indices=stage.indices[:, None], topk_length=self.inputs.lengths,
        )  # fmt: skip
        return out[:, 0, : self.num_heads]


class VllmKernels(_EngineKernels):
    weight = None

    def __init__(self, inputs: PageInputs) -> None:
        import vllm._C_stable_libtorch  # noqa: F401  registers its kernels
        from vllm.models.deepseek_v4.common.ops import fused_inv_rope_fp8_quant
        from vllm.third_party.flashmla import flash_mla_interface

        self.interface, self.inverse_rope_quantize = flash_mla_interface, fused_inv_rope_fp8_quant
        self.rope_table = make_planar_rope_table()
        super().__init__(inputs)

    def attend(self, stage: StageInputs) -> Any:
        q = torch.ops._C.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert(
            stage.q, stage.block_kv, self.rows, stage.block_slots, stage.positions, self.rope_table,
            self.num_padded_heads, CONFIG.eps, self.inputs.page_size, self.q_norm,
        )  # fmt: skip
        return self.inverse_rope_quantize(
            self.run_attention(q, stage), stage.positions, self.rope_table, self.num_heads // 8, 8
        )

    def write_context(self, stages: Sequence[StageInputs]) -> None:
        """Use V4.1's insert kernel, which is faster since it takes no dummy q."""
        for stage in stages:
            normed = torch.empty_like(stage.context)
            torch.ops._C.rms_norm(normed, stage.context, self.inputs.weight, CONFIG.eps)
            torch.ops._C.fused_deepseek_v4_kv_rope_insert(
                normed, self.rows.unflatten(1, (-1, ROW_BYTES)), stage.context_slots,
                stages[0].context_positions, self.rope_table, self.inputs.page_size,
            )  # fmt: skip


class VllmV41Kernels(VllmKernels):
    """V4.1's attention is in the CuTe DSL. It has no planner, no padded heads and no norm of q."""

    q_norm = False

    def __init__(self, inputs: PageInputs) -> None:
        from vllm.models.deepseek_v41.nvidia.specialized_decode.ampere.sparse_mla import sparse_mla

        super().__init__(inputs)
        self.sparse_mla, self.num_padded_heads = sparse_mla, self.num_heads

    def run_attention(self, q: Tensor, stage: StageInputs) -> Tensor:
        out = torch.empty_like(q)
        self.sparse_mla(
            q, self.rows.unflatten(1, (-1, ROW_BYTES)), stage.indices, self.inputs.lengths, None,
            None, None, self.inputs.sink, CONFIG.softmax_scale, None, None, out, v4_records=True,
        )  # fmt: skip
        return out


class SglangKernels(_EngineKernels):
    def __init__(self, inputs: PageInputs) -> None:
        from sglang.kernels.ops.attention import flash_mla_interface
        from sglang.kernels.ops.attention.dsv4 import norm_rope

        self.interface, self.kernels = flash_mla_interface, norm_rope
        self.rope_table, self.weight = torch.view_as_complex(get_rope_table()), inputs.weight
        super().__init__(inputs)
        self.int32_slots = {
            slots: slots.int() for x in inputs.stages for slots in (x.block_slots, x.context_slots)
        }
        for stage in inputs.stages:
            self._store_keys(stage.block_kv, stage.positions, stage.block_slots)

    def _store_keys(self, kv: Tensor, positions: Tensor, slots: Tensor) -> None:
        pool = self.int32_slots[slots], self.inputs.pages, self.inputs.page_size
        self.kernels.fused_k_norm_rope_flashmla(
            kv, self.weight, CONFIG.eps, self.rope_table, positions, *pool
        )

    def attend(self, stage: StageInputs) -> Any:
        if len(stage.q) > MAX_SIDE_STREAM_ROWS:
            self._store_keys(stage.block_kv, stage.positions, stage.block_slots)
        q = stage.q.new_empty(len(stage.q), self.num_padded_heads, D)
        rope = (self.rope_table, stage.positions)
        self.kernels.fused_q_norm_rope(stage.q, q[:, : self.num_heads], CONFIG.eps, *rope)
        out = self.run_attention(q, stage)
        self.kernels.fused_rope_inplace(out[..., -R:], None, *rope, inverse=True)
        return out

    def write_context(self, stages: Sequence[StageInputs]) -> None:
        for stage in stages:
            self._store_keys(stage.context, stages[0].context_positions, stage.context_slots)
