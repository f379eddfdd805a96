"""`dspark check` and `dspark --version`, on sparse files with the released models' shapes."""

import importlib.metadata
import json
import math
import os
import re
import struct
from unittest import mock

import pytest
import torch
from safetensors.torch import save_file

import dspark
from dspark.__main__ import main
from dspark.check.drafter import Drafter, HeadSpec
from dspark.testing import kernel_check

INDEX = "model.safetensors.index.json"
V4 = dict(
    model_type="deepseek_v4", num_attention_heads=64, head_dim=512, qk_rope_head_dim=64,
    sliding_window=128, dspark_block_size=5, dspark_target_layer_ids=[0, 1, 2],
    num_hidden_layers=3, compress_ratios=[0, 4, 128], dspark_markov_rank=256,
)  # fmt: skip
V41_TEXT = V4 | dict(model_type="deepseek_v41_text", compress_ratios=[0, 2, 1, 0, 0, 0])
QWEN3 = dict(architectures=["Qwen3DSparkModel"], model_type="qwen3", block_size=7)
W1, W2 = "markov_head.markov_w1.weight", "markov_head.markov_w2.weight"
MODELS = dict(
    v4=(V4, f"mtp.2.{W1}", f"mtp.2.{W2}", 129280),
    v41=(
        dict(model_type="deepseek_v41", text_config=V41_TEXT),
        *("mtp.2.markov_head.embed.weight", "mtp.2.markov_head.head.weight", 129280),
    ),
    qwen3=(QWEN3, W1, W2, 151936),
)


def write_shard(path, tensors):
    """Write the header for `tensors`, a shape and a dtype by name, and leave the data a hole."""
    header, offset = {}, 0
    for name, (shape, dtype) in tensors.items():
        end = offset + math.prod(shape) * (2 if dtype == "BF16" else 1)
        header[name], offset = dict(dtype=dtype, shape=shape, data_offsets=[offset, end]), end
    content = json.dumps(header).encode()
    path.write_bytes(struct.pack("<Q", len(content)) + content)
    os.truncate(path, 8 + len(content) + offset)


def write_model(directory, model="v4", settings=None, tensors=None):
    """Write a shard for each tensor. In `tensors`, None removes one."""
    config, w1, w2, vocab_size = MODELS[model]
    (directory / "config.json").write_text(json.dumps(config | (settings or {}), indent=2))
    tensors = {
        **dict.fromkeys([w1, w2], ([vocab_size, 256], "BF16")),
        "experts.scale": ([8, 8], "F8_E8M0"),
        **(tensors or {}),
    }
    weight_map = {name: f"{i}.safetensors" for i, name in enumerate(tensors) if tensors[name]}
    for name, file_name in weight_map.items():
        write_shard(directory / file_name, {name: tensors[name]})
    (directory / INDEX).write_text(json.dumps(dict(weight_map=weight_map)))


