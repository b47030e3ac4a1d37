"""The gate: asking it, moving it, and whether harnesses heed it."""

from datetime import datetime, timedelta
from typing import Annotated

from msgspec import Meta, Struct

from fleetwatch import display
from fleetwatch.gate import probes
from fleetwatch.model.control import Ask, AuditEntry, GateAnswer, Hold, IgnoredHold, Probe, Progress, Scope, overlap
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import Filters, each_once
from fleetwatch.model.times import EARLIEST, LATEST, moment_of
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service

PROBE_PLACES = probes.PLACES
MOST_PLACES = 1000
_IGNORED_FOR = timedelta(hours=24)  # how long a run that ignored a hold is warned of


class Scoped(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    agent: str | None = None
    deploy: str | None = None
    tenant: str | None = None
    labels: dict[str, str] = {}

    @property
    def scope(self) -> Scope:
        named = {"agent": self.agent, "deploy": self.deploy, "tenant": self.tenant}
        scope = each_once([*((key, value) for key, value in named.items() if value is not None), *self.labels.items()])
        # An unset shell variable must not widen a resume, nor slip a request past a hold.
        if empty := next((key for key, value in scope.items() if not value.strip()), None):
            raise UsageError(f"`{empty}` is empty: give it a value, or leave it out")
        return dict(scope)


class GateRequest(Scoped, frozen=True, kw_only=True):
    peek: bool = False  # nobody is about to take a ticket, so it does not count as a harness asking


class ClaimRequest(Scoped, frozen=True, kw_only=True):
    ticket: str | None = None

    @property
    def scope(self) -> Scope:
        if self.ticket is None:
            return super().scope
        if not self.ticket.strip():
            raise UsageError("`ticket` is empty: give it a value, or leave it out")
        return super().scope | {"ticket": self.ticket.strip()}


class Noted(Scoped, frozen=True, kw_only=True):
    reason: str
    by: str = "api"

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise UsageError("`reason` is empty: say why")
        if not self.by.strip():
            raise UsageError("`by` is empty: say who")


class PauseRequest(Noted, frozen=True, kw_only=True):
    abort: bool = False


class ChangeRequest(Noted, frozen=True, kw_only=True):
    """A resume."""

    probe: int | bool = False  # how many tickets to try first; true is the usual number
    holds: tuple[str, ...] = ()  # ids: only these of the holds inside the scope

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.probe is not False and not 1 <= self.probe <= MOST_PLACES:
            raise UsageError(f"`probe` is a number of tickets from 1 to {MOST_PLACES:,}, not {self.probe}")


class Resumed(GateAnswer, kw_only=True):
    lifted: list[Hold]
    probed: list[Hold]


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


@operation
def gate(service: Service, request: GateRequest) -> GateAnswer:
    return service.gate.admits(request.scope, harness=not request.peek)


@operation
def claim(service: Service, request: ClaimRequest) -> GateAnswer:
    return claim_at_once(service, request) or service.gate.claim(request.scope)


def claim_at_once(service: Service, request: ClaimRequest) -> GateAnswer | None:
    """The answer, unless it must wait for a commit."""
    return service.gate.claim_at_once(request.scope)


def _masked(reason: str, service: Service) -> str:
    from fleetwatch.ingest.masking_rows import masked_text  # every reader with it, which `gate` must not wait for

    return masked_text(reason, service.settings)


@operation
def pause(service: Service, request: PauseRequest) -> GateAnswer:
    service.gate.pause(request.scope, _masked(request.reason, service), request.by, abort=request.abort)
    return service.gate.ask({})


@operation
def resume(service: Service, request: ChangeRequest) -> Resumed:
    lifted, probed, reason = [], [], _masked(request.reason, service)
    if request.probe:
        size = PROBE_PLACES if request.probe is True else request.probe
        probed = service.gate.probe(request.scope, size, reason, request.by, request.holds)
    else:
        lifted = service.gate.resume(request.scope, reason, request.by, request.holds)
    left = service.gate.ask({})
    return Resumed(left.open, left.reasons, left.holds, left.probes, lifted=lifted, probed=probed)


@operation
def audit(service: Service, request: AuditRequest) -> list[AuditEntry]:
    """The oldest first. As with a hold, an entry matches unless it names a different value."""
    filters = request.filters
    if filters == Filters():
        return service.store.audit.entries(request.limit)
    if unfit := [key for key in ("stop_reason", "finding", "fingerprint", "behind") if getattr(filters, key)]:
        raise UsageError(f"`{unfit[0]}` selects runs, and the audit log holds none")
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
    for holds in probes.by_scope(state.holds):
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

    now, asks, ignored = service.clock(), service.gate.asks.latest(), []
    groups = probes.by_scope(service.gate.state.holds) if with_runs else []
    tried = service.store.control.probes(now - _IGNORED_FOR) if groups else []
    for hold, *_ in groups:
        since = max(hold.at + intake.GRACE, now - _IGNORED_FOR)
        own = [probe for probe in tried if hold.id in probe.hold_ids]
        if found := intake.ignoring(service.store.db, service.select(Filters()), hold, since, own):
            ignored.append(found)
    last = asks[0].at if asks else None
    asked = f"A harness last asked the gate {display.age(last, now)}." if last else "No harness has asked the gate."
    return Activity(last, asks, ignored, [asked, *(_warning(found, now) for found in ignored)])


def _warning(ignored: IgnoredHold, now: datetime) -> str:
    return (
        f"{display.counted(ignored.runs, 'run')} started in spite of the hold on "
        f"{display.scope(ignored.hold.scope)}, the last {display.age(ignored.last_at, now)}."
    )
