"""SGLang's own features: its other heads and caches, and its ranks' exchange of tokens."""

import pkgutil
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from sglang_harness import load_drafter
from small_drafter import (
    ATTENTION_OPS,
    HEAD_OPS,
    SMALL,
    fill_head_weights,
    make_head_inputs,
    randn,
    run_attention,
)

# isort: split
from sglang.srt.distributed.device_communicators.pynccl_allocator import is_symmetric_memory_enabled
from sglang.srt.layers.deep_gemm_wrapper import compile_utils
from sglang.srt.mem_cache import deepseek_v4_memory_pool as pools
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.models import dspark as heads
from sglang.srt.plugins.hook_registry import HookRegistry, HookType
from sglang.srt.runtime_context import get_disagg, get_exec
from sglang.srt.speculative.dspark_components import dspark_draft, dspark_draft_sampler

from bench.engines.drafter import BLOCK_SIZE
from bench.engines.sglang import draft_block, make_proposer, v4
from dspark import ops, patching
from dspark.sglang import register
from dspark.sglang.trials.attention import ForwardMode, backends
from dspark.testing import compute_relative_error

SIZES = dict(vocab_size=SMALL.vocab_size, markov_rank=SMALL.markov_rank)


def make_qwen3_proposer(head, is_sampled=False):
    """Return a proposer over a Qwen3 drafter that has only the attributes that it reads."""
    return make_proposer(SimpleNamespace(markov_head=head, sample_from_anchor=True), is_sampled)


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.host_logic
def test_head_matches_unpatched_for_other_families(
    is_sampled, device, pop_op_calls, log_lines, monkeypatch
):
    (logits, tokens), results = make_head_inputs(3), []
    for disable in "all", "":
        monkeypatch.setenv("DSPARK_DISABLE", disable)
        head = heads.VanillaMarkov(**SIZES).to(device, torch.bfloat16)
        fill_head_weights(*head.parameters())
        temperatures = torch.zeros(3, device=device)
        results.append(
            draft_block(make_qwen3_proposer(head, is_sampled), logits, tokens[:, 0], temperatures)
        )
    assert pop_op_calls() == HEAD_OPS and "head: ours; attention: stock (" in log_lines[1]
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("head_class", "changes", "reason"),
    [
        (heads.RNNHead, {}, "RNNHead is not a plain"),
        (heads.GatedMarkovHead, {}, "GatedMarkovHead is not a plain"),
        (heads.Nemotron35VanillaMarkov, {}, "Nemotron35VanillaMarkov is not a plain"),
        (heads.VanillaMarkov, dict(step_softcap=30.0), "step_softcap is set"),
        (
            heads.VanillaMarkov,
            dict(step_logits_activation=torch.tanh),
            "step_logits_activation is set",
        ),
        (
            heads.VanillaMarkov,
            dict(vocab_shard=heads.VocabShard(0, 256, None)),
            "vocabulary gather",
        ),
    ],
)
@pytest.mark.host_logic
def test_head_stays_unpatched_when_unsupported(head_class, changes, reason, log_lines):
    extra = {
        heads.VanillaMarkov: {},
        heads.Nemotron35VanillaMarkov: dict(quant_config=None, prefix=""),
    }
    head = head_class(**SIZES, **extra.get(head_class, dict(hidden_size=8)))
    vars(head).update(changes)
    make_qwen3_proposer(head)
    assert reason in log_lines[0].partition("head: stock")[2]


def test_head_stays_unpatched_with_int8_walk(log_lines, monkeypatch):
    monkeypatch.setenv("SGLANG_DSPARK_OPT_INT8_MARKOV_WALK", "1")
    load_drafter(SMALL, False)
    assert "head: stock (SGLANG_DSPARK_OPT_INT8_MARKOV_WALK is set)" in log_lines[0]


