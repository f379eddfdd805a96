"""The suite `serving` on fake servers. tests/engines has it with the real load generators."""

import functools
import importlib.metadata
import itertools
import json
import math
import os
import re
import signal
import sys
import threading
import urllib.request
from types import SimpleNamespace
from unittest import mock

import fake_server
import numpy as np
import psutil
import pytest
import torch

from bench.__main__ import main
from bench.results import (
    Environment,
    Problem,
    Row,
    get_interval,
    open_result_writer,
    read_results,
)
from bench.serving import analysis, load, server
from bench.suites import serving
from dspark.patching import components

STOCK_THROUGHPUTS = [500, 900, 620, 780, 540, 700]  # prompts make the rounds differ this much


def make_result(throughput=100.0, acceptance_length=3.0, texts=("text",)):
    report = dict(output_throughput=throughput, mean_tpot_ms=1000 / throughput, duration=2)
    report |= dict(completed=len(texts), generated_texts=texts, errors=[])
    return load.LoadResult(report, acceptance_length, start_time=10)


def make_arms(gain, noise=(1.01, 0.99, 1.005, 0.995, 1.0, 1.0), baselines=STOCK_THROUGHPUTS):
    plugged = [make_result(gain * x * factor) for x, factor in zip(baselines, noise, strict=True)]
    return [make_result(x) for x in baselines], plugged


def test_estimate_mean_matches_table_of_students_distribution():
    metrics = analysis.estimate_mean("x", [math.exp(-0.1), 1, math.exp(0.1)])
    half_width = 4.3027 * 0.1 / math.sqrt(3)
    expected = dict(x=1, x_low=math.exp(-half_width), x_high=math.exp(half_width))
    assert metrics == pytest.approx(expected, rel=1e-5)
    assert analysis.estimate_mean("x", [1]) == dict(x=1, x_low=0, x_high=math.inf)


def test_compare_arms_detects_gain_that_unpaired_intervals_hide():
    stock, plugged = make_arms(1.03)
    metrics = analysis.compare_arms(stock, plugged)
    assert 1.02 < metrics["tokens_per_s_ratio_low"] < 1.03 < metrics["tokens_per_s_ratio_high"]
    assert metrics["tpot_ms_ratio_high"] < 1 and metrics["step_ms_ratio_high"] < 1
    assert metrics["acceptance_length_ratio"] == 1
    stock_metrics, plugged_metrics = map(analysis.summarize_arm, (stock, plugged))
    assert plugged_metrics["tokens_per_s_low"] < stock_metrics["tokens_per_s"]


def test_compare_arms_reports_difference_of_equal_arms_in_5_percent_of_runs():
    noise = np.random.default_rng(0).lognormal(0, 0.02, (400, 6))
    runs = [analysis.compare_arms(*make_arms(1, factors)) for factors in noise]
    num_differences = sum(
        not run["tokens_per_s_ratio_low"] < 1 < run["tokens_per_s_ratio_high"] for run in runs
    )
    assert 10 <= num_differences <= 30  # 20 are expected, with a standard deviation of 4.4


def test_compare_arms_attributes_gain_from_acceptance_to_no_step_time():
    metrics = analysis.compare_arms([make_result(100, 2)], [make_result(150, 3)])
    assert metrics["tokens_per_s_ratio"] == pytest.approx(1.5)
    assert metrics["step_ms_ratio"] == pytest.approx(1)


def make_texts(num_different, num_rounds):
    return [make_result(texts=["b"] * num_different + ["a"] * (40 - num_different))] * num_rounds


@pytest.mark.parametrize(
    ("num_repeated", "num_plugged", "is_significant"),
    [(0, 0, False), (10, 11, False), (20, 0, False), (10, 25, True), (0, 5, True)],
)
def test_compare_texts_separates_effect_from_batching(num_repeated, num_plugged, is_significant):
    arms = make_texts(0, 3), make_texts(num_repeated, 2), make_texts(num_plugged, 3)
    stock, plugged = analysis.compare_texts(*arms)
    assert stock == dict(texts=80, different_texts=2 * num_repeated)
    assert (plugged["texts"], plugged["different_texts"]) == (120, 3 * num_plugged)
    assert (plugged["texts_p_value"] < 0.05) == is_significant


