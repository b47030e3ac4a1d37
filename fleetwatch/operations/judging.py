"""Runs the rules, and keeps the gate told of how far live data has been judged."""

import logging
import time
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial

from msgspec.structs import replace

from fleetwatch import display
from fleetwatch.ingest.watermark import WATERMARK
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import ITSELF, UNJUDGED, AuditEntry, Hold
from fleetwatch.model.times import EARLIEST, duration
from fleetwatch.operations.service import Service
from fleetwatch.store.backlog import Refusal
from fleetwatch.store.database import SERVED, UNJUDGED_SINCE
from fleetwatch.store.files import Unwritable

_NEEDED_JOBS = ("rules", "fold", "large sessions", "spool", "receiver", "parser")
_LIVE_FOR = timedelta(hours=1)
_RUNNING = 1  # as SERVED; a later value is when a command found that the server had died

log = logging.getLogger(__name__)


def judge(service: Service) -> list[Alert]:
    """One pass of the rules. Returns the alerts that began."""
    waiting = _waiting(service)
    begun = service.lookout.evaluate(service.settings)
    if (at := service.lookout.judged_at) and "large sessions" not in service.problems:
        service.gate.health.judged_through = min([at, *(since for since, _ in waiting)])
    return begun


def tend_claims(service: Service) -> None:
    service.gate.claims.tend(service.settings, service.clock(), service.gate.health.judged_through)


def _waiting(service: Service) -> list[tuple[datetime, str]]:
    """Since when live data has been kept from the rules, and by what."""
    store, found = service.store, []
    if refusal := store.backlog.refusal:
        found.append((refusal.since, f"it cannot be stored ({refusal.cause})"))
    if unstored := service.gate.claims.refusal:
        found.append((unstored[0], f"claims cannot be stored ({unstored[1]})"))
    if spooled := store.spool.waiting():
        since = service.clock() - timedelta(seconds=time.time() - spooled[0].written_ns / 1e9)
        found.append((since, "the server has a backlog of traces to read"))
    if unfolded := store.backlog.waiting_since:
        found.append((unfolded, "the server has a backlog of records to count"))
    return found


def find_cause(service: Service) -> None:
    """For the watchdog, so it reads only memory. /healthz fails for as long as the data is overdue."""
    health, problems, waiting = service.gate.health, service.problems.copy(), _waiting(service)
    causes = [cause for _, cause in waiting if "cannot" in cause]
    causes += [problems[job].removesuffix(".") for job in _NEEDED_JOBS if job in problems]
    if lookout := service.made_lookout:
        causes += [f"the rule {name} cannot be evaluated" for name in lookout.broken]
    causes += [cause for since, cause in waiting if health.judged_through and since <= health.judged_through]
    health.cause = next(iter(causes), "the rules have not finished a pass")
    if hold := health.overdue(service.settings, service.clock()):
        service.problems[UNJUDGED] = f"{hold.reason}."
    else:
        service.problems.pop(UNJUDGED, None)


class OutageAlerts:
    """An alert for each time that live data went unjudged. On a full disk it is stored, and sent, afterwards."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._hold: Hold | None = None
        self._firing = next((alert for alert in service.store.alerts.firing() if alert.rule == UNJUDGED), None)

    def step(self) -> None:
        service, now = self._service, self._service.clock()
        overdue = service.gate.health.overdue(service.settings, now)
        if overdue and not (self._hold or self._firing):
            self._hold = overdue
            log.error(display.printable(f"{overdue.reason}. The gate is {service.settings.when_unjudged}."))
        if hold := self._hold:
            alert = Alert(
                id=f"{round(hold.at.timestamp() * 1000):x}"[-10:],
                rule=UNJUDGED,
                group={},
                action="pause" if service.settings.when_unjudged == "closed" else "notify",
                metric=UNJUDGED,
                message=hold.reason,
                since=hold.at - duration(service.settings.unjudged_after),
                fired_at=hold.at,
                value=0,
                threshold=0,
                n=0,
            )
            self._record(alert, "pause", hold.reason)
            self._hold, self._firing = None, alert
        if self._firing and not overdue and service.made_lookout and service.made_lookout.judged_at:
            self._record(replace(self._firing, resolved_at=now), "resume", "live data is being judged again")
            self._firing = None

    def _record(self, alert: Alert, action: str, reason: str) -> None:
        store, at = self._service.store, alert.resolved_at or alert.fired_at
        with self._service.gate.changing():
            store.alerts.save(alert)
            if alert.action == "pause":
                store.audit.add(AuditEntry(at=at, by=ITSELF, action=action, reason=reason, alert_id=alert.id))


def start_serving(service: Service) -> None:
    """A restart must not reopen the gate: a supervisor restarts a server whose /healthz fails."""
    store, now = service.store, service.clock()
    service.gate.claims.recent()
    with suppress(Unwritable):  # ClickHouse is down, which shuts the gate in its own time
        store.events.restore_backlog(store.db.counter(WATERMARK), now - _LIVE_FOR)
    outages = (alert.since for alert in store.alerts.firing() if alert.rule == UNJUDGED)
    service.gate.health.judged_through = min([now, store.backlog.waiting_since or now, *outages])
    _set(service, UNJUDGED_SINCE, 0)
    try:
        (write := partial(service.store.db.set_counter, SERVED, _RUNNING))()
    except Unwritable as error:
        service.gate.health.judged_through = since = service.clock() - duration(service.settings.unjudged_after)
        service.store.backlog.refusal = Refusal(since, str(error), write)


def stop_serving(service: Service) -> None:
    _set(service, SERVED, 0)


def _set(service: Service, counter: str, value: int) -> None:
    try:
        if service.store.db.counter(counter) != value:
            service.store.db.set_counter(counter, value)
    except Unwritable as error:  # the gate must answer on a full disk too
        log.warning("%s", error)


def note_load(service: Service, after: int) -> None:
    """For a command with no server: runs from after this batch must be judged, if a rule could fire on them."""
    from fleetwatch.alerts.rules import active_rules
    from fleetwatch.alerts.verdicts import is_cap

    db, now = service.store.db, service.clock()
    reach = max([_LIVE_FOR, *(duration(rule.window) for rule in active_rules(service.settings) if is_cap(rule))])
    if service.store.derived.has_recent(after, now - min(reach, now - EARLIEST)):
        db.set_counter(UNJUDGED_SINCE, db.counter(UNJUDGED_SINCE) or int(now.timestamp()))


def vouch(service: Service, *, may_judge: bool) -> None:
    """For a command with no server. It runs the rules on what has waited too long, and knows a dead server."""
    db, now = service.store.db, service.clock()
    if db.counter(SERVED) == _RUNNING:
        _set(service, SERVED, round(now.timestamp()))
    if (died := db.counter(SERVED)) > _RUNNING:
        service.gate.health.judged_through = EARLIEST + timedelta(seconds=died)
        service.gate.health.cause = "the server of this database has died. Start `fleetwatch serve` again"
    loaded = db.counter(UNJUDGED_SINCE)
    if may_judge and loaded and now - EARLIEST - timedelta(seconds=loaded) >= duration(service.settings.unjudged_after):
        service.catch_up()
        service.lookout.evaluate(service.settings)
        tend_claims(service)
        _set(service, UNJUDGED_SINCE, 0)
