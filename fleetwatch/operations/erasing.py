"""Erasure: the text of a session, a ticket or a tenant leaves the bytes of the database. Its figures stay."""

import secrets
import time
from datetime import datetime
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from fleetwatch import display
from fleetwatch.ingest import sealing
from fleetwatch.ingest.changes import matching, references
from fleetwatch.ingest.filing import DEPLOYS_SCOPE, INVOICES_SCOPE, key
from fleetwatch.ingest.masking_text import masked_id
from fleetwatch.model.control import AuditEntry
from fleetwatch.model.errors import Failure, NotFound, UsageError
from fleetwatch.operations import naming
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service
from fleetwatch.store import files
from fleetwatch.store.erasure import Kind, Subject
from fleetwatch.store.place import is_there
from fleetwatch.store.quotations import unquote
from fleetwatch.store.store import Store

_SPOOL_PATIENCE_S = 300
_WITH_NAMES = ", and its names"


class EraseRequest(Struct, frozen=True):
    kind: Kind
    id: str
    names: bool = False  # its names and labels go too
    dry_run: bool = False
    by: str = "api"


class HoldingBackup(Struct):
    path: str
    at: datetime
    present: bool  # else it was moved or deleted


class Erased(Struct, kw_only=True):
    dry_run: bool
    runs: int
    records: int
    other_runs: int  # they share a session, a trace or copied messages with it, and are sealed with their steps
    backups: list[HoldingBackup]  # they may still hold the text


class _Plan(NamedTuple):
    subject: Subject
    units: list[set[int]]
    scopes: set[int]
    unfiled: list[tuple[str, str, int]]
    urls: list[str]


@operation
def erase(service: Service, request: EraseRequest) -> Erased:
    if not request.id.strip():
        raise UsageError(f"the {request.kind} to erase is empty")
    store, now, request = service.store, service.clock(), replace(request, id=masked_id(request.id))
    if not request.dry_run:
        _finish(store)  # an earlier one, which may have taken the name that this one asks for
    _empty_spool(service)
    with service.deriver.held(catch_up=service.settings):
        plan = _plan(store, request)
        subject, report = plan.subject, _report(store, plan, request)
    if request.dry_run:
        return report
    quotes = subject.quotes()
    names = {request.id, *subject.runs, *subject.sessions, *subject.tickets} if request.names else set()
    _unquote(service, quotes, names)  # first, since afterwards nothing says what the words were
    with service.deriver.held(catch_up=service.settings):
        plan = _plan(store, request)  # with whatever has come meanwhile
        report = _report(store, plan, request)
        _carry_out(store, plan, request, now)
    _unquote(service, quotes, names)  # a rule may have fired meanwhile
    _finish(store)
    return report


def _finish(store: Store) -> None:
    try:
        store.seals.finish_erasure()
    except files.Unwritable as error:
        raise files.Unwritable(
            f"erased text is gone from every query, but NOT yet from the file's bytes: {error}. "
            "Make room for a second copy of the database; the erasure is finished when it is next opened"
        ) from None


def _empty_spool(service: Service) -> None:
    spool = service.store.spool
    if not service.store.served:
        service.catch_up()
    waiting, deadline = set(spool.waiting()), time.monotonic() + _SPOOL_PATIENCE_S
    while waiting.intersection(spool.waiting()):  # the server's own job reads it
        if time.monotonic() > deadline:
            raise Failure("nothing was erased: spans that came earlier are still waiting to be read; try again")
        time.sleep(0.1)


def _plan(store: Store, request: EraseRequest) -> _Plan:
    subject = Subject(store.db, request.kind, request.id)
    changes, urls = _changes(store, subject)
    starts = (subject.scopes() | changes) - {DEPLOYS_SCOPE, INVOICES_SCOPE}
    if request.kind == "session":
        starts |= store.events.extents([key("session", request.id)]).keys()
    units = store.links.units(starts)
    scopes = {scope for unit in units for scope in unit}
    unfiled = subject.unfiled(scopes)
    if not (scopes or unfiled):
        missing = f"no {request.kind} is named {request.id}, so nothing was erased; give its whole id"
        raise NotFound(missing + _renamed_earlier(store, request.kind))
    return _Plan(subject, units, scopes, unfiled, urls)


