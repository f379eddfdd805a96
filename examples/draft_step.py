"""A whole draft step of DeepSeek-V4, from the target's hidden states to tokens and verify lengths.

    python examples/draft_step.py                    # small, on a CPU or a GPU
    python examples/draft_step.py --size v4-flash    # 55 GB of GPU memory

Start at `Drafter.step`. The four calls marked `# dspark` are this library's. The rest is plain
PyTorch, for which an engine has kernels of its own. The weights are random, under the checkpoint's
names, and random tensors replace the target's outputs. On Hopper the step is captured in one CUDA
graph. docs/how-it-works.md explains the terms, and generate.py adds a target and a verifier.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import dspark

# Loads a weight by name and shape. A real checkpoint's FP8 and FP4 weights need dequantizing.
WeightLoader = Callable[..., Tensor]

EPS, NUM_STREAMS, NUM_SINKHORN_ITERATIONS, ROUTE_SCALE, SWIGLU_LIMIT = 1e-6, 4, 20, 1.5, 10.0


class ModelConfig(NamedTuple):
    """V4-Flash's hyperparameters, under their names in config.json."""

    config: dspark.Config = dspark.Config.v4_flash()
    hidden_size: int = 4096
    q_lora_rank: int = 1024
    o_lora_rank: int = 1024
    o_groups: int = 8
    n_routed_experts: int = 256
    num_experts_per_tok: int = 6
    moe_intermediate_size: int = 2048
    vocab_size: int = 129280
    dspark_markov_rank: int = 256
    dspark_noise_token_id: int = 128799


SMALL = ModelConfig(
    dspark.Config(n_heads=4, head_dim=64, rope_head_dim=16, window_size=16, max_position=4096),
    hidden_size=64, q_lora_rank=32, o_lora_rank=16, o_groups=2, n_routed_experts=8,
    num_experts_per_tok=2, moe_intermediate_size=32, vocab_size=304, dspark_markov_rank=16,
    dspark_noise_token_id=303,
)  # fmt: skip


def linear(x: Tensor, weight: Tensor) -> Tensor:
    return functional.linear(x, weight)


def rms_norm(x: Tensor, weight: Tensor | None = None) -> Tensor:
    return functional.rms_norm(x, x.shape[-1:], weight, EPS)


def swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return functional.silu(gate.clamp(max=SWIGLU_LIMIT)) * up.clamp(-SWIGLU_LIMIT, SWIGLU_LIMIT)


def sinkhorn(scores: Tensor) -> Tensor:
    """Normalize `scores` into matrices whose rows and columns each sum to about 1."""
    mix = scores.softmax(-1) + EPS
    for axis in [-2, *[-1, -2] * (NUM_SINKHORN_ITERATIONS - 1)]:
        mix = mix / (mix.sum(axis, keepdim=True) + EPS)
    return mix


