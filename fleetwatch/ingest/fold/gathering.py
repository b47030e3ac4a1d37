"""Sorts events by what they tell, and finds the episodes in them."""

from collections.abc import Sequence
from typing import NamedTuple

from fleetwatch.ingest.fold.claude import claude_episodes
from fleetwatch.ingest.fold.episode import Episode
from fleetwatch.ingest.fold.logs import views
from fleetwatch.ingest.fold.timeline import Seen, as_seen, by_order, in_order
from fleetwatch.ingest.fold.traces.episodes import episodes as span_episodes
from fleetwatch.ingest.formats import LOG_FORMATS
from fleetwatch.model.changes import Change
from fleetwatch.model.declarations import Declared, Deploy, Invoice, Outcome
from fleetwatch.model.events import Event, Exit


class Gathered(NamedTuple):
    episodes: list[Episode]
    claude: list[Episode]  # those of them that are Claude Code's
    exits: list[Seen]
    records: list[Seen]  # run records
    steps: list[Seen]  # step records
    outcomes: list[Seen]
    logs: list[Event]  # of other agents


def gather(events: Sequence[Event]) -> Gathered:
    traces: list[Seen] = []
    records: list[Seen] = []
    steps: list[Seen] = []
    exits: list[Seen] = []
    outcomes: list[Seen] = []
    logs = [event for event in events if event.format in LOG_FORMATS]
    spans = [as_seen(event) for event in events if event.format == "otlp"]
    for item in in_order(event for event in events if event.format != "otlp" and event.format not in LOG_FORMATS):
        match item.fact:
            case Outcome():
                outcomes.append(item)
            case Declared():
                records.append(item)
            case Exit():
                exits.append(item)
            case Deploy() | Invoice() | Change():
                pass
            case _:
                (steps if item.event.format == "records" else traces).append(item)
    found = claude = claude_episodes(traces) if traces else []
    if spans:
        found = sorted([*found, *span_episodes(spans, records)], key=by_order)
    if logs:
        found = sorted([*found, *views.episodes(logs, found)], key=by_order)
    return Gathered(found, claude, exits, records, steps, outcomes, logs)
