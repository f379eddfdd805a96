"""vLLM's own features: its FP8 projection, other families of drafters, and its options."""

import functools
import importlib
from unittest import mock

import pytest
import qwen3
import torch
from small_drafter import (
    ATTENTION_OPS,
    HEAD_OPS,
    SMALL,
    fill_head_weights,
    make_head_inputs,
    randn,
    run_attention,
)
from vllm_harness import load_drafter

# isort: split
from vllm.forward_context import set_forward_context
from vllm.models.deepseek_v4.nvidia.ops import o_proj
from vllm.v1.worker.gpu.spec_decode.dspark import speculator as loading

from bench.engines.drafter import BLOCK_SIZE
from bench.engines.vllm import fp8_einsum, load_speculator
from bench.suites.engine_step import TOLERANCE
from dspark.patching import heads
from dspark.testing import compute_relative_error

V41 = SMALL._replace(is_v41=True)
LENGTHS = [1, 0, 200]


def make_layer_inputs():
    return (
        LENGTHS,
        randn(200, SMALL.hidden_size),
        randn(len(LENGTHS) * BLOCK_SIZE, SMALL.hidden_size),
    )


@pytest.mark.parametrize("shape", [SMALL._replace(num_heads=16), V41], ids=["v4", "v41"])
def test_fp8_attention_matches_unpatched_values_and_strides(shape, pop_op_calls):
    inputs, operands, outputs = make_layer_inputs(), [], []
    for disable in "all", "":
        drafter = load_drafter(shape, False, disable, fp8=True)
        with mock.patch.object(o_proj, "fp8_einsum", wraps=fp8_einsum) as gemm:
            outputs.append(run_attention(drafter, *inputs).flatten(0, 1))
        operands.append(gemm.call_args.args[1])
    assert pop_op_calls() == ["paged_window_attention_fp8"] * 3 + ["write_pages"]
    for unpatched, patched in zip(*operands, strict=True):
        assert (unpatched.shape, unpatched.dtype) == (patched.shape, patched.dtype)
        assert all(
            a == b
            for n, a, b in zip(patched.shape, patched.stride(), unpatched.stride(), strict=True)
            if n > 1
        )
    assert (operands[0][1] == operands[1][1]).float().mean() > 0.97
    assert compute_relative_error(*outputs) < TOLERANCE


@pytest.mark.host_logic
def test_v41_hopper_layer_matches_flashmla_layer(pop_op_calls):
    inputs, patched = make_layer_inputs(), load_drafter(V41, False, attention_backend=None)
    assert type(patched.layers[0]).__name__ == "DeepseekV41HopperAttention"
    actual, expected = (
        run_attention(d, *inputs).flatten(0, 1) for d in (patched, load_drafter(V41, False, "all"))
    )
    assert (
        pop_op_calls() == [*ATTENTION_OPS, "write_pages"]
        and compute_relative_error(actual, expected) < 0.015
    )


@pytest.mark.host_logic
def test_attention_falls_back_silently_during_profiling(pop_op_calls, log_lines):
    patched, hidden = load_drafter(SMALL, False), randn(BLOCK_SIZE, SMALL.hidden_size)
    patched.start_batch([9], [0.0])
    workspace = mock.patch("vllm.models.deepseek_v4.nvidia.flashmla.current_workspace_manager")
    with set_forward_context(None, patched.config), workspace as manager:
        type(manager).__module__ = "vllm"  # it replaces vLLM's workspace, and is no override
        patched.model.precompute_and_store_context_kv(hidden, patched.positions)
        assert not patched.layers[0](patched.positions, hidden).any()
    assert pop_op_calls() == [] and len(log_lines) == 1


