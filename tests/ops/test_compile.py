"""The ops under `torch.library.opcheck` and full-graph `torch.compile`."""

import pytest
import torch
from cases import TINY, all_ops, as_tuple, assert_same_bits, make_case, select_by_device
from torch.profiler import ProfilerActivity, profile

from dspark.testing import measure_peak_memory


@pytest.fixture(autouse=True)
def _reset_compiler():
    """A cached graph could hide a change to a fake implementation. A recompile is an error."""
    torch.compiler.reset()
    inductor = torch._inductor.config.patch(force_disable_caches=True, compile_threads=1)
    with inductor, torch._dynamo.config.patch(error_on_recompile=True):
        yield


def make_finite(case):
    """Replace NaN and Inf, since opcheck compares tensors by value."""
    return case.map(lambda tensor: tensor.nan_to_num(1, 2, 3))


@all_ops
@pytest.mark.version_dependent
def test_op_passes_opcheck(device, op):
    case = make_finite(make_case(op, device, select_by_device(2, 1)))
    torch.library.opcheck(case.overload, tuple(case.keywords.values()))


@all_ops
@pytest.mark.host_logic
def test_op_compiles_to_one_full_graph_for_all_batch_sizes(device, op):
    cases = [make_case(op, device, 7, mixed=True).take_rows([*range(n)]) for n in (6, 2, 7)]
    overload = cases[0].overload
    # Inductor takes seconds, and generates code only if an argument is mutated.
    backend = "inductor" if cases[0].mutated else "aot_eager"
    compiled = torch.compile(lambda kwargs: overload(**kwargs), fullgraph=True, backend=backend)
    for case in cases:
        expected = case.run_copy()
        for name in case.op_info.batched:
            torch._dynamo.mark_dynamic(case[name], 0)
        results = as_tuple(compiled(case.keywords))
        assert_same_bits((*results, *case.mutated.values()), expected)


def measure_allocation(call, device):
    if device.type == "cuda":
        return measure_peak_memory(call)
    with profile(
        activities=[ProfilerActivity.CPU], profile_memory=True, acc_events=True
    ) as profiler:
        call()
    events = profiler.profiler.kineto_results.events()
    return max(event.nbytes() for event in events if event.name() == "[memory]")


@pytest.mark.parametrize("stages", [slice(None), slice(1, 2)], ids=["all-stages", "stage-view"])
@pytest.mark.version_dependent
def test_compiled_write_then_attend_does_not_copy_cache(device, stages):
    write, attend = make_case("write_windows", device), make_case("window_attention", device)
    windows = torch.randn(20_000, TINY.stages, TINY.window, TINY.dim).to(device, torch.bfloat16)
    write = write.map(lambda kv: kv[:, stages], ["kv"]).map(lambda w: w[stages], ["norm_weight"])
    write_arguments = write.replace(slots=attend["slots"], frames=attend["start_pos"]).arguments
    attend_arguments = attend.arguments

    def run_step(windows):
        torch.ops.dspark.write_windows(**{**write_arguments, "kv_windows": windows[:, stages]})
        return torch.ops.dspark.window_attention(**{**attend_arguments, "kv_window": windows[:, 1]})

    compiled, eager_windows = torch.compile(run_step, fullgraph=True), windows.clone()
    assert_same_bits((compiled(windows), windows), (run_step(eager_windows), eager_windows))
    stage_bytes = windows[:, 1].nbytes
    assert measure_allocation(lambda: windows[:, 1].clone(), device) >= stage_bytes
    assert measure_allocation(lambda: compiled(windows), device) < stage_bytes / 10
