"""`dspark.support` and the `dspark support` command."""

import pytest
import torch
from cases import FLASH, make_case, record_kernel_names

import dspark
from dspark.__main__ import main

HOPPER, PORTABLE = "window_attention_hopper", "window_attention_portable"


@pytest.mark.parametrize(
    ("chip", "options", "kernel", "reason"),
    [
        ("sm_90", {}, HOPPER, ""),
        ("sm_90", dict(n_heads=24, block_size=8, dtype=torch.float16), HOPPER, ""),
        ("sm_90", dict(dtype=torch.float32), PORTABLE, "16-bit data"),
        ("sm_90", dict(block_size=9), PORTABLE, "B up to 8, not 9"),
        ("sm_90", dict(head_dim=256), PORTABLE, "D 512, not 256"),
        ("sm_90", dict(rope_head_dim=32), PORTABLE, "R 64, not 32"),
        ("sm_90", dict(window_size=256), PORTABLE, "W 128, not 256"),
        ("sm_100", {}, PORTABLE, "sm_90"),
        ("gfx942", {}, PORTABLE, "sm_90"),
        ("sm_90", dict(window_size=1024, dtype=torch.float32), PORTABLE, "W 128"),
        ("sm_121", dict(window_size=1024, dtype=torch.float32), None, "shared memory"),
        ("sm_90", dict(block_size=17), None, "block_size: expected B from 1 to 16"),
        ("sm_90", dict(dtype=torch.float64), None, "expected dtype"),
    ],
)
def test_support_returns_kernel_and_reason(chip, options, kernel, reason):
    result = dspark.support(chip, **options)
    assert result.kernel == kernel and bool(result) == (kernel is not None)
    assert reason in result.reason and bool(reason) == bool(result.reason)


def test_support_raises_on_invalid_arguments(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(TypeError, match="heads"):
        dspark.support("sm_90", heads=8)
    with pytest.raises(ValueError, match=r"chip: expected one of sm_80.*'H100'"):
        dspark.support("H100")
    with pytest.raises(ValueError, match="no GPU"):
        dspark.support()


def test_support_command_prints_kernel_or_reason(capsys, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert main(["support", "--model", "v4-pro", "--chip", "sm_90"]) == 0
    assert main(["support", "--chip", "sm_90", "--n-heads", "0"]) == 1
    supported, unsupported = capsys.readouterr().out.splitlines()
    assert supported == HOPPER and unsupported.startswith("not supported: n_heads: expected")
    with pytest.raises(SystemExit, match="2"):
        main(["support"])
    assert "no GPU" in capsys.readouterr().err


@pytest.mark.parametrize("chip", ["sm_100", "sm_120"])
def test_support_command_says_that_the_startup_check_decides(capsys, chip):
    assert main(["support", "--chip", chip]) == 0
    kernel_line, plugin_line = capsys.readouterr().out.splitlines()
    assert kernel_line.startswith(PORTABLE)
    assert f"plug-ins run {PORTABLE} only where the start-up check" in plugin_line


def test_support_command_rejects_invalid_dspark_disable(capsys, monkeypatch):
    monkeypatch.setenv("DSPARK_DISABLE", "atention")
    with pytest.raises(SystemExit, match="2"):
        main(["support", "--chip", "sm_100"])
    assert "DSPARK_DISABLE: expected" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("block", [5, 9])
def test_support_names_launched_kernel(device, block):
    case = make_case("window_attention", device, 2, FLASH._replace(block=block))
    case()
    assert record_kernel_names(case, device)[-1] == dspark.support(block_size=block).kernel