def test_head_skips_padding_scores_and_follows_cache_row_mapping(pop_op_calls):
    patched, inputs = load_drafter(SMALL, True), make_head_inputs(3)
    patched.start_batch([9, 0, 20], [1.0] * 3)  # in the states 2, none and 0
    tokens, cache = patched.draft(*inputs).clone(), patched.speculator.draft_logits
    scores = cache.values[0].clone()
    assert cache.values.flatten(1).any(1).nonzero().flatten().tolist() == [0, 2]
    cache.values.zero_()
    cache.row_mapping = torch.full((len(cache.values),), 7, dtype=torch.int32, device=scores.device)
    cache.row_mapping[0], cache.row_mapping[2] = 5, -1
    assert torch.equal(patched.draft(*inputs), tokens) and torch.equal(cache.values[5], scores)
    assert cache.values.flatten(1).any(1).sum() == 1 and pop_op_calls() == 2 * HEAD_OPS


@pytest.mark.host_logic
def test_confidences_match_unpatched(pop_op_calls):
    inputs, confidences = make_head_inputs(2), []
    for disable in "all", "":
        drafter = load_drafter(SMALL, False, disable)
        drafter.speculator.use_confidence_head = True
        drafter.start_batch([9, 20], [0.0, 0.0])
        drafter.draft(*inputs)
        confidences.append(drafter.speculator.draft_token_confidence_probs[:2])
    assert (
        pop_op_calls() == HEAD_OPS
        and torch.equal(*confidences)
        and confidences[0].unique().numel() > 5
    )


def load_qwen3_speculator(fields=None, **speculative):
    drafter = qwen3.DRAFTER_CONFIG | (fields or {})
    options = dict(speculative_config=speculative | dict(attention_backend="TRITON_ATTN"))
    return load_speculator(qwen3.TARGET_CONFIG, drafter, **options)


@pytest.mark.parametrize("width", [qwen3.VOCAB_SIZE, 200], ids=["whole", "reduced"])
def test_qwen3_greedy_tokens_match_unpatched(width, pop_op_calls, log_lines, device):
    """vllm-ascend 16166. vLLM pads 200 rows of `w2` to 256."""
    speculator = load_qwen3_speculator(dict(draft_vocab_size=width))
    model, (logits, tokens) = speculator.model, make_head_inputs(3, width)
    fill_head_weights(*model.model.markov_head.parameters())
    if model.draft_id_to_target_id is not None:
        model.draft_id_to_target_id.data.copy_(torch.arange(1, width + 1))
    heads.refresh()
    drafts, unused = (
        torch.zeros(2, 3, BLOCK_SIZE, dtype=torch.int64, device=device),
        logits[..., :1],
    )
    for out in drafts:
        speculator._sample_markov_chain(
            logits, unused.contiguous(), tokens[:, 0], tokens, tokens, out
        )
        model.sample_markov_chain = None
    assert pop_op_calls() == HEAD_OPS and torch.equal(*drafts)
    assert "head: ours; attention: stock (Qwen3DSparkForCausalLM is no V4 or" in log_lines[0]


@pytest.mark.host_logic
@pytest.mark.parametrize(("method", "scale"), [("greedy", 0.3), ("probabilistic", 1.0)])
def test_acceptance_estimates_match_unpatched(method, scale, pop_op_calls, device):
    """Adaptive verification without a confidence head. The last row is padding."""
    speculator = load_qwen3_speculator(
        dict(logit_scale=scale), enable_adaptive_verification=True, draft_sample_method=method
    )
    model, (logits, tokens) = speculator.model, make_head_inputs(3, qwen3.VOCAB_SIZE)
    fill_head_weights(*model.model.markov_head.parameters())
    heads.refresh()
    states = torch.tensor([5, 2, -1], dtype=torch.int32, device=device).repeat(BLOCK_SIZE, 1).T
    estimator, results = speculator.acceptance_estimator, []
    for _ in range(2):
        buffers = estimator.features, estimator.predictions, speculator.draft_token_confidence_probs
        for buffer in buffers:
            buffer.zero_()
        speculator._sample_markov_chain(
            logits, logits[..., :1].contiguous(), tokens[:, 0], states, tokens, tokens.clone()
        )
        results.append([buffers[0].clone(), buffers[1].clone(), buffers[2][:2].clone()])
        model.sample_markov_chain = None
    assert pop_op_calls() == HEAD_OPS and results[0][0].unique().numel() > BLOCK_SIZE
    torch.testing.assert_close(*results, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fields", "speculative", "reason"),
    [
        ({}, dict(dspark_draft_topk=8), "dspark_draft_topk"),
        (dict(draft_vocab_size=200), dict(draft_sample_method="probabilistic"), "draft_to_target"),
    ],
)
def test_head_stays_unpatched_when_unsupported(fields, speculative, reason, log_lines):
    assert not hasattr(load_qwen3_speculator(fields, **speculative).model, "sample_markov_chain")
    assert reason in log_lines[0].partition("head: stock")[2]


