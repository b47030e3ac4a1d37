"""A probe's places, and when a hold is probed with nobody asking. Nothing here reads or changes anything."""

from collections import Counter
from collections.abc import Sequence
from datetime import datetime, timedelta

from fleetwatch.model.control import Hold, Probe, Progress, Scope, inside

PLACES = 3
FIRST_WAIT = timedelta(minutes=1)
LONGEST_WAIT = timedelta(minutes=30)


def progress(probe: Probe) -> Progress:
    states = Counter(place.state for place in probe.places)
    done = states["passed"] + states["failed"]
    free = max(0, probe.size - done - states["waiting"])
    return Progress(scope=probe.scope, size=probe.size, free=free, done=done, failed=states["failed"])


def has_place(probe: Probe, scope: Scope) -> bool:
    ticket = scope.get("ticket")
    return bool(ticket) and any(place.ticket == ticket and place.state != "freed" for place in probe.places)


def admits(probe: Probe, scope: Scope) -> bool:
    return has_place(probe, scope) or progress(probe).free > 0


def wait(back_offs: int) -> timedelta:
    return min(FIRST_WAIT * (1 << min(back_offs, 16)), LONGEST_WAIT)


def by_scope(holds: Sequence[Hold]) -> list[list[Hold]]:
    """Each scope gets a probe of its own, since one agent's success says nothing of another's."""
    groups: dict[frozenset[tuple[str, str | None]], list[Hold]] = {}
    for hold in holds:
        groups.setdefault(frozenset(hold.scope.items()), []).append(hold)
    return list(groups.values())


def next_automatic(hold: Hold, holds: Sequence[Hold]) -> datetime | None:
    """None too while a hold that waits for a person covers this one."""
    return None if any(h.probe_at is None and inside(hold.scope, h.scope) for h in holds) else hold.probe_at


def due(holds: Sequence[Hold], probes: Sequence[Probe], now: datetime) -> list[list[Hold]]:
    automatic = [h for h in holds if h.probe_at and all(probe.scope != h.scope for probe in probes)]
    return [
        group for group in by_scope(automatic) if all((at := next_automatic(h, holds)) and at <= now for h in group)
    ]
