"""Watches the gate during a run, for a hold that asks running work to stop."""

import itertools
import threading

from fleetwatch_client import _threads
from fleetwatch_client._gate import Gate, Refused
from fleetwatch_client._scope import Scope
from fleetwatch_client._server import Unreachable
from fleetwatch_client._warnings import contained, warn

_POLL_S = 2
_POLLS_PER_REFRESH = 5


class AbortWatch:
    def __init__(self, gate: Gate, scope: Scope) -> None:
        self._gate = gate
        self._scope = scope
        self._over = threading.Event()
        self.cause: str | None = None

    def start(self) -> None:
        with contained("watching the gate"):
            _threads.start("gate", self._poll)

    def stop(self) -> None:
        self._over.set()

    def _poll(self) -> None:
        for polls in itertools.count():
            try:
                reply = self._gate.ask(self._scope)
                if reply.abort:
                    self.cause = "; ".join(["asked to stop", *reply.answer.reasons])
                if polls % _POLLS_PER_REFRESH == 1 or reply.holds:
                    self._gate.refresh(self._scope)
            except Unreachable:
                pass  # an outage stops no work, and the sender reports it
            except Refused as refusal:
                warn("watch refused", f"the gate refused the request ({refusal}); an abort would go unseen")
            if self.cause or self._over.wait(_POLL_S):
                return
