"""The rules, their alerts, snoozes and the back-test."""

import secrets
from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Literal

from msgspec import Struct
from msgspec.structs import asdict, replace

from fleetwatch import display
from fleetwatch.alerts import rules
from fleetwatch.alerts.backtest import Backtest, Timeline
from fleetwatch.alerts.evaluator import Control, Evaluator, changes, is_news
from fleetwatch.alerts.verdicts import Verdict
from fleetwatch.config import Rule, Settings, suggestion
from fleetwatch.ingest.masking_rows import masked_text
from fleetwatch.metrics.watched import micros
from fleetwatch.model.alerts import Alert, Result, Snooze
from fleetwatch.model.control import AuditEntry, Scope, inside, overlap
from fleetwatch.model.errors import NotFound, UsageError
from fleetwatch.model.filters import Filters
from fleetwatch.model.times import duration, moment
from fleetwatch.operations.gating import GateRequest
from fleetwatch.operations.service import Service, operation

LONGEST_SNOOZE = timedelta(days=30)
_WORST_FIRST: tuple[Result, ...] = ("error", "breached", "healthy", "too_little_data")


class RuleSet(Struct, frozen=True):
    """Rules to use in place of the settings' own."""

    rules: tuple[Rule, ...]
    default_rules: bool = True


class CheckRequest(Struct, frozen=True):
    at: str | None = None
    rules: RuleSet | None = None


def _settings(service: Service, wanted: RuleSet | None) -> Settings:
    settings = service.settings if wanted is None else replace(service.settings, **asdict(wanted))
    rules.validate(settings)
    return settings


def _moment(name: str, text: str | None, now: datetime) -> datetime | None:
    try:
        return moment(text, now) if text else None
    except ValueError as error:
        raise UsageError(f"{name}: {error}") from None


def _verdicts(service: Service, request: CheckRequest) -> tuple[Settings, datetime, Control, list[Verdict]]:
    settings, present = _settings(service, request.rules), service.clock()
    now = _moment("at", request.at, present) or present
    control = service.lookout.control(now)
    if request.at:
        control = control._replace(resumes=[resume for resume in control.resumes if resume.at <= now])
    elif settings == service.settings:
        return settings, now, control, service.lookout.verdicts(settings, control, now)
    return settings, now, control, Evaluator(service.store.db).verdicts(settings, control, now)


@operation
def check(service: Service, request: CheckRequest) -> list[Alert]:
    """The alerts that would be firing after a pass of the live loop."""
    settings, now, control, verdicts = _verdicts(service, request)
    # A stored alert says nothing of another rule that has its name.
    same = {rule.name for rule in rules.active_rules(settings) if rule in rules.active_rules(service.settings)}
    firing = [alert for alert in service.store.alerts.firing() if alert.fired_at <= now and alert.rule in same]
    found = changes(settings, verdicts, firing, control.snoozes, now)
    return [*found.going_on, *found.begun]


class GroupResult(Struct):
    group: Scope
    result: Result
    message: str


class RuleState(Struct, kw_only=True):
    name: str
    action: Literal["pause", "notify"]
    default: bool
    sentence: str
    result: Result  # the worst of its groups'
    groups: list[GroupResult]
    snoozes: list[Snooze]


@operation
def list_rules(service: Service, request: CheckRequest) -> list[RuleState]:
    settings, now, control, verdicts = _verdicts(service, request)
    found = []
    for rule in rules.active_rules(settings):
        groups: dict[str, GroupResult] = {}
        for _, group, reading in (verdict for verdict in verdicts if verdict.rule == rule):
            result = GroupResult(group, reading.result, reading.message)
            if reading.result == "breached" and not is_news(rule, reading, micros(now)):
                result = GroupResult(group, "too_little_data", f"nothing recent; last: {reading.message}")
            if result.result == "breached" or repr(group) not in groups:
                groups[repr(group)] = result
        ranked = sorted(groups.values(), key=lambda group: _WORST_FIRST.index(group.result))
        state = RuleState(
            name=rule.name,
            action=rule.action,
            default=rule not in settings.rules,
            sentence=rules.sentence(rule),
            result=ranked[0].result if ranked else "too_little_data",
            groups=ranked,
            snoozes=[snooze for snooze in control.snoozes if snooze.rule == rule.name],
        )
        found.append(state)
    return found


class AlertsRequest(Struct, frozen=True, kw_only=True):
    filters: Filters = Filters()
    rule: str | None = None
    firing: bool = False


@operation
def list_alerts(service: Service, request: AlertsRequest) -> list[Alert]:
    """The oldest first: those that were firing in the period, and whose group the filters do not rule out."""
    filters, now = request.filters, service.clock()
    since, until = _moment("since", filters.since, now), _moment("until", filters.until, now)
    if unfit := next((key for key in ("stop_reason", "finding", "behind") if getattr(filters, key)), None):
        raise UsageError(f"`{unfit}` selects runs, not alerts")
    named = {key: getattr(filters, key) for key in ("agent", "deploy", "tenant", "model", "ticket")} | filters.labels
    scope: Scope = {key: value or None for key, value in named.items() if value is not None}
    return [
        alert
        for alert in (service.store.alerts.firing() if request.firing else service.store.alerts.history())
        if overlap(scope, alert.group)
        and request.rule in (None, alert.rule)
        and filters.alert in (None, alert.id)
        and filters.fingerprint in (None, alert.fingerprint)
        and not (since and alert.resolved_at and alert.resolved_at < since)
        and not (until and alert.fired_at >= until)
    ]


