"""What reaches the CUDA driver, through the dispatcher, the plan cache and Triton's launcher.

The expected launches are planned on the call's own tensors, without meta tensors or binding.
"""

import contextlib
import struct
from functools import partial
from unittest import mock

import pytest
import recording_driver
import torch
import toy_ops
import triton
from cases import (
    FLASH,
    H100,
    PORTABLE_KERNELS,
    UncachedTarget,
    all_ops,
    as_tuple,
    make_case,
    make_misaligned,
    make_strided,
)
from cases.pages import make_word_aligned
from compile_matrix import VERSION, get_ci_launcher_ops
from recording_driver import RecordedLaunch
from worker_harness import TINY_CONFIG

import dspark
from dspark.kernels.runtime.launch import AlignedTensorArg, Launch, Plan, TensorArg, WordTensorArg
from dspark.ops import registry
from dspark.ops.cache_key import StaticArguments

pytestmark = pytest.mark.compiler


@pytest.fixture(scope="session")
def driver(tmp_path_factory):
    if torch.cuda.is_available():
        pytest.skip("the real driver is loaded")
    with recording_driver.install_driver(tmp_path_factory.mktemp("driver")) as driver:
        yield driver


@pytest.fixture(autouse=True)
def _skip_op_of_other_version(request):
    op = request.getfixturevalue("op") if "op" in request.fixturenames else None
    if op and request.config.getoption("--ci-matrix") and op not in get_ci_launcher_ops(VERSION):
        pytest.skip("CI tests this op's launcher on another Triton version")


@pytest.fixture
def cold_target(monkeypatch):
    """A target for which no plan is cached and no kernel is loaded."""
    monkeypatch.setattr("dspark.kernels.runtime.launcher._loaded_kernels", {})
    return UncachedTarget(*H100)


def flatten_argument(name, value):
    """Yield the tensors and scalars of a kernel argument, without its constexprs."""
    if value is None or name.isupper():
        return
    if torch.is_tensor(value):
        yield TensorArg(value, value.stride())
    elif isinstance(value, tuple | list) and not isinstance(value, TensorArg):
        for field, item in zip(getattr(value, "_fields", [name] * len(value)), value, strict=True):
            yield from flatten_argument(field, item)
    else:
        yield value


def flatten_arguments(launch):
    names = launch.kernel.arg_names
    return [x for name in names for x in flatten_argument(name, launch.arguments[name])]


def is_launch_aligned(launch, get_address):
    def is_aligned(tensor_arg):
        offsets = (
            get_address(tensor_arg.pointer),
            *(s * tensor_arg.pointer.itemsize for s in tensor_arg.strides[:-1]),
        )
        return tensor_arg.strides[-1] == 1 and not any(start % 16 for start in offsets)

    return all(
        is_aligned(x)
        for x in flatten_arguments(launch)
        if isinstance(x, AlignedTensorArg) and not isinstance(x, WordTensorArg)
    )


def make_expected_launch(launch, get_address, num_tokens, stream):
    def evaluate(value):
        return value(num_tokens) if callable(value) else value

    aligned = is_launch_aligned(launch, get_address)
    parameters = []
    for x in flatten_arguments(launch):
        if isinstance(x, TensorArg):
            has_constexpr_stride = aligned and isinstance(x, AlignedTensorArg)
            parameters += [
                get_address(x.pointer),
                *(x.strides[:-1] if has_constexpr_stride else x.strides),
            ]
        else:
            parameters.append(evaluate(x))
    parameters += [0, 0]  # Triton's own scratch memory, which `bind_plan` does not allocate
    return RecordedLaunch(
        launch.kernel.__name__,
        grid=(evaluate(launch.grid_size), 1, 1),
        stream=stream,
        uses_pdl=launch.options.get("launch_pdl", False),
        parameters=[struct.pack("f" if isinstance(x, float) else "q", x) for x in parameters],
    )


@contextlib.contextmanager
def record_allocations():
    """Yield the tensors that ops allocate."""
    allocated, allocate = [], torch.empty_strided

    def allocate_and_record(*spec, **options):
        allocated.append(allocate(*spec, **options))
        return allocated[-1]

    with mock.patch.object(torch, "empty_strided", allocate_and_record):
        yield allocated