def test_compute_busy_share_ignores_readings_outside_the_load():
    readings = {9.0: 0, 9.5: 0, 9.9: 0, 10.1: 0.2, 11.0: 0.9, 11.9: 0.95, 12.1: 0}
    assert load.compute_busy_share(readings, make_result()) == 0.9
    assert load.compute_busy_share({9.0: 0.5}, make_result()) is None


@pytest.mark.parametrize("is_supported", [True, False])
def test_measure_gpu_busy_polls_during_the_load(is_supported, monkeypatch, recwarn):
    was_polled = threading.Event()

    def get_utilization(device):
        was_polled.set()
        if not is_supported:
            raise RuntimeError("not supported")
        return 87

    def run_load():
        was_polled.wait()
        return load.LoadResult(dict(duration=math.inf), 3, start_time=0)

    monkeypatch.setattr(torch.cuda, "utilization", get_utilization)
    assert load.measure_gpu_busy(run_load).gpu_busy == (0.87 if is_supported else None)
    assert any("not supported" in str(warning.message) for warning in recwarn) != is_supported


PROMPTS = ["007", "Größe\u2028?", "two\nlines "]
PROMPT_FILE = "".join(json.dumps(dict(id=1, prompt=p), ensure_ascii=False) + "\n" for p in PROMPTS)


@pytest.mark.parametrize(
    "data",
    [
        PROMPT_FILE.strip().encode(),
        PROMPT_FILE.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        PROMPT_FILE.replace("\n", "\r").encode(),
        PROMPT_FILE.encode("utf-16"),
        (2 * PROMPT_FILE).encode(),
    ],
    ids=["no_final_newline", "bom_crlf_blank_lines", "cr", "utf_16", "duplicates"],
)
def test_read_prompts_accepts_file_as_users_save_it(tmp_path, data):
    (tmp_path / "prompts").write_bytes(data)
    assert load.read_prompts(tmp_path / "prompts") == PROMPTS


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"plain text", "line 2: expected a JSON object, got 'plain text'"),
        (b'{"text": "a"}', 'line 2: expected text in the field "prompt"'),
        (b'{"prompt": [1, 2]}', 'line 2: expected text in the field "prompt"'),
        (b'{"prompt": " "}', 'line 2: expected text in the field "prompt"'),
        (b'["a"]', 'line 2: expected text in the field "prompt"'),
        (b'{"prompt": "\xe9"}', "expected JSON Lines in UTF-8"),
    ],
)
def test_read_prompts_names_invalid_line(tmp_path, line, message):
    (tmp_path / "prompts").write_bytes(b'{"prompt": "a"}\n' + line)
    with pytest.raises(ValueError, match=message):
        load.read_prompts(tmp_path / "prompts")


def test_read_components_parses_line_that_dspark_logs(monkeypatch):
    monkeypatch.setenv("DSPARK_DISABLE", "attention")
    monkeypatch.setattr(components, "_last_status", {})
    with mock.patch.object(components.logger, "warning") as log_warning:
        components.apply_patches("SGLang", "sglang", dict(attention=list, head=list))
    line = f"[TP0] {log_warning.call_args.args[0]}\n"
    assert serving.read_components(2 * line + "dspark falls back to the engine's f: reason\n") == (
        "head: ours; attention: stock (switched off by DSPARK_DISABLE); "
        "falls back to the engine's f: reason"
    )


