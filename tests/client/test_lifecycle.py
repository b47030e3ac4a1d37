"""Signals, exits, threads and forks, each in a real process."""

import signal

import pytest

from workers import finished, script, started

WORK = """
def work(until=lambda: False):
    with fleet.run() as run:
        run.model_call("m", cost_usd=1)
        print("working")
        while not until():
            time.sleep(0.01)
"""
IN_A_LOOP = """
async def main():
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, asyncio.current_task().cancel)
    with fleet.run() as run:
        run.model_call("m", cost_usd=1)
        print("working")
        await asyncio.sleep(100)
try:
    asyncio.run(main())
except asyncio.CancelledError:
    sys.exit(6)
"""
CHAINING = """
asked, before = [], signal.getsignal(signal.SIGTERM)
signal.signal(signal.SIGTERM, lambda *args: (before(*args), asked.append(1)))
work(lambda: asked)
"""


@pytest.mark.parametrize(
    ("code", "status"),
    [
        pytest.param("work()", -signal.SIGTERM, id="no handler"),
        pytest.param("threading.Thread(target=work).start(); time.sleep(100)", -signal.SIGTERM, id="in a thread"),
        pytest.param("signal.signal(signal.SIGTERM, lambda *_: sys.exit(4)); work()", 4, id="sys.exit"),
        pytest.param("signal.signal(signal.SIGTERM, lambda *_: os._exit(5)); work()", 5, id="os._exit"),
        pytest.param(IN_A_LOOP, 6, id="asyncio"),
        pytest.param(CHAINING, 0, id="a handler that calls ours"),
    ],
)
def test_sigterm_interrupts_the_run_and_keeps_the_exit_status(server, agent, code, status):
    with started(*script(agent, WORK + code), url=server.url) as worker:
        assert worker.stdout.readline() == b"working\n"
        worker.terminate()
        assert worker.wait(60) == status
        assert b"Traceback" not in worker.stderr.read()
    server.expect(agent, {"stop_reason": "interrupted", "stop_detail": "SIGTERM", "cost_usd": 1})


def test_sigterm_while_the_queue_is_locked_still_flushes(server, agent):
    code = """
        with fleet.run(), fleet._outbox._lock:
            signal.raise_signal(signal.SIGTERM)
    """
    assert finished(*script(agent, code), url=server.url).returncode == -signal.SIGTERM
    server.expect(agent, {"stop_reason": "interrupted"})


def test_an_ignored_sigterm_stays_ignored(server, agent):
    code = """
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        with fleet.run():
            signal.raise_signal(signal.SIGTERM)
    """
    assert finished(*script(agent, code), url=server.url).returncode == 0
    server.expect(agent, {"stop_reason": "completed"})


def test_exit_ends_a_daemon_threads_run_and_sends_what_is_queued(server, agent):
    code = f"""
        def work():
            with Fleet(agent={agent!r}).run(ticket={agent!r}):
                inside.set()
                time.sleep(100)

        inside = threading.Event()
        threading.Thread(target=work, daemon=True).start()
        inside.wait()
        fleet.outcome({agent!r}, "rejected")
    """
    done = finished(*script(agent, code), url=server.url)
    assert (done.returncode, done.stderr) == (0, "")
    server.expect(agent, {"stop_reason": "interrupted", "ticket_status": "rejected"})


def test_a_forked_child_adds_to_the_run_and_does_not_end_it(server, front, agent):
    code = """
        with fleet.run() as run:
            run.observe(call := {"type": "model_call", "run_id": run.id, "cost_usd": 1})
            child = os.fork()
            run.observe(call)
            if not child:
                sys.exit(1)
            os.waitpid(child, 0)
    """
    assert finished(*script(agent, code), url=front.url).returncode == 0
    server.expect(agent, {"stop_reason": "completed", "turns": 3, "cost_usd": 3})
    assert [body["harness_exit"] for body, *_ in front.records() if "ended_at" in body] == ["completed"]


def test_children_of_multiprocessing_flush(server, agent):
    code = f"""
        import multiprocessing

        with fleet.run(ticket={agent!r}):
            pass
        child = multiprocessing.get_context("fork").Process(target=fleet.outcome, args=({agent!r}, "shipped"))
        child.start()
        child.join()
    """
    assert finished(*script(agent, code), url=server.url).returncode == 0
    server.expect(agent, {"ticket_status": "shipped"})