def assert_launches_match_plan(driver, op, call, arguments):
    """Check and return the launches of `call`, which runs `op` on `arguments`."""
    driver.stream += 8
    with record_allocations() as allocated:
        results, actual = driver.record_launches(call)
    plan = op.planner(H100, *arguments, *as_tuple(results))
    plan = Plan([plan]) if isinstance(plan, Launch) else plan
    if plan.unaligned and not is_launch_aligned(plan.launches[0], torch.Tensor.data_ptr):
        plan = plan.unaligned
    launches, scratch, *_ = plan
    pairs = zip(scratch, allocated[len(allocated) - len(scratch) :], strict=True)
    addresses = {id(planned.untyped_storage()): real.data_ptr() for planned, real in pairs}

    def get_address(tensor):
        if id(tensor.untyped_storage()) in addresses:
            return (
                addresses[id(tensor.untyped_storage())] + tensor.storage_offset() * tensor.itemsize
            )
        return tensor.data_ptr()

    first = arguments[0][0] if isinstance(arguments[0], list) else arguments[0]
    expected = [make_expected_launch(x, get_address, len(first), driver.stream) for x in launches]
    assert actual == [launch for launch in expected if launch.grid[0]]
    return actual


def check_launches(driver, case):
    return assert_launches_match_plan(
        driver, registry.OPS[case.op], case, [*case.keywords.values()]
    )


@all_ops
def test_launcher_passes_every_argument_in_any_layout(driver, op):
    # Tests of other modules may have compiled with other hooks.
    driver.num_hook_calls = len(driver.compiled)
    case = make_case(op, "cpu", 3, FLASH).map(torch.Tensor.contiguous)
    assert check_launches(driver, case)
    num_compiled = len(driver.compiled)
    assert check_launches(driver, case.clone())  # the same layout at other addresses
    assert check_launches(driver, case.map(make_misaligned, case.index_names))
    assert check_launches(driver, case.take_rows([0, 1, 2] * 50))
    assert check_launches(driver, case.take_rows([])) == []
    assert len(driver.compiled) == num_compiled
    # Each tensor misaligned in turn. Other strides then need no further variant.
    for name in case.tensors.keys() - case.page_pool_names:
        assert check_launches(driver, case.map(make_misaligned, [name]))
    num_compiled = len(driver.compiled)
    assert check_launches(
        driver,
        case.map(make_strided, case.tensors.keys() - case.cos_sin_names - case.page_pool_names),
    )
    assert len(driver.compiled) == num_compiled == driver.num_hook_calls


# Attention compiles three split kernels and two for Hopper, of which three read the pool. The one
# that prepares rows loads only 8 bytes at once, so its two variants have the same binary.
@pytest.mark.parametrize(
    ("op", "expected_counts", "num_binaries"),
    [("write_pages", [1, 2, 2, 3, 3, 3], 3), ("paged_window_attention", [5, 8, 8, 11, 11, 11], 10)],
)
def test_launcher_compiles_each_variant_on_first_use(
    driver, cold_target, op, expected_counts, num_binaries
):
    aligned = make_case(op, "cpu", 3, FLASH, target=cold_target, page_size=4)
    pool_names = sorted(aligned.page_pool_names)[-1:]
    offset_pool = aligned.map(make_word_aligned, pool_names)
    padded_pool = aligned.map(partial(make_word_aligned, offset=0, stride_padding=8), pool_names)
    unaligned = aligned.map(make_misaligned, aligned.op_info.batched[:1])
    both = unaligned.map(make_word_aligned, pool_names)
    first_index, kernel_names, compile_counts = len(driver.compiled), [], []
    for case in (aligned, offset_pool, padded_pool, unaligned, both, aligned):
        kernel_names.append([launch.kernel for launch in check_launches(driver, case)])
        compile_counts.append(len(driver.compiled) - first_index)
    assert compile_counts == expected_counts
    assert kernel_names[0] == kernel_names[1] == kernel_names[2]
    binaries = {kernel.asm["cubin"] for kernel in driver.compiled[first_index:]}
    assert len(binaries) == num_binaries


@pytest.mark.parametrize("op", ["markov_checked_scores"])
@pytest.mark.parametrize(
    ("is_capturing", "message"),
    [(True, "markov_table_check_kernel: .* unaligned .* before the capture"), (False, "^Triton")],
)
def test_launcher_launches_nothing_if_driver_does_not_load_variant(
    driver, cold_target, monkeypatch, op, is_capturing, message
):
    case = make_case(op, "cpu", 3, target=cold_target)
    case = case.map(make_misaligned, ["logits"])
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: is_capturing)

    def fail_second_load(*, fn, **_):
        if fn.name.endswith("markov_table_check_kernel"):
            driver.load_status.value = 900  # CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED

    def call_and_expect_error():
        with monkeypatch.context() as patch, pytest.raises(RuntimeError, match=message):
            patch.setattr(triton.knobs.runtime, "jit_cache_hook", fail_second_load)
            case()

    try:
        assert driver.record_launches(call_and_expect_error)[1] == []
    finally:
        driver.load_status.value = 0
    assert len(check_launches(driver, case)) == 2


