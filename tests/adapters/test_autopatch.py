"""`python -m dspark.autopatch` patches a rank's new interpreter, in a virtual environment."""

import contextlib
import json
import shutil
import subprocess
import sys
import venv
from pathlib import Path

import pytest
from adapter_harness import needs_tokenspeed

from dspark import autopatch, tokenspeed
from dspark.trtllm.patches import MODEL, WORKER

ENGINE_SOURCE = f"""
import sys
from bench.models.fake_engines import model, worker
sys.modules.update({{{MODEL!r}: model, {WORKER!r}: worker}})
"""
MOCKS_SOURCE = """
import sys
from bench.models.fake_engines.tokenspeed import MockFinder
sys.meta_path.insert(0, MockFinder())
"""
# The rank never names dspark's patch, and the process that starts it imports nothing.
SERVER_SOURCE = """
import importlib, json, multiprocessing, sys

def run_rank(modules):
    *_, module = map(importlib.import_module, modules[:-1])
    print(json.dumps(getattr(module, modules[-1]).__code__.co_filename))

if __name__ == "__main__":
    assert "torch" not in sys.modules
    process = multiprocessing.get_context("spawn").Process(target=run_rank, args=[sys.argv[1:]])
    process.start()
    process.join()
    sys.exit(process.exitcode)
"""
TRTLLM_PATH = "tensorrt_llm", MODEL, "dspark_attention_forward_batched"
TOKENSPEED_PATH = "mocks", tokenspeed.MODEL, "dspark_attention_forward_batched"


@pytest.fixture
def site(tmp_path):
    """The site-packages of a new environment that sees this one's packages and both engines."""
    venv.create(tmp_path, symlinks=True)
    site = next(tmp_path.glob("lib/*/site-packages"))
    (site / "inherited.pth").write_text("\n".join(str(Path(p).resolve()) for p in sys.path))
    (site / "tensorrt_llm.py").write_text(ENGINE_SOURCE)
    (site / "mocks.py").write_text(MOCKS_SOURCE)
    (site / "server.py").write_text(SERVER_SOURCE)
    return site


def is_patched_in_rank(site, *path):
    python = site.parents[2] / "bin" / "python"
    output = subprocess.check_output([python, site / "server.py", *path], text=True)
    return Path(json.loads(output)).parent.name == "patching"


def test_autopatch_patches_trtllm_from_enable_to_disable(site, capfd):
    before = set(site.glob("*.*"))
    autopatch.main(["enable", "trtllm", "--replace-fused", "--site", str(site)])
    assert "'replace_fused': True" in (site / "dspark-trtllm.pth").read_text()
    assert is_patched_in_rank(site, *TRTLLM_PATH)
    assert "attention: ours; slots: ours; head: ours" in capfd.readouterr().err
    autopatch.main(["disable", "trtllm", "--site", str(site)])
    assert set(site.glob("*.*")) == before
    assert not is_patched_in_rank(site, *TRTLLM_PATH)


@pytest.mark.parametrize(
    ("engine_change", "is_patched", "message"),
    [
        ("del worker.DSv4DSparkWorker._assign_slot", True, "slots: stock (unknown version: "),
        ("del model.DSv4DSparkDraftModel", False, "attention: stock (unknown version: "),
        ("sys.modules['dspark.trtllm'] = None", False, "dspark failed to load"),
    ],
    ids=["one-component", "every-component", "uninstalled"],
)
def test_autopatch_logs_and_starts_engine_on_unknown_version(
    site, capfd, engine_change, is_patched, message
):
    (site / "tensorrt_llm.py").write_text(ENGINE_SOURCE + engine_change)
    autopatch.main(["enable", "trtllm", "--site", str(site)])
    assert is_patched_in_rank(site, *TRTLLM_PATH) == is_patched
    (line,) = [line for line in capfd.readouterr().err.splitlines() if line.startswith("dspark")]
    assert message in line


@needs_tokenspeed
def test_disable_keeps_other_engine_patched(site, capfd):
    for action in ("enable tokenspeed", "enable trtllm", "disable trtllm"):
        autopatch.main([*action.split(), "--site", str(site)])
    assert is_patched_in_rank(site, *TOKENSPEED_PATH)
    assert "attention: ours; slots: ours; head: ours" in capfd.readouterr().err


@pytest.mark.parametrize(
    "path",
    [TRTLLM_PATH, pytest.param(TOKENSPEED_PATH, marks=needs_tokenspeed)],
    ids=["trtllm", "tokenspeed"],
)
def test_hooks_of_first_release_patch_and_can_be_disabled(site, path):
    """`first_hooks` is what `enable` wrote in 0.1.0. It survives upgrades, so never update it."""
    before = set(site.glob("*.*"))
    shutil.copytree(Path(__file__).with_name("first_hooks"), site, dirs_exist_ok=True)
    assert is_patched_in_rank(site, *path)
    for engine in autopatch.WATCHED_MODULES:
        autopatch.main(["disable", engine, "--site", str(site)])
    assert set(site.glob("*.*")) == before


@pytest.mark.parametrize("action", ["enable", "disable"])
@pytest.mark.parametrize(
    "directory",
    ["typo", "../site-packages2", "..", "../../..", "copy/lib/python3.11/site-packages"],
)
def test_autopatch_exits_for_directory_that_python_never_reads(site, capsys, action, directory):
    if directory != "typo":
        (site / directory).mkdir(parents=True, exist_ok=True)
    with pytest.raises(SystemExit, match="2"):
        autopatch.main([action, "trtllm", "--site", str(site / directory)])
    assert "has no effect" in capsys.readouterr().err
    assert not any((site / directory).glob("*dspark*"))


@pytest.mark.parametrize("is_enabled", [True, False])
def test_enable_accepts_user_site_only_if_enabled(tmp_path, monkeypatch, is_enabled):
    monkeypatch.setattr("site.ENABLE_USER_SITE", is_enabled)
    monkeypatch.setattr("site.USER_SITE", str(tmp_path))
    with contextlib.suppress(SystemExit):
        autopatch.main(["enable", "trtllm", "--site", str(tmp_path)])
    assert (tmp_path / "dspark-trtllm.pth").exists() == is_enabled


def test_disable_reports_no_effect_when_not_enabled(site, capsys):
    for action in ("enable tokenspeed", "disable trtllm", "disable tokenspeed"):
        autopatch.main([*action.split(), "--site", str(site)])
    statuses = [line.partition(":")[0] for line in capsys.readouterr().out.splitlines()]
    assert statuses == ["enabled for new processes", "no effect", "disabled for new processes"]


def test_disable_removes_hooks_from_unread_directory(tmp_path):
    autopatch.enable("trtllm", tmp_path)
    autopatch.main(["disable", "trtllm", "--site", str(tmp_path)])
    assert not any(tmp_path.iterdir())


def test_enable_rejects_replace_fused_for_tokenspeed(site, capsys):
    with pytest.raises(SystemExit, match="2"):
        autopatch.main(["enable", "tokenspeed", "--replace-fused", "--site", str(site)])
    assert "only to trtllm" in capsys.readouterr().err
