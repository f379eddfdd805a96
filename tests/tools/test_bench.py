"""The suites pass their checks, the checks can fail, and the runner contains crashes."""

import contextlib
import functools
import importlib.util
import multiprocessing
import os
from types import SimpleNamespace

import pytest
import torch
from cases import ROOT

from bench import results, runner, sweep
from bench.__main__ import create_parser, main, parse_options
from bench.case import BenchmarkGroup, BenchmarkJob
from bench.cold_timer import measure_added_latencies
from bench.models.drafter_file import inspect_drafter_file, load_head_inputs
from bench.results import Problem, Row, RowKey
from bench.selection import ENGINES
from bench.suites import head, layer, stage, whole_step
from dspark import Config, reference
from dspark.testing import Latency


def parse_command_line(*arguments):
    return parse_options(create_parser(), " ".join(map(str, arguments)).split())


def shrink_job(job):
    """Return the smallest job that runs the same kernels. On a GPU they are V4-Flash's."""
    heads = job.problem.heads and (64 if torch.cuda.is_available() else 8)
    width = 150 if job.problem.op == "prefill" else job.problem.width
    batch = 16 if job.problem.op == "verify_lens" else 2  # two rows often get the same lengths
    problem = job.problem._replace(batch=batch, heads=heads, fill=100, width=width)
    if problem.suite == "head":
        problem = problem._replace(width=304, rank=16, inputs="random")
    return job._replace(problem=problem)


JOBS = {
    f"{job.problem.suite}-{job.problem.op}-{job.impl}": job
    for job in reversed(sweep.list_jobs())
    if "compiled" not in job.impl
    and job.problem.suite not in ("large", "fill", "gemm")
    and job.impl != "ours-unfenced"
}


@pytest.fixture
def fake_flashmla(monkeypatch):
    def sparse_prefill_fwd(q, kv, indices, scale, dim, sink, lengths, out):
        assert indices.dtype == lengths.dtype == torch.int32
        assert indices.shape[1:] in [(1, 128), (1, 256)]
        assert (indices >= 0).sum((1, 2)).tolist() == lengths.tolist()
        indices = indices.transpose(0, 1)
        return reference.sparse_attn(q[None], kv.view(1, -1, dim), sink, indices, scale).unbind()

    monkeypatch.setattr(torch.ops._flashmla_C, "sparse_prefill_fwd", sparse_prefill_fwd, False)


@pytest.mark.host_logic
@pytest.mark.parametrize("name", JOBS)
def test_case_passes_its_check(name, fake_flashmla):
    job = shrink_job(JOBS[name])
    if job.impl in ENGINES:
        if job.problem.suite == "pages" and not torch.cuda.is_available():
            pytest.skip("the engines' kernels need a CUDA device")
        pytest.importorskip(job.impl)
        pytest.importorskip("torchvision", reason="the engine lacks its dependencies")
    case = job.build_case(job.problem)
    assert case.compute_error(case.calls[0]()) <= case.tolerance


@pytest.mark.parametrize(
    "name",
    [name for name, job in JOBS.items() if job.impl == "pytorch" and job.problem.op != "prefill"]
    + ["attention-window_attention-floor"],
)
def test_case_rejects_result_of_another_input_set(name):
    job = shrink_job(JOBS[name])
    case = job.build_case(job.problem)
    assert case.compute_error(case.calls[1]()) > case.tolerance


@pytest.mark.host_logic
def test_stage_suite_checks_and_runs_each_variant(monkeypatch):
    def run_steps(baseline, steps):
        for step in baseline, *steps.values():
            step(contextlib.nullcontext)
        return dict.fromkeys(steps, Latency(2, 1, 3))

    monkeypatch.setattr(stage, "measure_added_latencies", run_steps)
    monkeypatch.setattr(stage, "LORA_RANK", 16)
    impls = "--impl ours ours-fp8 ours-v41 ours-sm_120 floor"
    options = parse_command_line("--suite stage --heads 8 --block 7 --batch 2", impls)
    _, (group,) = sweep.select_benchmarks(options)
    rows = list(group.measure_rows(group.keys))
    assert [row.key for row in rows] == group.keys and len(rows) == 7
    assert all(row.status == "ok" for row in rows)


@pytest.mark.gpu
def test_measure_added_latencies_runs_each_region_in_each_sample():
    counts = torch.zeros(2, device="cuda")

    def run_step(index, time_region):
        for _ in range(2):
            with time_region():
                counts[index].add_(1)

    baseline, variant = (functools.partial(run_step, index) for index in range(2))
    assert list(measure_added_latencies(baseline, dict(variant=variant), 3)) == ["variant"]
    assert counts.tolist() == [8, 8]  # a warm-up and three samples


