"""Waits on the event loop for a commit that another thread makes."""

import asyncio
from concurrent.futures import Future
from functools import lru_cache


@lru_cache(maxsize=4)  # the requests that share a commit share its waiter and its timer
def _waiter(commit: Future[None], timeout_s: float) -> asyncio.Event:
    loop, done = asyncio.get_running_loop(), asyncio.Event()
    timer = loop.call_later(timeout_s, done.set)

    def finish() -> None:
        timer.cancel()
        done.set()

    commit.add_done_callback(lambda _: loop.call_soon_threadsafe(finish))
    return done


async def committed(commit: Future[None], timeout_s: float) -> None:
    """Returns when it is over, or when the first request has waited this long for it."""
    await _waiter(commit, timeout_s).wait()
