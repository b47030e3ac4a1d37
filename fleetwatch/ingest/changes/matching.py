"""Keeps the outcomes that changes give up with the changes, the runs and the pull requests that runs opened."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from fleetwatch.ingest.changes import references
from fleetwatch.ingest.changes.attribution import Judgement, Ticket, judge
from fleetwatch.ingest.changes.deliveries import deliveries
from fleetwatch.ingest.changes.references import Pull
from fleetwatch.ingest.fold.tickets import standings
from fleetwatch.model.changes import Delivery
from fleetwatch.model.times import EARLIEST
from fleetwatch.store.derived import MATCHED, Attempt, OutcomeRow
from fleetwatch.store.store import Store

_TICKETS_AT_ONCE = 20_000


def take_in_changes(store: Store) -> None:
    """Joins all the stored changes again, and settles the tickets of those that came out differently."""
    changed = store.changes.set_deliveries(deliveries(store.changes.sightings()), _keys)
    for tickets in _parts(_tickets_of(store, changed)):
        _settle(store, tickets)


def settle(store: Store, tickets: Collection[str]) -> None:
    """For tickets whose runs or reported outcomes have changed."""
    if others := _settle(store, tickets) - set(tickets):
        _settle(store, others)


def unmatched(store: Store) -> list[tuple[Delivery, str]]:
    """The changes that ship or reject nothing of the agents', each with why."""
    every = {delivery.id: delivery for delivery in store.changes.deliveries()}
    reasons: dict[str, list[str | None]] = defaultdict(list)
    for part in _parts(_tickets_of(store, every.values())):
        for _, _, judgement in _judged(store, _tickets(*store.derived.attempts(part))):
            for id, why in judgement.why_not.items():
                reasons[id].append(why)
    counted = {id for id, whys in reasons.items() if None in whys}
    return [
        (delivery, min(filter(None, reasons[id]), default=None) or _why_alone(delivery))
        for id, delivery in every.items()
        if id not in counted
        and not (delivery.state == "merged" and counted.intersection(delivery.undoes))
        and not (delivery.kind == "ticket" and delivery.state == "open")  # a backlog is no gap
        and not (delivery.url == id and delivery.turned_at and not delivery.title)  # known only from its revert
    ]


def _why_alone(delivery: Delivery) -> str:
    if delivery.is_revert and delivery.state != "merged":
        return "it is a revert that is not merged, so it changes nothing"
    if delivery.is_revert:
        return f"it reverts a change that {'is no ship of the agents' if delivery.undoes else 'is not stored'}"
    if names := list(dict.fromkeys([*delivery.closes, *delivery.mentions])):
        whole = (f"{delivery.repo or ''}{name}" if name.startswith("#") else name for name in names[:5])
        return f"no run has the ticket {' or '.join(whole)}"
    if delivery.off_default:
        return "it does not target the default branch, so its closing keyword closes nothing"
    return "it names no ticket, and no run opened it"


def _settle(store: Store, ids: Collection[str]) -> set[str]:
    """Returns the other tickets named by pull requests that these opened, since being opened bears on them too."""
    attempts, stored = store.derived.attempts(ids)
    reported = [outcome for outcome in stored if outcome.scope != MATCHED]
    matched: list[OutcomeRow] = []
    named: set[str] = set()
    for ticket, candidates, judgement in _judged(store, _tickets(attempts, stored)):
        matched += judgement.outcomes
        pulls = {references.pull(outcome.url) for outcome in ticket.reported}
        keys = {key for d in candidates if (d.repo, d.number) in pulls for key in _name_keys(d)}
        named |= keys - {ticket.name.key} | {k for k in keys if k.startswith("#")}
    before = {outcome for outcome in stored if outcome.scope == MATCHED}
    if differing := {outcome.ticket_id for outcome in before ^ set(matched) if outcome.ticket_id}:
        store.changes.set_outcomes(differing, [outcome for outcome in matched if outcome.ticket_id in differing])
    store.derived.set_standings(list(standings(attempts, reported + matched)))
    return _tickets_named(store, named)


def _tickets(attempts: list[Attempt], outcomes: list[OutcomeRow]) -> list[Ticket]:
    tickets: dict[str | None, Ticket] = {}
    for run in sorted(attempts, key=lambda run: (run.started_at or EARLIEST, run.run_id)):
        tickets.setdefault(run.ticket_id, Ticket(run.ticket_id, [], [])).runs.append(run)
    for outcome in outcomes:
        if outcome.scope != MATCHED and outcome.ticket_id:
            tickets.setdefault(outcome.ticket_id, Ticket(outcome.ticket_id, [], [])).reported.append(outcome)
    return list(tickets.values())


def _judged(store: Store, tickets: list[Ticket]) -> Iterator[tuple[Ticket, list[Delivery], Judgement]]:
    keys_of = {
        ticket.id: {ticket.name.key}
        | {pull.key for outcome in ticket.reported if (pull := references.pull(outcome.url))}
        for ticket in tickets
    }
    found = store.changes.deliveries_under({key for keys in keys_of.values() for key in keys})
    under = defaultdict(list)
    for delivery in found:
        for key in _keys(delivery):
            under[key].append(delivery)
    opened = {pull for _, pull in _openings(store, found)}
    for ticket in tickets:
        if candidates := list({d.id: d for key in keys_of[ticket.id] for d in under.get(key, ())}.values()):
            yield ticket, candidates, judge(ticket, candidates, opened) if ticket.runs else Judgement([], {})


def _name_keys(delivery: Delivery) -> set[str]:
    return {references.name(written).key for written in (*delivery.closes, *delivery.mentions)}


def _keys(delivery: Delivery) -> set[str]:
    return _name_keys(delivery) | ({Pull(delivery.repo, delivery.number).key} if delivery.number else set())


def _openings(store: Store, found: Iterable[Delivery]) -> list[tuple[str, Pull]]:
    """The tickets whose outcomes speak of these pull requests."""
    if not (pulls := {Pull(d.repo, d.number) for d in found if d.number and d.repo}):
        return []
    reported = store.changes.reported_with({str(pull.number) for pull in pulls})
    return [(ticket, pull) for ticket, url in reported if ticket and (pull := references.pull(url)) and pull in pulls]


def _tickets_named(store: Store, keys: set[str]) -> set[str]:
    sieved = store.changes.tickets_with(set(map(references.token, keys))) if keys else []
    return {ticket for ticket, sent in sieved if references.name(sent).key in keys}


def _tickets_of(store: Store, found: Collection[Delivery]) -> set[str]:
    named = _tickets_named(store, {key for delivery in found for key in _name_keys(delivery)})
    return named | {ticket for ticket, _ in _openings(store, found)}


def _parts(tickets: set[str]) -> Iterator[list[str]]:
    ordered = sorted(tickets)
    return (ordered[start : start + _TICKETS_AT_ONCE] for start in range(0, len(ordered), _TICKETS_AT_ONCE))
