"""The gate, with the holds that shut it and the alerts that place them."""

import secrets
import threading
from collections.abc import Callable
from datetime import datetime

from msgspec.structs import replace

from fleetwatch import display
from fleetwatch.alerts.rules import Verdict, active_rules, group_keys, verdicts
from fleetwatch.config import Settings
from fleetwatch.model.control import Alert, GateAnswer, Hold, Resume, Scope
from fleetwatch.store.store import Store


def describe(hold: Hold) -> str:
    return f"{display.scope(hold.scope)}: {hold.reason} (by {hold.by}, {display.time(hold.at)})"


class Gate:
    """Answers from memory. Every change is committed before it shows."""

    def __init__(self, store: Store, clock: Callable[[], datetime]) -> None:
        self._store = store
        self._clock = clock
        self._changing = threading.Lock()  # so that a pass of the rules cannot undo a resume made during it
        self._holds = store.control.holds()

    def ask(self, scope: Scope) -> GateAnswer:
        """A hold blocks a request unless the request names a different value for one of the hold's keys."""
        holds = [h for h in self._holds if all(scope.get(key, value) == value for key, value in h.scope.items())]
        return GateAnswer(not holds, [describe(hold) for hold in holds], holds)

    def pause(self, scope: Scope, reason: str, by: str, *, abort: bool = False) -> Hold:
        hold = Hold(id=secrets.token_hex(5), scope=scope, reason=reason, by=by, at=self._clock(), abort=abort)
        with self._changing:
            self._store.control.add_hold(hold)
            self._holds = [*self._holds, hold]
        return hold

    def resume(self, scope: Scope, reason: str, by: str) -> list[Hold]:
        """Lifts the holds inside the scope, and ends the alerts that placed them."""
        control = self._store.control
        with self._changing:
            now = self._clock()
            lifted = [hold for hold in self._holds if scope.items() <= hold.scope.items()]
            with self._store.db.transaction():
                control.add_resume(Resume(scope=scope, reason=reason, by=by, at=now), lifted)
                for alert in control.firing():
                    if alert.action == "pause" and scope.items() <= alert.group.items():
                        control.save_alert(replace(alert, resolved_at=now))
            self._holds = control.holds()
        return lifted

    def evaluate(self, settings: Settings) -> list[Alert]:
        """One pass of the rules. Returns the alerts that began. Only `resume` lifts the holds that they place."""
        control = self._store.control
        with self._changing:
            now = self._clock()
            found = list(verdicts(self._store.db, settings, control.resumes(), now))
            rules = {rule.name: (set(group_keys(rule)), rule.action) for rule in active_rules(settings)}
            firing = []
            with self._store.db.transaction():
                for alert in control.firing():
                    if rules.get(alert.rule) == (set(alert.group), alert.action):
                        firing.append(alert)
                    else:  # its rule was removed or changed
                        control.save_alert(replace(alert, resolved_at=now))
                begun = [new for verdict in found if (new := self._apply(verdict, firing, now))]
            self._holds = control.holds()
        return begun

    def _apply(self, verdict: Verdict, firing: list[Alert], now: datetime) -> Alert | None:
        control, alert = self._store.control, verdict.alert
        if before := next((a for a in firing if (a.rule, a.group) == (verdict.rule, verdict.group)), None):
            after = continued(before, alert) if alert else replace(before, resolved_at=now)
            if after != before:
                control.save_alert(after)
            return None
        if alert:
            control.save_alert(alert)
            by = f"rule {alert.rule}"
            if alert.action == "pause" and not any((h.by, h.scope) == (by, alert.group) for h in self._holds):
                hold = Hold(id=alert.id, scope=alert.group, reason=alert.message, by=by, at=now, alert_id=alert.id)
                control.add_hold(hold)
        return alert


def continued(firing: Alert, latest: Alert) -> Alert:
    return replace(latest, id=firing.id, since=firing.since, fired_at=firing.fired_at)
