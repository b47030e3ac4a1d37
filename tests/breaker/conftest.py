"""A live server with a webhook, and what workers and on-call do to it. Each test has an agent of its own."""

import json
import threading
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count

import httpx
import pytest

from harness import as_operator, command, eventually, jsonl, serving
from spans import START, agent, chat, request

ids = count()
# The witness fires on any run of its own, which shows that the rules have seen all that was sent before.
SETTINGS = """
[notifiers.hook]
webhook = "http://127.0.0.1:{port}/"
secret = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw"

[[rules]]
name = "witness"
metric = "score.witness"
above = 0
"""
SHARED_SETTINGS = """
[limits.strict]
max_attempts = 2
"""


class Hook(BaseHTTPRequestHandler):
    def do_POST(self):
        self.server.messages.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()

    def log_message(self, *args):
        pass


class Live:
    def __init__(self, server, folder, messages, name="coder"):
        self.server, self.folder, self._messages, self.agent = server, folder, messages, name
        self.http = httpx.Client(base_url=server.url, trust_env=False, timeout=60)

    def fleetwatch(self, *args):
        return command(*args, "--url", self.server.url, cwd=self.folder, HOME=str(self.folder))

    def operation(self, name, **request):
        return self.http.post(f"/api/v1/operations/{name}", json=request).raise_for_status().json()

    def records(self, stops, ago=timedelta(), gap=0, took=0, **fields):
        """Runs of their own tickets, `gap` seconds apart, the last of which ended `ago`."""
        found, now = [], datetime.now(UTC) - ago
        for before, stop in enumerate(reversed(stops)):
            name, ended = f"{self.agent}-{next(ids)}", now - timedelta(seconds=before * gap)
            run = {"run_id": name, "ticket_id": name, "agent": self.agent, "stop_reason": stop, "turns": 3}
            times = {"started_at": (ended - timedelta(seconds=took)).isoformat(), "ended_at": ended.isoformat()}
            found.append(run | times | fields)
        return found[::-1]

    def upload(self, records, token=None):
        reply = self.http.post("/api/v1/ingest", content=jsonl(records), headers=bearer(token))
        assert reply.raise_for_status().json()["rejected"] == 0

    def send(self, stops, **fields):
        self.upload(self.records(stops, **fields))

    def baseline(self, runs=300, **fields):
        self.send(["completed"] * runs, ago=timedelta(minutes=10), gap=5, **fields)

    def trace(self, *, failed=False, skew=timedelta(), **attributes):
        """One run over OTLP, from a worker whose clock is `skew` ahead."""
        name, end = f"trace{next(ids)}", (datetime.now(UTC) + skew - START).total_seconds()
        root = agent(name, "", end - 1, end, trace=name, error="KeyError: 'branch'" if failed else None)
        spans = request(root, chat("call", name, end - 1, trace=name, id=name), resource=self._names(attributes))
        return self.http.post("/v1/traces", content=spans, headers={"Content-Type": "application/x-protobuf"})

    def _names(self, attributes):
        return {"fleetwatch.agent": self.agent} | {key.replace("_", "."): value for key, value in attributes.items()}

    def gate(self, **scope):
        return self.http.get("/api/v1/gate", params={"agent": self.agent, "peek": True} | scope).json()

    def claim(self, ticket=None, token=None, **scope):
        body = {"agent": self.agent, "ticket": ticket} | scope
        return self.http.post("/api/v1/gate/claim", json=body, headers=bearer(token)).raise_for_status().json()

    def as_operator(self, path, **body):
        return self.http.post(f"/api/v1/{path}", json=body, headers=as_operator(self.server.url))

    def pause(self, **fields):
        return self.as_operator("pause", **{"agent": self.agent, "reason": "a drill"} | fields).json()

    def resume(self, **fields):
        return self.as_operator("resume", **{"agent": self.agent, "reason": "it is over"} | fields).json()

    def judged(self):
        name = f"witness{next(ids)}"
        marker = {"type": "marker", "kind": "score", "name": "witness", "value": 1}
        [run] = self.records(["completed"], agent=name)
        self.upload([run, marker | {"run_id": run["run_id"], "at": run["ended_at"]}])
        eventually(lambda: any(m["data"]["alert"]["group"] == {"agent": name} for m in self._messages))

    def holds(self, **scope):
        self.judged()
        return self.gate(**scope)["holds"]

    def alerts(self):
        self.judged()
        return self.operation("list_alerts", filters={"agent": self.agent})

    def messages(self, rule):
        alerts = ((message, message["data"]["alert"]) for message in self._messages)
        return [m for m, alert in alerts if alert["rule"] == rule and alert["group"].get("agent") in (self.agent, None)]

    def configure(self, text):
        path = self.folder / "fleetwatch.toml"
        path.write_text(text(path.read_text()))


def bearer(token):
    return {"Authorization": f"Bearer {token}"} if token else {}


@contextmanager
def live_server(folder, top="", tables=""):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hook) as hook:
        hook.messages = []
        threading.Thread(target=hook.serve_forever, args=[0.05]).start()
        (folder / "fleetwatch.toml").write_text(top + SETTINGS.format(port=hook.server_port) + tables)
        try:
            with serving("serve", cwd=folder) as server:
                yield server, folder, hook.messages
        finally:
            hook.shutdown()


@pytest.fixture(scope="package")
def shared(tmp_path_factory):
    with live_server(tmp_path_factory.mktemp("breaker"), tables=SHARED_SETTINGS) as parts:
        yield parts


@pytest.fixture
def live(shared):
    live = Live(*shared, name=f"agent{next(ids)}")
    with live.http:
        yield live
