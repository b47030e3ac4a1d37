"""Reads stored records with today's readers."""

import msgspec

from fleetwatch.ingest.filing import filed, reader_fault
from fleetwatch.ingest.parsing import parse_again
from fleetwatch.model.events import Context
from fleetwatch.store.events import EventLog, EventRow
from fleetwatch.store.faults import SET_ASIDE


def reread(events: EventLog, batch: int) -> None:
    rows = events.batch(batch)
    events.reread(batch, [again for row in rows if (again := _again(row))._replace(links=()) != row])


def _again(row: EventRow) -> EventRow:
    context = msgspec.json.decode(row.context, type=Context)
    asked = row._replace(error=None) if (row.error or "").startswith(SET_ASIDE) else row
    try:
        again = parse_again(asked, context)
    except Exception as error:
        return filed(row, reader_fault(error), context)
    return row if again is asked else again