class HyperConnection:
    """Mixes V4's four residual streams [T, 4, hidden] before and after a sublayer (mHC)."""

    def __init__(
        self, load_weight: WeightLoader, name: str, hidden_size: int, split_sizes: list[int]
    ) -> None:
        self.split_sizes = split_sizes
        self.fn = load_weight(f"{name}_fn", sum(split_sizes), NUM_STREAMS * hidden_size).float()
        self.base = load_weight(f"{name}_base", sum(split_sizes)).float()
        scales = load_weight(f"{name}_scale", len(split_sizes)).float()
        self.scale = scales.repeat_interleave(scales.new_tensor(split_sizes, dtype=torch.int64))

    def mix_input(self, streams: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Return the sublayer's input [T, hidden], and the scores that `mix_output` needs."""
        scores = functional.linear(rms_norm(streams.flatten(1).float()), self.fn)
        pre_scores, *post_scores = (scores * self.scale + self.base).split(self.split_sizes, 1)
        x = ((pre_scores.sigmoid() + EPS)[..., None] * streams).sum(1)
        return x.to(streams.dtype), post_scores

    def mix_output(self, streams: Tensor, output: Tensor, scores: list[Tensor]) -> Tensor:
        post_weights = 2 * scores[0].sigmoid()
        mix = sinkhorn(scores[1].unflatten(1, (NUM_STREAMS, NUM_STREAMS)))
        mixed = (mix[..., None] * streams[:, :, None]).sum(1)
        return (mixed + post_weights[..., None] * output[:, None]).to(streams.dtype)


class MoE:
    def __init__(self, load_weight: WeightLoader, name: str, sizes: ModelConfig) -> None:
        hidden, intermediate = sizes.hidden_size, sizes.moe_intermediate_size

        def load_w13(expert: str) -> Tensor:
            names = f"{expert}.w1.weight", f"{expert}.w3.weight"
            return torch.cat([load_weight(name, intermediate, hidden) for name in names])

        def load_w2(expert: str) -> Tensor:
            return load_weight(f"{expert}.w2.weight", hidden, intermediate)

        routed = [f"{name}.experts.{i}" for i in range(sizes.n_routed_experts)]
        self.w13 = torch.stack([load_w13(expert) for expert in routed])
        self.w2 = torch.stack([load_w2(expert) for expert in routed])
        self.shared_w13 = load_w13(f"{name}.shared_experts")
        self.shared_w2 = load_w2(f"{name}.shared_experts")
        self.gate = load_weight(f"{name}.gate.weight", len(routed), hidden).float()
        self.gate_bias = load_weight(f"{name}.gate.bias", len(routed)).float()
        self.top_k = sizes.num_experts_per_tok

    def __call__(self, x: Tensor) -> Tensor:
        scores = functional.softplus(functional.linear(x.float(), self.gate)).sqrt()
        topk_ids = (scores + self.gate_bias).topk(self.top_k).indices
        topk_weights = ROUTE_SCALE * functional.normalize(scores.gather(1, topk_ids), p=1)

        # Sorted by expert, each projection of all experts is one grouped GEMM.
        sorted_ids, permutation = topk_ids.flatten().sort()
        expert_ids = torch.arange(len(self.gate), device=x.device)
        expert_offsets = (sorted_ids <= expert_ids[:, None]).sum(1).int()
        rows = x[permutation // self.top_k]
        rows = functional.grouped_mm(rows, self.w13.mT, offs=expert_offsets)
        rows = functional.grouped_mm(swiglu(rows), self.w2.mT, offs=expert_offsets)
        rows = torch.empty_like(rows).index_copy(0, permutation, rows).unflatten(0, topk_ids.shape)

        shared = linear(swiglu(linear(x, self.shared_w13)), self.shared_w2)
        return ((topk_weights[..., None] * rows).sum(1) + shared).to(x.dtype)


class Stage:
    """One layer of the drafter, except for its attention kernel."""

    def __init__(self, load_weight: WeightLoader, name: str, sizes: ModelConfig) -> None:
        hidden, q_rank, num_groups = sizes.hidden_size, sizes.q_lora_rank, sizes.o_groups
        H, D = sizes.config.n_heads, sizes.config.head_dim
        split_sizes = [NUM_STREAMS, NUM_STREAMS, NUM_STREAMS**2]
        self.hc_attn = HyperConnection(load_weight, f"{name}.hc_attn", hidden, split_sizes)
        self.attn_norm = load_weight(f"{name}.attn_norm.weight", hidden)
        self.wkv = load_weight(f"{name}.attn.wkv.weight", D, hidden)
        wq_a = load_weight(f"{name}.attn.wq_a.weight", q_rank, hidden)
        self.wq_a_kv = torch.cat([wq_a, self.wkv])
        self.q_norm = load_weight(f"{name}.attn.q_norm.weight", q_rank)
        self.wq_b = load_weight(f"{name}.attn.wq_b.weight", H * D, q_rank)
        wo_a = load_weight(
            f"{name}.attn.wo_a.weight", num_groups * sizes.o_lora_rank, H * D // num_groups
        )
        self.wo_a = wo_a.unflatten(0, (num_groups, -1))
        self.wo_b = load_weight(f"{name}.attn.wo_b.weight", hidden, len(wo_a))
        self.hc_ffn = HyperConnection(load_weight, f"{name}.hc_ffn", hidden, split_sizes)
        self.ffn_norm = load_weight(f"{name}.ffn_norm.weight", hidden)
        self.ffn = MoE(load_weight, f"{name}.ffn", sizes)

    def project_qkv(self, streams: Tensor) -> tuple[Tensor, Tensor, list[Tensor]]:
        """Project to q and the block's keys. The worker applies their norms and RoPE."""
        x, scores = self.hc_attn.mix_input(streams)
        q, kv = linear(rms_norm(x, self.attn_norm), self.wq_a_kv).split(
            [len(self.q_norm), len(self.wkv)], 1
        )
        return linear(rms_norm(q, self.q_norm), self.wq_b), kv, scores

    def run_post_attention(
        self, streams: Tensor, attn_output: Tensor, scores: list[Tensor]
    ) -> Tensor:
        groups = attn_output.view(len(streams), len(self.wo_a), -1)
        x = torch.einsum("tgd,grd->tgr", groups, self.wo_a).flatten(1)
        streams = self.hc_attn.mix_output(streams, linear(x, self.wo_b), scores)
        x, scores = self.hc_ffn.mix_input(streams)
        return self.hc_ffn.mix_output(streams, self.ffn(rms_norm(x, self.ffn_norm)), scores)


class Drafter:
    def __init__(self, load_weight: WeightLoader, sizes: ModelConfig, max_requests: int) -> None:
        config, hidden, vocab_size = sizes.config, sizes.hidden_size, sizes.vocab_size
        names, rank = [f"mtp.{i}" for i in range(config.n_stages)], sizes.dspark_markov_rank
        first_stage, last_stage = names[0], names[-1]
        self.sizes, self.stages = sizes, [Stage(load_weight, name, sizes) for name in names]
        self.embed = load_weight("embed.weight", vocab_size, hidden)  # shared with the target
        self.lm_head = load_weight("head.weight", vocab_size, hidden)  # shared with the target
        self.main_proj = load_weight(
            f"{first_stage}.main_proj.weight", hidden, config.n_stages * hidden
        )
        self.main_norm = load_weight(f"{first_stage}.main_norm.weight", hidden)
        self.wkv = torch.cat([stage.wkv for stage in self.stages])
        self.hc_head = HyperConnection(load_weight, f"{last_stage}.hc_head", hidden, [NUM_STREAMS])
        self.norm = load_weight(f"{last_stage}.norm.weight", hidden)
        self.confidence_head = load_weight(
            f"{last_stage}.confidence_head.proj.weight", 1, hidden + rank
        ).float()

        kv_norms = [load_weight(f"{name}.attn.kv_norm.weight", config.head_dim) for name in names]
        sinks = [load_weight(f"{name}.attn.attn_sink", config.n_heads).float() for name in names]
        self.kv_norm, self.attn_sink = torch.stack(kv_norms), torch.stack(sinks)
        self.worker = dspark.Worker(config, self.kv_norm, self.attn_sink, max_requests)
        self.head = dspark.MarkovHead(
            load_weight(f"{last_stage}.markov_head.markov_w1.weight", vocab_size, rank),
            load_weight(f"{last_stage}.markov_head.markov_w2.weight", vocab_size, rank),
        )

    def step(
        self,
        target_hidden: Tensor,
        num_accepted: Tensor,
        positions: Tensor,
        anchors: Tensor,
        budget: Tensor,
    ) -> tuple[Tensor, Tensor]:
        """Return the next draft tokens [G, B], and the number to verify in each row [G].

        The target has just verified B+1 tokens per row, starting at `positions` [G].
        `target_hidden` [G, B+1, S * hidden] has their hidden states. `num_accepted` [G] counts the
        previous anchor and the accepted draft tokens. `anchors` [G] are the bonus tokens that the
        target sampled next. `budget` is the number of draft tokens to verify in the whole batch.
        """
        kv = self.project_context_kv(target_hidden)
        self.worker.commit(kv, num_accepted, positions)  # dspark

        hidden, logits = self.run_stages(anchors)
        tokens = self.head.draft(logits, anchors)  # dspark

        confidences = self.predict_confidences(hidden, anchors, tokens)
        lengths = torch.ops.dspark.verify_lens(confidences, budget, self.worker.slots())  # dspark
        return tokens, lengths

    def run_stages(self, anchors: Tensor) -> tuple[Tensor, Tensor]:
        """Return the hidden states [G, B, hidden] and base logits [G, B, V] after `anchors` [G]."""
        G, B, D = len(anchors), self.sizes.config.block_size, self.sizes.config.head_dim
        streams = self.embed_block(anchors)
        for i, stage in enumerate(self.stages):
            q, kv, scores = stage.project_qkv(streams)
            attn_output = self.worker.attend(i, q.view(G, B, -1, D), kv.view(G, B, D))  # dspark
            streams = stage.run_post_attention(streams, attn_output, scores)
        hidden, logits = self.compute_base_logits(streams)
        return hidden.view(G, B, -1), logits.view(G, B, -1)

    def project_context_kv(self, target_hidden: Tensor) -> Tensor:
        """Project `target_hidden` [..., S * hidden] to keys [..., S, D], before norm and RoPE."""
        x = rms_norm(linear(target_hidden.flatten(0, -2), self.main_proj), self.main_norm)
        return linear(x, self.wkv).view(*target_hidden.shape[:-1], len(self.stages), -1)

    def embed_block(self, anchors: Tensor) -> Tensor:
        """Embed each anchor and the B-1 mask tokens that follow it into residual streams."""
        padding = 0, self.sizes.config.block_size - 1
        tokens = functional.pad(anchors[:, None], padding, value=self.sizes.dspark_noise_token_id)
        return self.embed[tokens.view(-1, 1)].repeat(1, NUM_STREAMS, 1)

    def compute_base_logits(self, streams: Tensor) -> tuple[Tensor, Tensor]:
        hidden, _ = self.hc_head.mix_input(streams)
        return hidden, linear(rms_norm(hidden, self.norm), self.lm_head)

    def predict_confidences(self, hidden: Tensor, anchors: Tensor, tokens: Tensor) -> Tensor:
        """Predict each token's acceptance probability, given that all earlier ones are accepted."""
        previous = torch.cat([anchors[:, None], tokens[:, :-1]], 1)
        features = torch.cat([hidden, self.head.w1[previous]], 2).float()
        return (features * self.confidence_head).sum(2).sigmoid()


def make_random_weight(name: str, *shape: int) -> Tensor:
    if name.endswith("norm.weight"):
        return (1 + 0.1 * torch.randn(shape)).bfloat16()
    return (torch.randn(shape) * shape[-1] ** -0.5).bfloat16()


def prefill_requests(drafter: Drafter, lengths: list[int]) -> list[Tensor]:
    """Prefill requests with prompts of `lengths`, and return the arguments of their next step.

    Random tensors replace the target's outputs.
    """
    sizes, G = drafter.sizes, len(lengths)
    B, input_size = sizes.config.block_size, sizes.config.n_stages * sizes.hidden_size
    prompt_hidden = torch.randn(sum(lengths), input_size, dtype=drafter.norm.dtype)
    drafter.worker.prefill(range(G), [0] * G, lengths, drafter.project_context_kv(prompt_hidden))
    drafter.worker.prepare(range(G))
    target_hidden = prompt_hidden.new_empty(G, B + 1, input_size).normal_()
    num_accepted = torch.arange(G) % B + 1
    anchors, budget = torch.randint(sizes.vocab_size, (G,)), torch.tensor(3 * G // 2)
    return [target_hidden, num_accepted, torch.tensor(lengths), anchors, budget]


@torch.inference_mode()
def main(sizes: ModelConfig) -> None:
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        drafter = Drafter(make_random_weight, sizes, max_requests=4)
        arguments = prefill_requests(drafter, [7, 40, 300])
    target_hidden, num_accepted, positions, *_ = arguments
    tokens, lengths = drafter.step(*arguments)  # also compiles the kernels

    graph = None
    if target_hidden.is_cuda and torch.cuda.get_device_capability() == (9, 0):  # for `grouped_mm`
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            tokens, lengths = drafter.step(*arguments)

    for step in range(2):
        positions += num_accepted  # in place, where the graph reads them
        target_hidden.normal_()
        if graph:
            graph.replay()
        else:
            tokens, lengths = drafter.step(*arguments)
        print(f"Step {step} drafts {tokens.tolist()}, and verifies {lengths.tolist()} of them.")


if __name__ == "__main__":
    choices = {"small": SMALL, "v4-flash": ModelConfig()}
    parser = argparse.ArgumentParser(description="Run DeepSeek-V4's drafter on random weights.")
    parser.add_argument("--size", choices=choices, default="small")
    main(choices[parser.parse_args().size])
