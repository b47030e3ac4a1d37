"""Runs, tickets and steps as lists."""

from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import Literal

from fleetwatch.metrics.selection import Selection
from fleetwatch.model.runs import Run, ShownStep, Ticket
from fleetwatch.store.database import Database
from fleetwatch.store.derived import RESOLVED_OUTCOMES, OutcomeRow

Order = Literal["oldest", "newest", "dearest", "longest"]

_ORDERS: dict[Order, str] = {
    "oldest": "placed_at",
    "newest": "placed_at desc",
    "dearest": "cost_usd desc nulls last",
    "longest": "turns desc nulls last",
}
_RUN_COLUMNS = ", ".join(Run.__struct_fields__)
_CLOCK_SKEW = timedelta(minutes=5)
_SHORTEST_PREFIX = 4


def runs(
    db: Database, selection: Selection, order: Order = "oldest", limit: int | None = None, offset: int = 0
) -> list[Run]:
    ordered = f"order by {_ORDERS[order]}, run_id"
    if limit is not None:  # sorting the ids alone is far quicker than sorting whole rows
        selection.where(f"run_id in (select run_id from {selection.sql} {ordered} limit {int(limit)} offset {offset})")
    sql = f"select {_RUN_COLUMNS} from {selection.sql} {ordered}"
    return db.structs(Run, sql, selection.params)


def of_tickets(selection: Selection) -> str:
    """Each ticket's figures are over its selected runs. A sum with an unknown part is unknown."""
    sums = ", ".join(
        f"case when count({column}) = count(*) then round(sum({column}), 9) end as {column}"
        for column in ("turns", "cost_usd", "subagent_cost_usd")
    )
    return f"""
        select ticket_id, count(*) as runs, {sums}, sum(review_minutes) as review_minutes,
            min(placed_at) as first_at, sum(r.cost_usd) as known_cost_usd,
            case when bool_or(ticket_status = 'shipped') then 'shipped'
                when bool_or(ticket_status = 'open') then 'open'
                else arg_max(ticket_status, (placed_at, run_id)) end as status
        from {selection.sql} r where ticket_id is not null group by ticket_id
    """


def tickets(db: Database, selection: Selection, dearest: int | None = None) -> list[Ticket]:
    order = f"known_cost_usd desc nulls last, ticket_id limit {int(dearest)}" if dearest else "first_at, ticket_id"
    return db.structs(Ticket, f"{of_tickets(selection)} order by {order}", selection.params)


def steps(db: Database, run_ids: Sequence[str]) -> list[ShownStep]:
    sql = """select * replace (event_ids::varchar[] as event_ids) from step_rows
        where run_id in (select unnest($ids::varchar[]))"""
    place = {run_id: number for number, run_id in enumerate(run_ids)}
    return sorted(db.structs(ShownStep, sql, {"ids": list(run_ids)}), key=lambda s: (place[s.run_id], s.seq))


def outcomes(db: Database, tickets: Sequence[str], run_ids: Sequence[str]) -> list[OutcomeRow]:
    sql = f"""from {RESOLVED_OUTCOMES}
        where ticket_id in (select unnest($tickets::varchar[])) or run_id in (select unnest($runs::varchar[]))
        order by "at" nulls first, ticket_id, url, status, run_id"""
    return db.structs(OutcomeRow, sql, {"tickets": list(tickets), "runs": list(run_ids)})


def with_url_holding(db: Database, text: str) -> list[tuple[str, str, str]]:
    """The addresses of outcomes, each with the column and the id of the ticket or run that it is about."""
    sql = f"""select distinct url, case when ticket_id is null then 'run_id' else 'ticket_id' end,
            coalesce(ticket_id, run_id)
        from {RESOLVED_OUTCOMES}
        where contains(url, $text) and (run_id is not null or ticket_id in (select ticket_id from run_rows))"""
    return db.rows(sql, {"text": text})


def present_id(db: Database, run_id: str) -> str:
    """A run may have lost the id that it was first known by."""
    return str(db.value("select run_id from run_aliases where alias = $name", {"name": run_id}) or run_id)


def named(db: Database, name: str) -> list[tuple[str, str]]:
    """The columns and ids that a name stands for: a run, a session or a ticket, whole or by its start."""
    params = {"name": name, "run": present_id(db, name)}
    for column, value in (("run_id", "$run"), ("session_id", "$name"), ("ticket_id", "$name")):
        if found := db.value(f"select {column} from run_rows where {column} = {value} limit 1", params):
            return [(column, found)]
    starting = "select distinct '{0}', {0} from run_rows where starts_with({0}, $name)"
    sql = f"{starting.format('run_id')} union all {starting.format('session_id')} order by 2 limit 6"
    return db.rows(sql, params) if len(name) >= _SHORTEST_PREFIX else []


def last_event_at(db: Database, now: datetime) -> datetime | None:
    """A record dated in the future does not make the data look fresh."""
    sql = "select max(last_event_at) from run_rows where last_event_at <= $latest"
    latest: datetime | None = db.value(sql, {"latest": now + _CLOCK_SKEW})
    return latest


def label_keys(db: Database) -> list[str]:
    return db.column("select distinct unnest(map_keys(labels)) from run_rows order by 1")


def unpriced_models(db: Database, selection: Selection) -> list[str]:
    return db.column(f"select distinct unnest(unpriced_models) from {selection.sql} order by 1", selection.params)
