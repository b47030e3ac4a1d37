"""When and how a run reached the server, which its own clock cannot be trusted to say."""

from datetime import datetime

from msgspec import Struct

from fleetwatch.ingest.fold.declared import Draft, has_ended
from fleetwatch.model.declarations import Declared
from fleetwatch.model.events import Event, Result, Route
from fleetwatch.model.runs import RunRow
from fleetwatch.model.times import EARLIEST


class Arrival(Struct, frozen=True, gc=False):
    first_at: datetime
    at: datetime  # of the record that ended it, or else of its latest work
    route: Route  # of that record
    batch: int
    names_agent: bool  # else its agent is only the name of its product
    token_tenant: str | None


def _received(event: Event) -> datetime:
    return event.received_at or EARLIEST


def arrival(draft: Draft, events: list[Event], run: RunRow) -> Arrival | None:
    """None for a run stored before arrivals were. A review, or a log that is loaded later, does not move it."""
    said = [(item.fact, item.event) for item in draft.records if isinstance(item.fact, Declared)]
    if ends := [event for fact, event in said if has_ended(fact)]:
        last = min(ends, key=_received)
    else:
        remarks = {event.id for fact, event in said if not (fact.stop_reason or fact.started_at)}
        work = [event for event in events if event.id not in remarks] or events
        last = max([event for event in work if event.route == "otlp"] or work, key=_received)
    if not (last.received_at and last.route):
        return None
    first_at = min(event.received_at for event in events if event.received_at)
    names_agent = run.agent not in (None, *(episode.product for episode in draft.episodes))
    return Arrival(first_at, last.received_at, last.route, last.batch, names_agent, last.context.bound_tenant)


def is_self_reported(draft: Draft, events: list[Event]) -> bool:
    """Whether its agent reported with a run token, and its harness has not said how it ended."""
    if not any(event.context.bound_claim for event in events):
        return False
    ends = [item for item in draft.records if isinstance(item.fact, Declared) and has_ended(item.fact)]
    ends += [item for episode in draft.episodes for item in episode.seen if isinstance(item.fact, Result)]
    return all(item.event.context.bound_claim for item in ends)
