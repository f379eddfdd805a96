"""The invariants of all ops, each tested on every op. docs/ops.md lists them."""

import inspect
from fnmatch import fnmatch

import pytest
import torch
from cases import (
    FLASH,
    H100,
    HOPPER_KERNELS,
    NUM_ROW_KINDS,
    ODD,
    OP_DB,
    PORTABLE_KERNELS,
    SMALL_TARGET,
    SPLIT_KERNELS,
    TINY,
    Geometry,
    all_kernels,
    all_ops,
    as_tuple,
    assert_same_bits,
    get_compile_keys,
    make_case,
    make_fused_slice,
    make_misaligned,
    make_strided,
    make_transposed,
    parametrize_kernels,
    parametrize_ops,
    record_kernel_names,
    run_python,
    select_by_device,
    view_as_bits,
)

import dspark
from dspark.ops import registry
from dspark.ops.checks import LIMITS

tiny_and_flash = pytest.mark.parametrize(
    "geometry", [TINY, pytest.param(FLASH, marks=pytest.mark.gpu)], ids=str
)


def get_index_names(case):
    """Return the names of the arguments that may be int32 or int64."""
    int32_case = make_case(case.op, "cpu", index=torch.int32)
    return [name for name, tensor in case.tensors.items() if tensor.dtype != int32_case[name].dtype]


def get_norm_weight_names(case):
    return [name for name in case.tensors if "weight" in name]


def test_op_db_covers_every_op_and_argument():
    assert OP_DB.keys() == registry.OPS.keys()
    for op, op_info in OP_DB.items():
        case = make_case(op, "cpu")
        assert list(case.keywords) == [a.name for a in case.overload._schema.arguments], op
        assert {*op_info.batched, *op_info.state, op_info.slots} - {""} <= case.keywords.keys(), op


def test_public_op_has_docstring_and_reference():
    public = [op for name, op in registry.OPS.items() if not name.startswith("_")]
    assert {op.fake_impl.__name__ for op in public} == set(dspark.ops.__all__)
    for op in public:
        assert getattr(dspark.ops, op.fake_impl.__name__).__doc__
        assert getattr(dspark.reference, op.reference.__name__) is op.reference
        names = [parameter.name for parameter in op.parameters]
        assert list(inspect.signature(op.reference).parameters)[: len(names)] == names


@all_kernels
def test_op_launches_only_its_own_kernels(device, op, geometry, target):
    case = make_case(op, device, 3, geometry, target=target)
    case()
    names, patterns = record_kernel_names(case, device), case.op_info.kernels
    if patterns == ["window_attention_*"]:
        assert names in (HOPPER_KERNELS, PORTABLE_KERNELS, SPLIT_KERNELS)
    else:
        assert len(names) == len(patterns) and all(map(fnmatch, names, patterns)), names


@pytest.mark.version_dependent
def test_op_runs_reference_on_cpu_without_interpreter():
    script = """if True:
        import cases, torch
        for op in cases.OP_DB:
            cases.make_case(op, "cpu", cases.NUM_ROW_KINDS, dtype=torch.float32, mixed=True).check()
            out = cases.as_tuple(cases.make_case(op, "cpu")())
            types = {t.dtype for t in out if t.is_floating_point()}
            assert types <= {torch.bfloat16} or op.endswith("fp8"), op
            print(op)
    """
    assert run_python("-c", script).split() == list(OP_DB)


@all_ops
@pytest.mark.parametrize("target", [H100, SMALL_TARGET], ids=["H100", "99KB"])
def test_op_specialization_is_independent_of_batch_size(op, target):
    case = make_case(op, "meta", 1, FLASH)
    expected = get_compile_keys(case.plan(target))
    for rows in (2, 15, 16, 17, 133, 4096):
        assert get_compile_keys(case.take_rows([0] * rows).plan(target)) == expected


@all_kernels
@pytest.mark.version_dependent
def test_op_matches_reference_with_padding_and_invalid_rows(device, op, geometry, target):
    make_case(op, device, NUM_ROW_KINDS, geometry, mixed=True, target=target).check()


