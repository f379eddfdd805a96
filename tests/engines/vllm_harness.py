"""The functions through which the shared tests drive vLLM."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from releases import allow_installed_release
from stub_modules import install_stubs

if not torch.cuda.is_available():
    import cpu_vllm  # noqa: F401

from vllm import plugins
from vllm.config import set_current_vllm_config
from vllm.v1.worker.gpu.spec_decode.rejection_sampler_utils import rejection_sample
from vllm.v1.worker.gpu_worker import Worker

from bench.engines import drafter

# V4.1's kernels in the CuTe DSL. Its unpatched attention here is FlashMLA's.
_CUTE = "ampere.mhc", "ampere.columns", "ampere.sparse_mla", "hopper.indexer"
install_stubs(*(f"vllm.models.deepseek_v41.nvidia.specialized_decode.{name}" for name in _CUTE))

NAME = "vLLM"
LISTED_VERSIONS = allow_installed_release("vllm")
load_drafter = functools.partial(drafter.load_drafter, "vllm")


def load_plugins_again():
    plugins.plugins_loaded = False
    plugins.load_general_plugins()


def reload_weights(drafter, write):
    """Call the worker's own method, with a runner that calls `write` to load the checkpoint."""
    runner = SimpleNamespace(reload_weights=lambda *_: write())
    worker = SimpleNamespace(model_runner=runner, vllm_config=drafter.config)
    Worker.reload_weights(worker, is_checkpoint_format=False)


@contextlib.contextmanager
def update_w2(drafter, weight):
    """Call the drafter's own `load_weights`, as a trainer does."""
    with set_current_vllm_config(drafter.config):
        drafter.model.load_weights([("mtp.2.markov_head.markov_w2.weight", weight)])
    assert torch.equal(drafter.w2, weight)
    yield


def init_tp_group(rank, world_size, store_path):
    """Join a tensor-parallel group, which the next drafters are loaded into."""
    address = f"file://{store_path}"
    torch.distributed.init_process_group("gloo", address, rank=rank, world_size=world_size)


def run_step_hook(drafter):
    """Call `propose` as the model runner does in each step, without the draft itself."""
    with mock.patch.object(type(drafter.speculator), "propose"):
        drafter.speculator.propose()


def get_state(drafter):
    """Return the speculator's and the layers' tensors that a step writes, by name."""
    speculator, layer = drafter.speculator, drafter.layers[0]
    owners = speculator, speculator.input_buffers, layer.swa_cache_layer, speculator.draft_logits
    fields = [getattr(owner, "__dict__", {}).items() for owner in owners]
    state = {name: x for items in fields for name, x in items if isinstance(x, torch.Tensor)}
    del state["draft_token_confidence_probs"]  # uninitialized
    return state | dict(reduce_results=layer.wo_b.reduce_results, count=len(vars(drafter.model)))


def get_lengths_field(cache):
    return cache.metadata, "decode_swa_lens"


def get_local_logits(drafter, logits):
    """vLLM gathers the logits before the head."""
    return logits


def advance_rng(drafter):
    drafter.speculator.sample_pos += drafter.speculator.num_speculative_steps + 1


def verify_drafts(drafter, drafts, target):
    """Return each request's number of accepted drafts and next token, at temperature 1."""
    speculator, (num_requests, num_rows, _) = drafter.speculator, target.shape
    with target.device:
        offsets, state_indices = (
            torch.arange(num_rows).repeat(num_requests),
            drafter.state_indices.int(),
        )
        starts = torch.arange(num_requests + 1).int() * num_rows
    anchor_positions = speculator.sample_pos[:: num_rows - 1][:num_requests] - 1
    tokens, counts = rejection_sample(
        target.flatten(0, 1), speculator.draft_logits,
        torch.nn.functional.pad(drafts, (1, 0)).flatten().int(), starts,
        anchor_positions.repeat_interleave(num_rows) + offsets, state_indices,
        state_indices.repeat_interleave(num_rows), offsets.int(), speculator.temperature,
        speculator.seeds, num_rows - 1,
    )  # fmt: skip
    return counts - 1, tokens[:, 0]
