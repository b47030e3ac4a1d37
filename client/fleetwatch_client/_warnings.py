"""The client's log, at a limited rate, and the guard that keeps its failures out of the worker."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("fleetwatch_client")

_EVERY_S = 30
_last: dict[str, float] = {}


def warn(topic: str, message: str, *, now: bool = False) -> bool:
    """Whether it was logged: each topic is, at most once in 30 seconds."""
    if not now and topic in _last and time.monotonic() - _last[topic] < _EVERY_S:
        return False
    _last[topic] = time.monotonic()
    log.warning("fleetwatch: %s", message)
    return True


def warn_once(topic: str, message: str) -> None:
    if topic not in _last:
        warn(topic, message)


@contextmanager
def contained(doing: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        warn(doing, f"{doing} failed: {described(error)}")


def described(error: BaseException) -> str:
    try:
        message = str(error)[:1000]
    except Exception:
        message = ""
    return type(error).__name__ + (message and f": {message}")
