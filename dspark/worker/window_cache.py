"""The worker's device state and the launches that use it, addressed by slot handle."""

import functools
import itertools
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from dspark.config import Config
from dspark.ops.cache_key import StaticArguments
from dspark.ops.checks import FLOAT_DTYPES, INDEX_DTYPES, ArgumentChecker
from dspark.ops.registry import OPS


def _launch_commit(
    kv: Tensor, offsets: Tensor | None, *arguments: Tensor, static_args: StaticArguments
) -> None:
    op = OPS["_commit" if offsets is None else "_commit.packed"]
    op(kv, offsets, *arguments, static_arguments=static_args)


class _BatchArguments(NamedTuple):
    """Views and cache keys, built once per batch size since they take microseconds."""

    report: Tensor
    commit_args: StaticArguments
    attend_args: StaticArguments


class WindowCache:
    """The windows and counters. `slot_handles` is the device buffer of each batch row's handle."""

    def __init__(
        self,
        config: Config,
        kv_norm_weight: Tensor,
        attn_sink: Tensor,
        freqs: Tensor | None,
        num_slots: int,
        dtype: torch.dtype,
        slot_handles: Tensor,
    ) -> None:
        self.config = config
        borrowed = dict(kv_norm_weight=kv_norm_weight, attn_sink=attn_sink, freqs=freqs)
        for name, tensor in borrowed.items():
            # The kernels read these tensors by address, and a wrapper subclass has no storage.
            tensor_type = type(tensor)
            if (
                issubclass(tensor_type, Tensor)
                and tensor_type.__torch_dispatch__ != Tensor.__torch_dispatch__
            ):
                raise TypeError(f"{name}: expected a plain tensor, got {tensor_type.__name__}")
        checker = self._make_checker()
        checker.check_tensor("kv_norm_weight", kv_norm_weight, "S D", FLOAT_DTYPES)
        checker.check_tensor("attn_sink", attn_sink, "S H", FLOAT_DTYPES)
        if dtype not in FLOAT_DTYPES:
            raise TypeError(f"dtype: expected {' or '.join(map(str, FLOAT_DTYPES))}, got {dtype}")
        # A request of `max_position` tokens may still accept B+1 tokens and then draft B.
        lookahead_rows, self._owns_freqs = 2 * config.block_size + 2, freqs is None
        if freqs is None:
            shape = config.max_position + lookahead_rows, config.rope_head_dim // 2, 2
            freqs = kv_norm_weight.new_empty(shape, dtype=torch.float32)
        checker.check_device("freqs", freqs)
        self.freqs = torch.view_as_real(freqs) if freqs.is_complex() else freqs
        checker.check_cos_sin("freqs", self.freqs)
        self.max_position = min(config.max_position, len(freqs) - lookahead_rows)
        if self.max_position < 1:
            raise ValueError(f"freqs: expected more than {lookahead_rows} rows, got {len(freqs)}")

        geometry = config.n_stages, config.window_size, config.head_dim
        self.kv_windows = kv_norm_weight.new_zeros((num_slots, *geometry), dtype=dtype)
        self.counters = slot_handles.new_empty(num_slots, config.n_stages, 4)
        # `torch.compile` treats a parameter's address as static, so its CUDA graphs may mutate
        # `report`.
        self.report = torch.nn.Parameter(
            slot_handles.new_zeros(len(slot_handles), 2), requires_grad=False
        )
        norm_rope_args = kv_norm_weight.detach(), self.freqs, float(config.eps), config.kv_rounding
        self._state_args = self.counters, self.kv_windows, *norm_rope_args
        softmax_args = attn_sink.detach(), config.softmax_scale, bool(config.q_norm)
        state_args = (*self._state_args, config.block_size)
        report = self.report
        max_position = self.max_position

        def make_batch_args(slot_handles: Tensor) -> _BatchArguments:
            commit_args = StaticArguments(slot_handles, *state_args, max_position)
            attend_args = StaticArguments(*softmax_args, slot_handles, *state_args)
            return _BatchArguments(report[: len(slot_handles)], commit_args, attend_args)

        self._get_batch_args = functools.cache(
            lambda num_rows: make_batch_args(slot_handles[:num_rows])
        )
        self._make_batch_args = make_batch_args

    def restore(self) -> None:
        """Reinitialize the counters and an owned RoPE table. This empties every window."""
        self.counters.fill_(-1)
        if self._owns_freqs:
            rope_positions = torch.arange(len(self.freqs), device=self.freqs.device)
            self.freqs.copy_(self.config.phases(rope_positions))

    def _make_checker(self) -> ArgumentChecker:
        checker, config = ArgumentChecker(), self.config
        checker.check_size("the config", "S", config.n_stages)
        checker.check_size("the config", "H", config.n_heads)
        checker.check_size("the config", "D", config.head_dim)
        checker.check_size("the config", "R/2", config.rope_head_dim // 2)
        return checker

    def check_prefill_kv(self, kv: Tensor, num_tokens: int) -> None:
        checker = self._make_checker()
        checker.check_size("the sum of lengths", "rows", num_tokens)
        checker.check_device("the worker", self.counters)
        checker.check_tensor("kv", kv, "rows S D", [self.kv_windows.dtype])

    def prefill(self, chunks: Tensor, kv: Tensor) -> None:
        torch.ops.dspark._prefill.default(kv, chunks, *self._state_args)

    def commit(
        self,
        kv: Tensor,
        offsets: Tensor | None,
        num_accepted: Tensor,
        input_positions: Tensor,
        num_rows: int,
        report: Tensor,
    ) -> None:
        """Launch `_commit` directly. Like `attend`, this avoids the dispatcher's overhead."""
        batch = self._get_batch_args(num_rows)
        # Under `torch.compile`, `report` may be a functionalized copy of `self.report`.
        report = batch.report if report is self.report else report[:num_rows]
        _launch_commit(
            kv, offsets, num_accepted, input_positions, report, static_args=batch.commit_args
        )

    def attend(self, q: Tensor, block_kv: Tensor, stage: int, num_rows: int) -> Tensor:
        return OPS["_attend"](
            q, block_kv, stage, static_arguments=self._get_batch_args(num_rows).attend_args
        )

    def warm_up(self, block_sizes: Iterable[int]) -> None:
        """Launch every kernel on one padding row, which modifies no state."""
        config, new_zeros = self.config, self.kv_windows.new_zeros
        padding = self.counters.new_full((1, 4), -1)
        kv = new_zeros(1, config.n_stages, config.head_dim)
        batch = self._make_batch_args(padding[0, :1])
        self.prefill(padding, kv)
        for dtypes in itertools.product(INDEX_DTYPES, INDEX_DTYPES, (None, *INDEX_DTYPES)):
            index_tensors = new_zeros(1, dtype=dtypes[0]), new_zeros(1, dtype=dtypes[1])
            kv_and_offsets = (kv, new_zeros(2, dtype=dtypes[2])) if dtypes[2] else (kv[None], None)
            _launch_commit(
                *kv_and_offsets,
                *index_tensors,
                padding.new_empty(1, 2),
                static_args=batch.commit_args,
            )
        # Each stage has its own row of `kv_norm_weight`, whose alignment may differ.
        for block_size, stage in itertools.product(block_sizes, range(config.n_stages)):
            q = new_zeros(1, block_size, config.n_heads, config.head_dim)
            OPS["_attend"](q, q[:, :, 0], stage, static_arguments=batch.attend_args)