def send_prompts(url, spec, prompt_path, report_path):
    """Replace a load generator. The throughput is a given number, so nothing is timed."""
    texts = []
    for prompt in spec.prompts:
        body = dict(text=prompt, sampling_params=dict(max_new_tokens=spec.num_output_tokens))
        data = json.dumps(body | dict(temperature=spec.temperature)).encode()
        with urllib.request.urlopen(f"{url}/generate", data) as response:
            event = json.loads(response.read().decode().split("data: ")[-2])
        texts.append(event["text"])
    acceptance_length = event["meta_info"]["spec_accept_length"]
    return make_result(100.0 * acceptance_length, acceptance_length, texts)


@pytest.fixture
def harness(tmp_path, monkeypatch):
    """Run the command line on fake servers, and check at the end that none has survived."""
    engine = SimpleNamespace(
        get_server_arguments=lambda seed: ["--seed", str(seed)],
        read_server_settings=lambda log: dict(draft_sample_method="greedy"),
        create_client_parser=mock.Mock(),
        run_load=send_prompts,
    )
    monkeypatch.setitem(sys.modules, "bench.serving.vllm", engine)
    monkeypatch.setattr(importlib.metadata, "version", lambda name: "1.2")
    monkeypatch.setattr(torch.cuda, "utilization", lambda device: 0)
    monkeypatch.setattr(server, "POLL_INTERVAL_S", 0.03)
    journal, out, prompts = (tmp_path / name for name in ("journal", "out.csv", "prompts.jsonl"))
    load.write_json_lines(prompts, [dict(prompt=f"prompt {index}") for index in range(200)])
    journal.touch()

    def run(options, *server_arguments):
        arguments = ["--suite", "serving", "--server", "vllm", "--batch", "2", *options.split()]
        arguments += ["--prompts", str(prompts), "--out", str(out)]
        return main([*arguments, "--", *fake_server.get_command(journal, *server_arguments)])

    def list_entries(path):
        return [entry for entry in fake_server.read_journal(journal) if entry["path"] == path]

    with mock.patch.dict(os.environ):
        yield SimpleNamespace(run=run, list_entries=list_entries, out=out, engine=engine)
    assert not any(map(is_running, list_pids(list_entries("start"))))


def list_pids(starts):
    return [start[name] for start in starts for name in ("pid", "worker_pid")]


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("keep_servers", [False, True])
def test_serving_alternates_arms_on_equal_prompts(harness, keep_servers, capsys):
    os.environ["DSPARK_REQUIRE"] = "head"
    num_servers = []

    def run_load(*arguments):
        num_servers.append(sum(is_running(s["pid"]) for s in harness.list_entries("start")))
        return send_prompts(*arguments)

    harness.engine.run_load = run_load
    argument = '{"a": "$HOME; `b` *"}'
    assert harness.run("--rounds 2" + " --keep-servers" * keep_servers, "--model", argument) == 0
    assert max(num_servers) == 1 + keep_servers

    starts = harness.list_entries("start")
    expected = [("plugged", "head", "0"), ("stock", "", "0")]
    expected += [("stock", "", "1"), ("plugged", "head", "1")] * (not keep_servers)
    assert [(start["arm"], start["require"], start["argv"][5]) for start in starts] == expected
    assert all(s["argv"][3] == argument and s["argv"][-3] == "127.0.0.1" for s in starts)

    requests, names = harness.list_entries("/generate"), {}
    loads = []  # a letter for each distinct list of prompts, in upper case if it is sampled
    for index in range(0, len(requests), 4):
        bodies = [request["body"] for request in requests[index : index + 4]]
        name = names.setdefault(tuple(body["text"] for body in bodies), "wabc"[len(names)])
        loads.append((requests[index]["arm"], name.upper() if bodies[0]["temperature"] else name))
    turns = [
        f"{arm} {''.join(name for _, name in group)}"
        for arm, group in itertools.groupby(loads, lambda item: item[0])
    ]
    warm_up = "wW" * (not keep_servers)
    assert turns == ["plugged wWaA", f"stock wWaA{warm_up}bBa", f"plugged {warm_up}bB"]

    stock, plugged, *sampled = read_results([harness.out])
    assert [row.problem.op for row in sampled] == ["serve_sampled"] * 2
    assert plugged.problem.settings == "model=fake prompts=prompts.jsonl draft_sample_method=greedy"
    assert (plugged.engine_version, plugged.components) == ("1.2", "head: ours")
    assert stock.components.startswith("head: stock")
    assert get_interval(stock, "tokens_per_s") == [200] * 3
    assert get_interval(plugged, "tokens_per_s_ratio") == [2] * 3
    counts = [(row.metrics["texts"], row.metrics["different_texts"]) for row in (stock, plugged)]
    assert counts == [(4, 0), (8, 0)] and "texts" not in sampled[1].metrics
    assert re.search(r"sampled G2 ratio +2.000 \[2.000, 2.000\]", capsys.readouterr().out)


