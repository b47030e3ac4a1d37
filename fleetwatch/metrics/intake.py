"""What the gate needs to know of runs: how a probe's went, what errors a hold is about, and which ignored a hold."""

from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta

from msgspec import Struct

from fleetwatch.metrics.selection import Selection
from fleetwatch.model.alerts import Alert
from fleetwatch.model.control import Hold, IgnoredHold, Probe, Scope
from fleetwatch.model.times import CLOCK_SKEW
from fleetwatch.store.database import Database

GRACE = timedelta(seconds=10)  # between a harness's asking and its run's start, clocks' differences included


class Trial(Struct, kw_only=True):
    """A run that may be a probe's."""

    run_id: str
    ticket_id: str | None
    placed_at: datetime
    last_event_at: datetime
    stop_reason: str
    succeeded: bool | None
    breaches: list[str]
    tests: str | None
    names: Scope = {}  # its values for the keys asked about, where it has them


def run_ids(db: Database, ticket: str) -> list[str]:
    return db.column("select run_id from run_rows where ticket_id = $ticket", {"ticket": ticket})


def trials(
    db: Database, selection: Selection, since: datetime, scope: Scope, tickets: Sequence[str], keys: Sequence[str]
) -> list[Trial]:
    """The runs since a time that are on these tickets or name nothing outside the scope, the oldest first."""
    values = {selection.column(key): f"{selection.bind(value)}::varchar" for key, value in scope.items()}
    agree = (f"({column} is null or {column} = {value})" for column, value in values.items())
    selection.where(f"placed_at >= {selection.bind(since)} and not fragment")
    selection.where(
        f"list_contains({selection.bind(list(tickets))}::varchar[], ticket_id) or {' and '.join(agree) or 'true'}"
    )
    fields = Trial.__struct_fields__[:-1]
    columns = ", ".join([*fields, *map(selection.column, keys)])
    rows = db.rows(f"select {columns} from {selection.sql} order by placed_at, run_id", selection.params)
    return [
        Trial(
            **dict(zip(fields, row, strict=False)),
            names={key: value for key, value in zip(keys, row[len(fields) :], strict=True) if value is not None},
        )
        for row in rows
    ]


def errors_behind(db: Database, selection: Selection, alert: Alert, counted: str) -> dict[str | None, int]:
    """The runs that made an alert fire, counted by fingerprint. A stop that is no error has none."""
    selection.where(selection.matching(alert.group)).where(counted)
    selection.where(f"settled_at between {selection.bind(alert.since)} and {selection.bind(alert.fired_at)}")
    error = "case when stop_reason = 'error' then error_fingerprint end"
    return dict(db.rows(f"select {error}, count(*) from {selection.sql} group by 1", selection.params))


def ignoring(
    db: Database, selection: Selection, hold: Hold, since: datetime, probes: Iterable[Probe]
) -> IgnoredHold | None:
    """The runs inside a hold that started after a time, other than those that its probes let through."""
    selection.where(f"started_at > {selection.bind(since)} and not fragment").where(selection.matching(hold.scope))
    selection.where(f"started_at <= {selection.bind(selection.now + CLOCK_SKEW)}")
    for probe in probes:
        let_through = [f"started_at >= {selection.bind(probe.at - GRACE)}"]
        if probe.ended_at:
            let_through.append(f"started_at <= {selection.bind(probe.ended_at + GRACE)}")
        if all(place.claimed and place.ticket for place in probe.places):  # else no run can be told from a probe's
            tickets = selection.bind([place.ticket for place in probe.places])
            let_through.append(f"coalesce(list_contains({tickets}::varchar[], ticket_id), {bool(probe.places)})")
        selection.where(f"not ({' and '.join(let_through)})")
    sql = f"select count(*), min(started_at), max(started_at), arg_max(run_id, started_at) from {selection.sql}"
    [(runs, first, last, run_id)] = db.rows(sql, selection.params)
    return IgnoredHold(hold=hold, runs=runs, since=first, last_at=last, last_run_id=run_id) if runs else None