@parametrize_ops(lambda case: case.op_info.slots)
def test_op_keeps_state_for_padding_and_invalid_slots(device, op):
    """Slots are never wrapped, clamped or truncated to 32 bits."""
    slots = torch.tensor([-1, -(2**32), 7, 2**32, 2**63 - 1], device=device)
    case = make_case(op, device, 5)
    case = case.map(lambda _: slots, case.expand_names(case.op_info.slots))
    before = case.clone()
    case.check()
    for name in case.op_info.state:
        assert_same_bits(case[name], before[name])


@parametrize_ops(lambda case: case.op_info.state)
def test_op_supports_zero_slots(device, op):
    case = make_case(op, device)
    case.map(lambda tensor: tensor[:0], case.op_info.state).check()


@all_kernels
@pytest.mark.version_dependent
def test_op_supports_empty_batch(device, op, geometry, target):
    make_case(op, device, 0, geometry, target=target).check()


@all_kernels
@pytest.mark.parametrize(
    "layout", [make_misaligned, make_fused_slice, make_strided, make_transposed]
)
def test_op_supports_strided_and_misaligned_views(device, op, geometry, target, layout):
    case = make_case(op, device, select_by_device(5, 3), geometry, mixed=True, target=target)
    case = case.map(layout, case.tensors.keys() - case.cos_sin_names - case.page_pool_names)
    if layout is make_misaligned:
        case = case.map(make_misaligned, case.cos_sin_names)
    else:
        case = case.map(lambda freqs: freqs.repeat_interleave(2, 0)[::2], case.cos_sin_names)
    case.check()


@pytest.mark.gpu
@all_kernels
def test_op_supports_one_misaligned_tensor(device, op, geometry, target):
    case = make_case(op, device, 3, geometry, target=target).map(torch.Tensor.contiguous)
    case.clone().check()
    for name in case.tensors.keys() - case.page_pool_names:
        case.clone().map(make_misaligned, [name]).check()


@parametrize_ops(lambda case: not case.mutated)
def test_op_supports_expanded_inputs(device, op):
    case = make_case(op, device)
    case.map(lambda tensor: tensor[:1].expand_as(tensor), case.op_info.batched).check()


@parametrize_kernels(lambda case: "attn_sink" in case.arguments and not case.op_info.compare)
def test_attention_outputs_zero_for_infinite_sink(device, op, geometry, target):
    case = make_case(op, device, 2, geometry, target=target)
    case["attn_sink"][..., 1] = torch.inf
    assert (case.check()[:, :, 1] == 0).all()


def test_window_attention_supports_slices_of_fused_projection(device):
    case = make_case("window_attention", device)
    projection = torch.cat([case["q"], case["block_kv"][:, :, None]], 2)
    case.replace(q=projection[:, :, :-1], block_kv=projection[:, :, -1]).check()


@parametrize_kernels(get_index_names)
@pytest.mark.version_dependent
def test_op_supports_int32_indices(device, op, geometry, target):
    make_case(
        op, device, NUM_ROW_KINDS, geometry, index=torch.int32, mixed=True, target=target
    ).check()


@parametrize_ops(lambda case: len(get_index_names(case)) > 1 and not case.expand_names("slots")[1:])
def test_op_supports_mixed_index_dtypes(device, op):
    case = make_case(op, device)
    case.map(torch.Tensor.int, get_index_names(case)[::2]).check()


@parametrize_ops(lambda case: any(t.dtype == torch.bfloat16 for t in case.tensors.values()))
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
@tiny_and_flash
@pytest.mark.version_dependent
def test_op_supports_fp16_and_fp32(device, op, geometry, dtype):
    case = make_case(op, device, select_by_device(NUM_ROW_KINDS, 4), geometry, dtype, mixed=True)
    results = [out for out in as_tuple(case.check()) if out.is_floating_point()]
    assert case.op_info.compare or all(out.dtype == dtype for out in results)


@parametrize_ops(get_norm_weight_names)
@tiny_and_flash
def test_op_supports_fp32_parameter_as_norm_weight(device, op, geometry):
    case = make_case(op, device, 3, geometry)
    case = case.map(
        lambda weight: torch.nn.Parameter(weight.float() * 1.003), get_norm_weight_names(case)
    )
    assert not any(tensor.requires_grad for tensor in case.run_copy())
    case.map(torch.Tensor.detach).check()


