"""The suite `serving` with the engine's real load generator and parsers, on a fake server."""

import argparse
import gc
import importlib
import json
import os
import socket
import sys
from unittest import mock

import fake_server
import pytest

from bench.__main__ import main
from bench.results import read_results
from bench.serving.load import write_json_lines

PROMPTS = ["007 8", "a b", "Größe c", "d\ne"]


@pytest.fixture
def engine_name(engine, pytestconfig):
    """Import the engine without a GPU, and without packages that these tests never call."""
    name = pytestconfig.getoption("--engine")
    if name == "sglang":
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(sys.modules, "datasets", mock.Mock(__spec__=os.__spec__))
            importlib.import_module("bench.serving.sglang")
    yield name
    gc.unfreeze()  # vLLM's load generator freezes the heap


def save_tokenizer(directory):
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    tokenizer = Tokenizer(models.WordLevel({"unknown": 0}, "unknown"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    template = "user: {{ messages[0].content }}"
    wrapper = PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
    wrapper.save_pretrained(directory)
    (directory / "config.json").write_text(json.dumps(dict(model_type="qwen3")))
    return directory


@pytest.fixture
def refusing_proxy():
    """Name a port that is bound but does not listen, so that a proxied request fails."""
    with socket.socket() as reservation:
        reservation.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reservation.getsockname()[1]}"
        with mock.patch.dict(os.environ, http_proxy=url, no_proxy="", NO_PROXY=""):
            yield


@pytest.mark.parametrize(
    ("options", "prefix", "temperature"),
    [("--op serve_greedy --no-chat-template", "", 0), ("--op serve_sampled", "user: ", 1)],
)
def test_serving_runs_load_generator(
    engine_name, tmp_path, refusing_proxy, options, prefix, temperature
):
    journal, out, prompts = (tmp_path / name for name in ("journal", "out.csv", "prompts"))
    write_json_lines(prompts, [dict(prompt=prompt) for prompt in PROMPTS])
    arguments = f"--suite serving --server {engine_name} --batch 2 --rounds 1 --output-tokens 8"
    arguments = [*f"{arguments} {options}".split(), "--client-args=--top-p 0.5"]
    command = fake_server.get_command(journal, "--model", save_tokenizer(tmp_path / "model"))
    assert main([*arguments, "--prompts", str(prompts), "--out", str(out), "--", *command]) == 0

    stock, plugged = read_results([out])
    assert (stock.metrics["acceptance_length"], plugged.metrics["acceptance_length"]) == (2, 4)
    assert plugged.metrics["requests"] == 4
    if not temperature:
        assert (plugged.metrics["texts"], plugged.metrics["different_texts"]) == (4, 0)

    cached = set()  # what a prefix cache would hold
    for entry in fake_server.read_journal(journal):
        if entry["path"] in ("start", "/flush_cache"):
            cached.clear()
            continue
        body = entry["body"] | entry["body"].get("sampling_params", {})
        prompt = body.get("prompt") or body["text"]
        assert prompt in [prefix + expected for expected in PROMPTS]
        assert (body["temperature"], body["top_p"], body["ignore_eos"]) == (temperature, 0.5, True)
        assert (body.get("max_tokens") or body["max_new_tokens"]) == 8
        assert (prompt, body.get("cache_salt")) not in cached
        cached.add((prompt, body.get("cache_salt")))


def parse_server_arguments(engine_name, arguments):
    if engine_name == "vllm":
        from vllm.entrypoints.common.cli_args import make_arg_parser
        from vllm.utils.argparse_utils import FlexibleArgumentParser

        return make_arg_parser(FlexibleArgumentParser()).parse_args(["model", *arguments])
    from sglang.srt.server_args import ServerArgs

    ServerArgs.add_cli_args(parser := argparse.ArgumentParser())
    return parser.parse_args(["--model-path", "model", *arguments])


def test_server_parser_prefers_appended_arguments(engine_name):
    adapter = importlib.import_module(f"bench.serving.{engine_name}")
    arguments = ["--host", "0.0.0.0", "--port", "8000", *adapter.get_server_arguments(7)]
    options = parse_server_arguments(
        engine_name, [*arguments, "--host", "127.0.0.1", "--port", "40000"]
    )
    seed = options.seed if engine_name == "vllm" else options.random_seed
    assert (options.host, options.port, seed) == ("127.0.0.1", 40000, 7)


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ('--speculative-config={"method": "dspark"}', "greedy"),
        ("--speculative-config.draft_sample_method=probabilistic", "probabilistic"),
    ],
)
def test_read_server_settings_parses_line_that_vllm_logs(engine_name, argument, expected):
    if engine_name != "vllm":
        pytest.skip("only vLLM has the setting")
    from vllm.entrypoints.common import startup

    from bench.serving.vllm import read_server_settings

    with mock.patch.object(startup, "logger") as logger:
        startup.log_non_default_args(parse_server_arguments(engine_name, [argument]))
    template, values = logger.info.call_args.args
    assert read_server_settings(template % (values,)) == dict(draft_sample_method=expected)
