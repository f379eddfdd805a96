"""The Markov head under `dspark.trtllm.patch`, on the fake engine."""

import pytest
import torch
from adapter_harness import TINY_SHAPE, OpRecorder, get_fallback_messages
from cases import assert_same_bits

from bench.models import fake_engines
from bench.models.fake_engines import model
from dspark import trtllm

V, RANK = 200, 16


@pytest.fixture(autouse=True)
def _engine_modules():
    with fake_engines.install_modules(), torch.inference_mode():
        yield


def make_checkpoint():
    """Small integers make every sum exact, so tokens and scores must be equal."""
    return {f"markov_w{i}.weight": torch.randint(-2, 3, (V, RANK)).bfloat16() for i in (1, 2)}


def make_drafter(device, head_class=model.VanillaMarkov, dtype=torch.float32):
    causal_lm = model.DSv4DSparkForCausalLM(head_class(V, RANK).to(device, dtype))
    causal_lm.load_weights(make_checkpoint())
    logits = torch.randint(-20, 20, (3, 5, V), device=device).bfloat16()
    anchors = torch.tensor([0, 7, V - 1], device=device, dtype=torch.int32)
    options = dict(bonus_token_ids=anchors, markov_head=causal_lm.markov_head)
    return causal_lm, lambda **overrides: model.dspark_propose(logits, **options, **overrides)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_propose_matches_unpatched_tokens_confidence_and_scores(device, caplog, dtype):
    _, propose = make_drafter(device, dtype=dtype)
    expected = propose(confidence_head=torch.sigmoid)
    trtllm.patch()
    propose()
    with OpRecorder() as recorder:
        results = propose(confidence_head=torch.sigmoid)
    for result, unpatched in zip(results, expected, strict=True):
        assert result.dtype == unpatched.dtype and torch.equal(result, unpatched)
    dspark_ops = [name for name in recorder.op_names if name.startswith("dspark::")]
    assert dspark_ops == ["dspark::markov_draft", "dspark::markov_scores"]
    assert get_fallback_messages(caplog) == []


@pytest.mark.parametrize("is_captured", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_head_uses_new_weights_after_reload(device, is_captured):
    trtllm.patch()
    causal_lm, propose = make_drafter(device)
    before, graph = propose()[0], torch.cuda.CUDAGraph() if is_captured else None
    if is_captured:
        with torch.cuda.graph(graph):
            results = propose()
    causal_lm.load_weights(make_checkpoint())
    if is_captured:
        graph.replay()
    else:
        results = propose()
    trtllm.unpatch()
    tokens, _, scores = propose()
    assert torch.equal(results[0], tokens) and torch.equal(results[2], scores)
    assert not torch.equal(tokens, before)


class GatedMarkovHead(model.VanillaMarkov):
    def get_prev_embeddings(self, token_ids):
        return super().get_prev_embeddings(token_ids).relu()


@pytest.mark.parametrize(
    ("head_class", "temperature", "reason"),
    [
        (GatedMarkovHead, 0.0, "got GatedMarkovHead"),
        (model.VanillaMarkov, 5.0, "temperature: expected 0, got 5.0"),
    ],
)
def test_head_falls_back_for_subclass_or_sampling(device, caplog, head_class, temperature, reason):
    _, propose = make_drafter(device, head_class)
    results = []
    for _ in range(2):
        torch.manual_seed(1)
        results.append(propose(temperature=temperature)[0])
        trtllm.patch()
    assert_same_bits(*results)
    (line,) = get_fallback_messages(caplog)
    assert reason in line


@pytest.mark.parametrize(
    ("mapping", "force", "is_patched"),
    [
        (dict(tp_size=8), "", False),
        (dict(cp_size=2), "", False),
        (dict(tp_size=8), "head", True),
        (dict(tp_size=8, enable_attention_dp=True), "", True),
    ],
)
def test_head_needs_opt_in_where_ranks_draft_the_same_requests(
    device, monkeypatch, caplog, mapping, force, is_patched
):
    monkeypatch.setenv("DSPARK_FORCE", force)
    draft_model, (causal_lm, _) = (
        model.DSv4DSparkDraftModel(TINY_SHAPE, device),
        make_drafter(device),
    )
    vars(draft_model.model_config.mapping).update(mapping)
    logits, anchors = torch.zeros(1, 5, V, device=device), torch.zeros(1, device=device).int()
    trtllm.patch()
    with OpRecorder() as recorder:
        draft_model.forward_head(logits, bonus_token_ids=anchors, markov_head=causal_lm.markov_head)
    assert ("dspark::markov_draft" in recorder.op_names) == is_patched
    assert ("DSPARK_FORCE=head" in caplog.text) != is_patched


def test_head_yields_to_forward_hook(device, caplog):
    causal_lm, propose = make_drafter(device)
    causal_lm.markov_head.markov_w2.register_forward_hook(lambda *arguments: -arguments[-1])
    expected = propose()[0]
    trtllm.patch()
    assert_same_bits(propose()[0], expected)
    assert "Linear has a forward hook" in get_fallback_messages(caplog)[0]
