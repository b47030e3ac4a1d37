"""The fold: a pure function from the events of one unit to its runs. It knows no clock."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import count, pairwise
from typing import NamedTuple

import msgspec

from fleetwatch.ingest.filing import digest
from fleetwatch.ingest.fold.arrival import Arrival, arrival
from fleetwatch.ingest.fold.basis import Basis
from fleetwatch.ingest.fold.claude import billed
from fleetwatch.ingest.fold.declared import Draft, drafts
from fleetwatch.ingest.fold.episode import Episode
from fleetwatch.ingest.fold.figures import events_of, run_row
from fleetwatch.ingest.fold.findings import evidence, findings
from fleetwatch.ingest.fold.logs import grading, views
from fleetwatch.ingest.fold.logs.episode import LogEpisode, log_bill
from fleetwatch.ingest.fold.service_figures import add_service_figures
from fleetwatch.ingest.fold.spend import Bill, bill
from fleetwatch.ingest.fold.steps import steps
from fleetwatch.ingest.fold.timeline import Seen, as_seen, by_order, in_order
from fleetwatch.ingest.fold.traces.episodes import episodes as span_episodes
from fleetwatch.ingest.formats import LOG_FORMATS
from fleetwatch.model.changes import Change
from fleetwatch.model.declarations import Declared, Deploy, Invoice, Outcome
from fleetwatch.model.events import Event, Exit
from fleetwatch.model.findings import Finding
from fleetwatch.model.runs import RunRow, Step
from fleetwatch.store.derived import DeployRow, OutcomeRow


class Folded(NamedTuple):
    runs: list[RunRow]
    steps: list[Step]
    outcomes: list[OutcomeRow]
    run_of_event: dict[str, str]
    findings: list[Finding]
    faults: list[Exception]  # of detectors
    arrivals: dict[str, Arrival]  # by run id

    @classmethod
    def empty(cls) -> "Folded":
        return cls([], [], [], {}, [], [], {})


def fold(unit: Mapping[int, list[Event]], basis: Basis) -> Folded:
    """`unit` holds the events of each scope."""
    scope_of = {event.id: scope for scope, events in unit.items() for event in events}
    folded = Folded.empty()
    traces: list[Seen] = []
    records: list[Seen] = []
    own_steps: list[Seen] = []
    exits: list[Seen] = []
    events = [event for events in unit.values() for event in events]
    logs = [event for event in events if event.format in LOG_FORMATS]
    spans = [as_seen(event) for event in events if event.format == "otlp"]
    for item in in_order(event for event in events if event.format != "otlp" and event.format not in LOG_FORMATS):
        match item.fact:
            case Outcome():
                folded.outcomes.append(_outcome(item.fact, item.event, scope_of[item.event.id]))
            case Declared():
                records.append(item)
            case Exit():
                exits.append(item)
            case Deploy() | Invoice() | Change():
                pass
            case _:
                (own_steps if item.event.format == "records" else traces).append(item)
    folded.outcomes[:] = dict.fromkeys(folded.outcomes)

    known, exited = billed(traces, exits, basis) if traces else ({}, set())
    prompted = list(known)
    if spans:
        prompted = sorted([*prompted, *span_episodes(spans, records)], key=by_order)
    if logs:
        prompted = sorted([*prompted, *views.episodes(logs, prompted)], key=by_order)
    found = drafts(prompted, records, own_steps)
    if logs:
        found = grading.with_table_rows(grading.with_trials(found, logs), logs)
        folded.outcomes.extend(grading.reported(logs, scope_of))
    judged = []
    for draft, run_id in _identified(found):
        events = events_of(draft)
        bills = {episode: known.get(episode) or _bill(episode, basis) for episode in draft.episodes}
        row, charges = run_row(run_id, draft, bills, exited, basis)
        row.scope = scope_of[row.anchor]
        folded.runs.append(row)
        if arrived := arrival(draft, events, row):
            folded.arrivals[run_id] = arrived
        folded.outcomes.extend(grading.graded(draft, row) if logs else ())
        listed, facts = steps(run_id, draft.episodes, charges)
        add_service_figures(row, listed, draft)
        folded.steps.extend(listed)
        judged.append(evidence(row, listed, facts, draft))
        folded.run_of_event.update((event.id, run_id) for event in events)
    _settle_the_overtaken(folded.runs)
    folded.findings.extend(findings(judged, basis.detectors, folded.faults.append))
    return folded


def _bill(episode: Episode, basis: Basis) -> Bill:
    at = episode.span[0] if episode.span else episode.seen[0].event.seen_at
    if isinstance(episode, LogEpisode):
        return log_bill(episode, basis.prices, basis.prefer_priced, at)
    return bill(episode, None, False, basis.prices, basis.prefer_priced, at)


def _identified(found: list[Draft]) -> list[tuple[Draft, str]]:
    """A record may name a run by the id that we gave it, and then it speaks of that run."""
    named = {draft.name: draft for draft in found if draft.name}
    ids: dict[str, Draft] = {}
    for draft in (draft for draft in found if not draft.name):
        free = (name for name in _names(draft) if name not in ids and not (name in named and named[name].episodes))
        ids[run_id := next(free)] = draft
        if said := named.pop(run_id, None):
            draft.records += said.records
    return [(draft, run_id) for run_id, draft in (ids | named).items()]


def _names(draft: Draft) -> Iterator[str]:
    """Ids for a run that the harness did not name, drawn from its first response."""
    first: object = None
    if draft.episodes:
        episode = draft.episodes[-1]
        first = episode.name
        for facts in (episode.turns, [r.fact for r in episode.results], [i.fact for i in episode.seen]):
            first = first or next((fact.id for fact in facts if fact.id), None)
    if first is None:
        event = events_of(draft)[0]
        first = event.context.key or event.id, msgspec.json.encode(event.context.given)
    for clash in count():
        yield f"run-{digest(draft.session, first, clash)[:16]}"


def _settle_the_overtaken(runs: list[RunRow]) -> None:
    """A run with no end is over once the next one in its session has begun."""
    sessions = defaultdict(list)
    for run in runs:
        if run.session_id:
            sessions[run.session_id].append(run)
    for session in sessions.values():
        for run, later in pairwise(sorted(session, key=lambda run: run.placed_at)):
            if run.stop in (None, "lost") and run.placed_at < later.placed_at >= run.last_event_at:
                run.stop = run.stop or run.silent_stop
                run.breaches, run.stop_inferred = run.silent_breaches, run.stop != "unknown"
                run.settled_at = later.placed_at if run.stop == "lost" else run.last_event_at


def _outcome(fact: Outcome, event: Event, scope: int) -> OutcomeRow:
    own, given = event.reading.labels, event.context.given
    said = fact.url, fact.at, fact.status, fact.review_minutes
    return OutcomeRow(scope, own.ticket, fact.run_id, own.deploy or given.deploy, *said, own.deploy is not None)


def deploys(events: list[Event], scope: int) -> set[DeployRow]:
    return {
        DeployRow(scope, labels.deploy, labels.agent or event.context.given.agent, fact.at, fact.note)
        for event in events
        for fact in event.reading.facts
        if isinstance(fact, Deploy) and (labels := event.reading.labels).deploy and fact.at
    }
