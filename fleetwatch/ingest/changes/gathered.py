"""The record that `outcomes` writes for a commit or a tracker's row, which have no JSON form of their own."""

import msgspec

from fleetwatch.ingest.readers.format import Format, Json
from fleetwatch.model.changes import Change
from fleetwatch.model.events import Reading

_KEY = "fleetwatch_change"


def line(change: Change) -> bytes:
    return msgspec.json.encode({_KEY: change}) + b"\n"


def _read(record: Json) -> Reading:
    change = msgspec.convert(record[_KEY], Change)
    if not change.id or any(at and not at.tzinfo for at in (change.at, change.made_at, change.settled_at)):
        raise ValueError("a change needs an `id`, and a zone on each of its times")
    return Reading(facts=[change])


FORMAT = Format("change", lambda record: _KEY in record, _read)
