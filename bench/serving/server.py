"""Start a server on loopback, read its log, and stop all of its processes."""

import contextlib
import json
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request
from collections.abc import Callable, Iterator, Mapping, Sequence
from http.client import HTTPException
from pathlib import Path
from typing import NamedTuple

import psutil

HOST = "127.0.0.1"
# For the sockets between an engine's processes. A server on several nodes sets its own values.
LOOPBACK_DEFAULTS = dict(
    VLLM_HOST_IP=HOST, SGLANG_HOST_IP=HOST, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo"
)
POLL_INTERVAL_S, REQUEST_TIMEOUT_S, STOP_TIMEOUT_S = 0.2, 10, 30


class Server(NamedTuple):
    name: str
    url: str
    process: subprocess.Popen[bytes]
    log_path: Path

    def read_log(self) -> str:
        """Return the log so far, without terminal colors."""
        return re.sub(r"\x1b\[[\d;]*m", "", self.log_path.read_text("utf-8", "replace"))

    def make_error(self, cause: str) -> ChildProcessError:
        return ChildProcessError(f"the {self.name} server {cause}; see {self.log_path}")

    def check_running(self) -> None:
        """Raise if the server has exited, with the last error or else the last line of its log."""
        if (exit_status := self.process.poll()) is not None:
            log = self.read_log().strip()
            errors = re.findall(r"\b\w*(?:Error|Exception|error): .*", log)
            # vLLM follows a worker's exception with others that only refer to the root cause.
            causes = [error for error in errors if "root cause" not in error]
            cause = causes[-1] if causes else log.rpartition("\n")[2]
            raise self.make_error(f"exited with status {exit_status} ({cause[:300]})")

    def is_ready(self) -> bool:
        self.check_running()
        try:
            self._fetch("/health")
        except (OSError, HTTPException):
            return False
        return True

    def fetch_model_name(self) -> str:
        return json.loads(self._fetch("/v1/models"))["data"][0]["id"]

    def _fetch(self, path: str) -> bytes:
        with urllib.request.urlopen(self.url + path, timeout=REQUEST_TIMEOUT_S) as response:
            return response.read()


def bypass_proxies() -> None:
    """Exempt `HOST` from proxies, for this process and the servers. Downloads still use them."""
    hosts = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    if hosts != "*":  # the wildcard is valid only alone
        value = f"{hosts},{HOST}" if hosts else HOST
        os.environ.update(no_proxy=value, NO_PROXY=value)


@contextlib.contextmanager
def run_server(
    name: str, command: Sequence[str], variables: Mapping[str, str], log_path: Path, timeout_s: int
) -> Iterator[Server]:
    """Yield a ready server, which has the environment `variables` besides ours."""
    with socket.socket() as reservation, log_path.open("ab") as log:
        # This keeps other programs off the port. The engines can bind it, by `SO_REUSEADDR`.
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind((HOST, 0))
        port = reservation.getsockname()[1]
        process = subprocess.Popen(
            [*command, "--host", HOST, "--port", str(port)],
            env={**LOOPBACK_DEFAULTS, **os.environ, **variables, "PYTHONUNBUFFERED": "1"},
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            server = Server(name, f"http://{HOST}:{port}", process, log_path)
            if not _wait_until(server.is_ready, timeout_s):
                raise server.make_error(f"was not ready within --start-timeout={timeout_s} s")
            yield server
        finally:
            try:
                _signal_session(process.pid, signal.SIGTERM)
            finally:  # also after a second Ctrl-C
                _signal_session(process.pid, signal.SIGKILL)
                process.wait()


def _wait_until(is_done: Callable[[], bool], timeout_s: float) -> bool:
    deadline = time.monotonic() + timeout_s
    while not is_done():
        if time.monotonic() >= deadline:
            return False
        time.sleep(POLL_INTERVAL_S)
    return True


def list_session_processes(session_id: int) -> list[psutil.Process]:
    """Include workers whose parent has died, or that have their own process group."""
    processes = []
    for process in psutil.process_iter():
        with contextlib.suppress(ProcessLookupError, psutil.NoSuchProcess):
            if os.getsid(process.pid) == session_id and process.status() != psutil.STATUS_ZOMBIE:
                processes.append(process)
    return processes


def _signal_session(session_id: int, signal_number: int) -> None:
    """Wait until the processes have exited, since the next server needs their GPU memory."""
    for process in list_session_processes(session_id):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(signal_number)
    _wait_until(lambda: not list_session_processes(session_id), STOP_TIMEOUT_S)
