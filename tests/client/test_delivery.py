"""Outages, refusals and bad messages cost the worker nothing, and the record as little as they must."""

import itertools
import threading
import time

import pytest

from fleetwatch_client import Fleet
from harness import serving
from workers import Api, closed_port, finished, nowhere, script


def for_logs(answer):
    return lambda request: answer(request) if request.path == "/v1/logs" else None


def test_a_restart_loses_nothing(tmp_path):
    port = closed_port()
    client = Fleet(agent="coder", url=f"http://127.0.0.1:{port}", exit_wait_s=0)
    with client.run() as run:
        with serving("serve", "--port", port, cwd=tmp_path) as first:
            run.model_call("m", cost_usd=1)
            assert client.flush(30)
            first.kill()
            first.wait()
        run.model_call("m", cost_usd=2)
    assert not client.flush(0.5)
    with serving("serve", "--port", port, cwd=tmp_path) as second:
        Api(second.url).expect("coder", {"stop_reason": "completed", "turns": 2, "cost_usd": 3})
        assert client.flush(30)
    assert client.dropped == 0


@pytest.mark.parametrize("status", [429, 500, 502, 503])
def test_a_resend_counts_once(server, front, agent, status):
    tries = itertools.count()
    front.meddle = for_logs(lambda request: request.passed_on() and (status, b"") if next(tries) < 2 else None)
    client = Fleet(agent=agent, url=front.url)
    with client.run() as run:
        run.model_call("m", cost_usd=1)
    assert client.flush(30)
    assert len(front.records()) > 3
    server.expect(agent, {"stop_reason": "completed", "turns": 1, "cost_usd": 1})


@pytest.mark.parametrize("status", [404, 500])
def test_a_proxys_error_page_is_an_outage(server, front, agent, status, monkeypatch):
    monkeypatch.setattr("fleetwatch_client._delivery._LONGEST_PAUSE_S", 0.01)
    tries = itertools.count()
    front.meddle = for_logs(lambda request: (status, b"<h1>No backend</h1>") if next(tries) < 20 else None)
    client = Fleet(agent=agent, url=front.url)
    with client.run() as run:
        run.stop("max_turns")
    assert (client.flush(30), client.dropped) == (True, 0)
    server.expect(agent, {"stop_reason": "max_turns"})


def test_retry_after_is_obeyed(front):
    times = []

    def busy_once(request):
        times.append(time.monotonic())
        return (503, b"", ("Retry-After", "1")) if len(times) == 1 else None

    front.meddle = busy_once
    client = Fleet(url=front.url)
    client.outcome("T-0", "open")
    assert client.flush(30)
    assert times[1] - times[0] >= 1


def test_a_bad_or_huge_message_costs_no_other(server, front, agent, caplog):
    client, circle = Fleet(agent=agent, url=front.url, token=agent), []
    circle.append(circle)
    with client.run() as run:
        run.observe(circle)
        run.observe("x" * 5_000_000)
        run.model_call("m", input_tokens="many")  # only the server can tell
        run.model_call("m", cost_usd=1, output="x" * 70_000_000)
        run.model_call(
            "m", cost_usd=2, output={"a": float("nan"), "b": {1}, "c": object(), "d": "\ud800", (1,): b"\xff"}
        )
    assert client.flush(30)
    server.expect(agent, {"stop_reason": "completed", "turns": 2, "cost_usd": 3, "labels": {"dropped_records": "2"}})
    assert client.dropped == 3
    assert caplog.text.count("dropped so far") == 1
    assert max(len(request.body) for request in front.requests) < 2**20


def test_a_proxy_with_a_small_limit_gets_smaller_requests(server, front, agent):
    front.meddle = lambda request: (413, b"") if len(request.body) > 20_000 else None
    client = Fleet(agent=agent, url=front.url, token=agent)
    with client.run() as run:
        for size in (*[5000] * 10, 30_000, *[5000] * 10):
            run.tool_call("Read", output="x" * size)
    server.expect(agent, {"stop_reason": "completed", "tool_calls": 20})
    assert client.dropped == 1


@pytest.mark.parametrize("reply", [(401, b""), (200, b"<html>Sign in</html>"), (302, b"", ("Location", "/healthz"))])
def test_what_was_not_stored_is_counted(front, agent, reply):
    front.meddle = lambda request: reply
    client = Fleet(url=front.url, token=agent)
    client.outcome("T-0", "open")
    assert client.flush(30)
    assert (client.dropped, len(front.requests)) == (1, 1)


def test_a_hung_server_blocks_nothing_and_a_full_queue_keeps_the_end(server, front, agent, monkeypatch):
    monkeypatch.setattr("fleetwatch_client._outbox.QUEUE_BYTES", 100_000)
    answering = threading.Event()
    front.meddle = lambda request: answering.wait(120) and None
    client, began = Fleet(agent=agent, url=front.url, token=agent), time.monotonic()
    try:
        with client.run() as run:
            for size in (*[2000] * 100, *[1] * 100):
                run.tool_call("Read", output="x" * size)
            assert not run.should_stop
        assert time.monotonic() - began < 20  # a request is given 30
    finally:
        answering.set()
    assert 150 < client.dropped < 180
    kept = {"tool_calls": 200 - client.dropped, "labels": {"dropped_records": str(client.dropped)}}
    server.expect(agent, {"stop_reason": "completed", **kept})


def test_with_no_server_and_no_state_folder_the_worker_ends_as_it_would_and_says_what_is_lost():
    code = """
        with fleet.run() as run:
            run.tool_call("Read")
        sys.exit(7)
    """
    done = finished(*script("coder", code, exit_wait_s=0.5, state_dir="off"), url=nowhere())
    assert done.returncode == 7
    assert "records dropped so far: 3 (unsent at exit" in done.stderr
    assert "Traceback" not in done.stderr
