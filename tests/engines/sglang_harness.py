"""The functions through which the shared tests drive SGLang."""

import contextlib
import functools
from types import SimpleNamespace
from unittest import mock

import torch
from releases import allow_installed_release

if not torch.cuda.is_available():
    import cpu_sglang  # noqa: F401

from bench.engines import drafter
from bench.engines.sglang import make_last_rank_state, make_proposer

# isort: split
from sglang.srt import plugins
from sglang.srt.distributed import parallel_state
from sglang.srt.model_executor.model_runner_components.weight_updater import WeightUpdater
from sglang.srt.runtime_context import get_parallel
from sglang.srt.speculative.dspark_components.dspark_draft import DraftBlockResult
from sglang.srt.speculative.dspark_components.dspark_verify import accept_draft_tokens

NAME = "SGLang"
LISTED_VERSIONS = allow_installed_release("sglang")
load_drafter = functools.partial(drafter.load_drafter, "sglang")


def load_plugins_again():
    plugins._plugins_loaded = False
    plugins.load_plugins()


@contextlib.contextmanager
def open_update_session(drafter):
    updater = WeightUpdater(
        tp_rank=0, device=drafter.w1.device.type, gpu_id=0, model_config=None,
        custom_weight_loaders={}, get_model=lambda: drafter.model.markov_head,
        update_model_fields=None, recapture_cuda_graph=None, get_model_runner=None,
    )  # fmt: skip
    updater.begin_weight_update()
    yield
    assert updater.end_weight_update(run_post_load=True) is None


def reload_weights(drafter, write):
    """Run the updater's own session, in which `write` replaces a transport."""
    with open_update_session(drafter):
        write()


@contextlib.contextmanager
def update_w2(drafter, weight):
    """Write `weight`, and keep the update session open."""
    with open_update_session(drafter):
        drafter.w2.data.copy_(weight)
        yield


def init_tp_group(rank, world_size, store_path):
    """Join a tensor-parallel group, which the next drafters are loaded into."""
    parallel_state.init_distributed_environment(world_size, rank, f"file://{store_path}", 0, "gloo")
    group = parallel_state.init_model_parallel_group(
        [[*range(world_size)]], 0, "gloo", use_pynccl=False, use_custom_allreduce=False
    )
    ranks = dict.fromkeys(["tp_rank", "attn_tp_rank", "moe_tp_rank"], rank)
    groups = dict(tp_group=group, attn_tp_group=group)
    get_parallel().override_permanently(**make_last_rank_state(world_size) | ranks | groups)


def make_proposer_in_own_group(drafter, rank):
    """Make another proposer for `drafter`, in a tensor-parallel group of only this process."""
    state = make_last_rank_state(1)
    state["tp_group"].ranks = [rank]
    with get_parallel().override(**state):
        make_proposer(drafter.model, True)


def run_step_hook(drafter):
    """Call `propose` as the worker does in each step, without the draft itself."""
    with mock.patch.object(type(drafter.proposer), "propose"):
        drafter.proposer.propose()


def get_state(drafter):
    """Return what a step changes in the proposer, and what a first call adds to the modules."""
    layer, markov = drafter.layers[0], drafter.model.markov_head
    return dict(
        offset=drafter.proposer.noise.offset,
        counts=[len(vars(layer)), len(vars(markov))],
        has_sink_copy=layer._attn_sink_local is not None,
    )


def get_lengths_field(cache):
    return cache.backend.forward_metadata.core_attn_metadata, "swa_topk_lengths"


def get_local_logits(drafter, logits):
    """Return this rank's shard of `logits`, padded with values that must never be read."""
    shard = drafter.model.markov_head.vocab_shard
    local = logits.new_full((*logits.shape[:2], len(drafter.model.lm_head.weight)), torch.inf)
    local[..., : shard.width] = logits[..., shard.start : shard.start + shard.width]
    return local


def advance_rng(drafter):
    """Do nothing: each sampled draft advances SGLang's counter."""


def verify_drafts(drafter, drafts, target):
    """Return each request's number of accepted drafts and next token, at temperature 1."""
    temperatures, block_size = drafter.temperatures, drafts.shape[1]
    flags = "all_greedy any_greedy truncates need_top_k need_top_p need_min_p"
    facts = SimpleNamespace(**dict.fromkeys(flags.split(), False))
    scores, is_greedy = drafter.get_scores(), temperatures == 0
    draft_block = DraftBlockResult(drafts, scores, is_greedy, temperatures, False)
    counts, bonus, _ = accept_draft_tokens(
        candidates=torch.nn.functional.pad(drafts, (1, 0)), target_logits=target.flatten(0, 1),
        draft_block=draft_block,
        sampling_info=SimpleNamespace(temperatures=temperatures[:, None], facts=facts),
        draft_input=None, gamma=block_size, verify_num_draft_tokens=block_size + 1,
    )  # fmt: skip
    return counts, drafts[:, 0].where(counts > 0, bonus)