def load_changed_drafter(change):
    """Load a V4 drafter, and apply `change` between vLLM's loader and the plug-in."""

    def load_and_change(*arguments, original=loading.load_dspark_model):
        model = original(*arguments)
        change(model)
        return model

    with mock.patch.object(loading, "load_dspark_model", load_and_change):
        return load_drafter(SMALL, True)


@pytest.mark.parametrize(
    ("module_name", "name", "value", "reason"),
    [
        ("", "has_recurrent_markov_head", True, "has no plain Markov head"),
        ("", "apply_output_logit_transform", torch.tanh, "bias is transformed"),
        ("", "sample_sequential", print, "kernels of its own"),
        ("logits_processor", "logits_as_input", True, "logits_as_input is set"),
        ("logits_processor", "head_dtype", torch.float32, "head_dtype"),
        ("model.markov_head.markov_w2", "quant_method", object(), "quantized"),
    ],
)
def test_head_stays_unpatched_for_other_families(module_name, name, value, reason, log_lines):
    model = load_changed_drafter(
        lambda model: setattr(model.get_submodule(module_name), name, value)
    ).model
    assert not hasattr(model, "sample_markov_chain")
    assert reason in log_lines[0].partition("attention: ours; head: stock")[2]


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (dict(enable_lora=True), "LoRA"),
        (
            dict(attention_backend="FLASHINFER_MLA_SPARSE_DSV4", kv_cache_dtype="bfloat16"),
            "cache: expected fp8_ds_mla, got bfloat16",
        ),
        (dict(additional_config=dict(decode_backend="latency_specialized")), "decode_backend"),
    ],
)
@pytest.mark.host_logic
def test_attention_stays_unpatched_when_unsupported(options, reason, log_lines):
    assert "forward" not in vars(load_drafter(SMALL, False, **options).layers[0])
    assert reason in log_lines[0].partition("attention: stock")[2]


@pytest.mark.host_logic
def test_attention_stays_unpatched_with_context_parallelism(log_lines):
    with mock.patch("dspark.vllm.attention.get_pcp_group", lambda: mock.Mock(world_size=2)):
        assert "forward" not in vars(load_drafter(SMALL, False).layers[0])
    assert "attention: stock (context parallelism is on)" in log_lines[0]


@pytest.mark.parametrize(
    "fields",
    [dict(is_causal=True), dict(dflash_config=dict(causal=True)), dict(compress_ratios=[0, 0, 0])],
    ids=["is_causal", "dflash_config", "only_sliding_layers"],
)
@pytest.mark.host_logic
def test_attention_matches_unpatched_for_causal_block(fields, pop_op_calls, log_lines):
    """vLLM 43445."""
    inputs = make_layer_inputs()
    expected, actual = (
        run_attention(load_drafter(SMALL, False, disable, checkpoint=fields), *inputs)
        for disable in ("all", "")
    )
    assert torch.equal(actual, expected) and pop_op_calls() == []
    assert "attention: stock (the draft block is causal)" in log_lines[1]


