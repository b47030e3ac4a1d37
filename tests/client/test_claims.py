"""The gate, and what stands in for it in an outage."""

import time
from types import SimpleNamespace

import pytest

from fleetwatch_client import Fleet
from harness import eventually
from workers import nowhere


def down(request):
    return 503, b""


def test_claims_follow_the_holds(server, agent):
    client = Fleet(agent=agent, deploy="v2", labels={"repo": "api & web"}, url=server.url, when_unreachable="open")
    assert client.claim("T-1")
    server.post("pause", agent=agent, deploy="v1", reason="the old deploy")
    server.post("pause", labels={"repo": "payments"}, reason="a freeze")
    server.post("pause", labels={"ticket": "T-2"}, reason="it loops")
    assert client.claim("T-1")
    assert client.claim("T-1", labels={"agent": "a label", "ticket": "a label", "empty": ""})
    assert not client.claim("T-2")
    assert not client.claim("T-1", labels={"repo": "payments"})
    server.post("resume", reason="over")
    assert client.claim("T-2")
    assert client.claim()


@pytest.mark.parametrize(("choice", "answer"), [("open", True), ("closed", False), ("last", False)])
def test_a_cold_start_in_an_outage(choice, answer, caplog):
    assert Fleet(url=nowhere(), when_unreachable=choice).claim("T-1") is answer
    assert "cannot reach" in caplog.text


def test_the_last_answer_stands_for_its_scope_and_its_time(server, front, agent):
    patient, hasty = (Fleet(agent=agent, url=front.url, last_answer_s=seconds) for seconds in (300, 0.01))
    strict = Fleet(agent=agent, url=front.url, when_unreachable="closed")
    assert all(client.claim("T-1") for client in (patient, hasty, strict))
    front.meddle = down
    time.sleep(0.02)
    assert [client.claim("T-2") for client in (patient, hasty, strict)] == [True, False, False]
    assert not patient.claim("T-2", tenant="never asked about")

    front.meddle = lambda request: None
    server.post("pause", agent=agent, reason="bad deploy")
    assert not patient.claim("T-3")
    front.meddle = down
    assert not patient.claim("T-4")


def test_a_pause_seen_during_a_run_becomes_the_last_answer(server, front, agent):
    client = Fleet(agent=agent, url=front.url)
    assert client.claim("T-1")
    server.post("pause", agent=agent, reason="bad deploy")
    with client.run(ticket="T-1", labels={"repo": "api"}):
        eventually(lambda: sum(request.command == "GET" for request in front.requests) > 2)
    assert client.flush(30)
    front.meddle = down
    assert not client.claim("T-2")


def test_a_long_run_keeps_the_last_answer_fresh(front, agent, monkeypatch):
    monkeypatch.setattr("fleetwatch_client._abort._POLL_S", 0.01)
    client = Fleet(agent=agent, url=front.url)
    assert client.claim("T-1")
    monkeypatch.setattr("fleetwatch_client._gate.time", SimpleNamespace(monotonic=lambda: time.monotonic() + 3600))
    with client.run(ticket="T-1", labels={"repo": "api"}):
        eventually(lambda: sum(request.command == "GET" for request in front.requests) > 4)
    assert client.flush(30)
    front.meddle = down
    assert client.claim("T-2")


@pytest.mark.parametrize("status", [400, 401, 403])
def test_a_refusal_is_no_outage(front, status, caplog):
    front.meddle = lambda request: (status, b'{"error": "not this token"}')
    assert not Fleet(url=front.url, when_unreachable="open").claim("T-1")
    assert "not this token" in caplog.text


@pytest.mark.parametrize(
    "reply", [(200, b"<html>Sign in</html>"), (200, b"[]"), (302, b"", ("Location", "/api/v1/gate"))]
)
def test_only_the_gate_can_say_open(front, reply):
    front.meddle = lambda request: reply if request.command == "POST" else None
    assert not Fleet(url=front.url).claim("T-1")
    assert len(front.requests) == 1


@pytest.mark.parametrize(
    "wrong", [{"url": "127.0.0.1:1"}, {"url": "http://127.0.0.1:x"}, {"token": "a\nb"}, {"when_unreachable": "ajar"}]
)
def test_wrong_settings_fail_at_start_up(wrong):
    with pytest.raises(ValueError, match=r"URL|Port|token|when_unreachable"):
        Fleet(**{"url": nowhere(), **wrong})


def test_a_probe_lets_its_few_through_and_an_outage_no_more(server, front, agent):
    server.post("pause", agent=agent, reason="bad deploy")
    server.post("resume", agent=agent, reason="mended", probe=2)
    client = Fleet(agent=agent, url=front.url)
    assert [client.claim("T-1"), client.claim()] == [True, True]
    front.meddle = down
    assert not client.claim("T-2")
    front.meddle = lambda request: None
    assert [client.claim("T-2"), client.claim()] == [False, False]
    for ticket in ("T-1", None):
        with client.run(ticket=ticket):
            pass
    eventually(lambda: not server.get("gate", agent=agent)["holds"])
