"""Runs the rules, and keeps the alerts and their holds."""

import threading
from collections.abc import Callable
from datetime import datetime, timedelta

from msgspec.structs import replace

from fleetwatch.alerts import baselines, quarantine
from fleetwatch.alerts.evaluator import Evaluator, Interventions, changes
from fleetwatch.alerts.rules import active_rules, group_keys
from fleetwatch.alerts.verdicts import FRESH, Key, Verdict, key_of
from fleetwatch.config import Settings
from fleetwatch.gate.evidence import for_provider_errors
from fleetwatch.gate.gate import Gate
from fleetwatch.gate.ledger import hold_of
from fleetwatch.ingest.watermark import WATERMARK
from fleetwatch.metrics import intake, watched
from fleetwatch.metrics.watched import Watched, micros
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import Hold, Resume, Scope, folded, overlap
from fleetwatch.store.store import Store

_IDLE = timedelta(seconds=5)  # with nothing new, only the clock can change a verdict


class Lookout:
    def __init__(self, store: Store, gate: Gate, clock: Callable[[], datetime]) -> None:
        self._store = store
        self._gate = gate
        self._clock = clock
        self._reading = threading.Lock()  # guards the next three
        self._evaluator = Evaluator(store)
        self._last: tuple[object, datetime, list[Verdict]] | None = None
        self._applied: list[Verdict] | None = None
        self._watched_from: dict[Key, int] = {}  # when each group's silence was last seen not to be a breach
        self.evaluated_at: datetime | None = None  # the end of the last pass
        self.judged_at: datetime | None = None  # and of the last in which every rule that pauses could be evaluated
        self.broken: list[str] = []  # the rules that pause, cannot be evaluated, and are not snoozed

    @property
    def moved_at(self) -> float:
        return self._evaluator.moved_at

    def interventions(self, now: datetime) -> Interventions:
        alerts, state = self._store.alerts, self._gate.state
        tried = [hold for hold in state.holds if hold.last_probe or state.probe_of(hold)]
        told = {key_of(alert) for alert in alerts.ended_about(baselines.CEILINGS)}
        return Interventions(self._store.control.resumes(), state.holds, alerts.snoozes(now), tried, told)

    def accepted_by(self, settings: Settings, resume: Resume) -> list[str]:
        """What this resume would make usual, in words."""
        done = self.interventions(resume.at)
        verdicts = self.verdicts(settings, done._replace(resumes=[*done.resumes, resume]), resume.at)
        return baselines.accepted(verdicts, micros(resume.at))

    def verdicts(self, settings: Settings, interventions: Interventions, now: datetime) -> list[Verdict]:
        with self._reading:
            inputs = settings, interventions, self._store.db.counter(WATERMARK)
            if not (self._last and self._last[0] == inputs and timedelta() <= now - self._last[1] < _IDLE):
                self._last = inputs, now, self._evaluator.verdicts(settings, interventions, now)
            return self._last[2]

    def evaluate(self, settings: Settings) -> list[Alert]:
        """One pass of the rules. Returns the alerts that began."""
        now, begun = self._clock(), []
        interventions = self.interventions(now)
        verdicts = self.verdicts(settings, interventions, now)
        if verdicts is not self._applied:
            with self._gate.changing():
                if self.interventions(self._clock()) != interventions:
                    return []  # a resume or a snooze came meanwhile: the next pass has it
                begun = self._apply(settings, verdicts, interventions, now)
            self._applied = verdicts
        snoozed = {snooze.rule for snooze in interventions.snoozes}
        failed = {rule.name for rule, _, reading in verdicts if reading.result == "error" and rule.action == "pause"}
        self.evaluated_at, self.broken = now, sorted(failed - snoozed)
        if not self.broken:
            self.judged_at = now
        return begun

    def _apply(
        self, settings: Settings, verdicts: list[Verdict], interventions: Interventions, now: datetime
    ) -> list[Alert]:
        firing = self._store.alerts.firing()
        found = changes(settings, verdicts, firing, interventions, now)
        unwatched = self._unwatched(verdicts, now)
        begun = [alert for alert in found.begun if key_of(alert) not in unwatched and self._is_live(settings, alert)]
        for alert in (*found.resolved, *(alert for alert in found.going_on if alert not in firing), *begun):
            self._store.alerts.save(alert)
        for alert in begun:
            if alert.subject == quarantine.SUBJECT:
                self._gate.ledger.hold_for(alert, replace(hold_of(alert), quarantine=True))
            elif alert.action == "pause":
                provider_failed = for_provider_errors(self._store, settings, alert)
                self._gate.ledger.hold_for(alert, self._hold(settings, alert), provider_failed=provider_failed)
        for hold in interventions.holds:
            if hold.deferred and not _still_applies(hold, verdicts, interventions):
                self._gate.ledger.lift_deferred(hold)
        return begun

    def _is_live(self, settings: Settings, alert: Alert) -> bool:
        """A long window holds history too. That pages nobody, unless it is money against a cap."""
        rule = next((rule for rule in active_rules(settings) if rule.name == alert.rule), None)
        if not rule or rule.test != "threshold" or alert.cap or alert.broken:
            return True
        runs = Watched(settings, alert.fired_at)
        return watched.has_settled(self._store.db, runs.where(runs.matching(alert.group)), micros(runs.now) - FRESH)

    def _hold(self, settings: Settings, alert: Alert) -> Hold:
        """It is not narrowed to a deploy that the workers know by another name, since they would pass it."""
        keys = next(group_keys(rule) for rule in active_rules(settings) if rule.name == alert.rule)
        if part := {key: value for key, value in alert.group.items() if key not in keys}:
            runs, whole = Watched(settings, alert.fired_at), {key: alert.group[key] for key in keys}
            ids = set(watched.claim_ids(self._store.db, runs.where(runs.matching(alert.group)), micros(alert.since)))
            would_pass = any(claim.id in ids and not overlap(part, claim.scope) for claim in self._gate.claims.recent())
            if would_pass or (not ids and self._asks_under_another_name(whole, part)):
                return replace(hold_of(alert), scope=whole)
        return hold_of(alert)

    def _asks_under_another_name(self, whole: Scope, part: Scope) -> bool:
        """Whether a harness gives one of these keys a value that no run has."""
        asked = [folded(ask.scope) for ask in self._gate.asks.latest() if overlap(whole, ask.scope)]
        names = {(key, scope[key]) for scope in asked for key in part if key in scope}
        return any(value not in intake.values(self._store.db, key, value) for key, value in names)

    def _unwatched(self, verdicts: list[Verdict], now: datetime) -> set[Key]:
        """Silences that were too long already when their runs were first seen. That is the end of an archive."""
        silent = [v for v in verdicts if v.rule.test == "no_runs" and v.reading.result != "error"]
        for verdict in silent:
            if verdict.reading.result != "breached":
                self._watched_from[verdict.key] = micros(now)
        return {v.key for v in silent if not v.reading.since <= self._watched_from.get(v.key, -1) <= v.reading.at}


def _still_applies(hold: Hold, verdicts: list[Verdict], done: Interventions) -> bool:
    """Whether a hold's cap is still exceeded, or may be."""
    own = ((group, reading.result) for rule, group, reading in verdicts if rule.name == hold.rule)
    return any(
        result == "error" or (result == "breached" and group == hold.scope) for group, result in own
    ) and not any(snooze.covers(hold.rule or "", hold.scope) for snooze in done.snoozes)