def _renamed_earlier(store: Store, kind: Kind) -> str:
    """For whoever tries again after a kill, and so was never told of the backups."""
    details = [entry.detail for entry in store.audit.entries() if entry.action == "erase"]
    if not any(f" {kind} with " in detail and detail.endswith(_WITH_NAMES) for detail in details):
        return ""
    state = "is not yet out of the file's bytes" if store.seals.rewrite_due else "is complete"
    paths = ", ".join(dict.fromkeys(backup.path for backup in store.backups.listed()))
    backups = f". A backup from before it still holds the text; those on record are {paths}" if paths else ""
    return f". If an earlier erasure with --names took that name, it {state}{backups}"


def _changes(store: Store, subject: Subject) -> tuple[set[int], list[str]]:
    """The scopes and addresses of its tickets' pull requests, commits and trackers' rows."""
    if not (subject.tickets and store.changes.has_deliveries()):
        return set(), []
    tickets, urls = set(subject.tickets), set(subject.outcome_urls())
    pulls = {pull for url in urls if (pull := references.pull(url))}
    keys = {references.name(ticket).key for ticket in tickets}
    for change in store.changes.deliveries_under(keys):
        if not subject.runs or tickets.intersection(naming.tickets_of(store, change)):
            urls.add(change.url)
            pulls |= {references.Pull(change.repo, change.number)} if change.number else set()
    seen = [sighting.change for sighting in store.changes.sightings()]
    own = [c for c in seen if c.url in urls or c.id in urls or (c.number and (c.repo, c.number) in pulls)]
    ids = {change.id for change in own} | {commit for change in own for commit in change.commits or ()}
    return {key("change", change.id) for change in seen if change.id in ids}, sorted(urls)


def _report(store: Store, plan: _Plan, request: EraseRequest) -> Erased:
    extents = store.events.extents(plan.scopes).values()
    batches = [*(extent.first_batch for extent in extents), *(batch for *_, batch in plan.unfiled)]
    first = 1 if any(scope < 0 for scope in plan.scopes) else min(batches, default=1)
    backups = {b.path: b for b in store.backups.listed()}  # the last one made at each path
    return Erased(
        dry_run=request.dry_run,
        runs=len(plan.subject.runs),
        records=sum(extent.events for extent in extents) + len(plan.unfiled),
        other_runs=plan.subject.others_in(plan.scopes),
        backups=[HoldingBackup(b.path, b.at, is_there(b.path)) for b in backups.values() if b.last_batch >= first],
    )


def _carry_out(store: Store, plan: _Plan, request: EraseRequest, now: datetime) -> None:
    subject = plan.subject
    subject.drop_steps(plan.scopes, key("session", request.id) if request.kind == "session" else None)
    sealing.seal(store, plan.units, now, erased=True)
    sealing.drop_unfiled(store, [(event_id, body) for event_id, body, _ in plan.unfiled], now, erased=True)
    subject.strip(plan.urls)
    if store.changes.has_deliveries():
        matching.take_in_changes(store)
    if request.names:
        subject.rename(secrets.token_hex(16))
    detail = f"a {request.kind} with {display.counted(len(subject.runs), 'run')}" + _WITH_NAMES * request.names
    store.audit.add(AuditEntry(at=now, by=request.by, action="erase", detail=detail))
    store.seals.owe_rewrite()
    words = [name.encode(errors="replace") for name in (request.id, *subject.sessions)]
    for path in store.spool.unreadable():
        if any(map(path.read_bytes().__contains__, words)):
            path.unlink()


def _unquote(service: Service, quotes: list[str], names: set[str]) -> None:
    with service.gate.changing(), service.store.outbox.changing():
        unquote(service.store.db, quotes, names)
