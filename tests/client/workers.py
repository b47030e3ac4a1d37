"""What the client's tests share: the server's API, a proxy that misbehaves on demand, and worker processes."""

import json
import socket
import subprocess
import sys
import textwrap
import threading
import time
import urllib.error
import urllib.request
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import urlencode

import pytest
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest

from agents.scripted_model import body_of
from harness import ROOT, SAMPLES, as_operator, environment

CLIENT = Path(sys.executable).with_name("fleetwatch-client")
STAND_IN = Path(__file__).with_name("claude_stand_in.py")
MAX_TURNS = SAMPLES / "claude/stream-max-turns.jsonl"
SUBAGENT = ROOT / "tests/fixtures/claude/subagent"
# A test run in the background, or under `nohup`, inherits these as ignored.
DEFAULT_SIGNALS = (
    sys.executable,
    "-c",
    "import os, sys; from signal import *\n"
    "for number in SIGINT, SIGHUP, SIGPIPE: signal(number, SIG_DFL)\n"
    "os.execv(sys.argv[1], sys.argv[1:])",
)


class Api:
    def __init__(self, url, operator_token=None):
        self.url, self.headers = url, {"Authorization": f"Bearer {operator_token}"} if operator_token else {}

    def get(self, route, **query):
        request = urllib.request.Request(f"{self.url}/api/v1/{route}?{urlencode(query)}", headers=self.headers)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def post(self, route, **body):
        headers = self.headers or as_operator(self.url)
        request = urllib.request.Request(f"{self.url}/api/v1/{route}", json.dumps(body).encode(), headers)
        with urllib.request.urlopen(request, timeout=60) as reply:
            return json.load(reply)

    def expect(self, agent, *wanted):
        """Waits until the agent's runs, oldest first, have these figures and there is no other. Returns them."""
        wanted = [{k: pytest.approx(v, abs=0.000051) if type(v) is float else v for k, v in w.items()} for w in wanted]
        deadline = time.monotonic() + 30
        while True:
            runs = self.get("runs", agent=agent)
            found = [{key: run[key] for key in want} for run, want in zip(runs, wanted, strict=False)]
            found += runs[len(wanted) :]
            if found == wanted:
                return runs
            assert time.monotonic() < deadline, f"\nfound  {found}\nwanted {wanted}"
            time.sleep(0.1)


class Front(ThreadingHTTPServer):
    """Passes requests to the real server and keeps them. `meddle(request)` may return a reply in its place."""

    def __init__(self, behind, *, with_tokens=False):
        super().__init__(("127.0.0.1", 0), _Request)
        self.behind, self.url = behind, f"http://127.0.0.1:{self.server_port}"
        self.passed_headers = ("Content-Type", "Authorization") if with_tokens else ("Content-Type",)
        self.requests, self.meddle = [], lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *raised):
        self.shutdown()
        self.server_close()

    def handle_error(self, request, address):
        if not isinstance(sys.exception(), ConnectionError):  # a worker that a test ends hangs up
            super().handle_error(request, address)

    def records(self):
        """Each log record so far, as its body, its attributes and itself."""
        return [
            (
                json.loads(r.body.string_value),
                {a.key: a.value.string_value or a.value.int_value for a in r.attributes},
                r,
            )
            for request in self.requests
            if request.path == "/v1/logs"
            for resource in ExportLogsServiceRequest.FromString(request.body).resource_logs
            for scope in resource.scope_logs
            for r in scope.log_records
        ]


class _Request(BaseHTTPRequestHandler):
    def do_POST(self):
        self.body = body_of(self)
        self.server.requests.append(self)
        status, body, *headers = self.server.meddle(self) or self.passed_on()
        self.send_response(status)
        for header in (("Content-Length", len(body)), *headers):
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(body)

    do_GET = do_POST

    def passed_on(self):
        headers = {name: self.headers.get(name, "") for name in self.server.passed_headers}
        request = urllib.request.Request(self.server.behind + self.path, self.body or None, headers)
        try:
            reply = urllib.request.urlopen(request, timeout=60)
        except urllib.error.HTTPError as refusal:
            reply = refusal
        with reply:
            return reply.status, reply.read()

    def log_message(self, *args):
        pass


def down(request):
    return 503, b""


def files_in(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def closed_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def nowhere():
    return f"http://127.0.0.1:{closed_port()}"


@contextmanager
def started(*argv, url, cwd=None, **env):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    argv = [*DEFAULT_SIGNALS, *map(str, argv)]
    env = environment(**{"FLEETWATCH_URL": url, **env})
    with subprocess.Popen(argv, env=env, cwd=cwd, start_new_session=True, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def finished(*argv, stdin=b"", **how):
    with started(*argv, **how) as process:
        out, err = process.communicate(stdin, timeout=120)
    return subprocess.CompletedProcess(argv, process.returncode, out, err.decode())


def script(agent, code, **settings):
    """The arguments that run `code` in a process of its own, with a `fleet`."""
    imports = "import asyncio, os, signal, sys, threading, time\nfrom fleetwatch_client import Fleet\n"
    return sys.executable, "-u", "-c", f"{imports}fleet = Fleet(agent={agent!r}, **{settings})\n{textwrap.dedent(code)}"


def stand_in(folder):
    """A program to run in place of `claude`."""
    program = folder / "claude-stand-in"
    program.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{STAND_IN}" "$@"\n')
    program.chmod(0o755)
    return str(program)
