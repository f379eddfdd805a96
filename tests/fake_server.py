"""A server without a model, with the endpoints of vLLM and SGLang that the suite `serving` uses.

It appends its start and each POST to the file `--journal`. The acceptance length is 2 under
`DSPARK_DISABLE=all`, and otherwise 4.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

FAULTS = "exit", "hang", "unpatched", "always-patched", "reject", "die-in-round-2"
IS_STOCK = os.environ.get("DSPARK_DISABLE") == "all"
ACCEPTANCE_LENGTH = 2 if IS_STOCK else 4


def get_command(journal, *arguments):
    return [sys.executable, "-S", __file__, "--journal", str(journal), *map(str, arguments)]


def read_journal(journal):
    return [json.loads(line) for line in journal.read_text().splitlines()]


def append_to_journal(**fields):
    entry = dict(arm="stock" if IS_STOCK else "plugged", pid=os.getpid(), **fields)
    with lock, options.journal.open("a") as file:
        print(json.dumps(entry), file=file)


class Handler(BaseHTTPRequestHandler):
    num_drafts = 0

    def send_body(self, body, status=200):
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write((body if isinstance(body, str) else json.dumps(body)).encode())

    def send_events(self, *events):
        payloads = [*map(json.dumps, events), "[DONE]"]
        self.send_body("".join(f"data: {payload}\n\n" for payload in payloads))

    def do_GET(self):
        counters = dict(drafts=1, draft_tokens=5, accepted_tokens=ACCEPTANCE_LENGTH - 1)
        bodies = {
            "/health": "",
            "/v1/models": dict(data=[dict(id="org/fake", root=options.model)]),
            "/model_info": dict(tokenizer_path=options.model),
            "/server_info": dict(internal_states=[dict(avg_spec_accept_length=99)]),
            "/metrics": "".join(
                f'vllm:spec_decode_num_{name}_total{{engine="0"}} {factor * self.num_drafts}\n'
                for name, factor in counters.items()
            ),
        }
        self.send_body(bodies[self.path], 503 if options.fault == "hang" else 200)

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])) or "{}")
        path = self.path.partition("?")[0]
        append_to_journal(path=path, body=body)
        if path == "/flush_cache":
            return self.send_body("")
        if options.fault == "reject":
            return self.send_body("", 400)
        if options.fault == "die-in-round-2" and options.seed == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        prompt = body.get("prompt") or body["text"]
        num_tokens = body.get("max_tokens") or body["sampling_params"]["max_new_tokens"]
        with lock:
            Handler.num_drafts += num_tokens // ACCEPTANCE_LENGTH
        text, usage = f"answer to {prompt}", dict(completion_tokens=num_tokens)
        if path == "/generate":
            meta_info = usage | dict(spec_accept_length=ACCEPTANCE_LENGTH)
            first = dict(text=text[0], meta_info=dict(completion_tokens=1))
            return self.send_events(first, dict(text=text, meta_info=meta_info))
        chunks = (dict(choices=[dict(text=part)]) for part in (text[0], text[1:]))
        return self.send_events(*chunks, dict(choices=[], usage=usage))


def serve():
    # Like an engine's worker, this process outlives a parent that is killed.
    worker = subprocess.Popen(["sleep", "600"], preexec_fn=os.setpgrp)
    append_to_journal(
        path="start",
        worker_pid=worker.pid,
        argv=sys.argv[1:],
        require=os.environ.get("DSPARK_REQUIRE"),
    )
    print("WARNING: an optional import failed with ImportError: no module")
    if options.fault == "exit":
        try:
            raise MemoryError("the weights do not fit")
        except MemoryError as error:
            raise RuntimeError("The engine failed to start. See root cause above.") from error
    if options.fault != "unpatched":
        is_stock = IS_STOCK and options.fault != "always-patched"
        status = "stock (switched off by DSPARK_DISABLE)" if is_stock else "ours"
        print(f"\x1b[0;36m(Worker)\x1b[0m dspark in vLLM [pid 1] head: {status}")
    ThreadingHTTPServer.request_queue_size = 128
    ThreadingHTTPServer((options.host, options.port), Handler).serve_forever()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--journal", type=Path)
    parser.add_argument("--model", help="a tokenizer's directory")
    parser.add_argument("--fault", choices=FAULTS)
    parser.add_argument("--host")
    parser.add_argument("--port", type=int)
    parser.add_argument("--seed", "--random-seed", type=int)
    options, lock = parser.parse_args(), threading.Lock()
    serve()