def read_error_line(run, capsys):
    with pytest.raises(SystemExit, match="2"):
        run()
    stderr = capsys.readouterr().err
    assert "Traceback" not in stderr
    return stderr.splitlines()[-1]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("exit", "plugged server exited with status 1 (MemoryError: the weights do not fit)"),
        ("hang", "plugged server was not ready within --start-timeout=1 s"),
        ("unpatched", "expected a patched component, got no status line of dspark"),
        ("always-patched", "stock server is invalid: expected no patched component, got 'head: o"),
        ("reject", "plugged server failed a load (HTTPError: HTTP Error 400"),
    ],
)
def test_serving_names_cause_and_log_of_server_failure(harness, fault, message, capsys):
    options = "--start-timeout 1" * (fault == "hang")
    line = read_error_line(lambda: harness.run(options, "--fault", fault), capsys)
    assert message in line
    assert os.path.isfile(re.search(r"; see (.*-server\.log)$", line)[1])


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (make_result(texts="abc"), "expected 4 completed requests, got 3"),
        (make_result(100, None, "abcd"), "expected an acceptance length"),
    ],
)
def test_serving_rejects_incomplete_load(harness, result, message, capsys):
    harness.engine.run_load = lambda *_: result
    assert message in read_error_line(lambda: harness.run(""), capsys)


def test_serving_keeps_finished_rounds_if_server_dies(harness, capsys):
    line = read_error_line(lambda: harness.run("", "--fault", "die-in-round-2"), capsys)
    assert line.endswith("2-stock-server.log")
    rows = read_results([harness.out])
    assert [row.metrics["rounds"] for row in rows] == [1] * 4
    assert get_interval(rows[1], "tokens_per_s_ratio") == [2, 0, math.inf]


def test_serving_keeps_finished_rounds_on_sigterm(harness):
    def run_load(url, spec, prompt_path, report_path):
        if report_path.name.startswith("3-stock"):
            assert signal.getsignal(signal.SIGTERM) != signal.SIG_DFL
            signal.raise_signal(signal.SIGTERM)
        return send_prompts(url, spec, prompt_path, report_path)

    harness.engine.run_load = run_load
    assert harness.run("--keep-servers --op serve_greedy") == 130
    assert [row.metrics["rounds"] for row in read_results([harness.out])] == [2, 2]


def test_run_server_kills_processes_that_ignore_sigterm(tmp_path, monkeypatch):
    monkeypatch.setattr(server, "STOP_TIMEOUT_S", 0)
    monkeypatch.setenv("no_proxy", "*")
    command = ["sh", "-c", 'trap "" TERM; exec "$@"', "sh"]
    command += fake_server.get_command(tmp_path / "journal")
    with server.run_server("stock", command, {}, tmp_path / "log", 600) as running:
        pass
    assert running.process.returncode == -signal.SIGKILL


