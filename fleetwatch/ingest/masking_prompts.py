"""A row as it is stored when prompts and tool output are not."""

import re
from contextlib import suppress

import msgspec
from msgspec.structs import replace

from fleetwatch.config import Outcomes
from fleetwatch.ingest.changes import references
from fleetwatch.ingest.filing import digest
from fleetwatch.ingest.masking_rules import unquoted
from fleetwatch.ingest.readers.record_fields import field_name
from fleetwatch.model.changes import PATTERN_LABEL, Change
from fleetwatch.model.events import AnyFact, Context, Marker, Reading, Span, ToolCall
from fleetwatch.store.erasure import TEXT_FIELD
from fleetwatch.store.events import EventRow, as_json

# Our records keep any other field as a label, and these would be text.
_TEXT_FIELD = re.compile(TEXT_FIELD)
_reading, _context = msgspec.json.Decoder(Reading).decode, msgspec.json.Decoder(Context).decode


def without_text(row: EventRow, outcomes: Outcomes) -> EventRow:
    if not row.reading:
        return row._replace(body="", error=row.error and unquoted(row.error))
    reading = _reading(row.reading)
    facts = [_change(f, row, outcomes) if isinstance(f, Change) else _fact(f) for f in reading.facts]
    labels = replace(reading.labels, other={k: v for k, v in reading.labels.other.items() if not _is_text(k)})
    return row._replace(body="", reading=as_json(replace(reading, facts=facts, labels=labels)))


def _is_text(name: str) -> bool:
    return bool(_TEXT_FIELD.fullmatch(field_name(name)))


def _fact(fact: AnyFact) -> AnyFact:
    match fact:
        case ToolCall():
            return _tool(fact)
        case Span(tool=ToolCall() as tool):
            return replace(fact, tool=_tool(tool), detail=fact.detail and _stand_in(fact.detail))
        case Marker():
            return replace(fact, fields={key: value for key, value in fact.fields.items() if not _is_text(key)})
    return fact


def _tool(call: ToolCall) -> ToolCall:
    if not (call.answered and call.answered.error):
        return call
    return replace(call, answered=replace(call.answered, error=_stand_in(call.answered.error)))


def _stand_in(error: str) -> str:
    """Equal errors still group together. It has no digits, which a fingerprint would drop."""
    return f"not stored ({digest(error)[:8].translate(str.maketrans('0123456789', 'ghjkmnpqrs'))})"


def _change(change: Change, row: EventRow, outcomes: Outcomes) -> Change:
    """Of a description, only the tickets and changes that it names."""
    if not change.body:
        return change
    kept = [f"Closes {ticket}" for ticket in references.closed_by(change.body)]
    for undone in references.reverted_by(change.body):
        kept.append(f"This reverts commit {undone}" if undone.isalnum() else f"Reverts {undone}")
    if pattern := _context(row.context).given.other.get(PATTERN_LABEL) or outcomes.ticket_pattern:
        with suppress(re.error):
            kept = [found[0] for found in re.finditer(pattern, references.said(change.body))] + kept
    return replace(change, body="\n".join(kept))
