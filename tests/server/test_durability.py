"""Acknowledged means stored."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import count

import httpx
import pytest

from fleetwatch.ingest.otlp.parser import Export
from fleetwatch.operations import pages
from fleetwatch.operations.receiving import Overloaded, Receiver
from harness import Fleet, command, serving
from spans import agent, chat, request


def turns_of(number):
    return 210 if number % 4 == 0 else 5  # a large request is spooled, and a small one may be read at once


def one_run(number):
    name = f"run{number}"
    calls = (chat(f"c{n}", name, n, trace=name) for n in range(turns_of(number)))
    return request(agent(name, "", 0, 300, trace=name), *calls)


def test_twenty_kills_under_load_lose_and_double_nothing(tmp_path):
    rng, numbers, acknowledged, unanswered = random.Random(1), count(), set(), []

    def send(url, first_reply):
        with httpx.Client(trust_env=False, timeout=60, headers={"Content-Type": "application/x-protobuf"}) as http:
            while True:
                try:
                    number = unanswered.pop()  # as an exporter does, so some are stored twice
                except IndexError:
                    number = next(numbers)
                try:
                    http.post(f"{url}/v1/traces", content=one_run(number)).raise_for_status()
                except httpx.HTTPError:
                    return unanswered.append(number)
                acknowledged.add(number)
                first_reply.set()

    for _ in range(20):
        with serving("serve", cwd=tmp_path) as server, ThreadPoolExecutor(3) as pool:
            first_reply = threading.Event()
            senders = [pool.submit(send, server.url, first_reply) for _ in range(3)]
            was_answered = first_reply.wait(60)
            time.sleep(rng.uniform(0, 0.6))
            server.kill()
            assert was_answered, server.log.read_text()
            assert [sender.result() for sender in senders] == [None] * 3

    runs = json.loads(command("runs", "--json", cwd=tmp_path).stdout)
    stored = {int(run["agent"].removeprefix("run")): run["turns"] for run in runs}
    assert len(runs) == len(stored) >= len(acknowledged) >= 20
    assert acknowledged <= stored.keys()
    assert stored == {number: turns_of(number) for number in stored}
    with closing(Fleet(tmp_path / "fleetwatch.duckdb")) as fleet:
        assert fleet.service.store.db.value("select count(*) from events") == sum(stored.values()) + len(stored)
    assert not (tmp_path / "fleetwatch.duckdb.spool").exists()


@pytest.fixture
def stored(tmp_path):
    with closing(Fleet(tmp_path / "fleet.duckdb")) as fleet, closing(Receiver(fleet.service)) as receiver:
        fleet.post = lambda number: receiver.submit(Export("traces", one_run(number))).result()
        yield fleet


def test_the_page_says_how_far_the_figures_lag(stored, monkeypatch):
    stored.post(0)
    stored.post(1)
    later = time.time() + 90
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: later)
        [problem] = pages.health(stored.service).problems
        assert problem.endswith("behind: 217 records stored and not yet counted.")
        assert " 90 s " in problem
        stored.service.catch_up()
        assert (pages.health(stored.service).problems, len(stored.runs())) == ([], 2)


def test_what_cannot_be_stored_is_not_acknowledged(stored, tmp_path):
    (in_the_way := tmp_path / "fleet.duckdb.spool").touch()
    with pytest.raises(Overloaded, match="cannot store"):
        stored.post(0)
    assert "cannot store" in pages.health(stored.service).problems[0]
    in_the_way.unlink()
    stored.post(0)
    stored.service.catch_up()
    assert (stored.run().turns, pages.health(stored.service).problems) == (210, [])
