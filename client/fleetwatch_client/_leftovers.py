"""Sends the records that other processes left on disk, on a thread of its own so that they delay nothing live."""

import sys
import time
from collections import deque
from contextlib import ExitStack, suppress
from typing import BinaryIO

from fleetwatch_client import _spool, _threads
from fleetwatch_client._delivery import BATCH_BYTES, SIGNALS, Delivery
from fleetwatch_client._pruning import RECORDS, prune
from fleetwatch_client._server import Server
from fleetwatch_client._spool import Item
from fleetwatch_client._state import StateFolder
from fleetwatch_client._warnings import contained, warn

if sys.platform != "win32":
    import fcntl

_LOOK_EVERY_S = 10
_FILES_PER_REQUEST = 50
_POLL_S = 0.01


class Leftovers:
    def __init__(self, server: Server, state: StateFolder, own_id: str) -> None:
        self._state, self._own_id = state, own_id
        self._delivery = Delivery(server, self._refused)
        self._is_sending = False
        self._looked_at = float("-inf")

    def look(self, *, now: bool = False) -> None:
        """Starts to send any that there are."""
        if self._is_sending or not (now or time.monotonic() - self._looked_at > _LOOK_EVERY_S):
            return
        self._looked_at = time.monotonic()
        if names := [name for name in self._state.names(RECORDS) if self._own_id not in name]:
            self._is_sending = True
            try:
                _threads.start("leftovers", lambda: self._send_all(deque(names)))
            except RuntimeError:  # no thread to be had: they stay on disk
                self._is_sending = False

    def wait(self, timeout: float, *, through_outage: bool) -> bool:
        """Whether the sending has ended."""
        until = time.monotonic() + timeout
        while self._is_sending and time.monotonic() < until and (through_outage or not self._delivery.trouble):
            time.sleep(_POLL_S)
        return not self._is_sending

    def _send_all(self, names: deque[str]) -> None:
        with contained("sending records that were left on disk"):
            prune(self._state)
            while names and self._send_some(names):
                pass
        self._is_sending = False

    def _send_some(self, names: deque[str]) -> bool:
        """False if the server refused the request, and not its content. The files then stay for a later try."""
        taken: list[str] = []
        items: list[Item] = []
        with ExitStack() as files:
            while names and len(taken) < _FILES_PER_REQUEST and sum(len(i.content) for i in items) < BATCH_BYTES:
                name = names.popleft()
                with suppress(OSError):  # another worker is sending it, or has
                    file = files.enter_context(open(self._state.file(name), "r+b"))
                    _lock(file)
                    found, is_whole = _spool.read(self._state, name, file)
                    if not is_whole:
                        warn("incomplete", f"records are missing from {self._state.file(name)}; sending the rest")
                    items += found
                    taken.append(name)
            for signal in SIGNALS:
                contents = [item.content for item in items if item.signal is signal]
                if contents and not self._delivery.send(signal, contents):
                    return False
        for name in taken:
            self._state.remove(name)
        return True

    def _refused(self, count: int, cause: str) -> None:
        warn("leftovers", f"{count} of the records that were left in {self._state.root} were not stored: {cause}")


def _lock(file: BinaryIO) -> None:
    """It only saves work, since a resend counts once. A forked child does not inherit this kind of lock."""
    if sys.platform != "win32":
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            raise
        except OSError:
            pass  # the file system has no locks
