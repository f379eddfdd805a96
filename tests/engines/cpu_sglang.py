"""Importing this lets SGLang run without a GPU. Only its CUDA kernels are replaced."""

import importlib

import interpreter_patches  # noqa: F401
import reference_kernels
import torch
from stub_modules import install_stubs

importlib.import_module("transformers")  # first, so that it sees them missing

install_stubs("torchvision", "gguf", "dill", "compressed_tensors")

from sglang.srt.mem_cache import deepseek_v4_memory_pool as pools

from bench.engines.sglang import v4
from dspark.sglang.trials.attention import backends


def prepare_q(q, out, eps, freqs, positions):
    normed = q if eps is None else reference_kernels.apply_rms_norm(q, eps).to(q.dtype)
    out.copy_(reference_kernels.apply_rope(normed, freqs[positions]))


def rotate_in_place(x, _, freqs, positions, inverse=False):
    x.copy_(
        reference_kernels.apply_rope(x, freqs[positions].conj() if inverse else freqs[positions])
    )


def store_kv(kv, kv_weight, eps, freqs_cis, positions, out_loc, kvcache, page_size, **_):
    rows = reference_kernels.apply_rope(
        reference_kernels.apply_rms_norm(kv, eps, kv_weight), freqs_cis[positions]
    )
    reference_kernels.store_rows(kvcache, page_size, out_loc, rows)


v4.fused_q_norm_rope, v4.fused_rope_inplace = prepare_q, rotate_in_place
pools.fused_k_norm_rope_flashmla = store_kv
backends._create_flashmla_metadata = lambda: None
backends._maybe_precompute_flashmla_sched_meta = lambda *_, **__: None
backends.DeepseekV4AttnBackend._swa_interleaved = False
backends.DeepseekV4AttnBackend._flash_mla_with_kvcache = staticmethod(
    reference_kernels.flash_mla_with_kvcache
)
backends.DeepseekV4AttnBackend._move_to_device = lambda _, values: torch.tensor(values).int()
