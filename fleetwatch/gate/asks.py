"""When each agent's harness last asked the gate: a pause that nobody reads is no pause."""

from contextlib import suppress

from fleetwatch.model.control import Ask
from fleetwatch.store.control import Control
from fleetwatch.store.files import Unwritable

_AGENTS_KEPT = 200


class Asks:
    """Noted in memory with no lock, and stored a little later."""

    def __init__(self, control: Control) -> None:
        self._control = control
        self._stored = control.asks()
        self._last = {ask.scope.get("agent"): ask for ask in self._stored}

    def note(self, ask: Ask) -> None:
        self._last[ask.scope.get("agent")] = ask

    def latest(self) -> list[Ask]:
        """The newest first."""
        return sorted(self._last.copy().values(), key=lambda ask: ask.at, reverse=True)

    def store(self) -> None:
        latest = self.latest()
        for ask in latest[_AGENTS_KEPT:]:
            self._last.pop(ask.scope.get("agent"), None)
        if (kept := latest[:_AGENTS_KEPT]) != self._stored:
            with suppress(Unwritable):  # the answer matters more than the note that it was asked for
                self._control.save_asks(kept)
                self._stored = kept
