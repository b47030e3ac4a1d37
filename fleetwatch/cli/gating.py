"""`pause`, `resume` and `audit`."""

from typing import Annotated

from cyclopts import Parameter

from fleetwatch import display
from fleetwatch.cli.asking import WHOLE_FLEET, Scope, print_answer
from fleetwatch.cli.options import EVERYTHING, HERE, Count, Csv, Json, Where, Which
from fleetwatch.cli.output import indented, note, paragraph, printed_as_data
from fleetwatch.cli.person import user_name
from fleetwatch.model.control import AuditEntry
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import gating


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
    print_answer(where.call(gating.pause, request, create=True), json)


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
    print_answer(resumed, json)


def audit(
    *,
    limit: Count = None,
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
        paragraph(head)
        indented(entry.reason + (f" ({remarks})" if remarks else ""), "    ")
    return None if entries else note("The audit log has no such entry.")