def test_layer_suite_yields_a_row_for_each_key(monkeypatch):
    config = Config(n_heads=4, head_dim=64, rope_head_dim=16, window_size=16, n_stages=3)
    monkeypatch.setitem(layer.MODELS, "v4-flash", layer.ModelShape(config, 64, 32, 2, 32))
    for timer in "measure_graph_latency", "measure_eager_latency":
        monkeypatch.setattr(layer, timer, lambda *_, **__: Latency(2, 1, 3))
    options = parse_command_line("--suite trtllm --model v4-flash --op head --batch 3")
    _, (group,) = sweep.select_benchmarks(options)
    rows = list(group.measure_rows(group.keys))
    assert [row.key for row in rows] == group.keys and len(rows) == 4
    expected = dict(median_us=2, p10_us=1, p90_us=3, speedup=1, error=0)
    assert all((row.status, row.metrics) == ("ok", expected) for row in rows)


@pytest.fixture
def fast_child_processes(monkeypatch):
    """Fork where CUDA allows it, since a spawned process spends seconds importing PyTorch."""
    if not torch.cuda.is_available():
        context = multiprocessing.get_context("fork")
        monkeypatch.setattr(multiprocessing, "get_context", lambda method: context)


def run_faulty_job(job):
    if job.impl == "crashes":
        os._exit(1)
    if job.impl == "raises":
        raise RuntimeError("no such\nkernel")
    return Row(*job.key, {})


def test_run_jobs_limits_failure_to_its_implementation(fast_child_processes):
    impls = ["raises", "crashes", "works"]
    jobs = [BenchmarkJob(Problem("s", "op", g), impl, None) for g in (1, 2) for impl in impls]
    statuses = [row.status for row in runner.run_jobs(jobs, None, False, run_faulty_job)]
    assert statuses[0] == "failed: RuntimeError: no such kernel"
    assert "terminated abruptly" in statuses[1]
    assert statuses[2:] == ["ok", *["skipped after a failure"] * 2, "ok"]


def run_faulty_group(keys):
    yield Row(*keys[0]._replace(impl="not selected"), {})
    yield from map(run_faulty_job, (BenchmarkJob(key.problem, key.impl, None) for key in keys))


def test_run_groups_keeps_finished_rows_and_continues_after_crash(fast_child_processes):
    groups = [
        BenchmarkGroup([RowKey(Problem("s", "op", 1), impl) for impl in impls], run_faulty_group)
        for impls in (["first", "crashes", "unreached"], ["last"])
    ]
    rows = list(runner.run_groups(groups, None))
    assert [row.key for row in rows] == [key for group in groups for key in group.keys]
    assert [row.status.split()[0] for row in rows] == ["ok", "failed:", "skipped", "ok"]


def save_drafter(path, vocab_size, rank, block_size=5, num_requests=4, **overrides):
    tensors = dict(
        w1=torch.randn(vocab_size, rank).bfloat16(),
        w2=torch.randn(vocab_size, rank).bfloat16(),
        logits=torch.randn(num_requests, block_size, vocab_size).bfloat16(),
        anchors=torch.arange(vocab_size - num_requests, vocab_size),
    )
    torch.save(tensors | overrides, path)
    return tensors


@pytest.fixture
def all_dependencies(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: True)


@pytest.mark.parametrize("sizes", [(304, 512, 5), (151936, 16, 7)])
def test_head_suite_times_drafter_file_unchanged(tmp_path, sizes, capsys, monkeypatch):
    # The head's table takes time quadratic in the vocabulary size, and is not read here.
    monkeypatch.setattr(head, "MarkovHead", lambda w1, w2: SimpleNamespace(w1=w1, w2=w2))
    tensors = save_drafter(tmp_path / "drafter.pt", *sizes)
    options = parse_command_line(
        "--suite head --inputs trained padded --impl ours pytorch --drafter",
        tmp_path / "drafter.pt",
    )
    jobs, _ = sweep.select_benchmarks(options)
    assert {(job.problem.width, job.problem.rank, job.problem.block) for job in jobs} == {sizes}
    assert {job.problem.batch for job in jobs} == {1, 3}
    assert "exceeds the 4 requests of --drafter" in capsys.readouterr().err

    job = next(job for job in jobs if job.impl == "pytorch")
    call = job.build_case(job.problem).calls[0]
    actual = *call.args[:2], call.args[2][0], call.args[3][0]
    expected = tensors["w1"], tensors["w2"], tensors["logits"][0], tensors["anchors"][0]
    assert all(torch.equal(a.cpu(), b) for a, b in zip(actual, expected, strict=True))


@pytest.mark.parametrize("suite", ["whole_step", "vllm", "sglang"])
def test_integration_suite_uses_drafter_file_sizes(tmp_path, suite, all_dependencies):
    save_drafter(tmp_path / "drafter.pt", 304, 512)
    options = parse_command_line("--suite", suite, "--drafter", tmp_path / "drafter.pt")
    problems = [key.problem for group in sweep.select_benchmarks(options)[1] for key in group.keys]
    problems = [problem for problem in problems if problem.op != "paged_stage"]  # it has no head
    assert {(p.width, p.rank, p.inputs) for p in problems} == {(304, 512, "trained")}
    sizes = whole_step.get_model_sizes(problems[0])
    assert (sizes.vocab_size, sizes.dspark_markov_rank) == (304, 512)
    assert sizes.dspark_noise_token_id < 304


