"""`review`."""

from fleetwatch import display
from fleetwatch.cli.options import EVERYTHING, HERE, Csv, Json, Limit, Where, Which
from fleetwatch.cli.output import indented, paragraph, print_json, print_table, printed_as_data, say
from fleetwatch.cli.person import user_name
from fleetwatch.metrics.review_queue import QueuedRun, Reason, State
from fleetwatch.model.errors import UsageError
from fleetwatch.model.reviews import Mark
from fleetwatch.operations import reviewing
from fleetwatch.operations.reviewing import Reviewed
from fleetwatch.operations.views import View


def review(
    id: str | None = None,
    /,
    *,
    mark: Mark | None = None,
    note: str | None = None,
    by: str | None = None,
    state: State = "unread",
    reason: Reason | None = None,
    limit: Limit = None,
    json: Json = False,
    csv: Csv = False,
    which: Which = EVERYTHING,
    where: Where = HERE,
) -> None:
    """List the week's runs to read; or show, mark or note one run.

    Parameters
    ----------
    id
        A run, whose marks and notes are shown or added to.
    mark
        What you make of the run.
    note
        What you saw.
    by
        Who; by default, your user name.
    state
        Which of the queue's runs to list.
    reason
        List only those that are in the queue for this.
    """
    is_change = (mark, note, by) != (None, None, None)
    if id is not None:
        if csv or limit or reason or state != "unread" or which != EVERYTHING:
            raise UsageError("--csv, --state, --reason, --limit and the filters are for the queue, not for one run")
        if is_change:
            change = reviewing.MarkRequest(id, by=user_name() if by is None else by, mark=mark, note=note)
            return _reviewed(where.call(reviewing.mark_run, change), json)
        return _reviewed(where.call(reviewing.reviewed, reviewing.ReviewRequest(id)), json)
    if is_change:
        raise UsageError("say which run: `fleetwatch review RUN_ID --mark fine`")
    request = reviewing.QueueRequest(view=View(filters=which.filters), state=state, reason=reason, limit=limit)
    queue = where.call(reviewing.review, request)
    if not printed_as_data(queue.runs, QueuedRun.__struct_fields__, json, csv):
        week = f", of the runs since {display.time(queue.since)}" if queue.since else ""
        say(f"{queue.whole.unread:,} to read and {queue.whole.read:,} read{week}.")
        if queue.runs:
            print_table(("Run", "Mark", "Why"), map(_queued, queue.runs), numbers_from=3)
    return None


def _queued(run: QueuedRun) -> tuple[str, ...]:
    return run.run_id, run.mark, ", ".join([*(name for name in run.reasons if name != "flagged"), *run.findings])


def _reviewed(found: Reviewed, json: bool) -> None:
    if json:
        return print_json({"run_id": found.run.run_id, "mark": found.mark, "remarks": found.remarks})
    paragraph(f"{found.run.run_id}: {found.mark}")
    for entry in found.remarks:
        indented(f"{display.time(entry.at)}, {entry.by}: {' · '.join(filter(None, (entry.mark, entry.note)))}", "  ")
    return None