@pytest.mark.parametrize("is_sampled", [False, True])
@pytest.mark.host_logic
def test_head_returns_broadcast_tokens_of_first_rank(is_sampled, pop_op_calls):
    patched = load_drafter(SMALL, is_sampled)
    patched.start_batch([9], [1.0])
    with mock.patch.object(patched.proposer._tp_sync, "sync") as broadcast:
        assert patched.draft(*make_head_inputs(1)) is broadcast.return_value
    assert broadcast.call_args.args[1].shape == (1, BLOCK_SIZE) and pop_op_calls() == HEAD_OPS


def make_ring_pool(**options):
    with mock.patch.object(pools, "uses_draft_swa_ring", return_value=True):
        pool = pools.DeepSeekV4TokenToKVPool(**options)
    pool.swa_valid_from = torch.tensor([0, 0, 33], device=options["device"])
    return pool


def test_attention_matches_unpatched_on_ring_with_short_window(pop_op_calls):
    context, hidden, results = (
        randn(300, SMALL.hidden_size),
        randn(2 * BLOCK_SIZE, SMALL.hidden_size),
        [],
    )
    for disable in "all", "":
        drafter = load_drafter(SMALL, False, disable)
        with mock.patch("dspark.sglang.trials.attention.DeepSeekV4TokenToKVPool", make_ring_pool):
            drafter.start_batch([300, 40], [0.0, 0.0])
        lengths = drafter.backend.forward_metadata.core_attn_metadata.swa_topk_lengths
        assert lengths[::BLOCK_SIZE].tolist() == [128 + BLOCK_SIZE, 7 + BLOCK_SIZE]
        drafter.fill_windows(context)
        results.append(torch.cat(drafter.attend(hidden)))
    assert (
        pop_op_calls() == [*ATTENTION_OPS, "write_pages"]
        and compute_relative_error(*results) < 0.015
    )


@pytest.mark.host_logic
def test_attention_falls_back_and_logs_once_on_other_cache_layout(pop_op_calls, log_lines):
    patched = load_drafter(SMALL, False, kv_layout="v41")
    patched.start_batch([9], [0.0])
    store_patch = mock.patch.object(pools, "fused_k_norm_rope_flashmla")
    attend_patch = mock.patch.object(patched.backend, "forward", lambda q, **_: torch.zeros_like(q))
    with store_patch as store, attend_patch:
        type(store).__module__ = pools.__name__  # it replaces SGLang's kernel, and is no override
        for _ in range(2):
            patched.fill_windows(randn(9, SMALL.hidden_size))
            patched.attend(randn(BLOCK_SIZE, SMALL.hidden_size))
    assert pop_op_calls() == [] and store.call_count == 12
    assert [line.endswith("kv_layout: expected v4, got v41") for line in log_lines] == [
        False,
        True,
        True,
    ]


@pytest.mark.host_logic
def test_attention_falls_back_silently_on_idle_rank(pop_op_calls, log_lines):
    idle, hidden = SimpleNamespace(forward_mode=ForwardMode.IDLE), randn(1, SMALL.hidden_size)
    assert not load_drafter(SMALL, False).layers[0](None, hidden, idle).any()
    assert pop_op_calls() == [] and len(log_lines) == 1


@pytest.mark.host_logic
def test_attention_reduces_output_unless_deferred(pop_op_calls):
    patched = load_drafter(SMALL, False)
    run_attention(
        patched, [2], randn(2, SMALL.hidden_size), hidden := randn(BLOCK_SIZE, SMALL.hidden_size)
    )
    layer = patched.layers[0]
    projection_patch = mock.patch.object(layer.wo_b, "forward", return_value=(hidden, None))
    with forward_context(ForwardContext(patched.backend)), projection_patch as wo_b:
        assert layer(patched.positions, hidden, patched.batch) is hidden
        assert (
            layer(patched.positions, hidden, patched.batch, defer_all_reduce=True).partial is hidden
        )
    assert [call.kwargs["skip_all_reduce"] for call in wo_b.call_args_list] == [False, True]
    assert pop_op_calls().count("paged_window_attention") == len(ATTENTION_OPS) + 2


V4, DRAFT = "sglang.srt.models.deepseek_v4_dspark", dspark_draft.__name__