@pytest.fixture(autouse=True)
def engine_versions(monkeypatch):
    """The installed distributions, on a machine with no GPU and none of our variables set."""
    versions = {}

    def get_version(name):
        if name not in versions:
            raise importlib.metadata.PackageNotFoundError(name)
        return versions[name]

    monkeypatch.setattr(importlib.metadata, "version", get_version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    for variable in [name for name in os.environ if "DSPARK_" in name]:
        monkeypatch.delenv(variable)
    return versions


@pytest.fixture
def run_check(tmp_path, capsys, monkeypatch):
    """A function that returns the output. Arguments with `=` are environment variables."""

    def run(arguments=""):
        for assignment in re.findall(r"\w+=\w+", arguments):
            monkeypatch.setenv(*assignment.split("="))
        assert main(["check", str(tmp_path), *(a for a in arguments.split() if "=" not in a)]) == 0
        return capsys.readouterr().out

    return run


def test_version_option_prints_version(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"dspark {dspark.__version__}\n"


def test_check_reports_sizes_memory_and_versions_without_reading_weights(tmp_path, run_check):
    write_model(tmp_path, tensors={"experts.weight": ([2**20, 2**17], "F8_E4M3")})  # 137 GB
    output = run_check("--tp-size 8 DSPARK_FORCE=head")
    for expected in [
        "8 heads of 512 on each GPU, window 128",
        "rank 256, vocabulary 129,280",
        "sm_90 (assumed",
        "vLLM (not installed; assuming vllm>=0.35,<0.37)",
        "\n  attention: ours (window_attention_hopper)",
        "memory: up to 179 KB of scratch for each request",
        "99 MB for the table, 17 MB of workspace, and 94 KB of scratch",
        "SGLang (not installed; assuming sglang>=1.0,<1.1)",
        "Without the engine, it cannot know",
        f"dspark {dspark.__version__}, Python 3.",
        f"torch {torch.__version__}",
        "DSPARK_FORCE=head",
        "No kernel was checked or timed",
    ]:
        assert expected in output


VLLM, SGLANG = "--engine vllm", "--engine sglang"
GREEDY, UNSHARDED = "SGLANG_DSPARK_USE_GREEDY_DRAFT=1", "SGLANG_DSPARK_OPT_MARKOV_W2_TP_SHARD=0"
SPECULATORS = dict(
    architectures=["DSparkDraftModel"], model_type=None, transformer_layer_config=QWEN3
)


@pytest.mark.parametrize(
    ("model", "settings", "arguments", "attention", "head"),
    [
        ("v41", {}, VLLM, "ours", "ours"),
        ("v41", {}, SGLANG, "ours", "ours"),
        ("v4", {}, f"{VLLM} --chip sm_120", "ours .window_attention_portable", "ours"),
        ("v41", {}, f"{VLLM} --chip sm_100", "stock.*got MXFP8", "ours"),
        ("v41", {}, f"{VLLM} --chip gfx942", "stock.*ROCm", "stock.*of its own"),
        ("v41", {}, f"{SGLANG} --chip sm_100", "stock.*got v41", "ours"),
        ("v41", {}, f"{SGLANG} --chip sm_100 --tp-size 4", "ours", "ours"),
        ("v4", {}, f"{SGLANG} --tp-size 4 {GREEDY}", "ours", "stock.*greedy drafts"),
        ("v4", {}, f"{SGLANG} --tp-size 4 --chip gfx942", "stock.*ROCm", "stock.*sharded scores"),
        ("v4", {}, f"{SGLANG} --tp-size 4 {GREEDY} {UNSHARDED}", "ours", "ours"),
        ("v4", {}, f"{SGLANG} SGLANG_DSPARK_OPT_MARKOV_W2_BF16=off", "ours", "stock.*float32"),
        ("v4", {}, f"{SGLANG} SGLANG_DSPARK_OPT_INT8_MARKOV_WALK=1", "ours", "stock.*INT8"),
        ("v4", {}, f"{VLLM} DSPARK_DISABLE=head", "ours", "stock.*DSPARK_DISABLE"),
        ("v4", dict(is_causal=True), VLLM, "stock.*causal", "ours"),
        ("v4", dict(compress_ratios=[0, 0, 0, 4]), VLLM, "stock.*causal", "ours"),
        ("v4", dict(layer_types=["sliding_attention"] * 3), VLLM, "stock.*causal", "ours"),
        ("v41", dict(compress_ratios=[0, 2, 1, 0, 2]), VLLM, "stock.*compress_ratio", "ours"),
        ("v4", dict(dspark_block_size=17), VLLM, "stock.*got 17", "stock.*got 17"),
        ("v4", dict(dspark_block_size=8, sample_from_anchor=False), VLLM, "ours.*not 9", "ours"),
        ("v4", dict(torch_dtype="float16"), VLLM, "ours.*needs bf16", "ours"),
        ("qwen3", {}, f"{SGLANG} --tp-size 8", "stock.*no V4 or V4.1", "ours"),
        ("qwen3", SPECULATORS, VLLM, "stock .Qwen3DSparkForCausalLM is no V4", "ours"),
        ("qwen3", dict(logit_scale=0.5), VLLM, "stock", "ours"),
        ("qwen3", dict(dspark_draft_topk=8), VLLM, "stock", "stock.*dspark_draft_topk"),
        (
            "qwen3",
            dict(architectures=["Gemma4DSparkModel"], final_logit_softcapping=30),
            *(VLLM, "stock", "ours"),
        ),
        ("qwen3", dict(architectures=["MuseSparkDSparkModel"]), VLLM, "stock", "stock.*the sum"),
        (
            "qwen3",
            dict(architectures=["DSparkMiniMaxDraftModel"]),
            *(f"{SGLANG} --tp-size 2 {GREEDY}", "stock", "stock.*sharded"),
        ),
        ("qwen3", dict(architectures=["NewModel"]), VLLM, "stock", "unknown.*NewModel"),
    ],
)
def test_check_predicts_status(tmp_path, run_check, model, settings, arguments, attention, head):
    write_model(tmp_path, model, settings)
    statuses = re.findall(r"^  (?:attention|head): (.*)", run_check(arguments), re.M)
    for expected, actual in zip([attention, head], statuses, strict=True):
        assert re.match(expected, actual)


@pytest.mark.parametrize(
    ("tensors", "vllm_text", "sglang_text"),
    [
        ({"markov_head.joint_proj.weight": ([8, 8], "BF16")}, "no plain Markov", "RNNHead is not"),
        ({"markov_head.gate_proj.weight": ([8, 8], "BF16")}, "no plain Markov", "GatedMarkovHead"),
        ({W2: ([151936, 128], "U8")}, "markov_w2 is quantized", "quantized VanillaMarkov is not"),
        ({W2: ([32000, 256], "BF16")}, "probabilistic drafts: 64 KB more", "cannot load"),
    ],
)
def test_check_reads_kind_of_head_from_weights(
    tmp_path, run_check, tensors, vllm_text, sglang_text
):
    write_model(tmp_path, "qwen3", tensors=tensors)
    _, vllm, sglang, *_ = run_check().split("\n\n")
    assert vllm_text in vllm and sglang_text in sglang


def test_check_applies_version_rule_to_installed_engine(tmp_path, run_check, engine_versions):
    write_model(tmp_path)
    engine_versions.update(vllm="0.1.0", sglang="1.0.1")
    output = run_check()
    assert output.count("found 0.1.0") == 2 and "SGLang 1.0.1\n  attention: ours" in output


def test_check_reads_single_file_and_config_saved_on_windows(tmp_path, run_check):
    save_file({W1: torch.zeros(300, 16), W2: torch.zeros(300, 16)}, tmp_path / "model.safetensors")
    outputs = []
    for encoding, newline in ("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n"):
        (tmp_path / "config.json").write_text(json.dumps(QWEN3, indent=2), encoding, None, newline)
        outputs.append(run_check())
    assert len(set(outputs)) == 1 and "rank 16, vocabulary 300" in outputs[0]


def remove_files(directory, pattern):
    for path in directory.glob(pattern):
        path.unlink()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda d: d.rename(d.with_name("moved")), "got no such directory"),
        (lambda d: remove_files(d, "config.json"), "No such file.*config.json"),
        (lambda d: os.truncate(d / "config.json", 30), "config.json: expected a JSON object"),
        (lambda d: os.truncate(d / INDEX, 30), "index.json: expected a JSON object"),
        (lambda d: (d / INDEX).write_text("{}"), "weight_map: expected a file name"),
        (lambda d: remove_files(d, "*safetensors*"), "expected a .safetensors file, got none"),
        (lambda d: remove_files(d, "2.*"), "2.safetensors: expected a shard"),
        (lambda d: os.truncate(d / "1.safetensors", 10**6), "1.safetensors: .*truncated"),
        (lambda d: os.truncate(d / "2.safetensors", 20), "2.safetensors: .*truncated"),
        (lambda d: os.truncate(d / "2.safetensors", 0), "2.safetensors: .*truncated"),
        (lambda d: write_shard(d / "2.safetensors", {}), "expected experts.scale as model"),
        (lambda d: write_model(d, "qwen3", tensors={W1: None, W2: None}), "got no Markov head"),
        (lambda d: write_model(d, "qwen3", tensors={W2: None}), "w2.weight: .*no such tensor"),
        (lambda d: write_model(d, "qwen3", tensors={W2: ([9, 8], "BF16")}), "rank 256 .*got 8"),
        (lambda d: write_model(d, "qwen3", dict(architectures=5)), "architectures: .*got 5"),
        (lambda d: write_model(d, "qwen3", dict(dspark_draft_topk="x")), "draft_topk: .*got 'x'"),
        (lambda d: write_model(d, "v4", dict(dspark_markov_rank=512)), "rank 512 .*got 256"),
        (lambda d: write_model(d, "v4", dict(head_dim=None)), "head_dim: .*no such key$"),
        (lambda d: write_model(d, "v4", dict(num_attention_heads=9)), "divisor of 9 heads, got 2"),
    ],
)
def test_check_names_cause_of_bad_input_in_one_line(tmp_path, capsys, change, message):
    (directory := tmp_path / "model").mkdir()
    write_model(directory)
    change(directory)
    assert main(["check", str(directory), "--tp-size", "2"]) == 2
    output = capsys.readouterr()
    (line,) = output.err.splitlines()
    assert re.search(message, line) and not output.out


