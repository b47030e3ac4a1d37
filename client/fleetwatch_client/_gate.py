"""Asks the gate, and decides in its place when it cannot be reached."""

import json
import time
from typing import Literal, NamedTuple, get_args

from fleetwatch_client._scope import Scope
from fleetwatch_client._server import Reply, Server, Unreachable
from fleetwatch_client._warnings import warn

WhenUnreachable = Literal["open", "closed", "last"]

_TIMEOUT_S = 5
_REFUSALS = (400, 401, 403)
_SCOPES_REMEMBERED = 1000


class Refused(Exception):
    """The request or its token is wrong. That is no outage: opening on it would disarm the gate for good."""


class Answer(NamedTuple):
    open: bool
    reasons: list[str]
    abort: bool = False
    held: bool = False  # with `open`: only a probe's few tickets may pass


class Gate:
    def __init__(self, server: Server, when_unreachable: WhenUnreachable, last_answer_s: float = 0) -> None:
        if when_unreachable not in get_args(WhenUnreachable):
            raise ValueError(f"when_unreachable is 'open', 'closed' or 'last', not {when_unreachable!r}")
        self._server = server
        self._when_unreachable = when_unreachable
        self._last_answer_s = float(last_answer_s)
        self._open_at: dict[Scope, float] = {}  # scopes whose last answer was open; the next ticket is another one
        self._claimed: Scope | None = None

    def decide(self, scope: Scope, *, claim: bool = True) -> Answer:
        """For work that is about to start. Only a claim, with a ticket or without, takes a place in a probe."""
        self._claimed = shared = scope._replace(ticket=None)
        try:
            answer = self._claim(shared, scope.ticket) if claim else self._get(shared.query())
        except Refused as refusal:
            answer = Answer(False, [])
            warn("gate refused", f"the gate refused the request ({refusal}); taking it as closed")
        except Unreachable as error:
            is_open = self._when_unreachable == "open" or self._age(shared) < self._trusted_s
            warn(f"gate {is_open}", f"{error}; taking the gate as {'open' if is_open else 'closed'}")
            return Answer(is_open, [])
        self._remember(shared, answer)
        return answer

    def ask(self, scope: Scope) -> Answer:
        """For work under way. It must not pass for a harness that asks before it starts."""
        return self._get([*scope.query(), ("peek", "true")])

    def _get(self, query: list[tuple[str, str]]) -> Answer:
        return _answer(self._server.request("/api/v1/gate", query=query, timeout=_TIMEOUT_S))

    def refresh(self) -> None:
        """Called during a run, which may well last longer than the answer that let it start is trusted."""
        if (scope := self._claimed) is not None and self._trusted_s:
            self._remember(scope, self.ask(scope))

    def _claim(self, scope: Scope, ticket: str | None) -> Answer:
        query = [(k, v) for k, v in scope.query() if not (ticket and k == "label" and v.startswith("ticket="))]
        body = json.dumps({"ticket": ticket}).encode()
        return _answer(self._server.request("/api/v1/gate/claim", query=query, body=body, timeout=_TIMEOUT_S))

    @property
    def _trusted_s(self) -> float:
        return self._last_answer_s if self._when_unreachable == "last" else 0

    def _age(self, scope: Scope) -> float:
        return time.monotonic() - self._open_at.get(scope, float("-inf"))

    def _remember(self, scope: Scope, answer: Answer) -> None:
        if answer.held or not answer.open:  # one place in a probe is no leave to go on through an outage
            self._open_at.pop(scope, None)
            return
        if len(self._open_at) >= _SCOPES_REMEMBERED:
            self._open_at = {}
        self._open_at[scope] = time.monotonic()


def _answer(reply: Reply) -> Answer:
    if reply.status in _REFUSALS:
        raise Refused(reply.problem)
    if reply.status != 200:
        raise Unreachable(f"the gate answered {reply.problem}")
    try:
        said = json.loads(reply.body)
        abort = any(hold.get("abort") is True for hold in said["holds"])
        return Answer(said["open"] is True, [str(reason) for reason in said["reasons"]], abort, bool(said["holds"]))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise Unreachable("what answered is not fleetwatch's gate") from None
