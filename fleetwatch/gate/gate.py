"""The gate, with the holds that shut it and the probes that try them."""

import secrets
import threading
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from datetime import datetime
from typing import NamedTuple

from msgspec.structs import replace

from fleetwatch import display
from fleetwatch.config import Settings
from fleetwatch.gate import probes
from fleetwatch.gate.asks import Asks
from fleetwatch.gate.ledger import Ledger
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import Ask, GateAnswer, Hold, Probe, Scope, inside, overlap
from fleetwatch.model.errors import NotFound
from fleetwatch.store.files import Unwritable
from fleetwatch.store.store import Store


class State(NamedTuple):
    holds: list[Hold]
    probes: list[Probe]  # under way

    def facing(self, scope: Scope) -> "State":
        """A hold blocks a request unless the request names a different value for one of the hold's keys."""
        return State(
            [hold for hold in self.holds if overlap(hold.scope, scope)],
            [probe for probe in self.probes if overlap(probe.scope, scope)],
        )

    def probe_of(self, hold: Hold) -> Probe | None:
        return next((probe for probe in self.probes if hold.id in probe.hold_ids), None)

    def holds_of(self, probe: Probe) -> list[Hold]:
        return [hold for hold in self.holds if hold.id in probe.hold_ids]

    def admits(self, scope: Scope) -> bool:
        return all((probe := self.probe_of(hold)) and probes.admits(probe, scope) for hold in self.holds)

    def places_needed(self, scope: Scope) -> list[Probe]:
        return [probe for probe in self.probes if not probes.has_place(probe, scope)] if self.admits(scope) else []

    def answer(self, is_open: bool) -> GateAnswer:
        # A hold that stopped running work must not stop its own probe's.
        holds = [replace(hold, abort=False) if self.probe_of(hold) else hold for hold in self.holds]
        return GateAnswer(is_open, [*map(self._describe, holds)], holds, [*map(probes.progress, self.probes)])

    def _describe(self, hold: Hold) -> str:
        text = f"{display.scope(hold.scope)}: {hold.reason} (by {hold.by}, {display.time(hold.at)})"
        if probe := self.probe_of(hold):
            return f"probing, {probes.progress(probe)}; {text}"
        again = hold.probe_at and probes.next_automatic(hold, self.holds)
        return "; ".join(filter(None, (hold.last_probe, text, f"next probe {display.time(again)}" if again else None)))