@pytest.mark.parametrize(
    ("target", "component"),
    [
        (f"{V4}.DSparkAttention.forward", "attention"),
        (f"{V4}.DSparkAttention._compute_q", "attention"),
        (f"{V4}.DeepseekV4ForCausalLMDSpark.store_commit_kv", "attention"),
        (f"{backends.__name__}.DeepseekV4AttnBackend._forward_attention", "attention"),
        (f"{V4}.DSparkV4MarkovHead.project_bias", "head"),
        (f"{DRAFT}._draft_step", "head"),
        (f"{DRAFT}.draft_markov_block", "head"),
    ],
)
@pytest.mark.host_logic
def test_component_yields_to_hook_of_another_plugin(
    target, component, pop_op_calls, log_lines, monkeypatch
):
    """SGLang 21388."""
    patching.restore_originals(
        "SGLang"
    )  # as in a new process, where hooks precede dspark's patches
    register.__self__._install_load_hook()
    path, name = target.rsplit(".", 1)
    for owner in pkgutil.resolve_name(path), dspark_draft_sampler:
        if name in vars(owner):
            monkeypatch.setattr(owner, name, getattr(owner, name))  # restores it afterwards
    hook = mock.Mock(side_effect=lambda original, *args, **kwargs: original(*args, **kwargs))
    HookRegistry._apply_target(target, [(HookType.AROUND, hook, None)])
    drafter = load_drafter(SMALL, False)
    drafter.model.markov_head._tp_shard = None  # so that `step_bias` calls `project_bias`
    run_attention(
        drafter, [2, 3], randn(3, SMALL.hidden_size), randn(2 * BLOCK_SIZE, SMALL.hidden_size)
    )
    drafter.draft(*make_head_inputs(2))
    assert hook.called and pop_op_calls() == (
        HEAD_OPS if component == "attention" else [*ATTENTION_OPS, "write_pages"]
    )
    assert f"{name} is overridden by a hook" in log_lines[0].partition(f"{component}: stock")[2]


@pytest.mark.host_logic
def test_attention_stays_unpatched_if_layer_lacks_method(log_lines, monkeypatch):
    """SGLang 0.5.23 has no `_normalize_q_lora`."""
    owner = next(cls for cls in v4.DSparkAttention.__mro__ if "_normalize_q_lora" in vars(cls))
    monkeypatch.delattr(owner, "_normalize_q_lora")
    load_drafter(SMALL, False)
    assert "needs layer._normalize_q_lora" in log_lines[0].partition("attention: stock")[2]


@pytest.mark.host_logic
def test_startup_check_uses_no_symmetric_memory_or_precompile(log_lines, monkeypatch):
    """Each new segment of that pool is registered in a collective."""
    settings, attend = [], ops.paged_window_attention

    def record_setting(*args, **options):
        settings.append(
            is_symmetric_memory_enabled() or compile_utils._ENABLE_JIT_DEEPGEMM_PRECOMPILE
        )
        return attend(*args, **options)

    monkeypatch.setattr(ops, "paged_window_attention", record_setting)
    monkeypatch.setattr("dspark.patching.startup._describe_gpu", lambda _: None)  # no timing
    monkeypatch.setattr("dspark.sglang.trials.get_batch_sizes", lambda _: [1])
    monkeypatch.setattr(compile_utils, "_ENABLE_JIT_DEEPGEMM_PRECOMPILE", True)
    with get_exec().comm.override(enable_symm_mem=True):
        load_drafter(SMALL, False, "head", force="")
        assert is_symmetric_memory_enabled()
    assert settings == [False] * 3 and "attention: ours" in log_lines[0]


@pytest.mark.host_logic
def test_components_stay_unpatched_for_server_settings(log_lines):
    layout = mock.patch.object(pools, "select_dsv4_kv_layout", lambda: (pools.KVLayout.V41, None))
    with layout, get_disagg().override(disaggregation_mode="prefill"):
        load_drafter(SMALL, False)
    assert log_lines[0].endswith(
        "attention: stock (kv_layout: expected v4, got v41); "
        "head: stock (a prefill server drafts no tokens)"
    )
