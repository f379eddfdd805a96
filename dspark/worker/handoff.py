"""Export and import of request state, for transfers between workers."""

from typing import NamedTuple

import torch
from torch import Tensor

from dspark.constants import GENERATION_STRIDE
from dspark.worker.host_values import to_host_list
from dspark.worker.window_cache import WindowCache

# The `Config` fields that determine a stored row's meaning. Head count, block size and capacity may
# differ between workers.
_GEOMETRY_FIELDS = ("n_stages", "window_size", "head_dim", "rope_head_dim", "rope_theta", "eps")


class Handoff(NamedTuple):
    """Plain contiguous tensors. All but `geometry` have a row per request, on the device."""

    geometry: Tensor  # on the CPU, so that checking it needs no synchronization
    kv_windows: Tensor
    ctx_len: Tensor
    valid_len: Tensor
    initialized: Tensor


def _get_tensor_specs(cache: WindowCache) -> list[tuple[tuple[int, ...], torch.dtype]]:
    """Return the per-request shape and the dtype of each device tensor of a `Handoff`."""
    counters = [((), torch.int64), ((), torch.int64), ((), torch.bool)]
    return [(cache.kv_windows.shape[1:], cache.kv_windows.dtype), *counters]


def allocate_handoff(cache: WindowCache, num_requests: int) -> Handoff:
    # NaN, so that `check_handoff` rejects a buffer that was never filled.
    geometry = torch.full((len(_GEOMETRY_FIELDS),), torch.nan, dtype=torch.float64, device="cpu")
    new_empty, specs = cache.kv_windows.new_empty, _get_tensor_specs(cache)
    return Handoff(
        geometry, *(new_empty(num_requests, *row_shape, dtype=dtype) for row_shape, dtype in specs)
    )


def gather_handoff(cache: WindowCache, slot_handles: Tensor) -> Handoff:
    """Copy the state of `slot_handles`, none of which may be padding."""
    config = cache.config
    values = [getattr(config, name) for name in _GEOMETRY_FIELDS]
    geometry = torch.tensor(values, dtype=torch.float64, device="cpu")
    slots = slot_handles.fmod(GENERATION_STRIDE)
    owner_handles, ctx_len, valid_len, _ = cache.counters[slots, 0].unbind(1)
    initialized = owner_handles == slot_handles
    ctx_len, valid_len = ctx_len * initialized, valid_len * initialized
    # The masked columns may hold rows of the slot's previous request.
    visible = torch.ops.dspark.window_mask(ctx_len, valid_len, config.window_size)
    rows = cache.kv_windows[slots].masked_fill_(~visible[:, None, :, None], 0)
    return Handoff(geometry, rows, ctx_len, valid_len, initialized)


def check_handoff(cache: WindowCache, handoff: Handoff, num_requests: int) -> None:
    geometry = to_host_list("geometry", handoff.geometry)
    if len(geometry) != len(_GEOMETRY_FIELDS):
        raise ValueError(f"geometry: expected {len(_GEOMETRY_FIELDS)} values, got {len(geometry)}")
    for name, actual in zip(_GEOMETRY_FIELDS, geometry, strict=True):
        expected = getattr(cache.config, name)
        if actual != expected:
            raise ValueError(
                f"geometry: expected {name} = {expected} as in the config, got {actual}"
            )
    device, tensors = cache.kv_windows.device, zip(Handoff._fields[1:], handoff[1:], strict=True)
    for (name, tensor), (row_shape, dtype) in zip(tensors, _get_tensor_specs(cache), strict=True):
        shape = num_requests, *row_shape
        if (tensor.shape, tensor.dtype, tensor.device) != (shape, dtype, device):
            raise ValueError(
                f"{name}: expected {dtype} {list(shape)} on {device}, "
                f"got {tensor.dtype} {list(tensor.shape)} on {tensor.device}"
            )


def scatter_handoff(
    kv_windows: Tensor, counters: Tensor, slot_handles: Tensor, handoff: Handoff
) -> None:
    slots = slot_handles.fmod(GENERATION_STRIDE)
    owner_handles = slot_handles.masked_fill(~handoff.initialized, -1)
    kv_windows.index_copy_(0, slots, handoff.kv_windows.detach())
    entries = torch.stack([owner_handles, handoff.ctx_len, handoff.valid_len, 0 * slot_handles], 1)
    counters.index_copy_(0, slots, entries[:, None].expand(-1, *counters.shape[1:]))


def warm_up(cache: WindowCache) -> None:
    """Launch PyTorch's kernels once, since CUDA loads them lazily and may synchronize to do so."""
    for num_requests in (1, 2):
        slot_handles = cache.counters.new_zeros(num_requests)
        handoff = gather_handoff(cache, slot_handles)
        scatter_handoff(handoff.kv_windows.clone(), cache.counters.clone(), slot_handles, handoff)
