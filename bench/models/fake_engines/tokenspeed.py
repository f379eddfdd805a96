"""TokenSpeed's real drafter modules and Triton kernels, with mocks for all that they import.

It needs `pip install --no-deps tokenspeed==0.1.1`, and on a GPU `tokenspeed-kernel==0.1.4` too.
The kernels compile with this environment's Triton. RMSNorm is TokenSpeed's Triton kernel, where a
server would call FlashInfer's.
"""

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator, Sequence
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType, SimpleNamespace
from typing import Any
from unittest import mock

import torch
import triton

from bench.models.fake_engines.model import DSv4DSparkDraftModel
from dspark import tokenspeed

PACKAGES = "tokenspeed", "tokenspeed_kernel", "transformers"
NORM_KERNELS, FP8_KERNELS, HEAD_KERNELS = (
    f"tokenspeed_kernel.ops.{name}"
    for name in ("layernorm.triton", "quantization.triton", "sampling.triton.dspark_block")
)
MODULES = (
    tokenspeed.MODEL,
    tokenspeed.ATTENTION,
    tokenspeed.HEADS,
    tokenspeed.DRAFTER,
    tokenspeed.INPUT_BUFFERS,
)


def _make_lazy_kernel(module: str, name: str, **fixed_kwargs: Any) -> Callable[..., Any]:
    def call(*args: Any, override: None = None, solution: None = None, **kwargs: Any) -> Any:
        return getattr(importlib.import_module(module), name)(*args, **kwargs, **fixed_kwargs)

    return call


# The attributes of a mocked module that are not mocks.
MOCK_ATTRIBUTES = dict(
    triton=triton,
    tl=triton.language,
    pdl_enabled=lambda: torch.cuda.is_available() and torch.cuda.get_device_capability()[0] >= 9,
    register_kernel=lambda *_, **__: lambda function: function,
    nvtx_range=lambda *_, **__: lambda function: function,
    TargetCaptureConfigurator=object,
    rmsnorm=_make_lazy_kernel(NORM_KERNELS, "rmsnorm", enable_pdl=None),
    grouped_rmsnorm=_make_lazy_kernel(NORM_KERNELS, "grouped_rmsnorm"),
    fp8_quantize_dequantize=_make_lazy_kernel(FP8_KERNELS, "triton_fp8_quantize_dequantize"),
    dspark_block_candidate_tiles=_make_lazy_kernel(HEAD_KERNELS, "dspark_block_candidate_tiles"),
    dspark_block_greedy_step=_make_lazy_kernel(HEAD_KERNELS, "dspark_block_greedy_step"),
    dspark_block_greedy_resolve=_make_lazy_kernel(HEAD_KERNELS, "dspark_block_greedy_resolve"),
)


def _make_mock(name: str) -> Any:
    stub = mock.MagicMock(name=name)
    type(stub).__module__ = __name__  # so that the patch does not report it as an override
    return stub


def _get_mock_attribute(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return MOCK_ATTRIBUTES[name] if name in MOCK_ATTRIBUTES else _make_mock(name)


class MockFinder(MetaPathFinder, Loader):
    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> Any:
        if (
            name in (*MODULES, NORM_KERNELS, FP8_KERNELS, HEAD_KERNELS)
            or name.partition(".")[0] not in PACKAGES
        ):
            return None
        spec, real_spec = ModuleSpec(name, self), PathFinder.find_spec(name, path)
        spec.submodule_search_locations = list(
            (real_spec and real_spec.submodule_search_locations) or []
        )
        return spec

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _get_mock_attribute


@contextlib.contextmanager
def install_modules() -> Iterator[None]:
    """Import `MODULES`. On exit, unpatch them and restore `sys.modules`."""
    saved_modules = _unload_modules()
    sys.meta_path.insert(0, finder := MockFinder())
    try:
        for name in MODULES:
            importlib.import_module(name)
        yield
    finally:
        tokenspeed.unpatch()
        sys.meta_path.remove(finder)
        _unload_modules()
        sys.modules.update(saved_modules)


def _unload_modules() -> dict[str, ModuleType]:
    names = [name for name in sys.modules if name.partition(".")[0] in PACKAGES]
    return {name: sys.modules.pop(name) for name in names}


def make_draft_model(weights: DSv4DSparkDraftModel) -> Any:
    """Return a `DeepseekV4DSparkModel` with only what its attention and context write read."""
    model_class = sys.modules[tokenspeed.MODEL].DeepseekV4DSparkModel
    model, first_stage = object.__new__(model_class), weights.mtp_layers[0]
    stages = [
        SimpleNamespace(stage_id=index, _dspark_attn=stage._dspark_attn)
        for index, stage in enumerate(weights.mtp_layers)
    ]
    stages[0].main_proj, stages[0].main_norm = (
        lambda x: (first_stage.main_proj(x), None),
        first_stage.main_norm,
    )
    vars(model).update(
        stages=stages,
        attention_params=weights._attn_params,
        rms_norm_eps=weights._attn_params["eps"],
        freqs_cis=weights._dspark_freqs_table(weights.embedding.device),
    )
    return model


def make_head_arguments(w1: torch.Tensor, w2: torch.Tensor, vocab_size: int) -> dict[str, Any]:
    """Return the arguments of `sample_dspark_block_greedy` that describe an unsharded head."""
    shard = SimpleNamespace(
        num_added_elements=0, org_vocab_start_index=0, num_org_elements=vocab_size
    )
    embedding, projection = (
        SimpleNamespace(weight=w, tp_size=1, embedding_dim=w.shape[1], shard_indices=shard)
        for w in (w1, w2)
    )
    markov_head = sys.modules[tokenspeed.HEADS].DSparkVanillaMarkov(embedding, projection)
    return dict(markov_head=markov_head, lm_head=projection, tp_group=None, partials=None)
