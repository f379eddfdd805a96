"""The mapping from request ids to slot handles; see `dspark.kernels.common.slot_state`."""

import itertools
from collections import Counter, deque
from collections.abc import Hashable, Iterable
from typing import Any

from dspark.constants import GENERATION_STRIDE


def _increment_generations(slot_handles: Iterable[int]) -> Iterable[int]:
    return map(GENERATION_STRIDE.__add__, slot_handles)


class SlotAllocator:
    def __init__(self, num_slots: int) -> None:
        self.handles: dict[Hashable, int] = {}
        self._free_handles = deque(range(num_slots))  # the next handle of each free slot

    def get_handles(self, request_ids: list[Hashable]) -> dict[Hashable, int]:
        """Return the slot handles of those `request_ids` that have one."""
        return {
            request_id: self.handles[request_id]
            for request_id in request_ids
            if request_id in self.handles
        }

    def resolve_handles(
        self,
        request_ids: list[Hashable],
        allow_new: bool,
        released_handles: dict[Hashable, int] | None = None,
    ) -> list[int]:
        """Return the handle that each id has, or would get once `released_handles` are freed.

        Does not modify the allocator. An unknown id is an error unless `allow_new` is set.
        """
        slot_handles: list[Any] = list(map(self.handles.get, request_ids))
        unique_ids, released_handles = set(request_ids), released_handles or {}
        if len(unique_ids) < len(request_ids):
            duplicate_id, count = Counter(request_ids).most_common(1)[0]
            raise ValueError(
                f"request_ids: expected unique ids, got duplicate id {duplicate_id!r} {count} times"
            )
        if not unique_ids.isdisjoint(released_handles):
            slot_handles = [
                None if request_id in released_handles else handle
                for request_id, handle in zip(request_ids, slot_handles, strict=True)
            ]
        num_new = slot_handles.count(None)
        num_free = len(self._free_handles) + len(released_handles)
        if num_new == 0:
            return slot_handles
        if not allow_new:
            unknown_id = request_ids[slot_handles.index(None)]
            raise ValueError(
                f"request_ids: expected ids that have a slot, got unknown request {unknown_id!r}"
            )
        if num_new > num_free:
            raise RuntimeError(
                f"request_ids: expected at most {num_free} new requests, got {num_new}. There are "
                "no free rolling-window slots for the rest with max_requests = "
                f"{len(self._free_handles) + len(self.handles)}: release the finished requests, or "
                "increase max_requests"
            )
        free_handles = itertools.chain(
            self._free_handles, _increment_generations(released_handles.values())
        )
        return [next(free_handles) if handle is None else handle for handle in slot_handles]

    def allocate_slots(self, request_ids: list[Hashable], slot_handles: list[int]) -> None:
        """Record the `slot_handles` that `resolve_handles` has just returned for `request_ids`."""
        if self._free_handles and self._free_handles[0] in slot_handles:
            num_allocated = len(self.handles)
            self.handles.update(zip(request_ids, slot_handles, strict=True))
            for _ in range(len(self.handles) - num_allocated):
                self._free_handles.popleft()

    def free_slots(self, released_handles: dict[Hashable, int]) -> None:
        self._free_handles.extend(_increment_generations(map(self.handles.pop, released_handles)))
