"""The settled runs of tickets that keep failing."""

from collections.abc import Collection
from datetime import timedelta

from msgspec import Struct

from fleetwatch.metrics.selection import SENT_TICKET
from fleetwatch.metrics.watched import Watched, micros
from fleetwatch.store.database import Database

_LOOKED_BACK = timedelta(days=30)
_KNOWN = "succeeded is not null and ticket_id is not null and not fragment and not undated_history"


class Attempt(Struct, frozen=True):
    agent: str | None
    tenant: str | None
    ticket_id: str
    at: int
    succeeded: bool
    stop_reason: str
    stop_detail: str | None
    error_fingerprint: str | None
    cost_usd: float | None


_READ_AS = {"at": "epoch_us(settled_at) as settled_us", "ticket_id": f"{SENT_TICKET} as ticket"}
_COLUMNS = ", ".join(_READ_AS.get(key, key) for key in Attempt.__struct_fields__)


def of_failing_tickets(db: Database, runs: Watched, within: int, least: int) -> list[Attempt]:
    """Of the tickets that have just had a failure, and have had at least so many."""
    now = micros(runs.now)
    failed = runs.narrowed(f"{_KNOWN} and not succeeded").near(micros(runs.now - _LOOKED_BACK), now)
    lately = failed.narrowed(f"epoch_us(settled_at) between {now - within} and {now}").near(now - within, now)
    sql = f"""select {SENT_TICKET} from {failed.sql} where ticket_id in (select ticket_id from {lately.sql})
        group by 1 having count(*) >= {least}"""
    return of_tickets(db, runs.near(micros(runs.now - _LOOKED_BACK), now), db.column(sql, runs.params))


def of_tickets(db: Database, runs: Watched, tickets: Collection[str]) -> list[Attempt]:
    """The oldest first."""
    if not tickets:
        return []
    runs.where(f"{_KNOWN} and {SENT_TICKET} in (select unnest({runs.bind(list(tickets))}::varchar[]))")
    sql = f"""select {_COLUMNS} from {runs.sql} where settled_us <= {micros(runs.now)}
        order by settled_us, own_settled_at, run_id"""
    return [Attempt(*row) for row in db.rows(sql, runs.params)]
