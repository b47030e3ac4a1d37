"""Users' own SQL."""

from functools import partial

from msgspec import Struct

from fleetwatch.metrics import sql_tables
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import Filters
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service
from fleetwatch.store import sandbox
from fleetwatch.store.sandbox import Result

TIMEOUT_S, LONGEST_S = 30, 300
ROWS, MOST_ROWS = 100_000, 10_000_000
LONGEST_QUERY = 100_000


class SqlRequest(Struct, frozen=True):
    query: str
    filters: Filters = Filters()
    timeout_s: float = TIMEOUT_S
    max_rows: int = ROWS
    arrow: bool = False


@operation
def sql(service: Service, request: SqlRequest) -> Result:
    if not 0 < request.timeout_s <= LONGEST_S:
        raise UsageError(f"--timeout is above 0 and at most {LONGEST_S} seconds, not {request.timeout_s:g}")
    if not 0 < request.max_rows <= MOST_ROWS:
        raise UsageError(f"--max-rows is from 1 to {MOST_ROWS:,}, not {request.max_rows}")
    if len(request.query) > LONGEST_QUERY:
        raise UsageError(f"the query is longer than the limit of {LONGEST_QUERY:,} characters")
    job = sandbox.Job(request.query, sql_tables.SCHEMA, request.timeout_s, request.max_rows, request.arrow)
    source = partial(sql_tables.source, service.store, service.select(request.filters), request.filters != Filters())
    return sandbox.run(service.store.db, job, source)
