"""`dspark check` predicts the status that the plug-in logs for the engine's own drafter."""

import json
import re

import torch
from safetensors.torch import save_file
from small_drafter import SMALL

from dspark.__main__ import main


def test_check_predicts_logged_status(engine, log_lines, tmp_path, capsys, monkeypatch):
    """One component stays stock: vLLM's block is causal, and SGLang's head has the int8 walk."""
    fields, is_vllm = dict(model_type="deepseek_v4", compress_ratios=[0] * 3), engine.NAME == "vLLM"
    monkeypatch.setenv("SGLANG_DSPARK_OPT_INT8_MARKOV_WALK", "1")
    drafter = engine.load_drafter(SMALL, False, **(dict(checkpoint=fields) if is_vllm else {}))
    (tmp_path / "config.json").write_text(json.dumps(SMALL.make_hf_config() | fields))
    weights = {f"mtp.2.markov_head.markov_{w}.weight": getattr(drafter, w) for w in ("w1", "w2")}
    save_file(weights, tmp_path / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)  # so that no kernel is timed
    assert main(["check", str(tmp_path), "--engine", engine.NAME.lower()]) == 0
    statuses = re.findall(r"(?:attention|head): (?:ours|stock .*)", capsys.readouterr().out)
    assert len(statuses) == 2 and all(status in log_lines[0] for status in statuses)
    assert sum("stock" in status for status in statuses) == 1
