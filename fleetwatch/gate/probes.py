"""A probe's places, and when a hold is probed with nobody asking. Nothing here reads or changes anything."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

from fleetwatch.model.control import Hold, Place, Probe, Progress, Scope, folded, inside, ticket_of

PLACES = 3
FIRST_WAIT = timedelta(minutes=1)
LONGEST_WAIT = timedelta(minutes=30)


def progress(probe: Probe) -> Progress:
    states = Counter(place.state for place in probe.places)
    done = states["passed"] + states["failed"]
    free = max(0, probe.size - done - states["waiting"])
    return Progress(scope=probe.scope, size=probe.size, free=free, done=done, failed=states["failed"])


def place_of(probe: Probe, scope: Scope) -> Place | None:
    """The place that a claim for this ticket has, freed or not."""
    ticket = ticket_of(scope)
    return next((p for p in probe.places if p.claimed and ticket and ticket_of(p.scope) == ticket), None)


def admits(probe: Probe, scope: Scope, *, is_claim: bool) -> bool:
    """Runs that made no claim keep out only more of their kind."""
    if is_claim and not any(place.claimed for place in probe.places):
        return True
    place = place_of(probe, scope)
    return bool(place and place.state != "freed") or progress(probe).free > 0


def wait(back_offs: int) -> timedelta:
    return min(FIRST_WAIT * (1 << min(back_offs, 16)), LONGEST_WAIT)


def by_scope(holds: Sequence[Hold]) -> list[list[Hold]]:
    """Each scope gets a probe of its own, since one agent's success says nothing of another's."""
    groups: dict[frozenset[tuple[str, str | None]], list[Hold]] = {}
    for hold in holds:
        groups.setdefault(frozenset(folded(hold.scope).items()), []).append(hold)
    return list(groups.values())


def next_automatic(hold: Hold, holds: Sequence[Hold]) -> datetime | None:
    """None too while a hold that waits for a person covers this one."""
    return None if any(h.probe_at is None and inside(hold.scope, h.scope) for h in holds) else hold.probe_at


def due(holds: Sequence[Hold], probes: Sequence[Probe], now: datetime) -> list[list[Hold]]:
    automatic = [h for h in holds if h.probe_at and all(folded(probe.scope) != folded(h.scope) for probe in probes)]
    return [
        group for group in by_scope(automatic) if all((at := next_automatic(h, holds)) and at <= now for h in group)
    ]
