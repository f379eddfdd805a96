"""The worker's public methods. Each checks all of its arguments before it modifies any state."""

import itertools
from collections.abc import Hashable, Iterable, KeysView, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from dspark.config import Config
from dspark.ops import worker_dispatch
from dspark.ops.checks import ArgumentChecker
from dspark.worker import handoff
from dspark.worker.batch_metadata import BatchMetadata
from dspark.worker.fence import Fence, FenceMode
from dspark.worker.handoff import Handoff
from dspark.worker.host_values import to_host_int, to_host_ints, to_host_list
from dspark.worker.scalars import RequestScalars
from dspark.worker.slot_allocator import SlotAllocator
from dspark.worker.window_cache import WindowCache

RequestIds = Iterable[Hashable]


class Worker:
    """Slots and windows for up to `max_requests` requests. No call synchronizes with the GPU.

    `kv_norm_weight` is [S, D] and `attn_sink` [S, H]. The device, and by default `dtype`, are those
    of `kv_norm_weight`. `max_rows` is the largest padded batch size, by default `max_requests`.
    `scalars` maps the names of per-request values to their defaults. `freqs` is the engine's RoPE
    table, which replaces the worker's own. All three tensors are held by reference. `fence` is
    signaled after the whole "step" or after the "reads" of shared inputs; None disables all
    ordering, for a caller with one stream.
    """

    @torch.inference_mode(False)  # inference tensors could be updated only in inference mode
    def __init__(
        self,
        config: Config,
        kv_norm_weight: Tensor,
        attn_sink: Tensor,
        max_requests: int = 64,
        *,
        max_rows: int | None = None,
        dtype: torch.dtype | None = None,
        scalars: Mapping[str, float] | None = None,
        freqs: Tensor | None = None,
        fence: FenceMode = "step",
    ) -> None:
        self.config, self.device = config, kv_norm_weight.device
        self.dtype = dtype or kv_norm_weight.dtype
        self.max_requests = to_host_int("max_requests", max_requests, min_value=1)
        self.max_rows = to_host_int("max_rows", max_requests if max_rows is None else max_rows, 1)
        metadata_rows = max(self.max_requests, self.max_rows)
        ArgumentChecker().check_size("max_requests and max_rows", "G", metadata_rows)
        self._allocator = SlotAllocator(self.max_requests)
        self._scalars = RequestScalars(scalars or {}, self.max_requests)
        self._metadata = BatchMetadata(self._scalars, metadata_rows, self.device)
        self.state = WindowCache(
            config,
            kv_norm_weight,
            attn_sink,
            freqs,
            self.max_requests,
            self.dtype,
            self._metadata.slot_handles,
        )
        self._batch_handles: list[int] = []  # -1 for a released request
        self._num_rows = 0
        self._worker_id = worker_dispatch.register_worker(self)
        self.fence = Fence(self.device, fence)
        self.restore()

    @property
    def requests(self) -> KeysView[Hashable]:
        """The ids of the requests that have a slot."""
        return self._allocator.handles.keys()

    def fits(self, lengths: Iterable[int]) -> bool:
        """Return whether all `lengths` (token counts before the step) are within `max_position`."""
        return max(to_host_ints("lengths", lengths), default=0) <= self.state.max_position

    def prefill(
        self,
        request_ids: RequestIds,
        first_positions: Iterable[int],
        lengths: Iterable[int],
        kv: Tensor,
    ) -> None:
        """Store one chunk per request. `kv` [sum(lengths), S, D] is the chunks' concatenation."""
        ids = to_host_list("request_ids", request_ids)
        start_positions = to_host_ints("first_positions", first_positions, len(ids))
        chunk_lens = to_host_ints("lengths", lengths, len(ids))
        self.state.check_prefill_kv(kv, sum(chunk_lens))
        end_offsets = list(itertools.accumulate(chunk_lens))
        ids, start_positions, chunk_lens, end_offsets = (
            list(itertools.compress(field, chunk_lens))
            for field in (ids, start_positions, chunk_lens, end_offsets)
        )
        self._check_max_position(
            ids, [start + length for start, length in zip(start_positions, chunk_lens, strict=True)]
        )
        slot_handles = self._resolve_handles(ids, allow_new=True)
        if slot_handles:
            chunk_fields = [slot_handles, start_positions, chunk_lens, end_offsets]
            self.fence.run_ordered(self._prefill, chunk_fields, kv, reads_shared_inputs=True)
            self._allocator.allocate_slots(ids, slot_handles)

    def prepare(
        self,
        request_ids: RequestIds,
        pad_to: int | None = None,
        lengths: Iterable[int] | None = None,
        release: RequestIds = (),
    ) -> None:
        """Set the batch of the following steps, and check any `lengths` against `max_position`.

        The requests in `release` are released first, which saves the copy of a separate call.
        """
        ids = to_host_list("request_ids", request_ids)
        num_rows = len(ids) if pad_to is None else to_host_int("pad_to", pad_to, min_value=len(ids))
        if lengths is not None:
            self._check_max_position(ids, to_host_ints("lengths", lengths, len(ids)))
        released_handles = self._allocator.get_handles(to_host_list("release", release))
        slot_handles: list[Any] = list(map(self._allocator.handles.get, ids))
        if released_handles or slot_handles != self._batch_handles:
            self._check_not_capturing()
            slot_handles = self._allocator.resolve_handles(
                ids, allow_new=True, released_handles=released_handles
            )
        if num_rows > self.max_rows:
            name = "request_ids" if pad_to is None else "pad_to"
            raise ValueError(f"{name}: expected at most max_rows = {self.max_rows}, got {num_rows}")
        is_unchanged = slot_handles == self._batch_handles
        self._num_rows = num_rows
        if released_handles:
            self._free_slots(released_handles)
        if not is_unchanged:
            self._allocator.allocate_slots(ids, slot_handles)
            self._batch_handles = slot_handles
            self._upload_metadata()

    def release(self, request_ids: RequestIds) -> None:
        """Free the requests' slots, and turn their rows into padding. Unknown ids are ignored."""
        self._check_not_capturing()
        released_handles = self._allocator.get_handles(to_host_list("request_ids", request_ids))
        self._free_slots(released_handles)
        if not (stale_handles := set(released_handles.values())).isdisjoint(self._batch_handles):
            self._batch_handles = [
                -1 if handle in stale_handles else handle for handle in self._batch_handles
            ]
            self._upload_metadata()

    def admit(self, request_ids: RequestIds, /, **scalars: Any) -> None:
        """Allocate slots for unknown `request_ids`, and set `scalars` as `set_scalars` does."""
        self._set_scalars(request_ids, scalars, allow_new=True)

    def set_scalars(self, request_ids: RequestIds, /, **scalars: Any) -> None:
        """Set declared `scalars` of known requests, each to a value per request or one for all."""
        self._set_scalars(request_ids, scalars, allow_new=False)

    def commit(
        self,
        kv: Tensor,
        num_accepted: Tensor,
        input_positions: Tensor,
        offsets: Tensor | None = None,
    ) -> None:
        """Store each row's first `num_accepted` tokens, the first of them at `input_positions`.

        `kv` is [G, at most B+1, S, D]. With `offsets` [G+1] it is packed, [T, S, D], and row g has
        the tokens from `offsets[g]` up to `offsets[g + 1]`.
        """
        arguments = kv, offsets, num_accepted, input_positions, self._num_rows, self.state.report
        if _needs_dispatcher(
            kv=kv, offsets=offsets, num_accepted=num_accepted, input_positions=input_positions
        ):
            return worker_dispatch.commit(self._worker_id, kv.detach(), *arguments[1:])
        self._commit(*arguments)

    def attend(self, stage: int, q: Tensor, block_kv: Tensor) -> Tensor:
        """Return attention [G, at most B, H, D] for `q` and `block_kv` before RMSNorm and RoPE."""
        if _needs_dispatcher(q=q, block_kv=block_kv):
            detached = q.detach(), block_kv.detach()
            return worker_dispatch.attend(
                self._worker_id, *detached, stage, self._num_rows, self.state.report
            )
        return self._attend(q, block_kv, to_host_int("stage", stage), self._num_rows)

    def slots(self) -> Tensor:
        """Return a copy of each row's slot, int64 [G], which is -1 for padding."""
        return self._read_metadata(1)[0, : self._num_rows]

    def scalars(self) -> dict[str, Tensor]:
        """Return a [G] copy of every declared scalar in batch order. Padding has the defaults."""
        return self._scalars.unpack_values(
            self._read_metadata(1 + len(self._scalars))[1:], self._num_rows
        )

    @property
    def faults(self) -> Tensor:
        """int64 [G] on the device: each row's `Fault`. Every commit overwrites it."""
        return self.state.report[: self._num_rows, 0]

    @property
    def jumps(self) -> Tensor:
        """int64 [G] on the device: each row's input position minus its window's previous end.

        A negative value is a rollback. A positive value is a gap, which emptied the window. Every
        commit overwrites it.
        """
        return self.state.report[: self._num_rows, 1]

    def export(self, request_ids: RequestIds) -> Handoff:
        """Return a copy of the requests' windows and counters, without releasing the requests."""
        slot_handles = self._resolve_handles(
            to_host_list("request_ids", request_ids), allow_new=False
        )
        return self.fence.run_ordered(
            lambda: handoff.gather_handoff(self.state, self._metadata.upload_values(slot_handles))
        )

    def empty_handoff(self, count: int) -> Handoff:
        """Allocate receive buffers for `count` requests."""
        return handoff.allocate_handoff(self.state, to_host_int("count", count))

    def load(self, request_ids: RequestIds, exported: Sequence[Tensor]) -> None:
        """Import what another worker `exported`. This replaces the state of a known id."""
        ids, exported = to_host_list("request_ids", request_ids), Handoff(*exported)
        handoff.check_handoff(self.state, exported, len(ids))
        slot_handles = self._resolve_handles(ids, allow_new=True)
        state = self.state.kv_windows, self.state.counters
        self.fence.run_ordered(
            lambda: handoff.scatter_handoff(
                *state, self._metadata.upload_values(slot_handles), exported
            ),
            reads_shared_inputs=True,
        )
        self._allocator.allocate_slots(ids, slot_handles)

    def warm_up(self, block_sizes: Iterable[int] = ()) -> None:
        """Compile every kernel, for `config.block_size` and for the smaller `block_sizes`.

        No request's state changes. A `kv`, `q` or `block_kv` whose rows are not contiguous and
        aligned to 16 bytes needs another kernel, which its first call compiles.
        """
        self._check_not_capturing()
        all_block_sizes = {self.config.block_size, *to_host_ints("block_sizes", block_sizes)}
        if min(all_block_sizes) < 1 or max(all_block_sizes) > self.config.block_size:
            raise ValueError(
                f"block_sizes: expected 1 to B = {self.config.block_size} in each, "
                f"got {sorted(all_block_sizes - {self.config.block_size})}"
            )
        self.fence.run_ordered(self.state.warm_up, all_block_sizes)
        self.fence.run_ordered(handoff.warm_up, self.state)

    def restore(self) -> None:
        """Rebuild the state in place after its memory was discarded, as in an engine's sleep mode.

        Graphs stay valid. Requests keep their slots and scalars, and their windows start empty.
        """
        self._check_not_capturing()
        self.fence.run_ordered(self.state.restore)
        self._upload_metadata()

    def _check_not_capturing(self) -> None:
        if self.fence.is_capturing():
            raise RuntimeError(
                "only commit, attend, slots and scalars can be captured in a CUDA graph: a replay "
                "of this call would reuse the host values of the capture. Call it between replays"
            )

    def _resolve_handles(self, ids: list[Hashable], allow_new: bool) -> list[int]:
        self._check_not_capturing()
        return self._allocator.resolve_handles(ids, allow_new)

    def _check_max_position(self, ids: list[Hashable], lengths: list[int]) -> None:
        if max(lengths, default=0) > self.state.max_position:
            raise ValueError(
                f"request {ids[lengths.index(max(lengths))]!r}: expected at most max_position = "
                f"{self.state.max_position} tokens, got {max(lengths)}"
            )

    def _free_slots(self, released_handles: dict[Hashable, int]) -> None:
        self._allocator.free_slots(released_handles)
        self._scalars.reset_values(list(released_handles.values()))

    def _set_scalars(
        self, request_ids: RequestIds, values: dict[str, Any], allow_new: bool
    ) -> None:
        ids = to_host_list("request_ids", request_ids)
        parsed = self._scalars.parse_values(values, len(ids))
        slot_handles = self._resolve_handles(ids, allow_new)
        self._allocator.allocate_slots(ids, slot_handles)
        self._scalars.set_values(slot_handles, parsed)
        if parsed and not set(slot_handles).isdisjoint(self._batch_handles):
            self._upload_metadata()

    def _prefill(self, chunk_fields: list[list[int]], kv: Tensor) -> None:
        self.state.prefill(self._metadata.upload_values(chunk_fields).view(4, -1).T, kv)

    def _commit(self, *arguments: Any) -> None:
        self.fence.run_ordered(self.state.commit, *arguments, reads_shared_inputs=True)

    def _attend(self, q: Tensor, block_kv: Tensor, stage: int, num_rows: int, *_: Tensor) -> Tensor:
        return self.fence.run_ordered(self.state.attend, q, block_kv, stage, num_rows)

    def _read_metadata(self, num_fields: int) -> Tensor:
        if torch.compiler.is_compiling():
            return worker_dispatch.copy_metadata(self._worker_id, num_fields, self.state.report)
        return self._copy_metadata(num_fields)

    def _copy_metadata(self, num_fields: int, *_: Tensor) -> Tensor:
        return self.fence.run_ordered(self._metadata.fields[:num_fields].clone)

    def _upload_metadata(self) -> None:
        self.fence.run_ordered(self._metadata.upload_batch, self._batch_handles)


def _needs_dispatcher(**arguments: Any) -> bool:
    """Return whether a call must use the dispatcher: under `torch.compile`, or for a subclass."""
    if torch.compiler.is_compiling():
        return True
    has_subclass = False
    for name, argument in arguments.items():
        if type(argument) is not Tensor and argument is not None:
            ArgumentChecker().check_device(name, argument)
            has_subclass = True
    return has_subclass
