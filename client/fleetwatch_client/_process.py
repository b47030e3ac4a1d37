"""What belongs to the whole process: an outbox for each server, the runs in flight, and its exit, SIGTERM and fork."""

import atexit
import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from fleetwatch_client._outbox import Outbox
from fleetwatch_client._server import Server
from fleetwatch_client._state import StateFolder
from fleetwatch_client._warnings import contained

_SIGTERM_WAIT_S = 5  # half of what `docker stop` allows
_BEFORE_HANDLER_S = 2  # the app's own handler is kept waiting, and an exit through it flushes again

_outboxes: dict[tuple[str, bool], Outbox] = {}
interrupters: set[Callable[[str], None]] = set()  # one for each run in flight


def outbox_for(server: Server, state: StateFolder, exit_wait_s: float) -> Outbox:
    """Shared, so that a Fleet for each ticket costs no thread for each."""
    outbox = _outboxes.setdefault((state.path, state.is_off), Outbox(server, state))  # the path names server and token
    outbox.exit_wait_s = max(outbox.exit_wait_s, exit_wait_s)
    outbox.leftovers.look(now=True)
    return outbox


def watch_sigterm() -> None:
    """Goes in front of the present handler. Called for each run, since the app may have set its own meanwhile."""
    present = signal.getsignal(signal.SIGTERM)
    if present not in (signal.SIG_IGN, None) and not isinstance(present, _Handler):
        with suppress(ValueError):  # only the main thread may
            signal.signal(signal.SIGTERM, _Handler(present if callable(present) else None))


class _Handler:
    def __init__(self, apps_own: Callable[[int, FrameType | None], object] | None) -> None:
        self._apps_own = apps_own

    def __call__(self, number: int, frame: FrameType | None) -> None:
        # Called by a later handler of the app's, it must not kill a process which that handler means to keep.
        fatal = self._apps_own is None and signal.getsignal(number) is self
        if fatal:
            signal.signal(number, signal.SIG_DFL)  # a second one need not wait
        _wind_up("SIGTERM", _SIGTERM_WAIT_S if fatal else _BEFORE_HANDLER_S, last=fatal)
        if self._apps_own:
            self._apps_own(number, frame)
        elif fatal:
            signal.raise_signal(number)  # a container's first process survives this, as it would have without us


def _wind_up(cause: str, at_most_s: float, *, last: bool) -> None:
    began = time.monotonic()
    with contained("flushing"):
        for interrupt in list(interrupters):
            interrupt(cause)
        for outbox in list(_outboxes.values()):
            left = min(outbox.exit_wait_s, at_most_s) - (time.monotonic() - began)
            if last:
                outbox.finish(left, with_leftovers=cause != "SIGTERM")
            else:
                outbox.flush(left)


def at_exit() -> None:
    atexit.unregister(at_exit)
    _wind_up("the process exited during the run", float("inf"), last=True)


def _in_forked_child() -> None:
    interrupters.clear()
    for outbox in _outboxes.values():
        outbox.reset()


atexit.register(at_exit)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_forked_child)