@pytest.mark.parametrize(
    ("arguments", "disabled", "expected"),
    [
        ("--chip sm_90", "attention", "plug-ins keep the engine's attention: switched off"),
        ("--chip sm_90 --head-dim 256", "", "plug-ins keep the engine's attention: q:"),
        ("--chip sm_90 --dtype float16", "", "plug-ins run window_attention_portable"),
        ("--chip sm_100 --model v4.1-flash --n-heads 8", "", "vLLM plug-in will keep"),
    ],
)
def test_support_command_reports_what_plugins_run(
    capsys, monkeypatch, arguments, disabled, expected
):
    monkeypatch.setenv("DSPARK_DISABLE", disabled)
    assert main(["support", *arguments.split()]) == 0
    line = capsys.readouterr().out.splitlines()[1]
    assert expected in line


@pytest.mark.parametrize(("chip", "exit_status"), [("sm_90", 1), ("sm_120", 0)])
def test_check_runs_kernels_only_on_matching_gpu(tmp_path, monkeypatch, chip, exit_status):
    write_model(tmp_path)
    check_kernels = mock.Mock(return_value=False)
    monkeypatch.setattr("dspark.__main__.check_kernels", check_kernels)
    monkeypatch.setattr("dspark.__main__.INTERPRETED", False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    with dspark.planning_for("sm_90"):
        assert main(["check", str(tmp_path), "--chip", chip]) == exit_status
    assert [call.args[2:] for call in check_kernels.mock_calls] == [([64, 256], True)] * exit_status


@pytest.mark.parametrize("is_faulty", [False, True])
def test_check_kernels_compares_with_references(device, capsys, monkeypatch, is_faulty):
    # `engine_versions` hides the GPU, and Triton would then find no driver.
    monkeypatch.setattr(torch.cuda, "is_available", lambda: device.type == "cuda")
    monkeypatch.setattr(kernel_check, "BATCH_SIZES", (1,))
    if is_faulty:
        monkeypatch.setattr(dspark.ops, "write_pages", lambda *_: None)
        monkeypatch.setattr(dspark.ops, "paged_window_attention", lambda q, **_: q)
        monkeypatch.setattr(dspark.MarkovHead, "_rebuild_table", lambda _: None)
        monkeypatch.setattr(dspark.MarkovHead, "draft", lambda _, logits, anchors: -1 - anchors)
    fields = dict(n_heads=2, window_size=1, block_size=1)
    drafter = Drafter("deepseek_v4", {}, torch.bfloat16, 1, fields, 1)
    head, on_gpu = HeadSpec("vanilla", 16, 16, 16, None), device.type == "cuda"
    assert kernel_check.check_kernels(drafter, head, [4], True, on_gpu) != is_faulty
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 2 and all((": MISMATCH" if is_faulty else ": ok") in x for x in lines)
    assert all(("dspark" in line) == (on_gpu and not is_faulty) for line in lines)
