"""Importing this lets vLLM run without a GPU. Only its CUDA kernels are replaced."""

import os
from unittest import mock

import interpreter_patches  # noqa: F401
import reference_kernels
import torch
from stub_modules import install_stubs

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # or vLLM disables its Triton kernels
install_stubs(
    "vllm._C_stable_libtorch", "vllm._moe_C_stable_libtorch", "vllm._flashmla_C",
    "vllm._flashmla_extension_C", "vllm.vllm_flash_attn", "xgrammar", "llguidance",
    "compressed_tensors", "vllm.compilation.passes.pass_manager",
)  # fmt: skip

import vllm.platforms
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum


class FakeHopperPlatform(Platform):
    _enum, device_name, device_type = PlatformEnum.CUDA, "cpu", "cpu"
    dispatch_key, dist_backend = "CPU", "gloo"
    get_device_capability = classmethod(lambda *_, **__: DeviceCapability(9, 0))
    get_device_name = classmethod(lambda *_, **__: "H100")
    get_device_total_memory = classmethod(lambda *_, **__: 80 * 2**30)
    get_attn_backend_cls = classmethod(lambda _, backend, *__, **___: backend.get_path())
    support_static_graph_mode = classmethod(lambda _: True)
    num_compute_units = classmethod(lambda *_, **__: 132)
    is_arch_support_pdl = is_pin_memory_available = classmethod(lambda _: False)


def gather_cos_sin(table, positions):
    return torch.complex(*table[positions].chunk(2, 1))


def insert_kv(kv, pages, slots, positions, table, page_size, *_):
    reference_kernels.store_rows(
        pages, page_size, slots, reference_kernels.apply_rope(kv, gather_cos_sin(table, positions))
    )


def prepare_q_and_insert_kv(
    q, kv, pages, slots, positions, table, num_heads, eps, page_size, *options
):
    insert_kv(kv, pages, slots, positions, table, page_size)
    normed = reference_kernels.apply_rms_norm(q, eps) if not options or options[0] else q
    rotated = reference_kernels.apply_rope(normed, gather_cos_sin(table, positions)).to(q.dtype)
    return torch.nn.functional.pad(rotated, (0, 0, 0, num_heads - q.shape[1]))


def write_silu_and_mul(out, x):
    gate, up = x.chunk(2, -1)
    out.copy_(torch.nn.functional.silu(gate) * up)


vllm.platforms._current_platform = FakeHopperPlatform()
torch.cuda.Event = torch.cuda.Stream = type("NoOp", (mock.Mock,), {})
torch._C._accelerator_isAllocatorInitialized = lambda: False
kernels = torch.ops._C
kernels.fused_deepseek_v4_kv_rope_insert = insert_kv
kernels.fused_deepseek_v4_qnorm_rope_kv_rope_quant_insert = prepare_q_and_insert_kv
kernels.silu_and_mul, kernels.silu_and_mul_with_clamp = write_silu_and_mul, None
for probe in "scaled_mm_supports_block_fp8", "scaled_mm_supports_fp8", "scaled_mm_supports_fp4":
    setattr(kernels, f"cutlass_{probe}", lambda _: False)
kernels.cutlass_group_gemm_supported = lambda _: False

from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.v1.attention.ops import flashmla

flashmla.flash_mla_with_kvcache = reference_kernels.flash_mla_with_kvcache
# The CUDA kernel rounds once, and vLLM's fallback twice.
RMSNorm.forward = lambda self, x: reference_kernels.apply_rms_norm(
    x, self.variance_epsilon, self.weight
).to(x.dtype)
