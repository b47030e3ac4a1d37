"""Puts the facts of each view of a session in order, whatever order their records came in."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from datetime import datetime
from operator import attrgetter
from typing import NamedTuple

from fleetwatch.model.events import Event, Fact, ToolCall
from fleetwatch.model.times import LATEST


class Seen(NamedTuple):
    """One fact in one record."""

    fact: Fact
    event: Event
    session: str | None
    at: datetime | None  # its own time, or that of the same thing in another view
    order: tuple[datetime, datetime, str, int, int]

    @property
    def adrift(self) -> bool:
        """Nothing in its file has a time, so it has no place among other files."""
        return self.order[0] == LATEST


by_order = attrgetter("order")


def in_order(events: Iterable[Event]) -> list[Seen]:
    """Facts by time. One with no time follows the line before it in its file."""
    events = sorted(events, key=attrgetter("position", "id"))
    requested_in = {
        fact.id: _session(event)
        for event in events
        for fact in event.reading.facts
        if isinstance(fact, ToolCall) and fact.name
    }
    threads: dict[str, list[tuple[Fact, Event, str | None]]] = defaultdict(list)
    times: dict[Hashable, datetime] = {}
    for event in events:
        for fact in event.reading.facts:
            session = _session(event)
            if session is None and isinstance(fact, ToolCall) and not event.reading.run:
                session = requested_in.get(fact.id)
            threads[event.context.thread or ""].append((fact, event, session))
            if fact.at and fact.id:
                twin = _twin(fact, event, session)
                times[twin] = min(fact.at, times.get(twin, LATEST))

    seen = []
    for thread, facts in threads.items():
        known = [fact.at or times.get(_twin(fact, event, session)) for fact, event, session in facts]
        place = next(filter(None, known), LATEST)
        written = min(event.seen_at for _, event, _ in facts) if place == LATEST else LATEST
        for number, (entry, at) in enumerate(zip(facts, known, strict=True)):
            place = at or place
            seen.append(Seen(*entry, at, (place, written, thread, entry[1].position, number)))
    return sorted(seen, key=by_order)


def _session(event: Event) -> str | None:
    return event.reading.session or event.context.session


def _twin(fact: Fact, event: Event, session: str | None) -> Hashable:
    return type(fact), fact.id, session or event.reading.run, isinstance(fact, ToolCall) and fact.name
