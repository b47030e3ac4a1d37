"""Large units that a server folds aside from all others, and less often the longer that takes."""

import time
from collections.abc import Collection

from fleetwatch.ingest.watermark import PUT_OFF_FROM, WATERMARK
from fleetwatch.store.store import Store

LARGE_EVENTS = 2000
_REST = 5  # times as long as its last fold took
_LONGEST_REST_S = 20


class PutOff:
    """Guarded by the fold's lock. Only the oldest batch is stored: a restart puts off every scope from there on."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._stored = first = store.db.counter(PUT_OFF_FROM)
        scopes = store.events.scopes(first - 1, store.db.counter(WATERMARK)) if first else []
        # Each with the first batch that its rows may lack.
        self.waiting = dict.fromkeys(scopes, first)
        self._in_hand: dict[int, int] = {}
        self._rests: dict[int, float] = {}

    @property
    def scopes(self) -> dict[int, int]:
        return self.waiting | self._in_hand

    def add(self, unit: Collection[int], batch: int) -> None:
        self.waiting = dict.fromkeys(unit, batch) | self.waiting

    def rested(self) -> list[int]:
        """Scopes whose turn has come, those that have waited longest first."""
        now = time.monotonic()
        self._rests = {scope: until for scope, until in self._rests.items() if until > now}
        return sorted(self.waiting.keys() - self._rests.keys(), key=self.waiting.__getitem__)

    def take(self, unit: Collection[int]) -> bool:
        """Unless it has joined a scope that rests. Events that come from now on put it off again."""
        if until := max(self._rests.get(scope, 0) for scope in unit):
            self._rests |= dict.fromkeys(unit, until)
            return False
        first = min(self.waiting[scope] for scope in unit if scope in self.waiting)
        self._in_hand = {scope: self.waiting.get(scope, first) for scope in unit}
        self.waiting = {scope: batch for scope, batch in self.waiting.items() if scope not in unit}
        return True

    @property
    def is_in_hand(self) -> bool:
        return bool(self._in_hand)

    def put_back(self) -> None:
        """What is being made of the unit in hand is out of date."""
        self.waiting, self._in_hand = self.scopes, {}

    def finish(self, seconds: float) -> None:
        until = time.monotonic() + min(_REST * seconds, _LONGEST_REST_S)
        self._rests |= dict.fromkeys(self._in_hand, until)
        self._in_hand = {}

    def forget(self, folded: set[int]) -> None:
        if not folded.isdisjoint(self._in_hand):
            self.put_back()
        self.waiting = {scope: batch for scope, batch in self.waiting.items() if scope not in folded}

    def save(self) -> None:
        """Before the watermark moves past them."""
        if (first := min(self.scopes.values(), default=0)) != self._stored:
            self._store.db.set_counter(PUT_OFF_FROM, first)
            self._stored = first