class Gate:
    """Answers from memory. Every change is committed, with its audit entry, before it shows.

    But for one: on a full disk a server's gate can still be shut, though not opened.
    """

    def __init__(self, store: Store, clock: Callable[[], datetime]) -> None:
        self._store = store
        self._clock = clock
        self._changing = threading.Lock()
        self._ledger = Ledger(store, clock)
        self.asks = Asks(store.control)
        self.unstored: list[Hold] = []  # in force, and committed with the next change that can be
        self.state = self._stored()  # only ever replaced whole, so that it is read with no lock

    def _stored(self) -> State:
        return State(self._store.control.holds(), self._store.control.probes())

    def ask(self, scope: Scope) -> GateAnswer:
        """How things stand: paused while any hold does, probed or not."""
        facing = self.state.facing(scope)
        return facing.answer(not facing.holds)

    def admits(self, scope: Scope, *, harness: bool) -> GateAnswer:
        """What a claim would be told. It takes no place."""
        facing = self.state.facing(scope)
        return self._told(facing, scope) if harness else facing.answer(facing.admits(scope))

    def claim_at_once(self, scope: Scope) -> GateAnswer | None:
        """From memory; None if the claim may take a place, which needs a commit."""
        facing = self.state.facing(scope)
        return None if facing.places_needed(scope) else self._told(facing, scope)

    def claim(self, scope: Scope) -> GateAnswer:
        """Takes a place in the probe of every hold that blocks it, or in none."""
        with self._changing:
            if answer := self.claim_at_once(scope):
                return answer
            with self._committing():
                for probe in self.state.facing(scope).places_needed(scope):
                    self._ledger.give_place(probe, scope)
            self.asks.note(Ask(at=self._clock(), scope=scope, open=True))
            return self.state.facing(scope).answer(True)

    def _told(self, facing: State, scope: Scope) -> GateAnswer:
        is_open = facing.admits(scope)
        self.asks.note(Ask(at=self._clock(), scope=scope, open=is_open))
        return facing.answer(is_open)

    def pause(self, scope: Scope, reason: str, by: str, *, abort: bool = False) -> Hold:
        with self._changing:
            hold = Hold(id=secrets.token_hex(5), scope=scope, reason=reason, by=by, at=self._clock(), abort=abort)
            try:
                with self._committing():
                    self._ledger.pause(hold)
            except Unwritable as error:
                if not self._store.served:  # a command's memory ends with it
                    raise
                self._hold_in_memory(hold)
                raise Unwritable(
                    f"intake is paused, but a restart would lose the pause until there is room to store it: {error}"
                ) from None
        return hold

    def _hold_in_memory(self, hold: Hold) -> None:
        if not any((held.scope, held.abort) == (hold.scope, hold.abort) for held in self.unstored):
            self.unstored.append(hold)
            spared = [probe for probe in self.state.probes if not inside(probe.scope, hold.scope)]
            self.state = State([*self.state.holds, hold], spared)

    def resume(self, scope: Scope, reason: str, by: str, only: Collection[str] = ()) -> list[Hold]:
        """Lifts the holds inside the scope, or `only` those with these ids, and ends their alerts and probes."""
        with self.changing():
            lifted = self._chosen(scope, only)
            for holds in probes.by_scope(lifted) if only else [lifted]:
                self._ledger.resume(holds[0].scope if only else scope, holds, reason, by)
        return lifted

    def probe(self, scope: Scope, size: int, reason: str, by: str, only: Collection[str] = ()) -> list[Hold]:
        """Tries the holds that `resume` would lift."""
        with self.changing():
            tried = self._chosen(scope, only)
            for holds in probes.by_scope(tried):
                self._ledger.start(holds, size, reason, by)
        return tried

    def _chosen(self, scope: Scope, only: Collection[str]) -> list[Hold]:
        holds = [hold for hold in self.state.holds if inside(hold.scope, scope) and (not only or hold.id in only)]
        if gone := set(only) - {hold.id for hold in holds}:
            raise NotFound(f"there is no hold {min(gone)}: it may have been lifted already")
        return holds

    @contextmanager
    def changing(self) -> Iterator[None]:
        """One transaction on alerts and holds. A pass of the rules cannot undo a resume made during it."""
        with self._changing, self._committing():
            yield

    @contextmanager
    def _committing(self) -> Iterator[None]:
        if self.unstored:
            with self._transaction():
                for hold in self.unstored:
                    self._ledger.pause(hold)
            self.unstored = []
        with self._transaction():
            yield

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._store.db.transaction():
            yield
            changed = self._stored()
        self.state = changed

    def hold_for(self, alert: Alert, *, provider_failed: bool = False) -> None:
        """Inside `changing`: shuts the gate for an alert that has just fired."""
        self._ledger.hold_for(alert, provider_failed=provider_failed)

    @property
    def needs_tending(self) -> bool:
        state = self.state
        return bool(self.unstored or state.probes or probes.due(state.holds, state.probes, self._clock()))

    def tend(self, settings: Settings) -> None:
        """Judges the probes under way, starts those that are due, and stores when harnesses last asked."""
        if self.needs_tending:
            with self.changing():
                for probe in self.state.probes:
                    self._judge(probe, self.state.holds_of(probe), settings)
                for holds in probes.due(*self._stored(), self._clock()):
                    self._ledger.start(holds, probes.PLACES, "the provider may have recovered", None)
        self.asks.store()

    def _judge(self, probe: Probe, holds: Sequence[Hold], settings: Settings) -> None:
        from fleetwatch.gate.evidence import judged  # the metrics, which a plain ask never needs

        asked = any(ask.at >= probe.at and overlap(probe.scope, ask.scope) for ask in self.asks.latest())
        self._ledger.record(probe, judged(self._store, settings, self._clock(), probe, holds, asked=asked), holds)
