"""`gate`, `pause` and `resume`."""

import getpass
from dataclasses import dataclass, field
from typing import Any

from cyclopts import Parameter

from fleetwatch import display
from fleetwatch.cli.options import GATE, HERE, Json, Where, app, request_fields
from fleetwatch.cli.output import note, one_line, print_json, say
from fleetwatch.model.control import GateAnswer
from fleetwatch.operations import gating

PAUSED = 75


@Parameter(name="*", group="Scope")
@dataclass(frozen=True, kw_only=True)
class Scope:
    agent: str | None = None
    "This agent."
    deploy: str | None = None
    "This deploy."
    tenant: str | None = None
    "This tenant."
    label: list[str] = field(default_factory=list)
    "KEY=VALUE; may be repeated."

    @property
    def fields(self) -> dict[str, Any]:
        return request_fields(self)


WHOLE_FLEET = Scope()


def _print(answer: GateAnswer, json: bool) -> None:
    if json:
        return print_json(answer)
    say("OPEN" if answer.open else "PAUSED")
    for reason in answer.reasons:
        say(f"Hold: {one_line(reason)}")
    return None


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "operator"


@app.command(group=GATE)
def gate(*, claim: str | None = None, json: Json = False, scope: Scope = WHOLE_FLEET, where: Where = HERE) -> int:
    """Ask whether another ticket may be taken. Exits with 0 if so, and with 75 if intake is paused.

    Parameters
    ----------
    claim
        The ticket that is about to be taken.
    """
    if claim is None:
        answer = where.call(gating.gate, gating.GateRequest(**scope.fields))
    else:
        answer = where.call(gating.claim, gating.ClaimRequest(**scope.fields, ticket=claim))
    _print(answer, json)
    return 0 if answer.open else PAUSED


@app.command(group=GATE)
def pause(
    *,
    reason: str,
    by: str | None = None,
    abort: bool = False,
    json: Json = False,
    scope: Scope = WHOLE_FLEET,
    where: Where = HERE,
) -> None:
    """Put a hold on intake. Running work finishes.

    Parameters
    ----------
    reason
        Why. Harnesses get it back from the gate.
    by
        Who; by default, your user name.
    abort
        Also ask running work to stop: the client's `run.should_stop` becomes true.
    """
    request = gating.PauseRequest(**scope.fields, reason=reason, by=by or user_name(), abort=abort)
    _print(where.call(gating.pause, request, create=True), json)


@app.command(group=GATE)
def resume(
    *, reason: str, by: str | None = None, json: Json = False, scope: Scope = WHOLE_FLEET, where: Where = HERE
) -> None:
    """Lift the holds inside a scope, and list those left.

    Parameters
    ----------
    reason
        Why it is safe to go on.
    by
        Who; by default, your user name.
    """
    resumed = where.call(gating.resume, gating.ChangeRequest(**scope.fields, reason=reason, by=by or user_name()))
    note(f"Lifted {display.counted(len(resumed.lifted), 'hold')}.")
    _print(resumed, json)