def test_slot_offset_does_not_overflow_int32(device):
    windows = torch.empty(10924, 3, 128, 512, dtype=torch.bfloat16, device=device)
    assert 10923 * windows.stride(0) > 2**31
    counters = [windows.new_ones(10924, dtype=t) for t in (torch.int64, torch.int64, torch.bool)]
    geometry = select_by_device(FLASH, FLASH._replace(heads=1))
    write = make_case("write_windows", device, 2, geometry, index=torch.int32)
    attend = make_case("window_attention", device, 1, geometry, index=torch.int32)
    frames = attend["start_pos"] - torch.arange(2, dtype=torch.int32, device=device)

    def run_step(slot, target):
        slots = torch.tensor([slot], dtype=torch.int32, device=device)
        windows[slot] = torch.nan
        torch.ops.dspark.reset_slots(slots, *counters, windows)
        write.replace(slots=slots.expand(2), frames=frames, kv_windows=windows)()
        attend.target = target
        return attend.replace(slots=slots, kv_window=windows[:, 1])(), windows[slot]

    for target in (None, SMALL_TARGET._replace(num_sms=select_by_device(132, 4))):
        out, window = run_step(10923, target)
        assert out.isfinite().all()
        assert window.any(-1).sum() == 2 * 3
        assert_same_bits((out, window), run_step(1, target))


@all_ops
@pytest.mark.version_dependent
def test_op_supports_non_power_of_two_dimensions(device, op):
    make_case(op, device, select_by_device(5, 3), ODD, mixed=True).check()


@all_ops
def test_op_supports_smallest_geometry(device, op):
    # In fp32: the 16-bit bounds are averages, which an output of two elements can exceed.
    geometry = Geometry(block=1, heads=1, dim=2, rope=2, window=1, stages=1)
    make_case(op, device, 2, geometry, torch.float32).check()


def get_max_size(dimension):
    return LIMITS[dimension][1]


@all_ops
@pytest.mark.parametrize(
    "geometry",
    [
        Geometry(get_max_size("B"), 1, get_max_size("D"), 64, get_max_size("W"), stages=1),
        TINY._replace(block=1, heads=get_max_size("H"), stages=get_max_size("S")),
    ],
    ids=str,
)
def test_op_supports_largest_geometries(device, op, geometry):
    if op.startswith("markov") and device.type == "cpu":  # its vocabulary is 5 * heads * window
        geometry = geometry._replace(heads=1, window=TINY.window)
    case = make_case(op, device, 1, geometry)
    if op == "sparse_attn":
        case = case.map(lambda tensor: tensor[:, :1], ["q", "topk_idxs"])
    case.check()


def test_sparse_attn_supports_max_index_width(device):
    make_case(
        "sparse_attn", device, 1, TINY._replace(window=get_max_size("k")), width=get_max_size("k")
    ).check()


@pytest.mark.gpu
@all_ops
def test_op_supports_largest_batch(device, op):
    # In fp32: among this many requests at the TINY geometry, some exceed the 16-bit bounds.
    make_case(op, device, get_max_size("G"), TINY, torch.float32, mixed=True).check()
    torch.cuda.empty_cache()  # for the other processes of the suite


@parametrize_kernels(lambda case: case.op_info.independent)
def test_op_is_bitwise_batch_invariant(device, op, geometry, target):
    case = make_case(op, device, select_by_device(64, 9), geometry, mixed=True, target=target)
    single = case.clone().take_rows([0])
    single()
    written_slots = {
        name: (view_as_bits(state) != view_as_bits(case[name])).reshape(len(state), -1).any(1)
        for name, state in single.mutated.items()
        if name not in case.op_info.batched
    }

    def run_first_request(rows):
        batch, index = case.clone().take_rows(rows), rows.index(0)
        results = [result[index] for result in as_tuple(batch())]
        return results + [t[written_slots.get(name, index)] for name, t in batch.mutated.items()]

    expected = run_first_request([0])
    assert any(tensor.numel() for tensor in expected)
    batches = [4, 0, 8], [*range(6, -1, -1)], [*range(63, -1, -1)]
    for rows in select_by_device(batches, [[8, 2, 1, 0, 4]]):
        assert_same_bits(run_first_request(rows), expected)
