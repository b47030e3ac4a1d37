"""`failures`, `requeue` and `running`."""

from collections.abc import Sequence

from fleetwatch import display
from fleetwatch.cli.layout import Cell, Dollars, table, wrapped
from fleetwatch.cli.near_misses import nothing_matches
from fleetwatch.cli.options import EVERYTHING, HERE, Csv, Json, Limit, Where, Which
from fleetwatch.cli.output import indented, note, paragraph, print_table, printed_as_data, say
from fleetwatch.display import one_line
from fleetwatch.metrics.failures import FailureGroup
from fleetwatch.metrics.requeue import FATES
from fleetwatch.metrics.running import Order, RunningRun
from fleetwatch.operations import failures as failing
from fleetwatch.operations.failures import at_least
from fleetwatch.operations.views import View

_ERRORS_SHOWN = 20


def failures(
    *, limit: Limit = None, json: Json = False, csv: Csv = False, which: Which = EVERYTHING, where: Where = HERE
) -> None:
    """Group failures by class and by error, with their cost and first deploy.

    Parameters
    ----------
    limit
        List at most this many errors: 20 by default, and all with --json or --csv.
    """
    limit = limit or (None if json or csv else _ERRORS_SHOWN)
    found = where.call(failing.failures, failing.Listing(view=View(filters=which.filters), limit=limit))
    groups = [*found.classes, *found.errors, *found.stops] if found.totals.runs else []
    if printed_as_data(groups, FailureGroup.__struct_fields__, json, csv):
        return None
    if not (totals := found.totals).runs:
        return nothing_matches(which, where)
    spend = f", for {at_least(totals.failed_cost_usd, totals.failed_unpriced)}" if totals.failed else ""
    say(f"{totals.failed:,} of {display.counted(totals.runs, 'run')} failed{spend}; {totals.flagged:,} with a finding.")
    _groups("Class", [group for group in found.classes if group.runs])
    _groups("Error", found.errors)
    if found.errors_page.next:
        say(f"These are {len(found.errors):,} of {totals.fingerprints:,} errors; --limit lists more.")
    _groups("Neither, by stop", found.stops)
    lines = {
        "Not seen": [group.name for group in found.classes if group.runs == 0],
        "Runs that cannot tell": [
            f"{g.name} ({g.cannot_tell:,})" for g in found.classes if g.cannot_tell and g.runs is not None
        ],
        "No run can tell": [group.name for group in found.classes if group.runs is None],
        "Switched off": found.switched_off,
    }
    say()
    for title, names in lines.items():
        if names:
            paragraph(f"{title}: {', '.join(names)}.")
    if found.has_guesses:
        paragraph(display.GUESSED)
    return None


def _groups(title: str, groups: Sequence[FailureGroup]) -> None:
    if not groups:
        return
    rows = (
        (
            group.name + (" (new)" if group.new else ""),
            f"{group.runs:,}",
            f"{group.tickets:,}",
            Dollars(group.cost_usd, at_least=bool(group.unpriced_runs)),
            display.guessed(f"{group.last_seen_at:%Y-%m-%d}", group.last_seen_guessed),
            display.guessed(f"{group.first_seen_at:%Y-%m-%d}", group.first_seen_guessed),
            group.first_deploy or display.UNKNOWN,
        )
        for group in groups
    )
    header = (title, "Runs", "Tickets", "Cost", "Last (UTC)", "First", "On deploy")
    print("", *table(header, rows, numbers=range(1, 4)), sep="\n")


def requeue(
    *, all: bool = False, json: Json = False, csv: Csv = False, which: Which = EVERYTHING, where: Where = HERE
) -> None:
    """List the tickets that failed runs hit and that still need an attempt.

    Parameters
    ----------
    all
        Also list those that are shipped, running or awaiting review.
    """
    request = failing.RequeueRequest(view=View(filters=which.filters), fate=None if all else "requeue")
    found = where.call(failing.requeue, request)
    if not printed_as_data(found.tickets, failing.TICKET_COLUMNS, json, csv) and found.tickets:
        rows = (
            (
                t.ticket_id,
                t.status if t.fate == "requeue" else t.fate,
                display.guessed(display.stamp(t.last_run_at), t.last_run_guessed),
                t.stop_reason,
                f"{t.runs:,}",
                Dollars(t.cost_usd),
            )
            for t in found.tickets
        )
        print_table(("Ticket", "Status", "Last hit (UTC)", "Stop", "Runs", "Cost"), rows, numbers_from=4)
        if any(t.last_run_guessed for t in found.tickets):
            note(display.GUESSED)
    others = [
        f"{found.counts[key]:,} {name}" for key, name in FATES.items() if key != "requeue" and key in found.counts
    ]
    others += [f"{display.counted(found.runs_without_ticket, 'run')} with no ticket"] * bool(found.runs_without_ticket)
    summary = f"{display.counted(found.counts.get('requeue', 0), 'ticket')} to requeue."
    note("\n".join(wrapped(f"{summary} Not to requeue: {', '.join(others)}." if others else summary)))


def running(
    *,
    order: Order = "rate",
    limit: Limit = None,
    json: Json = False,
    csv: Csv = False,
    which: Which = EVERYTHING,
    where: Where = HERE,
) -> None:
    """List unfinished runs by dollars a minute, with what they keep calling.

    Parameters
    ----------
    order
        Which come first: the fastest spenders, the nearest to a limit, or the longest silent.
    """
    request = failing.RunningRequest(view=View(filters=which.filters), order=order, limit=limit)
    found = where.call(failing.running, request)
    if printed_as_data(found.runs, RunningRun.__struct_fields__, json, csv):
        return None
    if not (burn := found.burn).runs:
        return note("No run is in flight.")
    rate, spent = at_least(burn.usd_per_minute, burn.unrated), at_least(burn.cost_usd, burn.unpriced)
    say(f"{burn.runs:,} running: {rate} a minute, {spent} so far.\n")
    header, *rows = table(("Run", "A minute", "So far", "Age", "Silent"), map(_burning, found.runs), range(1, 5))
    print(header)
    for run, row in zip(found.runs, rows, strict=True):
        print(row)
        partial = run.cost_source == "partial"
        used = ", ".join(
            f"{name} {'≥' * (partial and name == 'cost')}{display.share(share)}" for name, share in run.budgets.items()
        )
        if about := " · ".join(filter(None, (run.agent, run.ticket_id, used, ", ".join(run.findings)))):
            indented(about, "    ")
        if repeat := run.repeating:
            indented(f"{repeat.tool or 'A tool'} `{one_line(repeat.input or '', 60)}` {repeat.verdict}", "    ")
    return None


def _burning(run: RunningRun) -> tuple[Cell, ...]:
    money = (Dollars(usd, at_least=run.cost_source == "partial") for usd in (run.usd_per_minute, run.cost_usd))
    return run.run_id, *money, display.span(run.elapsed_s), display.span(run.silent_s)
