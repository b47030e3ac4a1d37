"""`gate`, `pause`, `resume` and `audit`."""

import getpass
import os
import textwrap
from dataclasses import dataclass, field
from typing import Annotated, Any

from cyclopts import Parameter, validators

from fleetwatch import display
from fleetwatch.cli.options import EVERYTHING, GATE, HERE, Csv, Json, Where, Which, app, request_fields
from fleetwatch.cli.output import note, one_line, print_json, printed_as_data, say
from fleetwatch.model.control import AuditEntry, GateAnswer
from fleetwatch.model.errors import UsageError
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
    say("PAUSED" if not answer.open else "OPEN for a probe" if answer.holds else "OPEN")
    for reason in answer.reasons:
        say(f"Hold: {one_line(reason)}")
    return None


def user_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container's user may have no name
        return "operator"


def _typed_by_hand() -> bool:
    """An interactive shell gives each command a process group of its own, and a script does not."""
    return os.name == "posix" and (os.isatty(0) or os.isatty(1)) and os.getpgrp() == os.getpid()


@app.command(group=GATE)
def gate(
    *, claim: str | None = None, peek: bool = False, json: Json = False, scope: Scope = WHOLE_FLEET, where: Where = HERE
) -> int:
    """Ask whether another ticket may be taken. Exits with 0 if so, and with 75 if intake is paused.

    Parameters
    ----------
    claim
        The ticket that is about to be taken. During a probe, it takes one of the places.
    peek
        Do not count this as a harness asking. A command typed at a terminal never is.
    """
    if peek and claim is not None:
        raise UsageError("give --peek or --claim, not both")
    if claim is None:
        answer = where.call(gating.gate, gating.GateRequest(**scope.fields, peek=peek or _typed_by_hand()))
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
    *,
    reason: str,
    probe: Annotated[list[int] | None, Parameter(consume_multiple=True)] = None,
    by: str | None = None,
    json: Json = False,
    scope: Scope = WHOLE_FLEET,
    where: Where = HERE,
) -> None:
    """Lift the holds inside a scope, and list those left.

    Parameters
    ----------
    reason
        Why it is safe to go on.
    probe
        First let 3 tickets through, or the number given, and lift the holds only if all of them succeed.
    by
        Who; by default, your user name.
    """
    if probe and len(probe) > 1:
        raise UsageError("--probe takes one number, or none")
    places = probe[0] if probe else probe is not None
    request = gating.ChangeRequest(**scope.fields, reason=reason, by=by or user_name(), probe=places)
    resumed = where.call(gating.resume, request)
    verb, holds = ("Probing", resumed.probed) if places else ("Lifted", resumed.lifted)
    note(f"{verb} {display.counted(len(holds), 'hold')}.")
    _print(resumed, json)


@app.command(group=GATE)
def audit(
    *,
    limit: Annotated[int | None, Parameter(validator=validators.Number(gte=0, lte=10**12))] = None,
    json: Json = False,
    csv: Csv = False,
    which: Which = EVERYTHING,
    where: Where = HERE,
) -> None:
    """List who moved the gate, when and why, oldest first. The filters apply to an entry's own time and scope.

    Parameters
    ----------
    limit
        Only the newest so many.
    """
    entries = where.call(gating.audit, gating.AuditRequest(which.filters, limit))
    if printed_as_data(entries, AuditEntry.__struct_fields__, json, csv):
        return None
    for entry in entries:
        head = f"{entry.at:%Y-%m-%d %H:%M:%S} UTC {entry.action} {display.scope(entry.scope)}, by {entry.by}"
        remarks = "; ".join(filter(None, (entry.detail, entry.alert_id and f"alert {entry.alert_id}")))
        say(textwrap.fill(one_line(head), 80, subsequent_indent="  "))
        body = one_line(entry.reason) + (f" ({one_line(remarks)})" if remarks else "")
        say(textwrap.fill(body, 80, initial_indent="    ", subsequent_indent="    "))
    return None if entries else note("The audit log has no such entry.")
