"""A queue bounded by bytes, and the thread that empties it.

A signal handler may call in here while its own thread is already inside. So the queue is a SimpleQueue, the one lock
is reentrant, and the sending thread never takes it.
"""

import sys
import threading
import time
from contextlib import suppress
from queue import Empty, SimpleQueue

from fleetwatch_client import _secrets, _threads
from fleetwatch_client._delivery import BATCH_BYTES, SIGNALS, Delivery, Signal
from fleetwatch_client._leftovers import Leftovers
from fleetwatch_client._saver import Saver
from fleetwatch_client._server import Server
from fleetwatch_client._spool import Item
from fleetwatch_client._state import StateFolder
from fleetwatch_client._warnings import described, warn

QUEUE_BYTES = 32 * 2**20
_RESERVE_BYTES = 4 * 2**20  # beyond it, for the records that say how runs and tickets ended
_LINGER_S = 0.2


class Outbox:
    def __init__(self, server: Server, state: StateFolder) -> None:
        self._server, self._state = server, state
        self._other_tokens = _secrets.maskable(_secrets.inherited_tokens() - {server.token})
        self.exit_wait_s = 0.0
        self.reset()

    def reset(self) -> None:
        """Also after a fork: the child has no threads, and what was queued is the parent's to send."""
        self._queue: SimpleQueue[Item | SimpleQueue[None]] = SimpleQueue()
        self._delivery = Delivery(self._server, self._lose)
        self._saver = Saver(self._state, lambda: self.struggling)
        self.leftovers = Leftovers(self._server, self._state, self._saver.id)
        self._started = self._slow = False
        self._lock = threading.RLock()  # guards the next line's counts
        self._put = self._put_bytes = self._refused = 0
        self._done = self._done_bytes = self._lost = 0  # written by the sending thread alone
        self._logged = 0
        self._cause = ""

    @property
    def unsent(self) -> int:
        return self._put - self._done

    @property
    def dropped(self) -> int:
        return self._refused + self._lost

    @property
    def struggling(self) -> bool:
        return self._slow or self._delivery.trouble is not None

    def put(self, signal: Signal, content: bytes, run_id: str | None = None, *, vital: bool = False) -> bool:
        item = Item(signal, _secrets.masked(content, self._other_tokens), run_id, vital=vital)
        with self._lock:
            room = QUEUE_BYTES + vital * _RESERVE_BYTES - (self._put_bytes - self._done_bytes)
            if fits := len(content) <= room:
                self._put += 1
                self._put_bytes += len(content)
                self._saver.add(item)
                self._queue.put(item)
                self._start()
        if not fits:
            self.drop("the queue is full")
        return fits

    def drop(self, cause: str) -> None:
        with self._lock:
            self._refused += 1
        self._report(cause)

    def flush(self, timeout: float) -> bool:
        """What is still unsent when the time runs out is put on disk."""
        reached: SimpleQueue[None] = SimpleQueue()
        if self.unsent:
            self._queue.put(reached)
            try:
                reached.get(timeout=max(0, min(timeout, threading.TIMEOUT_MAX)))
            except Empty:
                self._slow = True
                self._saver.sync()
                return False
        if self._saver.has_files:
            self._saver.sync()
        return True

    def end_run(self, timeout: float) -> None:
        if self.struggling:  # in an outage, waiting for the server would slow every run and save none
            self._saver.sync()
        else:
            self.flush(timeout)

    def finish(self, timeout: float, *, with_leftovers: bool) -> None:
        """The last flush of the process. A disk may not outlive it, so it waits even for records that are on one."""
        until = time.monotonic() + timeout
        if not self.flush(timeout):
            trouble, kept = self._delivery.trouble or "the server has not answered", self._saver.kept
            with self._lock:
                self._refused += max(0, self.unsent - kept)
            self._cause = f"unsent at exit: {trouble}"
            if kept:
                warn("kept", f"records kept in {self._state.root} for a later client: {kept} ({self._cause})", now=True)
        else:
            self._saver.sync()  # it may have been writing while the server answered
            if with_leftovers:
                self.leftovers.wait(until - time.monotonic(), through_outage=self._done > 0)
        if self.dropped > self._logged:
            self._report(self._cause, now=True)

    def _lose(self, count: int, cause: str) -> None:
        self._lost += count
        self._report(cause)

    def _report(self, cause: str, *, now: bool = False) -> None:
        self._cause, total = cause, self.dropped
        if warn(f"dropped {id(self)}", f"records dropped so far: {total} ({cause})", now=now):
            self._logged = total

    def _start(self) -> None:
        if self._started:
            return
        self._started = True
        try:
            self._saver.start(self.leftovers.look)
            _threads.start("sender", self._send_forever)
        except RuntimeError as error:  # no thread to be had: the next record tries again
            self._started = False
            warn("thread", f"cannot start sending: {error}")
            return
        if (processes := sys.modules.get("multiprocessing.process")) and processes.parent_process():
            # A child of multiprocessing may leave by os._exit, which runs these finalizers and no atexit function.
            from multiprocessing.util import Finalize

            Finalize(None, lambda: self.flush(self.exit_wait_s), exitpriority=0)

    def _send_forever(self) -> None:
        while True:
            batch, waiter = self._next_batch()
            for signal in SIGNALS:
                if items := [item for item in batch if item.signal is signal]:
                    self._send(signal, [item.content for item in items])
                    for item in items:
                        item.is_done = True
                    self._done_bytes += sum(len(item.content) for item in items)
                    self._done += len(items)
            self._slow = False
            if waiter:
                waiter.put(None)

    def _send(self, signal: Signal, items: list[bytes]) -> None:
        try:
            self._delivery.send(signal, items)
        except Exception as error:
            self._lose(len(items), described(error))

    def _next_batch(self) -> tuple[list[Item], SimpleQueue[None] | None]:
        batch, size = [], 0
        entry = self._queue.get()
        until = time.monotonic() + _LINGER_S
        with suppress(Empty):
            while isinstance(entry, Item):
                batch.append(entry)
                if (size := size + len(entry.content)) >= BATCH_BYTES:
                    break
                entry = self._queue.get(timeout=max(0, until - time.monotonic()))
        return batch, None if isinstance(entry, Item) else entry
