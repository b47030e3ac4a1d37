"""The gate on a full disk: it goes on answering, and can still be shut, but not opened."""

import secrets
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

from fleetwatch.alerts.asks import Asks
from fleetwatch.alerts.gate import Gate, State
from fleetwatch.config import Settings
from fleetwatch.model.control import Hold, Scope, inside
from fleetwatch.store.files import Unwritable
from fleetwatch.store.store import Store


class _Asks(Asks):
    def store(self) -> None:
        with suppress(Unwritable):  # the answer matters more than the note that it was asked for
            super().store()


class FailSafeGate(Gate):
    def __init__(self, store: Store, clock: Callable[[], datetime]) -> None:
        super().__init__(store, clock)
        self.asks = _Asks(store.control)
        self.unstored: list[Hold] = []  # in force, and committed with the next change that can be

    def pause(self, scope: Scope, reason: str, by: str, *, abort: bool = False) -> Hold:
        try:
            return super().pause(scope, reason, by, abort=abort)
        except Unwritable as error:
            if not self._store.outbox.served:  # a command's memory ends with it
                raise
            hold = Hold(id=secrets.token_hex(5), scope=scope, reason=reason, by=by, at=self._clock(), abort=abort)
            with self._changing:
                if not any((held.scope, held.abort) == (scope, abort) for held in self.unstored):
                    self.unstored.append(hold)
                    probes = [probe for probe in self.state.probes if not inside(probe.scope, scope)]
                    self.state = State([*self.state.holds, hold], probes)
            raise Unwritable(
                f"intake is paused, but a restart would lose the pause until there is room to store it: {error}"
            ) from None

    @contextmanager
    def _committing(self) -> Iterator[None]:
        if self.unstored:
            with super()._committing():
                for hold in self.unstored:
                    self._ledger.place(hold)
                    stored = self._stored()
                    for probe in (probe for probe in stored.probes if inside(probe.scope, hold.scope)):
                        self._ledger.cancel(probe, stored.holds_of(probe), hold)
            self.unstored = []
        with super()._committing():
            yield

    def tend(self, settings: Settings) -> None:
        if self.unstored:
            with self.changing():
                pass
        super().tend(settings)
