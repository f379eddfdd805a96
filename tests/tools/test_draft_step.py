"""The example computes V4's draft step, and can be captured in a CUDA graph."""

import functools
from unittest.mock import Mock

import pytest
import torch
from torch.nn.functional import silu, softplus

from dspark import reference
from dspark.oracle import Oracle
from dspark.testing import baseline, capture_graph
from examples import draft_step
from examples.draft_step import SMALL, Drafter, make_random_weight, prefill_requests

pytestmark = pytest.mark.host_logic


class RandomCheckpoint(dict):
    def load_weight(self, name, *shape):
        return self.setdefault(name, make_random_weight(name, *shape).float())


def compute_reference_step(
    weights, sizes, prompts, target_hidden, num_accepted, positions, anchors, budget
):
    """Compute the step one token and one expert at a time, without dspark's kernels."""
    config, G, B = sizes.config, len(anchors), sizes.config.block_size
    stages = [f"mtp.{i}" for i in range(config.n_stages)]

    def project(name, x):
        return x @ weights[f"{name}.weight"].T

    def apply_norm(name, x):
        return reference.apply_rms_norm(x, 1e-6) * weights[f"{name}.weight"]

    def project_keys(x):
        x = apply_norm("mtp.0.main_norm", project("mtp.0.main_proj", x))
        return torch.stack([project(f"{stage}.attn.wkv", x) for stage in stages], -2)

    def compute_mix_scores(name, streams, scale_index, columns):
        scores = (
            reference.apply_rms_norm(streams.flatten(-2), 1e-6) @ weights[f"{name}_fn"][columns].T
        )
        return scores * weights[f"{name}_scale"][scale_index] + weights[f"{name}_base"][columns]

    def reduce_streams(name, streams):
        pre_weights = compute_mix_scores(name, streams, 0, slice(4)).sigmoid() + 1e-6
        return torch.einsum("gbi,gbih->gbh", pre_weights, streams)

    def apply_hyper_connection(name, streams, layer):
        mix = compute_mix_scores(name, streams, 2, slice(8, 24)).view(G, B, 4, 4).exp()
        for _ in range(20):
            mix = mix / mix.sum(3, keepdim=True)
            mix = mix / mix.sum(2, keepdim=True)
        post_weights = 2 * compute_mix_scores(name, streams, 1, slice(4, 8)).sigmoid()
        output = torch.einsum("gbj,gbh->gbjh", post_weights, layer(reduce_streams(name, streams)))
        return output + torch.einsum("gbij,gbih->gbjh", mix, streams)

    def run_attention(i, x):
        name, x = f"mtp.{i}.attn", apply_norm(f"mtp.{i}.attn_norm", x)
        q = project(f"{name}.wq_b", apply_norm(f"{name}.q_norm", project(f"{name}.wq_a", x)))
        out = oracle.attend(i, q.view(G, B, config.n_heads, -1), project(f"{name}.wkv", x))
        groups = (out.float().flatten(2).chunk(2, 2), weights[f"{name}.wo_a.weight"].chunk(2))
        return project(
            f"{name}.wo_b", torch.cat([o @ w.T for o, w in zip(*groups, strict=True)], 2)
        )

    def run_expert(name, x):
        gate, up = project(f"{name}.w1", x).clamp(max=10), project(f"{name}.w3", x).clamp(-10, 10)
        return project(f"{name}.w2", silu(gate) * up)

    def run_moe(stage, x):
        name, x = f"{stage}.ffn", apply_norm(f"{stage}.ffn_norm", x)
        out = run_expert(f"{name}.shared_experts", x)
        for token, token_out in zip(x.flatten(0, 1), out.flatten(0, 1), strict=True):
            scores = softplus(project(f"{name}.gate", token)).sqrt()
            topk_ids = (scores + weights[f"{name}.gate.bias"]).argsort()[-2:]
            for expert_id in topk_ids:
                weight = 1.5 * scores[expert_id] / scores[topk_ids].sum()
                token_out += weight * run_expert(f"{name}.experts.{expert_id}", token)
        return out

    worker_weight_names = ("kv_norm.weight", "attn_sink")
    oracle = Oracle(
        config,
        *(torch.stack([weights[f"{s}.attn.{n}"] for s in stages]) for n in worker_weight_names),
    )
    oracle.prefill(range(G), [0] * G, positions.tolist(), project_keys(prompts))
    oracle.prepare(range(G))
    oracle.commit(project_keys(target_hidden), num_accepted, positions)
    block = anchors.new_full((G, B, 4), sizes.dspark_noise_token_id)
    block[:, 0] = anchors[:, None]
    streams = weights["embed.weight"][block]
    for i, stage in enumerate(stages):
        streams = apply_hyper_connection(
            f"{stage}.hc_attn", streams, functools.partial(run_attention, i)
        )
        streams = apply_hyper_connection(
            f"{stage}.hc_ffn", streams, functools.partial(run_moe, stage)
        )
    hidden = reduce_streams("mtp.2.hc_head", streams)
    w1, w2 = (weights[f"mtp.2.markov_head.markov_{w}.weight"] for w in ("w1", "w2"))
    tokens = baseline.markov_draft(
        w1, w2, project("head", apply_norm("mtp.2.norm", hidden)), anchors
    )
    features = torch.cat([hidden, w1[torch.cat([anchors[:, None], tokens], 1)[:, :B]]], 2)
    confidences = project("mtp.2.confidence_head.proj", features)[..., 0].sigmoid()
    return tokens, reference.verify_lens(confidences, budget), confidences


def test_draft_step_matches_reference(device):
    with device:
        drafter = Drafter((weights := RandomCheckpoint()).load_weight, SMALL, max_requests=3)
        drafter.project_context_kv = Mock(wraps=drafter.project_context_kv)
        drafter.predict_confidences = Mock(wraps=drafter.predict_confidences)
        arguments = prefill_requests(drafter, [3, 16, 41])  # a short, a full and a wrapped window
    [prompts] = drafter.project_context_kv.call_args.args
    tokens, lengths, confidences = compute_reference_step(weights, SMALL, prompts, *arguments)

    assert [x.tolist() for x in drafter.step(*arguments)] == [tokens.tolist(), lengths.tolist()]
    actual = drafter.predict_confidences(*drafter.predict_confidences.call_args.args)
    torch.testing.assert_close(actual, confidences, atol=1e-4, rtol=0)


def test_main_prints_different_drafts_per_step(capsys):
    draft_step.main(SMALL)
    first, second = (line.partition("drafts")[2] for line in capsys.readouterr().out.splitlines())
    assert first and first != second


@pytest.mark.gpu
def test_draft_step_matches_eager_in_cuda_graph(device):
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("PyTorch's grouped GEMM may sync with the host on targets other than sm_90")
    with device:
        drafter = Drafter(make_random_weight, SMALL, max_requests=3)
        arguments = prefill_requests(drafter, [3, 16, 41])
    drafter.step(*arguments)
    graph, [replayed] = capture_graph([lambda: drafter.step(*arguments)])
    arguments[0].normal_()
    graph.replay()
    assert [x.tolist() for x in replayed] == [x.tolist() for x in drafter.step(*arguments)]