@pytest.mark.parametrize(
    ("before", "after"), [("", "127.0.0.1"), ("a.test", "a.test,127.0.0.1"), ("*", "*")]
)
def test_bypass_proxies_keeps_user_entries(before, after):
    with mock.patch.dict(os.environ, dict(NO_PROXY=before, http_proxy="proxy.test"), clear=True):
        server.bypass_proxies()
        assert urllib.request.getproxies() == dict(no=after, http="proxy.test")
        assert urllib.request.proxy_bypass("127.0.0.1:8000")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--batch 101", "--prompts: expected at least 202 distinct prompts .*, got 200"),
        ("--rounds 0", "--rounds: expected at least 1, got 0"),
        ("--suite serving soak", "--suite: expected serving alone"),
        ("--server vllm sglang", "--server: expected either vllm or sglang"),
        ("--suite soak", "unrecognized arguments"),
        ("--op step", "no benchmark passes all of the filters"),
    ],
)
def test_serving_rejects_invalid_option_before_starting(harness, options, message, capsys):
    assert re.search(message, read_error_line(lambda: harness.run(options), capsys))
    assert not harness.list_entries("start") and not harness.out.exists()


def write_serving_results(path, gain, scale=1, num_different=0):
    stock, plugged = make_arms(gain, baselines=[scale * x for x in STOCK_THROUGHPUTS])
    texts = analysis.compare_texts(*(make_texts(n, 1) for n in (0, 0, num_different)))
    problem = Problem("serving", "serve_greedy", 16, server="vllm", settings="model=$a_$")
    make_row = functools.partial(Row, problem, mode="loop", engine_version="1.2")
    with open_result_writer(path, Environment("a GPU")) as write_row:
        write_row(make_row(impl="stock", metrics=analysis.summarize_arm(stock) | texts[0]))
        metrics = analysis.summarize_arm(plugged) | analysis.compare_arms(stock, plugged)
        write_row(make_row(impl="plugged", metrics=metrics | texts[1]))
    return str(path)


@pytest.mark.parametrize(
    ("gain", "scale", "expected"),
    [(1.045, 0.95, []), (1.01, 1, ["tokens_per_s_ratio"]), (1.05, 0.5, ["tokens_per_s"] * 2)],
)
def test_compare_finds_serving_regression(tmp_path, gain, scale, expected, capsys):
    old = write_serving_results(tmp_path / "old.csv", 1.05)
    new = write_serving_results(tmp_path / "new.csv", gain, scale)
    assert main(["--compare", old, new]) == bool(expected)
    assert re.findall(r"-> [\d.]+ (\w+)\n", capsys.readouterr().out) == expected


@pytest.mark.parametrize("num_different", [1, 9])
def test_summary_flags_texts_only_beyond_control(tmp_path, num_different, capsys):
    main(["--summary", write_serving_results(tmp_path / "a.csv", 1, 1, num_different)])
    summary = capsys.readouterr().out
    assert f"with dspark: {num_different} of 40" in summary and "repeated: 0 of 40" in summary
    assert ("MORE THAN BETWEEN TWO STOCK RUNS" in summary) == (num_different == 9)


def test_read_results_requires_intervals_of_serving_row(tmp_path):
    write_serving_results(path := tmp_path / "a.csv", 1)
    path.write_text(path.read_text().replace("tpot_ms_ratio_low", "other"))
    with pytest.raises(ValueError, match="line 3: tpot_ms_ratio_low: expected a non-negative"):
        read_results([path])


def test_plot_serving_draws_gain_and_interval(tmp_path):
    pytest.importorskip("matplotlib")
    from plots import draw

    write_serving_results(tmp_path / "a.csv", 1.05)
    rows = read_results([tmp_path / "a.csv"])
    figure = draw.plot_serving(rows)
    figure.draw_without_rendering()
    points, _, (bars,) = figure.axes[0].containers[0]
    actual = [*points.get_xdata(), *bars.get_segments()[0][:, 0]]
    assert actual == pytest.approx([x - 1 for x in get_interval(rows[1], "tokens_per_s_ratio")])
