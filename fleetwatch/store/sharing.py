"""Many threads use the database at once, or one has it alone to swap or reopen its file."""

import threading
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager

_FIRST_PATIENCE_S = 0.25


class Sharing:
    """Both ways may be nested, but a thread that shares cannot go on to be alone."""

    def __init__(self) -> None:
        self._next_alone = threading.RLock()
        self._changed = threading.Condition()  # guards the two below
        self._users: Counter[int] = Counter()
        self._owner: int | None = None  # who is alone, or is waiting to be

    @property
    def is_inside(self) -> bool:
        return (me := threading.get_ident()) in self._users or self._owner == me

    @property
    def is_taken(self) -> bool:
        return self._owner is not None and self._users.keys() <= {self._owner}

    @contextmanager
    def shared(self) -> Iterator[None]:
        me = threading.get_ident()
        with self._changed:
            self._changed.wait_for(lambda: self._owner in (None, me) or me in self._users)
            self._users[me] += 1
        try:
            yield
        finally:
            with self._changed:
                self._users[me] -= 1
                if not self._users[me]:
                    del self._users[me]
                    self._changed.notify_all()

    @contextmanager
    def alone(self) -> Iterator[None]:
        me = threading.get_ident()
        assert me not in self._users, "a transaction or a query is open on this thread"
        if self._owner == me:
            yield
            return
        with self._next_alone:
            try:
                self._wait_for_others(me)
                yield
            finally:
                with self._changed:
                    self._owner = None
                    self._changed.notify_all()

    def _wait_for_others(self, me: int) -> None:
        # One who is inside may need a lock that is held by one who is kept out, so now and then all are let in.
        patience = _FIRST_PATIENCE_S
        with self._changed:
            self._owner = me
            while not self._changed.wait_for(lambda: not self._users, patience):
                self._owner = None
                self._changed.notify_all()
                self._changed.wait_for(lambda: not self._users, _FIRST_PATIENCE_S)
                self._owner, patience = me, min(2 * patience, 8)
