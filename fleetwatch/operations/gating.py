"""The gate: asking it, claiming work, and whether harnesses heed it."""

from contextlib import suppress
from datetime import datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct

from fleetwatch import display
from fleetwatch.gate import probes
from fleetwatch.gate.gate import Decision
from fleetwatch.ingest.record import MOST_LABELS
from fleetwatch.model.access import Caller
from fleetwatch.model.claims import Applicant
from fleetwatch.model.control import (
    SCOPE_KEYS,
    Ask,
    AuditEntry,
    GateAnswer,
    Hold,
    IgnoredHold,
    Probe,
    Progress,
    Scope,
    overlap,
    scope_key,
    ticket_of,
)
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import Filters, each_once
from fleetwatch.model.names import plain
from fleetwatch.model.times import EARLIEST, LATEST, moment_of
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service
from fleetwatch.store.files import Unwritable

_IGNORED_FOR = timedelta(hours=24)  # how long a run that ignored a hold is warned of
_LOCAL = Caller("operator")  # a command that has the database itself
COMMIT_WAIT_S = 2  # after this, as during an erasure, a claim is granted from memory and stored when it can be


class Scoped(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    agent: str | None = None
    deploy: str | None = None
    tenant: str | None = None
    ticket: str | None = None
    labels: dict[str, str] = {}

    @property
    def scope(self) -> Scope:
        named = [(key, value) for key in SCOPE_KEYS if (value := getattr(self, key)) is not None]
        labels = [(scope_key(plain(key).removeprefix("label.")), value) for key, value in self.labels.items()]
        scope = each_once((key, plain(value)) for key, value in (*named, *labels))
        # An unset shell variable must not widen a resume, nor slip a request past a hold.
        if empty := next((key for key, value in scope.items() if not value), None):
            raise UsageError(f"`{empty}` is empty: give it a value, or leave it out")
        if len(labels) > MOST_LABELS:
            raise UsageError(f"the limit is {MOST_LABELS} labels")
        return dict(scope)


class GateRequest(Scoped, frozen=True, kw_only=True):
    peek: bool = False  # nobody is about to take a ticket, so it does not count as a harness asking


class ClaimRequest(Scoped, frozen=True, kw_only=True):
    max_budget_usd: Annotated[float, Meta(ge=0, le=1e12)] | None = None


class Noted(Scoped, frozen=True, kw_only=True):
    reason: str
    by: str = "api"

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise UsageError("`reason` is empty: say why")
        if not self.by.strip():
            raise UsageError("`by` is empty: say who")


class Activity(Struct):
    last_asked_at: datetime | None
    asks: list[Ask]  # each agent's last, the newest first
    ignored: list[IgnoredHold]
    lines: list[str]  # the same in words: when a harness last asked, then a warning for each ignored hold


class Held(Struct, kw_only=True):
    """The holds on one scope."""

    scope: Scope
    holds: list[Hold]
    probe: Probe | None
    progress: Progress | None
    next_probe_at: datetime | None


class AuditRequest(Struct, frozen=True):
    filters: Filters = Filters()
    limit: Annotated[int, Meta(ge=0, le=10**12)] | None = None  # the newest so many


def _masked(service: Service, request: Scoped) -> Scope:
    if not (scope := request.scope):
        return scope
    from fleetwatch.ingest.masking_text import masked_scope  # its patterns, which a command with a server never needs

    return masked_scope(scope, service.settings)


@operation
def gate(service: Service, request: GateRequest, caller: Caller = _LOCAL) -> GateAnswer:
    return service.gate.admits(_masked(service, request), caller.tenant, harness=not request.peek)


@operation
def claim(service: Service, request: ClaimRequest, caller: Caller = _LOCAL) -> GateAnswer:
    applicant = _applicant(service, request, caller)
    answer, commit = service.gate.claim_at_once(applicant) or service.gate.claim(applicant)
    if commit:
        with suppress(TimeoutError):
            commit.result(COMMIT_WAIT_S if service.store.served else None)
        if (refusal := service.gate.claims.refusal) and not service.store.served:  # a command's memory ends with it
            raise Unwritable(refusal[1])
    return answer


def claim_at_once(service: Service, request: ClaimRequest, caller: Caller) -> Decision | None:
    """From memory, unless it would take a place in a probe."""
    return service.gate.claim_at_once(_applicant(service, request, caller))


def _applicant(service: Service, request: ClaimRequest, caller: Caller) -> Applicant:
    return Applicant(_masked(service, request), caller.token, caller.tenant, request.max_budget_usd)


@operation
def audit(service: Service, request: AuditRequest) -> list[AuditEntry]:
    """The oldest first. As with a hold, an entry matches unless it names a different value."""
    filters = request.filters
    if filters == Filters():
        return service.store.audit.entries(request.limit)
    filters.refuse_on_runs("entries of the audit log")
    now, scope = service.clock(), filters.scope
    since, until = moment_of("since", filters.since, now) or EARLIEST, moment_of("until", filters.until, now) or LATEST
    alert = service.store.alerts.meant(filters.alert).id if filters.alert else None
    found = [
        entry
        for entry in service.store.audit.entries()
        if since <= entry.at < until and overlap(entry.scope, scope) and alert in (None, entry.alert_id)
    ]
    return found if request.limit is None else found[max(0, len(found) - request.limit) :]


def held(service: Service) -> list[Held]:
    state, found = service.gate.state, []
    # Those on single tickets come last, so that many of them cannot push the fleet's off a page.
    for holds in sorted(probes.by_scope(state.holds), key=lambda holds: bool(ticket_of(holds[0].scope))):
        probe = next(filter(None, map(state.probe_of, holds)), None)
        times = [at for hold in holds if (at := probes.next_automatic(hold, state.holds))]
        found.append(
            Held(
                scope=holds[0].scope,
                holds=holds,
                probe=probe,
                progress=probes.progress(probe) if probe else None,
                next_probe_at=None if probe else max(times, default=None),
            )
        )
    return found


def activity(service: Service, *, with_runs: bool = True) -> Activity:
    """When harnesses last asked, and the runs that started in spite of a hold."""
    from fleetwatch.metrics import intake
    from fleetwatch.metrics.watched import Watched

    now, asks, ignored = service.clock(), service.gate.asks.latest(), []
    groups = probes.by_scope(service.gate.state.facing({}).holds) if with_runs else []
    tried = service.store.control.probes(now - _IGNORED_FOR) if groups else []
    for hold, *_ in groups:
        since = max(hold.at + intake.GRACE, now - _IGNORED_FOR)
        own = [probe for probe in tried if hold.id in probe.hold_ids]
        if found := intake.ignoring(service.store.db, Watched(service.settings, now), hold, since, own):
            ignored.append(found)
    last = asks[0].at if asks else None
    asked = f"A harness last asked the gate {display.age(last, now)}." if last else "No harness has asked the gate."
    return Activity(last, asks, ignored, [asked, *(_warning(found, now) for found in ignored)])


def _warning(ignored: IgnoredHold, now: datetime) -> str:
    return (
        f"{display.counted(ignored.runs, 'run')} started in spite of the hold on "
        f"{display.scope(ignored.hold.scope)}, the last {display.age(ignored.last_at, now)}."
    )
