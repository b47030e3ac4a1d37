"""Copies to disk the queued records that the server is not taking, and deletes the copies once it has.

It has a thread of its own, since the sender may be stuck in a request and a disk may hang too.
"""

import errno
import os
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import Empty, SimpleQueue

from fleetwatch_client import _spool, _threads
from fleetwatch_client._pruning import BLOCK_BYTES, prune
from fleetwatch_client._spool import Item
from fleetwatch_client._state import StateFolder
from fleetwatch_client._warnings import contained, warn

_TICK_S = 0.2
_OVERDUE_S = 1  # a healthy server has answered by then, so nothing is written
_RETRY_S = 5
_SYNC_WAIT_S = 2
_PRUNE_EVERY_BYTES = 4 * 2**20


class Saver:
    def __init__(self, state: StateFolder, in_trouble: Callable[[], bool]) -> None:
        self._state, self._in_trouble = state, in_trouble
        self.id = os.urandom(8).hex()  # in the names of its files
        self._added: deque[Item] = deque()
        self._requests: SimpleQueue[SimpleQueue[None]] = SimpleQueue()
        self._is_running = False
        # Only the saving thread changes the rest.
        self._unsaved: list[Item] = []
        self._files: deque[tuple[str, list[Item]]] = deque()
        self._retry_at = 0.0
        self._unpruned_bytes = _PRUNE_EVERY_BYTES

    @property
    def kept(self) -> int:
        """How many unsent records are on disk."""
        return sum(item.is_saved and not item.is_done for _, items in self._files.copy() for item in items)

    @property
    def has_files(self) -> bool:
        return bool(self._files)

    def add(self, item: Item) -> None:
        if not self._state.is_off:
            self._added.append(item)

    def start(self, on_tick: Callable[[], None]) -> None:
        if not (self._is_running or self._state.is_off):
            _threads.start("saver", lambda: self._run_forever(on_tick))
            self._is_running = True

    def sync(self) -> None:
        """Waits until the files hold exactly what is unsent."""
        if not self._is_running:  # no thread can start while Python exits
            self._tick(now=True)
            return
        self._requests.put(done := SimpleQueue[None]())
        with suppress(Empty):
            done.get(timeout=_SYNC_WAIT_S)

    def _run_forever(self, on_tick: Callable[[], None]) -> None:
        with contained("pruning the state folder"):
            prune(self._state)
        while True:
            waiter = None
            with suppress(Empty):
                waiter = self._requests.get(timeout=_TICK_S)
            self._tick(now=waiter is not None)
            if waiter:
                waiter.put(None)
            on_tick()

    def _tick(self, *, now: bool) -> None:
        with contained("keeping records on disk"):
            added = [self._added.popleft() for _ in range(len(self._added))]
            self._unsaved = [item for item in (*self._unsaved, *added) if not item.is_done]
            if self._unsaved and (now or self._is_due()):
                self._save()
            while self._files and all(item.is_done for item in self._files[0][1]):
                self._state.remove(self._files[0][0])
                self._files.popleft()

    def _is_due(self) -> bool:
        now = time.monotonic()
        return now >= self._retry_at and (self._in_trouble() or now - self._unsaved[0].queued_at > _OVERDUE_S)

    def _save(self) -> None:
        at_ns, items = time.time_ns(), self._unsaved
        for vital in (True, False):  # the vital ones get the last room on a disk
            for number, batch in enumerate(_spool.batches(item for item in items if item.vital == vital)):
                self._write(_spool.file_name(at_ns, self.id, number, vital=vital), batch)
        self._unsaved = [item for item in items if item.vital and not item.is_saved]

    def _write(self, name: str, items: list[Item]) -> None:
        try:
            self._write_making_room(name, items)
        except OSError as error:
            warn("state", f"cannot keep unsent records on disk, so they wait in memory only: {error}")
            self._retry_at = time.monotonic() + _RETRY_S
            if not items[0].vital:
                with suppress(OSError):
                    _spool.write(self._state, name, items, header_only=True)
                    self._files.append((name, items))
            return
        for item in items:
            item.is_saved = True
        self._files.append((name, items))
        self._unpruned_bytes += BLOCK_BYTES + sum(len(item.content) for item in items)
        if self._unpruned_bytes >= _PRUNE_EVERY_BYTES:
            self._unpruned_bytes = 0
            prune(self._state)

    def _write_making_room(self, name: str, items: list[Item]) -> None:
        try:
            _spool.write(self._state, name, items)
        except OSError as error:
            if not (items[0].vital and error.errno in (errno.ENOSPC, errno.EDQUOT)):
                raise
            prune(self._state, disk_is_full=True)
            _spool.write(self._state, name, items)
