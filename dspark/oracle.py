"""A slow float64 reference for `dspark.Worker`, without ring buffers or slots. It synchronizes."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from dspark import reference
from dspark.config import Config


class History:
    """A request's length `end`, and its last `window_size` consecutive tokens, oldest first."""

    def __init__(self, window_size: int) -> None:
        self._window_size = window_size
        self.end: int | None = None
        self.tokens: list[Any] = []

    def extend(self, position: int, tokens: Iterable[Any]) -> None:
        """Write `tokens` from `position` on. Drop later tokens, and all tokens before a gap."""
        tokens, kept_tokens = list(tokens), []
        if self.end is not None and position <= self.end:
            positioned_tokens = enumerate(self.tokens, self.end - len(self.tokens))
            kept_tokens = [
                token for token_position, token in positioned_tokens if token_position < position
            ]
        self.tokens = (kept_tokens + tokens)[-self._window_size :]
        self.end = position + len(tokens)


def compute_draft_attention(
    config: Config,
    weight: Tensor,
    sink: Tensor,
    context: Tensor,
    valid_lens: Tensor,
    context_lens: Tensor,
    q: Tensor,
    block_kv: Tensor,
) -> Tensor:
    """Compute one stage's attention for requests of length `context_lens` [G].

    The last `valid_lens` [G] rows of `context` [G, n, D] are each request's newest tokens, before
    RMSNorm and RoPE.
    """
    block_size = q.shape[1]
    offset = torch.arange(-context.shape[1], block_size, device=q.device)
    cos_sin = config.phases(context_lens[:, None] + offset + 1).double()
    block_cos_sin = cos_sin[:, -block_size:, None]
    rows = torch.cat([context, block_kv], 1).double()
    keys = reference.make_keys(
        rows, weight, cos_sin, config.eps, config.kv_rounding, block_kv.dtype
    )
    queries = reference.apply_rms_norm(q.double(), config.eps) if config.q_norm else q.double()
    queries = reference.apply_rope(queries, block_cos_sin).flatten(1, 2)
    sinks = sink.repeat(block_size)
    out = reference.compute_attention(
        queries, keys, offset >= -valid_lens[:, None], sinks, config.softmax_scale
    )
    return reference.apply_rope(out.view(q.shape), block_cos_sin, inverse=True)


class Oracle:
    """A reference that accepts the same calls as `dspark.Worker`, provided that they are valid."""

    def __init__(self, config: Config, kv_norm_weight: Tensor, attn_sink: Tensor) -> None:
        self.config, self._weight, self._sink = config, kv_norm_weight, attn_sink
        self.histories: dict[Hashable, History] = {}
        self.batch: list[History | None] = []

    def _get_or_create_history(self, request_id: Hashable) -> History:
        return self.histories.setdefault(request_id, History(self.config.window_size))

    def prefill(
        self,
        request_ids: Iterable[Hashable],
        first_positions: Iterable[int],
        lengths: Sequence[int],
        kv: Tensor,
    ) -> None:
        chunks = kv.split(list(lengths))
        for request_id, first_position, chunk in zip(
            request_ids, first_positions, chunks, strict=True
        ):
            if len(chunk):
                self._get_or_create_history(request_id).extend(first_position, chunk.clone())

    def prepare(
        self,
        request_ids: Iterable[Hashable],
        pad_to: int | None = None,
        release: Iterable[Hashable] = (),
    ) -> None:
        self.release(release)
        self.batch = [self._get_or_create_history(request_id) for request_id in request_ids]

    def release(self, request_ids: Iterable[Hashable]) -> None:
        released = [self.histories.pop(request_id, None) for request_id in request_ids]
        self.batch = [None if history in released else history for history in self.batch]

    def commit(
        self,
        kv: Tensor,
        num_accepted: Tensor,
        input_positions: Tensor,
        offsets: Tensor | None = None,
    ) -> None:
        kv_by_row = kv if offsets is None else kv.tensor_split(offsets.tolist())[1:]
        rows = zip(
            self.batch, kv_by_row, num_accepted.tolist(), input_positions.tolist(), strict=False
        )
        for history, tokens, count, position in rows:
            if history:
                history.extend(position, tokens[:count].clone())

    def attend(self, stage: int, q: Tensor, block_kv: Tensor) -> Tensor:
        out = torch.zeros_like(q, dtype=torch.float64)
        weights = self._weight[stage], self._sink[stage]
        for row, history in enumerate(self.batch):
            if history and history.end is None:
                out[row] = torch.nan
            elif history:
                # Prepend a masked dummy row, so that `torch.stack` also accepts an empty history.
                context = torch.stack([self._weight.to(q.dtype), *history.tokens])[None, :, stage]
                valid_len = torch.tensor([len(history.tokens)], device=q.device)
                context_len = torch.tensor([history.end], device=q.device)
                inputs = context, valid_len, context_len, q[row, None], block_kv[row, None]
                out[row] = compute_draft_attention(self.config, *weights, *inputs)[0]
        return out
