"""vLLM's own loop, scheduler and graph capture, with the plug-in on and off."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import qwen3

pytestmark = pytest.mark.gpu

SETTINGS = {
    "greedy": {},
    "sampled": dict(
        speculative_config=dict(draft_sample_method="probabilistic"), enable_sleep_mode=True
    ),
}


def run_servers(setting, directory):
    """Run the unpatched and the patched engine concurrently, since startup dominates the time."""
    qwen3.save_checkpoints(directory)

    def run_server(plugins):
        script, path = (
            Path(__file__).with_name("vllm_loop.py"),
            directory / f"{setting}-{plugins}.log",
        )
        command = [sys.executable, script, directory, json.dumps(SETTINGS[setting])]
        with path.open("w") as log:
            environment = os.environ | dict(VLLM_PLUGINS=plugins, DSPARK_FORCE="")
            exit_code = subprocess.call(command, env=environment, stdout=log, stderr=log)
        assert not exit_code, path.read_text()
        start, *results = path.read_text().split("RESULT")
        assert start.count("head: ours") == (plugins == "dspark")
        return [json.loads(result.splitlines()[0]) for result in results]

    with ThreadPoolExecutor(2) as pool:
        return pool.map(run_server, ["none", "dspark"])


@pytest.mark.parametrize("setting", SETTINGS)
def test_generate_matches_unpatched_text_and_drafts(setting, tmp_path):
    """The batches are at temperature 0, at 1, and at 0 again if there is a sleep."""
    (unpatched_start, *unpatched), (start, *patched) = run_servers(setting, tmp_path)
    assert unpatched_start["eager_heads"] == unpatched_start["captured_heads"] == 0
    assert start["captured_heads"] > 0
    for batch, (expected, actual) in enumerate(zip(unpatched, patched, strict=True)):
        assert actual["eager_heads"] == 0  # each draft came from a graph
        tokens_per_step = sum(map(len, actual["texts"])) / sum(map(len, actual["drafts"]))
        assert 1.2 < tokens_per_step < 5.5  # some drafts were accepted, and some were not
        if (setting, batch) == ("sampled", 1):  # dspark draws different noise
            assert actual["drafts"] != expected["drafts"]
        else:
            assert (actual["texts"], actual["drafts"]) == (expected["texts"], expected["drafts"])
    if setting == "sampled":
        assert patched[2]["drafts"] != patched[0]["drafts"]
