"""The start-up check's trial of the Markov head, on logits that have no near ties."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from dspark.head import MarkovHead
from dspark.patching.heads import find_head

NUM_CANDIDATES = 16
MIN_MARGIN = 0.25  # of the best score over the next one
TEMPERATURE = MIN_MARGIN / 50  # so that our noise and the engine's select the same tokens

Draft = tuple[Tensor, Tensor | None]  # the tokens, and any scores for the verifier
# It takes logits [G, B, V], anchors [G] and temperatures [G], and returns the engine's draft call.
DraftBinder = Callable[[Tensor, Tensor, Tensor], Callable[[], Draft]]


@contextlib.contextmanager
def open_head_trial(
    owner: object, block_size: int, settings: object, bind_draft: DraftBinder
) -> Iterator["HeadTrial"]:
    """`settings` are those of the engine on which the time of either side depends."""
    head = find_head(owner)
    assert head is not None
    yield HeadTrial(head, block_size, settings, bind_draft)
    head.forget_calls()


class HeadTrial:
    def __init__(
        self, head: MarkovHead, block_size: int, settings: object, bind_draft: DraftBinder
    ) -> None:
        self.device, self._head, self._block_size = head.w2.device, head, block_size
        options = settings, head.bias_lut is None, head.scatter_scores
        self.geometry: object = head.w1.shape, head.w2.shape, head.w2.dtype, block_size, options
        self._bind_draft, self._generator = bind_draft, torch.Generator(self.device).manual_seed(0)

    def start_batch(self, num_requests: int) -> None:
        self._draft: Callable[[], Draft] | None = None  # free the last batch first
        temperatures = torch.full((num_requests,), TEMPERATURE, device=self.device)
        self._draft = self._bind_draft(*self._make_inputs(num_requests), temperatures)

    def compute_result(self) -> Draft:
        """Keep the scores of at most 3 requests, since each has several megabytes."""
        tokens, scores = self.run_step()
        return tokens.clone(), None if scores is None else scores[:: len(tokens) // 3 + 1].clone()

    def run_step(self) -> Draft:
        assert self._draft is not None
        return self._draft()

    def find_difference(self, actual: Draft, expected: Draft) -> str:
        (tokens, scores), (expected_tokens, expected_scores) = actual, expected
        if num_different := int((tokens != expected_tokens).sum()):
            return f"{num_different} of {tokens.numel()} tokens differ from the engine's"
        if scores is None or expected_scores is None:
            return "" if scores is expected_scores else "only one side has scores"
        # The bias and the score may each round the other way in bf16.
        is_close = torch.isclose(scores, expected_scores, rtol=2**-6, atol=2**-3)
        num_different = int((~is_close).sum())
        message = f"{num_different} of {scores.numel()} scores differ from the engine's"
        return message if num_different else ""

    def _make_inputs(self, num_requests: int) -> tuple[Tensor, Tensor]:
        """Return logits and anchors. In each position, two tokens score far above the others.

        One has the larger logit and the other the larger score, so only the right bias selects it.
        """
        w1, w2, target_ids = self._head.w1, self._head.w2, self._head.draft_to_target
        logits = w2.new_empty(num_requests, self._block_size, len(w2))
        anchors = previous = self._make_token_ids(len(w1), num_requests)
        for step_logits in logits.normal_(generator=self._generator).unbind(1):
            products = (w1[previous] @ w2.T).nan_to_num_(0, 0, 0)
            candidates = self._make_token_ids(len(w2), num_requests, NUM_CANDIDATES)
            sorted_biases, order = self._transform_bias(products.gather(1, candidates)).sort()
            low, high = sorted_biases[:, :1], sorted_biases[:, -1:]
            second, best = candidates.gather(1, order[:, [0, -1]]).split(1, 1)
            step_logits += high - self._transform_bias(products.amax(1, keepdim=True)) - 12
            step_logits.scatter_(1, second, 0.3 * (high - low) - MIN_MARGIN).scatter_(1, best, 0)
            previous = best[:, 0] if target_ids is None else target_ids[best[:, 0]]
        return logits, anchors

    def _transform_bias(self, products: Tensor) -> Tensor:
        lut = self._head.bias_lut
        return products if lut is None else lut[products.view(torch.int16).long()]

    def _make_token_ids(self, vocab_size: int, *shape: int) -> Tensor:
        return torch.randint(vocab_size, shape, generator=self._generator, device=self.device)