def test_load_head_inputs_preserves_bias_when_enlarging(tmp_path):
    tensors = save_drafter(tmp_path / "drafter.pt", 8, 4)
    w1, w2, logits, _ = load_head_inputs(tmp_path / "drafter.pt", torch.device("cpu"), 10, 8, 7)
    tokens, positions = [*range(8), 4, 5], [0, 1, 2, 3, 4, 4, 4]
    bias = tensors["w1"].double() @ tensors["w2"].double().T
    torch.testing.assert_close(w1.double() @ w2.double().T, bias[tokens][:, tokens])
    assert torch.equal(logits, tensors["logits"][:, positions][..., tokens])


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (dict(w2=None), "w2: expected a 2-D tensor, got NoneType"),
        (dict(w1=torch.zeros(8, 3)), r"w1: expected shape \[8, 4\], got \[8, 3\]"),
        (dict(logits=torch.zeros(4, 5, 9)), r"logits: expected shape \[4, 5, 8\]"),
        (dict(anchors=torch.zeros(3)), r"anchors: expected shape \[4\], got \[3\]"),
    ],
)
def test_inspect_drafter_file_names_invalid_tensor(tmp_path, overrides, message):
    save_drafter(tmp_path / "drafter.pt", 8, 4, **overrides)
    with pytest.raises(ValueError, match=message):
        inspect_drafter_file(tmp_path / "drafter.pt")


def test_inspect_drafter_file_rejects_other_file_type():
    with pytest.raises(ValueError, match=r"expected tensors saved by torch\.save"):
        inspect_drafter_file(ROOT / "bench/results/soak.csv")


def test_suites_produce_every_committed_row_and_only_allowed_values(tmp_path):
    drafter_file = head.DrafterFile(tmp_path, 129280, 256, 5, 1024)
    jobs = sweep.list_jobs(drafter_file)
    keys = {job.key for job in jobs + runner.make_launch_count_jobs(jobs)}
    for flag in "", "--gemms":
        options = parse_command_line("--suite", *sweep.INTEGRATION_MODULES, flag)
        keys |= {key for group in sweep.list_groups(options, drafter_file) for key in group.keys}
    for name, allowed in results.ALLOWED_VALUES.items():
        used = {key.to_dict()[name] for key in keys}
        assert used <= set(allowed), f"add it to bench.results.ALLOWED_VALUES[{name!r}]"
    for path in (ROOT / "bench/results").rglob("*.csv"):
        rows = results.read_results([path])  # a serving row's key depends on the server's command
        assert {row.key for row in rows if row.problem.suite != "serving"} <= keys


def test_select_benchmarks_runs_only_kernel_suites_by_default(all_dependencies):
    jobs, groups = sweep.select_benchmarks(parse_command_line())
    assert {job.problem.suite for job in jobs} == set(results.KERNEL_SUITES) and not groups


@pytest.mark.parametrize(
    ("mode", "expected"),
    [("", ["graph", "launches"]), ("--mode graph", ["graph"]), ("--mode launches", ["launches"])],
)
def test_select_benchmarks_counts_launches_unless_mode_excludes_them(mode, expected):
    options = parse_command_line("--op window_mask --impl ours --batch 1", mode)
    assert [job.mode for job in sweep.select_benchmarks(options)[0]] == expected


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ("--batch 1 5", r"--batch: expected one of \[1, 2, 3, 4, 7, .*got 5"),
        ("--suite vllm --batch 65", "--batch: expected at most 64"),
        ("--suite vllm --heads 128", r"--heads: expected some of \[8, 16, 32, 64\]"),
        ("--suite whole_step --ranks 3", r"--ranks: expected one of \[1, 2, 4, 8\], got 3"),
    ],
)
def test_select_benchmarks_rejects_unsupported_size(command_line, message):
    with pytest.raises(ValueError, match=message):
        sweep.select_benchmarks(parse_command_line(command_line))


@pytest.mark.parametrize(
    ("suites", "name"), [("ops", "sweep"), ("overlap", "overlap"), ("soak overlap", "sweep")]
)
def test_parse_options_names_output_file_after_single_integration_suite(suites, name):
    assert parse_command_line("--suite", suites).out.name == f"{name}.csv"


@pytest.mark.parametrize("argv", [[], ["--suite", "overlap"], ["--train-drafter", "drafter.pt"]])
def test_main_reports_missing_gpu(argv, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    with pytest.raises(SystemExit, match="2"):
        main(argv)
    assert "needs a CUDA device" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("mode", ["graph", "eager", "host", "launches"])
def test_measure_job_fills_metrics(mode):
    row = runner.measure_job(JOBS["ops-topk_idxs-ours"]._replace(mode=mode))
    assert row.status == "ok"
    assert row.metrics["launches"] == 1 if mode == "launches" else 0.1 < row.metrics["p10_us"] < 1e4