class SnoozeRequest(GateRequest, frozen=True, kw_only=True):
    rule: str
    duration: str | None = None  # None ends the rule's snoozes inside the scope
    reason: str = ""
    by: str = "api"


@operation
def snooze(service: Service, request: SnoozeRequest) -> list[Snooze]:
    """Returns the snoozes that are now in force."""
    request = replace(request, reason=masked_text(request.reason, service.settings))
    store, scope = service.store, request.scope
    wanted = None if request.duration is None else _new_snooze(service, request, request.duration)
    with service.gate.changing():
        now = service.clock()
        own = [old for old in store.alerts.snoozes(now) if old.rule == request.rule]
        ended = [old for old in own if (old.scope == scope if wanted else inside(old.scope, scope))]
        if not (wanted or ended):
            raise NotFound(f"{request.rule} is not snoozed for {display.scope(scope)}")
        for changed in (*(replace(old, until=now) for old in ended), *filter(None, [wanted])):
            store.alerts.save_snooze(changed)
        detail = f"{request.rule}, until {display.time(wanted.until)}" if wanted else request.rule
        action = "snooze" if wanted else "unsnooze"
        store.audit.add(
            AuditEntry(at=now, by=request.by, action=action, scope=scope, reason=request.reason, detail=detail)
        )
    return store.alerts.snoozes(now)


def _new_snooze(service: Service, request: SnoozeRequest, length: str) -> Snooze:
    named, now = {rule.name: rule for rule in rules.active_rules(service.settings)}, service.clock()
    if request.rule not in named:
        raise UsageError(f"no rule is named `{request.rule}`{suggestion(request.rule, [*named])}")
    keys = rules.group_keys(named[request.rule])
    if other := next((key for key in request.scope if key not in keys), None):
        raise UsageError(f"{request.rule} judges {' and '.join(keys) or 'the whole fleet'}, not each {other}")
    if not (request.reason.strip() and request.by.strip()):
        raise UsageError("a snooze needs a `reason`, and who it is `by`")
    try:
        if (lasts := duration(length)) > LONGEST_SNOOZE:
            raise ValueError(f"a snooze lasts at most {LONGEST_SNOOZE.days} days; for longer, turn the rule off")
    except ValueError as error:
        raise UsageError(f"for: {error}") from None
    said = {"rule": request.rule, "reason": request.reason, "by": request.by}
    return Snooze(id=secrets.token_hex(5), scope=request.scope, at=now, until=now + lasts, **said)


class BacktestRequest(Struct, frozen=True):
    filters: Filters = Filters()
    rules: RuleSet | None = None


class Toll(Struct, kw_only=True):
    """What some simulated alerts would have done. Time and runs that two pauses share count once."""

    firings: int
    minutes_paused: float
    runs_held_back: int
    spend_held_back_usd: float | None
    estimated_spend_saved_usd: float | None  # on the runs held back that did not succeed


class Backtested(Toll, kw_only=True):
    since: datetime | None
    until: datetime
    alerts: list[Alert]
    rules: dict[str, Toll]


@operation
def backtest(service: Service, request: BacktestRequest) -> Backtested:
    settings, filters, now = _settings(service, request.rules), request.filters, service.clock()
    since, until = _moment("since", filters.since, now), min(_moment("until", filters.until, now) or now, now)
    if since and since >= until:
        raise UsageError("since: it is not before the end of the period")
    timeline = Timeline(max(micros(since), 0) if since else 0, micros(until), service.lookout.control(until))
    # The runs before the period are read too: the rules learn from them.
    replay = Backtest(service.store.db, settings, service.select(replace(filters, since=None, until=None)), timeline)
    alerts = replay.alerts()
    held = {alert.id: replay.held_back(alert, until) for alert in alerts if alert.action == "pause"}

    def toll(some: list[Alert]) -> Toll:
        pauses = [alert for alert in some if alert.id in held]
        runs = {run_id: (cost, succeeded) for alert in pauses for run_id, cost, succeeded in held[alert.id]}
        priced = [run for run in runs.values() if run[0] is not None]
        known = bool(priced or not runs)
        return Toll(
            firings=len(some),
            minutes_paused=_minutes((alert.fired_at, alert.resolved_at or until) for alert in pauses),
            runs_held_back=len(runs),
            spend_held_back_usd=round(sum(cost for cost, _ in priced), 6) if known else None,
            estimated_spend_saved_usd=round(sum(cost for cost, ok in priced if ok is False), 6) if known else None,
        )

    tolls = {rule.name: toll([a for a in alerts if a.rule == rule.name]) for rule in rules.active_rules(settings)}
    return Backtested(since=since, until=until, alerts=alerts, rules=tolls, **asdict(toll(alerts)))


def _minutes(periods: Iterable[tuple[datetime, datetime]]) -> float:
    """Of periods in the order of their starts."""
    total, reached = timedelta(), None
    for start, end in periods:
        start = max(start, reached or start)
        reached = max(start, end)
        total += reached - start
    return round(total.total_seconds() / 60, 1)
