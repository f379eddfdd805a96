"""What the plug-in does as the engine starts, and what it leaves unpatched."""

import importlib
import re
import subprocess
import sys
from unittest import mock

import pytest
import torch
from small_drafter import ATTENTION_OPS, HEAD_OPS, SMALL, make_head_inputs, randn, run_attention

from bench.engines.drafter import BLOCK_SIZE
from dspark import ops
from dspark.patching import require_version

pytestmark = pytest.mark.host_logic


def run_step(drafter):
    run_attention(drafter, [2], randn(2, SMALL.hidden_size), randn(BLOCK_SIZE, SMALL.hidden_size))
    drafter.draft(*make_head_inputs(1))


@pytest.mark.parametrize("disable", ["", "attention", "head", "all"])
def test_plugin_skips_disabled_component(engine, disable, pop_op_calls, log_lines):
    run_step(engine.load_drafter(SMALL, False, disable))
    component_ops = dict(attention=[*ATTENTION_OPS, "write_pages"], head=HEAD_OPS)
    enabled = [component for component in component_ops if disable not in (component, "all")]
    assert pop_op_calls() == [op for component in enabled for op in component_ops[component]]
    (line,) = log_lines
    assert line.startswith(f"dspark in {engine.NAME} [pid ")
    for component in component_ops:
        status = "ours" if component in enabled else "stock (switched off by DSPARK_DISABLE)"
        assert f"{component}: {status}" in line


def test_plugin_leaves_layer_class_unpatched(engine):
    layer = engine.load_drafter(SMALL, False).layers[0]
    assert layer.forward.__func__ is not type(layer).forward
    assert type(layer).forward.__code__.co_filename.endswith(("attention.py", "_dspark.py"))
    assert "dspark/patching" not in type(layer).forward.__code__.co_filename


def test_plugin_loading_is_idempotent(engine, pop_op_calls, log_lines):
    engine.load_plugins_again()
    engine.load_plugins_again()
    with mock.patch("dspark.patching.plugins.require_version") as version_check:
        run_step(engine.load_drafter(SMALL, False))
    assert version_check.call_count == 2 and len(log_lines) == 1
    assert pop_op_calls() == [*ATTENTION_OPS, "write_pages", *HEAD_OPS]


@pytest.mark.parametrize("component", ["attention", "head"])
def test_plugin_lists_installed_release(engine, component):
    """If only this test fails on a new release, add that release to the adapter's `PLUGIN`."""
    require_version(engine.NAME.lower(), engine.LISTED_VERSIONS[component])


def test_plugin_skips_all_components_on_older_release(engine, pop_op_calls, log_lines):
    importer = mock.Mock(wraps=importlib, metadata=mock.Mock(version=lambda _: "0.1"))
    with mock.patch.object(
        importlib.import_module("dspark.patching.compatibility"), "importlib", importer
    ):
        drafter = engine.load_drafter(SMALL, False)
    run_step(drafter)
    assert pop_op_calls() == [] and log_lines[0].count("found 0.1") == 2


def test_plugin_skips_attention_on_unknown_signature(engine, pop_op_calls, log_lines):
    layer = type(engine.load_drafter(SMALL, False, "all").layers[0])
    original_forward = layer.forward

    def forward(self, positions, hidden_states, third, gate=1.0, **options):
        return original_forward(self, positions, hidden_states, third, **options)

    with mock.patch.object(layer, "forward", forward):
        run_step(engine.load_drafter(SMALL, False))
    assert pop_op_calls() == HEAD_OPS and re.search(
        r"attention: stock \(unknown version: .*gate", log_lines[1]
    )


def test_plugin_skips_head_on_internal_error(engine, pop_op_calls, log_lines):
    with mock.patch(
        "dspark.head.MarkovHead._rebuild_table", side_effect=torch.OutOfMemoryError("full")
    ):
        drafter = engine.load_drafter(SMALL, False)
    run_step(drafter)
    assert (
        pop_op_calls() == [*ATTENTION_OPS, "write_pages"]
        and "head: stock (OutOfMemoryError: full)" in log_lines[0]
    )


def test_plugin_imports_only_entry_point_for_other_models(engine):
    loader = dict(
        vLLM="from vllm.plugins import load_general_plugins as load",
        SGLang="from sglang.srt.plugins import load_plugins as load",
    )
    script = f"""if True:
        import sys, torch
        {loader[engine.NAME]}
        load()
        prefix = "dspark.{engine.NAME.lower()}"
        print([name[len(prefix):] for name in sys.modules if name.startswith(prefix)])
        print(any("dspark" in name and not name.startswith("dspark") for name in sys.modules))
        print(torch.cuda.is_initialized())
    """
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert process.stdout.split()[-3:] == ["['']", "False", "False"], process.stderr


def test_plugin_skips_all_components_on_unsupported_device(engine, device, log_lines):
    """As on an XPU or NPU, where the ops would run their PyTorch references."""
    if device.type == "cuda":
        pytest.skip("needs a drafter outside a GPU")
    with mock.patch("dspark.patching.envs.INTERPRETED", False):
        engine.load_drafter(SMALL, False)
    assert log_lines[0].count("stock (device: expected cuda, got cpu)") == 2


def test_adapter_propagates_invalid_argument_error(engine, log_lines):
    drafter, write_pages = engine.load_drafter(SMALL, False), ops.write_pages
    drafter.start_batch([9], [0.0])
    truncate = lambda kv, *rest, **options: write_pages([x[:, 1:] for x in kv], *rest, **options)  # noqa: E731
    with mock.patch.object(ops, "write_pages", truncate), pytest.raises(ValueError, match="kv"):
        drafter.fill_windows(randn(9, SMALL.hidden_size))
    assert len(log_lines) == 1
