"""A complete speculative decoding loop on `dspark.Worker` and `dspark.MarkovHead`.

    python examples/generate.py    # on a CPU or a GPU, with no download

The drafter is that of draft_step.py, and the target is a small transformer. Both have random
weights. Start at `generate`, and see `run_decode_step` for the positions and the anchors.

Between steps, a request's last token is its *anchor*. The target has sampled the anchor but has not
had it as input, so the anchor has no hidden state and no key yet. The worker has the keys of the
tokens before it. In this step, the prompt had 3 tokens, B is 5, and 2 draft tokens are accepted:

    position           0   1   2   3   4   5   6   7   8
    request's tokens   p0  p1  p2  a                        the anchor a is at position 3
    worker's keys      p0  p1  p2
    drafter's input                a   m   m   m   m        m is the mask token
    draft tokens                       d1  d2  d3  d4  d5   each input predicts the next position
    target's input                 a   d1  d2  d3  d4  d5   it rejects d3, and samples b instead
    commit                         a   d1  d2               input_positions = 3, num_accepted = 3
    request's tokens   p0  p1  p2  a   d1  d2  b            the next anchor b is at position 3 + 3
"""

import dataclasses
import sys
from pathlib import Path

import torch
from torch import Tensor
from torch.nn import functional

if not __package__:  # a script has only its own directory on the path
    sys.path.append(str(Path(__file__).resolve().parents[1]))

from examples.draft_step import SMALL, Drafter, linear, make_random_weight, rms_norm, swiglu


@dataclasses.dataclass(eq=False)  # hashed by identity, so that it is also the worker's request id
class Request:
    prompt: list[int]
    max_new_tokens: int
    temperature: float = 0.0  # 0 is greedy
    output: list[int] = dataclasses.field(default_factory=list)
    acceptance_lengths: list[int] = dataclasses.field(default_factory=list)  # 1 to B+1 per step
    # Seeds the noise of the drafts. The verifier's noise must be independent of it.
    draft_seed: int = dataclasses.field(default_factory=lambda: int(torch.randint(2**62, ())))

    def __post_init__(self) -> None:
        if not self.prompt:
            raise ValueError("prompt: expected at least 1 token, got 0")
        if self.max_new_tokens < 1:
            raise ValueError(f"max_new_tokens: expected at least 1, got {self.max_new_tokens}")
        if not self.temperature >= 0:
            raise ValueError(f"temperature: expected at least 0, got {self.temperature}")

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.output

    @property
    def is_finished(self) -> bool:
        return len(self.output) >= self.max_new_tokens


class Target:
    """A causal transformer that shares the drafter's embedding and LM head, as V4 does.

    It has no KV cache, and recomputes each sequence in every call. A target with a cache would
    discard the entries of the rejected tokens after each step.

    A real drafter is trained to predict its target. Here the target adds the Markov head's bigram
    bias to its own logits instead, so that the two models agree on some tokens.
    """

    def __init__(self, drafter: Drafter) -> None:
        self.embed, self.lm_head = drafter.embed, drafter.lm_head
        self.bigram_bias = linear(drafter.head.w1, drafter.head.w2)
        hidden_size = drafter.sizes.hidden_size
        self.layers = [
            (
                load_weight("qkv_proj.weight", 3 * hidden_size, hidden_size),
                load_weight("gate_up_proj.weight", 2 * hidden_size, hidden_size),
            )
            for _ in drafter.stages
        ]

    def __call__(self, sequences: list[list[int]]) -> tuple[Tensor, Tensor]:
        """Return the layers' outputs [G, T, S * hidden] and the logits [G, T, V], right-padded.

        The logits at position p predict the token at position p + 1.
        """
        max_length = max(map(len, sequences))
        tokens = torch.tensor([row + [0] * (max_length - len(row)) for row in sequences])
        x, layer_outputs = self.embed[tokens], []
        for qkv_proj, gate_up_proj in self.layers:
            q, k, v = linear(rms_norm(x), qkv_proj).chunk(3, -1)
            x = x + functional.scaled_dot_product_attention(q, k, v, is_causal=True)
            x = x + swiglu(linear(rms_norm(x), gate_up_proj))
            layer_outputs.append(x)
        logits = linear(rms_norm(x), self.lm_head) + self.bigram_bias[tokens]
        return torch.cat(layer_outputs, -1), logits


def generate(target: Target, drafter: Drafter, requests: list[Request]) -> None:
    """Decode `requests` as one batch, and fill the `output` of each."""
    if requests:
        run_prefill(target, drafter, requests)
    while True:
        finished = [request for request in requests if request.is_finished]
        requests = [request for request in requests if not request.is_finished]
        drafter.worker.prepare(requests, release=finished)  # row g is now `requests[g]`
        if not requests:
            return
        run_decode_step(target, drafter, requests)


def run_prefill(target: Target, drafter: Drafter, requests: list[Request]) -> None:
    """Store the keys of every prompt token, and sample each request's first anchor."""
    lengths = [len(request.prompt) for request in requests]
    hidden, logits = target([request.prompt for request in requests])
    packed_hidden = torch.cat([row[:length] for row, length in zip(hidden, lengths, strict=True)])
    kv = drafter.project_context_kv(packed_hidden)
    drafter.worker.prefill(requests, first_positions=[0] * len(requests), lengths=lengths, kv=kv)

    last_logits = logits[torch.arange(len(requests)), torch.tensor(lengths) - 1, None]
    probs = compute_probs(last_logits, get_temperatures(requests))[:, 0]
    for request, anchor in zip(requests, probs.multinomial(1).tolist(), strict=True):
        request.output += anchor