@pytest.mark.parametrize("op", ["_attend"])
def test_warm_up_compiles_variant_of_each_stage(driver, cold_target, op):
    config = TINY_CONFIG
    # Only the first stage's row is aligned.
    norm_weight = torch.ones(config.n_stages, config.head_dim + 1)[:, :-1]
    worker = dspark.Worker(config, norm_weight, torch.zeros(config.n_stages, config.n_heads))
    q = torch.zeros(2, config.block_size, config.n_heads, config.head_dim)
    worker.prepare(["first", "second"])
    with dspark.planning_for(cold_target):
        worker.warm_up()
        num_compiled = len(driver.compiled)
        for stage in range(config.n_stages):
            _, launches = driver.record_launches(partial(worker.attend, stage, q, q[:, :, 0]))
            assert [launch.kernel for launch in launches] == PORTABLE_KERNELS
    assert len(driver.compiled) == num_compiled


@pytest.mark.parametrize("op", ["_commit", "_commit.packed", "_attend"])
def test_launcher_passes_static_arguments(driver, op):
    op, case = registry.OPS[op], make_case(op, "cpu", 3, FLASH)
    for variant in (case, case.clone(), case.map(make_strided, ["kv_windows"])):
        arguments = [*variant.keywords.values()]
        call = partial(op, *arguments[:3], static_arguments=StaticArguments(*arguments[3:]))
        assert assert_launches_match_plan(driver, op, call, arguments)


@pytest.mark.parametrize("op", ["window_attention", "sparse_attn"])
def test_launcher_selects_hopper_kernel_only_when_aligned(driver, op):
    case = make_case(op, "cpu", 3, FLASH)
    launches = [
        *check_launches(driver, case),
        *check_launches(driver, case.map(make_misaligned, ["q"])),
    ]
    actual = [(launch.kernel, launch.uses_pdl) for launch in (launches[0], launches[-1])]
    assert actual == [(f"{op}_hopper", True), (f"{op}_portable", op == "window_attention")]


@pytest.mark.parametrize("op", ["paged_window_attention"])
@pytest.mark.parametrize(("num_requests", "expected"), [(1, [100, 100, 100]), (3, [0])])
def test_launcher_sets_max_carveout_of_split_kernels_only(driver, op, num_requests, expected):
    check_launches(driver, make_case(op, "cpu", num_requests, FLASH))
    assert driver.get_carveouts() == expected


def test_launcher_passes_exact_bytes_for_write_windows(driver):
    case = make_case("write_windows", "cpu", 3, FLASH)
    kv, weight, freqs, slots, frames, windows = (t.data_ptr() for t in case.tensors.values())
    source = kv, 3 * 512, 512, slots, 1, frames, 1
    destination = weight, 512, freqs, 64, windows, 3 * 128 * 512, 128 * 512, 512, 5, 4096, 1e-6
    _, (launch,) = driver.record_launches(case)
    assert b"".join(launch.parameters) == struct.pack("=17qf2q", *source, *destination, 0, 0)
    assert (launch.kernel, launch.grid) == ("write_windows_kernel", (3, 1, 1))


def test_launcher_passes_lists_views_and_scratch_memory(driver):
    x, pages = torch.ones(7), torch.ones(4, 16, dtype=torch.uint8)
    sum_op = toy_ops.make_sum_op()
    for op, arguments, grids in [
        (sum_op, [[x, make_strided(x)], x], [7]),
        (sum_op, [[x[:2], make_strided(x)[:2]], x[:2]], [2]),
        (toy_ops.make_read_scales_op(), [pages[1:]], [3]),
        (toy_ops.make_times_five_op(), [x], [7, 7, 7]),
    ]:
        actual = assert_launches_match_plan(driver, op, partial(op, *arguments), arguments)
        assert [launch.grid[0] for launch in actual] == grids
    assert len(sum_op.plan_cache) == 1


@pytest.mark.parametrize("op", ["window_attention"])
def test_compiled_launcher_has_no_reference_cycle(driver, op):
    make_case(op, "cpu", 3, FLASH)()
    assert toy_ops.clear_cache_and_count_cycles(registry.OPS[op]) == 0
