"""The gate: it answers and grants claims from memory, and commits each change to its holds and probes."""

import secrets
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from datetime import datetime
from math import ceil
from typing import NamedTuple

from fleetwatch.config import Settings
from fleetwatch.gate import probes
from fleetwatch.gate.asks import Asks
from fleetwatch.gate.claims import Claims
from fleetwatch.gate.health import Health
from fleetwatch.gate.ledger import Ledger
from fleetwatch.gate.policies import POLICIES
from fleetwatch.gate.policies.request import Request
from fleetwatch.gate.state import State
from fleetwatch.model.access import hashed, new_secret
from fleetwatch.model.claims import Applicant, Claim
from fleetwatch.model.control import Ask, GateAnswer, Hold, Probe, Scope, inside, overlap
from fleetwatch.store.files import Unwritable
from fleetwatch.store.store import Store


class Decision(NamedTuple):
    answer: GateAnswer
    commit: Future[None] | None = None  # of a granted claim, which is answered after it


class Gate:
    """Every change is committed, with its audit entry, before it shows.

    But on a full disk a server's gate can still be shut, though not opened.
    """

    def __init__(self, store: Store, clock: Callable[[], datetime], settings: Callable[[], Settings]) -> None:
        self._store, self._clock, self._settings = store, clock, settings
        self._changing = threading.Lock()
        self.ledger = Ledger(store, clock)  # for use inside `changing`
        self.asks = Asks(store.control)
        self.claims = Claims(store, clock())
        self.health = Health()
        self.unstored: list[Hold] = []  # in force, and committed with the next change that can be
        self.state = self._stored()  # only ever replaced whole, so that it is read with no lock

    def _stored(self) -> State:
        return State(self._store.control.holds(), self._store.control.probes())

    def _facing(self, scope: Scope) -> State:
        facing, unjudged = self.state.facing(scope), self.health.hold(self._settings(), self._clock())
        return State([unjudged, *facing.holds], facing.probes) if unjudged else facing

    def ask(self, scope: Scope) -> GateAnswer:
        """How things stand: paused while any hold does, probed or not."""
        facing = self._facing(scope)
        return facing.answer(not facing.holds)

    def admits(self, scope: Scope, token_tenant: str | None = None, *, harness: bool) -> GateAnswer:
        """Whether work may start. It grants nothing."""
        answer = self._decide(self._facing(scope), scope, token_tenant, is_claim=False)
        if harness:
            self.asks.note(Ask(at=self._clock(), scope=scope, open=answer.open))
        return answer

    def _decide(self, facing: State, scope: Scope, token_tenant: str | None, *, is_claim: bool) -> GateAnswer:
        request = Request(scope, self._clock(), facing, is_claim, token_tenant)
        refusals = [refusal for policy in POLICIES if (refusal := policy(request))]
        answer = facing.answer(not refusals)
        answer.reasons += [refusal.reason for refusal in refusals if refusal.reason]
        if refusals:
            answer.skip_ticket = all(refusal.skip_ticket for refusal in refusals)
            waits = [refusal.retry_after_s for refusal in refusals if refusal.retry_after_s]
            answer.retry_after_s = ceil(max(waits)) if len(waits) == len(refusals) else None
        return answer

    def claim_at_once(self, applicant: Applicant) -> Decision | None:
        """None if it would take a place in a probe, which has to wait for the lock."""
        facing = self._facing(applicant.scope)
        answer = self._decide(facing, applicant.scope, applicant.token_tenant, is_claim=True)
        if answer.open and facing.probes:
            return None
        self.asks.note(Ask(at=self._clock(), scope=applicant.scope, open=answer.open))
        return self._grant(answer, applicant, _new_id()) if answer.open else Decision(answer)

    def claim(self, applicant: Applicant) -> Decision:
        """Takes a place in the probe of every hold that blocks it, or in none."""
        with self._changing:
            if decision := self.claim_at_once(applicant):
                return decision
            scope, claim_id = applicant.scope, _new_id()
            with self._committing():
                for probe in self.state.facing(scope).probes:
                    self.ledger.give_place(probe, scope, claim_id)
            self.asks.note(Ask(at=self._clock(), scope=scope, open=True))
            return self._grant(self.state.facing(scope).answer(True), applicant, claim_id)

    def _grant(self, answer: GateAnswer, applicant: Applicant, claim_id: str) -> Decision:
        answer.claim_id, answer.run_token = claim_id, (secret := new_secret())
        claim = Claim(id=claim_id, at=self._clock(), run_token_hash=hashed(secret), **applicant._asdict())
        return Decision(answer, self.claims.add(claim))

    def pause(self, scope: Scope, reason: str, by: str, *, abort: bool = False) -> Hold:
        with self._changing:
            hold = Hold(id=secrets.token_hex(5), scope=scope, reason=reason, by=by, at=self._clock(), abort=abort)
            try:
                with self._committing():
                    self.ledger.pause(hold)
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
                    self.ledger.pause(hold)
            self.unstored = []
        with self._transaction():
            yield

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        with self._store.db.transaction():
            yield
            changed = self._stored()
        self.state = changed

    @property
    def needs_tending(self) -> bool:
        state = self.state
        return bool(self.unstored or state.probes or probes.due(state.holds, state.probes, self._clock()))

    def tend(self) -> None:
        """Judges the probes under way, starts those that are due, and stores when harnesses last asked."""
        if self.needs_tending:
            with self.changing():
                for probe in self.state.probes:
                    self._judge(probe, self.state.holds_of(probe))
                state = self._stored()
                for holds in probes.due(state.holds, state.probes, self._clock()):
                    self.ledger.start(holds, probes.PLACES, "the provider may have recovered", None)
        self.asks.store()

    def _judge(self, probe: Probe, holds: Sequence[Hold]) -> None:
        from fleetwatch.gate.evidence import judged  # the metrics, which a plain ask never needs

        asked = any(ask.at >= probe.at and overlap(probe.scope, ask.scope) for ask in self.asks.latest())
        self.ledger.record(
            probe, judged(self._store, self._settings(), self._clock(), probe, holds, asked=asked), holds
        )


def _new_id() -> str:
    return f"claim-{secrets.token_hex(10)}"