def run_decode_step(target: Target, drafter: Drafter, requests: list[Request]) -> None:
    """Draft, verify and commit one block, which adds 1 to B+1 tokens to each request."""
    anchors = torch.tensor([request.tokens[-1] for request in requests])
    # The anchor's position is also the number of tokens whose keys the worker has been given.
    positions = torch.tensor([len(request.tokens) - 1 for request in requests])
    seeds = torch.tensor([request.draft_seed for request in requests])
    temperature = get_temperatures(requests)

    # Draft. The verifier needs the logits that the tokens were sampled from, with the Markov bias.
    _, base_logits = drafter.run_stages(anchors)
    draft_logits = torch.empty_like(base_logits)
    draft_tokens = drafter.head.draft(
        base_logits, anchors, temperature, seeds, positions, logits_out=draft_logits
    )

    # Verify. The target's B+1 new inputs are the anchor and the draft tokens.
    drafts = draft_tokens.tolist()
    hidden, logits = target([r.tokens + draft for r, draft in zip(requests, drafts, strict=True)])
    rows = torch.arange(len(requests))[:, None]
    columns = positions[:, None] + torch.arange(draft_tokens.shape[1] + 1)
    num_accepted_drafts, bonus_tokens = verify_drafts(
        draft_tokens, draft_logits, logits[rows, columns], temperature
    )

    # Commit the anchor and the accepted drafts. The bonus token is the next step's anchor.
    kv = drafter.project_context_kv(hidden[rows, columns])
    drafter.worker.commit(kv, num_accepted=1 + num_accepted_drafts, input_positions=positions)

    results = zip(num_accepted_drafts.tolist(), bonus_tokens.tolist(), strict=True)
    for request, draft, (count, bonus_token) in zip(requests, drafts, results, strict=True):
        request.output += [*draft[:count], bonus_token]
        del request.output[request.max_new_tokens :]
        request.acceptance_lengths.append(count + 1)


def verify_drafts(
    draft_tokens: Tensor, draft_logits: Tensor, target_logits: Tensor, temperature: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the number of accepted draft tokens [G] and the bonus tokens [G].

    This is rejection sampling. With p from `target_logits` [G, B+1, V] and q from `draft_logits`
    [G, B, V], a token x of `draft_tokens` [G, B] is accepted with probability min(1, p(x) / q(x)).
    In a greedy row, p and q are one-hot, so x is accepted only if it is the target's argmax.
    """
    p = compute_probs(target_logits, temperature)
    q = compute_probs(draft_logits, temperature, greedy_tokens=draft_tokens)
    p_drafted, q_drafted = (probs.gather(2, draft_tokens[..., None])[..., 0] for probs in (p, q))
    is_accepted = torch.rand_like(q_drafted) * q_drafted < p_drafted
    num_accepted_drafts = is_accepted.cumprod(1).sum(1)  # up to the first rejection

    # No token was drafted after the block, so there q is 0 and the residual is p.
    q = functional.pad(q, (0, 0, 0, 1))
    bonus_index = torch.arange(len(p)), num_accepted_drafts
    residual = compute_residual(p[bonus_index], q[bonus_index])
    return num_accepted_drafts, residual.multinomial(1)[:, 0]


def compute_residual(p: Tensor, q: Tensor) -> Tensor:
    """Return max(p - q, 0) [G, V], unnormalized, or p in a row where that has rounded to 0."""
    residual = (p - q).clamp(min=0)
    return residual.where(residual.any(1, keepdim=True), p)


def compute_probs(
    logits: Tensor, temperature: Tensor, greedy_tokens: Tensor | None = None
) -> Tensor:
    """Return softmax(`logits` [G, T, V] / `temperature` [G]).

    A row at temperature 0 is one-hot at `greedy_tokens` [G, T], which default to the argmax.
    """
    greedy_tokens = logits.argmax(2) if greedy_tokens is None else greedy_tokens
    one_hot = functional.one_hot(greedy_tokens, logits.shape[2]).float()
    temperature = temperature[:, None, None]
    return torch.where(temperature > 0, (logits.float() / temperature).softmax(2), one_hot)


def get_temperatures(requests: list[Request]) -> Tensor:
    return torch.tensor([request.temperature for request in requests], dtype=torch.float32)


def load_weight(name: str, *shape: int, markov_scale: float = 6) -> Tensor:
    """Return a random weight. A larger `markov_scale` raises the acceptance length.

    In bf16 the target's argmax could depend on the batch's shape at a near tie, so this uses fp32.
    """
    return make_random_weight(name, *shape).float() * (markov_scale if "markov_head" in name else 1)


@torch.inference_mode()
def main() -> None:
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        requests = [
            Request([5, 17, 42], max_new_tokens=24),
            Request(list(range(100, 130)), max_new_tokens=12),
            Request([5, 17, 42], max_new_tokens=24, temperature=0.8),
        ]
        drafter = Drafter(load_weight, SMALL, max_requests=len(requests))
        generate(Target(drafter), drafter, requests)
    for request in requests:
        print(f"Temperature {request.temperature}: {request.output}")
        print(f"  acceptance length of each step: {request.acceptance_lengths}")


if __name__ == "__main__":
    main()
