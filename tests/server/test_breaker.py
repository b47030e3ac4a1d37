"""The circuit breaker from end to end, with no browser open."""

from datetime import UTC, datetime

import httpx

from harness import command, eventually, jsonl, serving

RULES = """
[[rules]]
name = "turn-limit"
metric = "max_turns_share"
above = 0.5
min_runs = 2
action = "pause"

[[rules]]
name = "witness"
metric = "error_rate"
above = 0
"""


def ask(server, path, content=None):
    method = "GET" if content is None else "POST"
    return httpx.request(method, server.url + path, content=content, timeout=60, trust_env=False).json()


def send(server, agent, stop, *run_ids):
    now = datetime.now(UTC).isoformat()
    run = {"agent": agent, "stop_reason": stop, "started_at": now, "ended_at": now}
    ask(server, "/api/v1/ingest", jsonl(run | {"run_id": run_id} for run_id in run_ids))


def holds_after_a_pass(server, name):
    """A second rule's alert shows that the rules have seen all that was sent before."""
    send(server, name, "error", name)
    eventually(lambda: f"witness fires for agent={name}" in server.log.read_text())
    return ask(server, "/api/v1/gate")["holds"]


def test_a_rule_pauses_intake_until_someone_resumes_whatever_befalls_the_server(tmp_path):
    settings = tmp_path / "fleetwatch.toml"
    settings.write_text(RULES)
    with serving("serve", cwd=tmp_path) as server:
        send(server, "coder", "max_turns", "a", "b")
        [hold] = holds_after_a_pass(server, "first")
        assert (hold["by"], hold["scope"]) == ("rule turn-limit", {"agent": "coder"})
        assert [run["run_id"] for run in ask(server, f"/api/v1/runs?alert={hold['alert_id']}")] == ["a", "b"]
        server.kill()
        server.wait()
    assert command("gate", cwd=tmp_path).returncode == 75

    with serving("serve", cwd=tmp_path) as server:
        assert holds_after_a_pass(server, "second") == [hold]
        assert command("resume", "--reason", "rolled back", cwd=tmp_path).stdout == "OPEN\n"
        assert holds_after_a_pass(server, "third") == []

        settings.write_text("rules = [")  # the last good rules stay in force
        assert "fleetwatch.toml" in eventually(lambda: ask(server, "/healthz")["problems"])[0]
        send(server, "coder", "max_turns", "c", "d")
        assert len(holds_after_a_pass(server, "fourth")) == 1
        settings.write_text(RULES)
        eventually(lambda: ask(server, "/healthz")["ok"])
    assert command("gate", cwd=tmp_path).returncode == 75
