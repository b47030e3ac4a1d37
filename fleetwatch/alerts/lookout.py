"""Runs the rules, and keeps the alerts and their holds."""

import threading
from collections.abc import Callable
from datetime import datetime, timedelta

from fleetwatch.alerts.evaluator import Evaluator, Interventions, changes
from fleetwatch.alerts.verdicts import Key, Verdict, key_of
from fleetwatch.config import Settings
from fleetwatch.gate.evidence import for_provider_errors
from fleetwatch.gate.gate import Gate
from fleetwatch.ingest.watermark import WATERMARK
from fleetwatch.metrics.watched import micros
from fleetwatch.model.alerts import Alert
from fleetwatch.store.store import Store

_IDLE = timedelta(seconds=5)  # with nothing new, only the clock can change a verdict


class Lookout:
    def __init__(self, store: Store, gate: Gate, clock: Callable[[], datetime]) -> None:
        self._store = store
        self._gate = gate
        self._clock = clock
        self._reading = threading.Lock()  # guards the next three
        self._evaluator = Evaluator(store.db)
        self._last: tuple[object, datetime, list[Verdict]] | None = None
        self._applied: list[Verdict] | None = None
        self._watched_from: dict[Key, int] = {}  # when each group's silence was last seen not to be a breach
        self.evaluated_at: datetime | None = None  # the end of the last pass

    @property
    def moved_at(self) -> float:
        return self._evaluator.moved_at

    def interventions(self, now: datetime) -> Interventions:
        return Interventions(self._store.control.resumes(), self._gate.state.holds, self._store.alerts.snoozes(now))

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
        self.evaluated_at = now
        return begun

    def _apply(
        self, settings: Settings, verdicts: list[Verdict], interventions: Interventions, now: datetime
    ) -> list[Alert]:
        firing = self._store.alerts.firing()
        found = changes(settings, verdicts, firing, interventions.snoozes, now)
        unwatched = self._unwatched(verdicts, now)
        begun = [alert for alert in found.begun if key_of(alert) not in unwatched]
        for alert in (*found.resolved, *(alert for alert in found.going_on if alert not in firing), *begun):
            self._store.alerts.save(alert)
        for alert in begun:
            if alert.action == "pause":
                self._gate.hold_for(alert, provider_failed=for_provider_errors(self._store, settings, alert))
        return begun

    def _unwatched(self, verdicts: list[Verdict], now: datetime) -> set[Key]:
        """Silences that were too long already when their runs were first seen. That is the end of an archive."""
        silent = [v for v in verdicts if v.rule.test == "no_runs" and v.reading.result != "error"]
        for verdict in silent:
            if verdict.reading.result != "breached":
                self._watched_from[verdict.key] = micros(now)
        return {v.key for v in silent if not v.reading.since <= self._watched_from.get(v.key, -1) <= v.reading.at}
