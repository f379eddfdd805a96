"""With programmatic dependent launch, attention must not read inputs before its wait."""

import pytest
import torch
import triton
import triton.language as tl
from cases import FLASH, get_storage_bytes, make_case, view_as_bits
from triton.language.extra.cuda import gdc_launch_dependents, globaltimer

from dspark.kernels.runtime.target import get_target
from dspark.testing import capture_graph

pytestmark = [pytest.mark.gpu, pytest.mark.parametrize("use_cuda_graph", [False, True])]


@pytest.fixture(autouse=True)
def _require_pdl(device):
    if not get_target(device.index).has_pdl:
        pytest.skip("needs sm_90 or later")


@triton.jit
def copy_after_delay(source, destination, size, delay_ns):
    """Allow the dependent kernel to launch immediately, then copy after `delay_ns`."""
    gdc_launch_dependents()
    now = globaltimer()
    deadline = now + delay_ns
    while now < deadline:
        now = globaltimer()
    for start in range(tl.program_id(0) * 4096, size, tl.num_programs(0) * 4096):
        index = start + tl.arange(0, 4096)
        tl.store(destination + index, tl.load(source + index, index < size), index < size)


def run_after_slow_producer(tensor, consumer, use_cuda_graph):
    """Return five results of `consumer`, each launched while `tensor` holds zeros for 3 ms."""
    destination = get_storage_bytes(tensor)
    source = destination.clone()

    def run_step():
        destination.zero_()
        copy_after_delay[(8,)](source, destination, len(destination), 3_000_000)
        return consumer()

    run_step()
    if not use_cuda_graph:
        return [run_step() for _ in range(5)]
    graph, results = capture_graph([run_step] * 5)
    graph.replay()
    torch.cuda.synchronize()
    return results


@pytest.mark.parametrize(
    ("op", "geometry"),
    [
        ("window_attention", FLASH),
        ("window_attention", FLASH._replace(block=9)),  # the portable kernel
        ("paged_window_attention", FLASH),
        ("paged_window_attention", FLASH._replace(heads=8)),  # the split kernels
        ("fused_dsv4_dspark_attention.paged", FLASH),
        ("_attend", FLASH),
        ("sparse_attn", FLASH),
        ("sparse_attn", FLASH._replace(heads=8)),  # the transposed kernel
    ],
    ids=str,
)
def test_attention_waits_for_previous_grid(device, op, geometry, use_cuda_graph):
    case = make_case(op, device, 7, geometry)
    expected = case.check()
    for name, tensor in case.tensors.items():
        results = run_after_slow_producer(tensor, case, use_cuda_graph)
        assert all(torch.equal(view_as_bits(x), view_as_bits(expected)) for x in results), (
            f"{name} was read before the PDL wait"
        )


def test_slow_producer_detects_missing_wait(device, use_cuda_graph):
    q = get_storage_bytes(make_case("window_attention", device, 1, FLASH)["q"])

    def read_without_wait():
        snapshot = torch.empty_like(q)
        copy_after_delay[(8,)](q, snapshot, len(q), 0, launch_pdl=True)
        return snapshot

    assert not all(
        torch.equal(snapshot, q)
        for snapshot in run_after_slow_producer(q, read_without_wait, use_cuda_graph)
    )
