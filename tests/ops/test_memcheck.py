"""A short run of every kernel for compute-sanitizer, which cannot run together with the profiler.

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck --error-exitcode 1 \
    --report-api-errors no python -m pytest tests/ops/test_memcheck.py

Without the caching allocator each tensor is a separate allocation, so an access past its end is
detected. The inputs and the reference are computed on the CPU, so only our kernels are checked.
Triton 3.8 probes the driver with a call that fails, which is why API errors are not reported.
"""

import pytest
import torch
from cases import (
    FLASH,
    H100,
    NUM_ROW_KINDS,
    ODD,
    OP_DB,
    SMALL_TARGET,
    as_tuple,
    make_case,
    select_ops,
)

pytestmark = pytest.mark.gpu

ONE_STAGE = FLASH._replace(stages=1)  # adjacent stages would hide an out-of-bounds access
PAGED_OPS = "paged_window_attention", "paged_window_attention_fp8"


@pytest.mark.parametrize(
    ("op", "geometry", "target"),
    [
        *((op, geometry, None) for op in OP_DB for geometry in (ODD, ONE_STAGE)),
        *((op, ONE_STAGE, SMALL_TARGET) for op in select_ops(lambda case: case.op_info.tiled)),
        ("window_attention", ONE_STAGE._replace(heads=24), None),
        *((op, ONE_STAGE._replace(heads=8), None) for op in PAGED_OPS),  # the split kernels
        *((op, ONE_STAGE, H100._replace(num_sms=7)) for op in PAGED_OPS),  # several tiles per SM
    ],
    ids=str,
)
def test_op_stays_in_bounds_on_mixed_batch(request, device, op, geometry, target):
    if target and target.arch == 90:
        request.getfixturevalue("hopper")
    options = dict(page_size=4) if OP_DB[op].paged else {}  # aligned even without their padding
    on_cpu = make_case(op, "cpu", NUM_ROW_KINDS, geometry, mixed=True, target=target, **options)
    assert_matches_cpu_reference(on_cpu, device)


@pytest.mark.parametrize("op", select_ops(lambda case: case.page_pool_names))
def test_page_op_stays_in_bounds_on_pool_aligned_to_8_bytes(device, op):
    # Without their padding, pages of 3 rows are 1,752 bytes apart, which is no multiple of 16.
    on_cpu = make_case(op, "cpu", NUM_ROW_KINDS, ONE_STAGE, mixed=True, page_size=3)
    assert_matches_cpu_reference(on_cpu, device)


def assert_matches_cpu_reference(on_cpu, device):
    on_cpu = on_cpu.map(torch.clone)
    on_gpu = on_cpu.map(lambda tensor: tensor.to(device))
    results = [result.cpu() for result in as_tuple(on_gpu())]
    on_gpu.map(torch.Tensor.cpu).assert_matches_reference(on_cpu, results)
