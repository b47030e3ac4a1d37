"""Holds what a tenant's token sends to that tenant, before it is stored.

What a record wrongly claims is changed in the record itself, so that a rebuild reads it the same way.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from fleetwatch.ingest.filing import digest
from fleetwatch.ingest.json_text import parse_json
from fleetwatch.ingest.parsing import parse_again
from fleetwatch.ingest.readers.record_fields import field_name
from fleetwatch.model.changes import Change
from fleetwatch.model.declarations import Deploy, Invoice, Outcome
from fleetwatch.model.events import Context, Reading
from fleetwatch.store.events import EventRow, as_json
from fleetwatch.store.store import Store

Claim = tuple[str, str]  # a key of a run, and its value

_ATTRIBUTES = {
    "tenant": "fleetwatch.tenant",
    "run_id": "fleetwatch.run.id",
    "session_id": "session.id",
    "ticket_id": "ticket.id",
}
_reading, _context = msgspec.json.Decoder(Reading).decode, msgspec.json.Decoder(Context).decode


def bound(store: Store, rows: Sequence[EventRow], tenant: str) -> list[EventRow]:
    """An id that another tenant's run has becomes TENANT/ID. A row that cannot be changed so is rejected."""
    claims = [set(_claims(row)) for row in rows]
    named = set().union(*claims)
    taken = store.tokens.ids_of_others(tenant, {id for _, value in named for id in (value, f"{tenant}/{value}")})
    taken |= {(key, value) for key, value in named if key == "tenant" and value != tenant}
    return [_bound(row, tenant, own & taken, taken) for row, own in zip(rows, claims, strict=True)]


def _claims(row: EventRow) -> Iterator[Claim]:
    context, reading = _context(row.context), _reading(row.reading or "{}")
    said = {
        "tenant": [reading.labels.tenant],
        "run_id": [reading.run, context.run, *(fact.run_id for fact in reading.facts if isinstance(fact, Outcome))],
        "session_id": [reading.session, reading.copied_from, context.session],
        "ticket_id": [reading.labels.ticket, context.given.ticket],
    }
    return ((key, value) for key, values in said.items() for value in values if value)


def _bound(row: EventRow, tenant: str, wrong: set[Claim], taken: set[Claim]) -> EventRow:
    def own(key: str, value: str | None) -> str | None:
        return f"{tenant}/{value}" if (key, value) in wrong else value

    sent, reading = _context(row.context), _reading(row.reading or "{}")
    given = replace(sent.given, tenant=tenant, ticket=own("ticket_id", sent.given.ticket))
    context = replace(sent, given=given, run=own("run_id", sent.run), session=own("session_id", sent.session))
    if given.tenant != sent.given.tenant and sent.key:
        context = replace(context, key=digest(sent.key, tenant)[:16])
    row = row._replace(event_id=digest(row.event_id, tenant), context=as_json(context))
    if row.error:  # with its text, a later release might read it, and believe it
        return row._replace(body="")
    if reading.exported or any(isinstance(fact, Deploy | Invoice | Change) for fact in reading.facts):
        return _rejected(
            row, "a tenant's token cannot send deploys, invoices, changes or exports: they are the fleet's"
        )
    if wrong or context.key != sent.key:
        changes = {key: tenant if key == "tenant" else own(key, value) for key, value in sorted(wrong)}
        row = parse_again(row._replace(body=_restated(row.body, changes)), context)
        if still := taken.intersection(_claims(row)):
            return _rejected(row, f"its `{min(still)[0]}` is another tenant's")
    return row


def _restated(body: str, changes: dict[str, str | None]) -> str:
    record: Any = parse_json(body)
    if not (changes and isinstance(record, dict)):
        return body
    if "otlp" in record:  # an item's own attributes come before its resource's
        stated = {_ATTRIBUTES[key]: value for key, value in changes.items()}
        return as_json(record | {"attributes": record.get("attributes", {}) | stated})
    return as_json({key: changes.get(field_name(key), value) for key, value in record.items()})


def _rejected(row: EventRow, cause: str) -> EventRow:
    return row._replace(scope=0, reading=None, error=cause, body="", links=())