@pytest.mark.parametrize("shape", [SMALL, V41], ids=["v4", "v41"])
@pytest.mark.host_logic
def test_attention_on_sm_120_is_patched_when_forced(shape, pop_op_calls, log_lines, monkeypatch):
    """The layer is vLLM's class for sm_120. The expected output is its FlashMLA layer's."""
    inputs = make_layer_inputs()
    expected = run_attention(load_drafter(shape, False, "all"), *inputs)
    version = "v41" if shape.is_v41 else "v4"
    model = importlib.import_module(f"vllm.models.deepseek_{version}.nvidia.model")
    monkeypatch.setattr(
        model, "_select_dsv4_attn_cls", lambda _: model.DeepseekV4FlashInferSM120Attention
    )
    monkeypatch.setattr(
        "vllm.utils.flashinfer.has_flashinfer_sparse_mla_sm120_config", lambda *_: True
    )
    drafter = load_drafter(shape, False)
    assert type(drafter.layers[0]).__name__ == "DeepseekV4FlashInferSM120Attention"
    actual = run_attention(drafter, *inputs)
    assert pop_op_calls() == [*ATTENTION_OPS, "write_pages"] and "attention: ours" in log_lines[1]
    assert compute_relative_error(actual.flatten(0, 1), expected.flatten(0, 1)) < 0.015


def wrap_method(owner, name):
    method = getattr(owner, name)
    setattr(owner, name, functools.wraps(method)(lambda *args, **kwargs: method(*args, **kwargs)))


def add_hook(module):
    module.register_forward_hook(lambda *_: None)


@pytest.mark.parametrize(
    ("component", "change", "reason"),
    [
        (
            "attention",
            lambda m: wrap_method(m.model.layers[1].attn, "forward"),
            "forward is overridden",
        ),
        (
            "attention",
            lambda m: wrap_method(m.model.layers[0].attn, "forward_mqa"),
            "forward_mqa is overridden",
        ),
        (
            "attention",
            lambda m: add_hook(m.model.layers[2].attn.kv_norm),
            "RMSNorm has a forward hook",
        ),
        (
            "attention",
            lambda m: delattr(m.model.layers[0].attn, "o_lora_rank"),
            "needs layer.o_lora_rank",
        ),
        (
            "attention",
            lambda m: delattr(m.model, "context_wkv_proj"),
            "needs model.model.context_wkv_proj",
        ),
        ("head", lambda m: wrap_method(m, "markov_bias"), "markov_bias is overridden"),
        (
            "head",
            lambda m: wrap_method(m.logits_processor, "_apply_head"),
            "_apply_head is overridden",
        ),
        ("head", lambda m: add_hook(m.model.markov_head.markov_w1), "Embedding has a forward hook"),
    ],
)
@pytest.mark.host_logic
def test_component_stays_unpatched_for_changed_drafter(component, change, reason, log_lines):
    load_changed_drafter(change)
    other = "head" if component == "attention" else "attention"
    assert reason in log_lines[0].partition(f"{other}: ours; {component}: stock")[2]


def test_head_stays_unpatched_if_speculator_never_calls_hook(log_lines):
    with mock.patch.object(loading.DSparkSpeculator, "_sample_markov_chain", lambda *_, **__: None):
        assert not hasattr(load_drafter(SMALL, False).model, "sample_markov_chain")
    assert "sample_markov_chain is not called by _sample_markov_chain" in log_lines[0]


@pytest.mark.host_logic
def test_attention_yields_to_class_patch_after_loading(pop_op_calls, log_lines):
    drafter, inputs = load_drafter(SMALL, False), make_layer_inputs()
    with mock.patch.object(type(drafter.layers[0]), "forward", lambda _, __, hidden, ___: hidden):
        assert torch.equal(run_attention(drafter, *inputs)[0], inputs[2])
    assert (
        pop_op_calls() == ["write_pages"] and "forward is overridden by test_vllm" in log_lines[1]
    )
