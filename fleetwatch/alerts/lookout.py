"""Runs the rules, and keeps the alerts and their holds."""

from collections.abc import Callable
from datetime import datetime

from msgspec.structs import replace

from fleetwatch.alerts.gate import Gate
from fleetwatch.alerts.rules import Verdict, active_rules, group_keys, verdicts
from fleetwatch.config import Settings
from fleetwatch.model.alerts import Alert
from fleetwatch.store.store import Store


class Lookout:
    def __init__(self, store: Store, gate: Gate, clock: Callable[[], datetime]) -> None:
        self._store = store
        self._gate = gate
        self._clock = clock
        self.evaluated_at: datetime | None = None  # the end of the last pass

    def evaluate(self, settings: Settings) -> list[Alert]:
        """One pass of the rules. Returns the alerts that began."""
        alerts = self._store.alerts
        with self._gate.changing():
            now = self._clock()
            found = list(verdicts(self._store.db, settings, self._store.control.resumes(), now))
            rules = {rule.name: (set(group_keys(rule)), rule.action) for rule in active_rules(settings)}
            firing = []
            for alert in alerts.firing():
                if rules.get(alert.rule) == (set(alert.group), alert.action):
                    firing.append(alert)
                else:  # its rule was removed or changed
                    alerts.save(replace(alert, resolved_at=now))
            begun = [new for verdict in found if (new := self._apply(verdict, firing, now))]
        self.evaluated_at = now
        return begun

    def _apply(self, verdict: Verdict, firing: list[Alert], now: datetime) -> Alert | None:
        alert = verdict.alert
        if before := next((a for a in firing if (a.rule, a.group) == (verdict.rule, verdict.group)), None):
            after = continued(before, alert) if alert else replace(before, resolved_at=now)
            if after != before:
                self._store.alerts.save(after)
            return None
        if alert:
            self._store.alerts.save(alert)
            if alert.action == "pause":
                self._gate.hold_for(alert)
        return alert


def continued(firing: Alert, latest: Alert) -> Alert:
    return replace(latest, id=firing.id, since=firing.since, fired_at=firing.fired_at)
