"""The gate, with the holds that shut it and the alerts that place them."""

import secrets
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import datetime

from msgspec.structs import replace

from fleetwatch import display
from fleetwatch.config import Settings
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import GateAnswer, Hold, Resume, Scope
from fleetwatch.store.store import Store


def describe(hold: Hold) -> str:
    return f"{display.scope(hold.scope)}: {hold.reason} (by {hold.by}, {display.time(hold.at)})"


class Gate:
    """Answers from memory. Every change is committed before it shows."""

    def __init__(self, store: Store, clock: Callable[[], datetime]) -> None:
        self._store = store
        self._clock = clock
        self._changing = threading.Lock()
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
                for alert in self._store.alerts.firing():
                    if alert.action == "pause" and scope.items() <= alert.group.items():
                        self._store.alerts.save(replace(alert, resolved_at=now))
            self._holds = control.holds()
        return lifted

    @contextmanager
    def changing(self) -> Iterator[None]:
        """One transaction on alerts and holds. A pass of the rules cannot undo a resume made during it."""
        with self._changing:
            with self._store.db.transaction():
                yield
            self._holds = self._store.control.holds()

    def hold_for(self, alert: Alert) -> None:
        """Inside `changing`: shuts the gate for an alert that has just fired."""
        by = f"rule {alert.rule}"
        if not any((h.by, h.scope) == (by, alert.group) for h in self._holds):
            hold = Hold(
                id=alert.id, scope=alert.group, reason=alert.message, by=by, at=alert.fired_at, alert_id=alert.id
            )
            self._store.control.add_hold(hold)

    def tend(self, settings: Settings) -> None:
        """Starts and judges probes."""
