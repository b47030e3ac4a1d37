"""Applies the `[privacy]` settings to rows that are read and not yet stored, and to stored ones.

A row has its id by then, so a file that is loaded again under other settings adds nothing.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec

from fleetwatch.config import Settings
from fleetwatch.ingest import masking
from fleetwatch.ingest.batching import batches
from fleetwatch.ingest.masking import KEY, Document
from fleetwatch.ingest.masking_prompts import without_text
from fleetwatch.ingest.masking_rules import masked, may_be_a_name, unquoted
from fleetwatch.ingest.masking_text import replaced, replaced_in
from fleetwatch.ingest.parsing import parse_again
from fleetwatch.ingest.readers.record_fields import NUMBER_FIELDS, TIME_FIELDS, field_name
from fleetwatch.model.events import Context
from fleetwatch.store import masked_events
from fleetwatch.store.events import EventRow, as_json
from fleetwatch.store.store import Store

# The fields of a reading that come from free text. All others are ids and figures, which masking must not change.
_WORDS = {
    *("asked", "answered", "told", "admits", "detail", "stop_detail", "error_fingerprint", "fields", "other", "cited"),
    *("title", "body", "note", "url", "branch", "authors", "cwd", "edits", "also_edits", "files", "files_changed"),
    *("files_outside_scope", "scope"),
}
_JOINING_FIELDS = ("key", "tool_call_id")  # of a marker
_STRUCTURE = re.compile(r"(?:sub)?type|role|otlp|status|stop_reason|timestamp|\w+_at|\w+(?:At|Time)|\w+_time")


def private(rows: Sequence[EventRow], settings: Settings) -> list[EventRow]:
    kept = _masked_again(rows, settings) if settings.privacy.mask_patterns else list(rows)
    return kept if settings.privacy.store_text else [without_text(row, settings.outcomes) for row in kept]


def may_spool(settings: Settings) -> bool:
    """The spool keeps a request as it came, and only the built-in patterns can be searched for in that."""
    return settings.privacy.store_text and not settings.privacy.mask_patterns


def mask_stored(store: Store, settings: Settings) -> bool:
    """Masks stored events by today's patterns. Returns whether the file still holds their old text."""
    every = ((batch, row) for batch in range(1, store.events.last_batch + 1) for row in store.events.batch(batch))
    for some in batches(every, lambda pair: len(pair[1].body)):
        again = _masked_again([row for _, row in some], settings, built_in=True)
        changed = [(batch, new) for (batch, old), new in zip(some, again, strict=True) if new._replace(links=()) != old]
        masked_events.replace(store.db, changed)
    return masked_events.left_behind(store.db)


def _masked_again(rows: Sequence[EventRow], settings: Settings, *, built_in: bool = False) -> list[EventRow]:
    """Twice: once a part of JSON within JSON has changed, a pattern that spans its fields has a new text to search."""
    done = _masked_once(rows, settings, built_in)
    places = [place for place, row in enumerate(rows) if done[place].body != row.body]
    for place, row in zip(places, _masked_once([done[place] for place in places], settings, False), strict=True):
        done[place] = row
    return done


def _masked_once(rows: Sequence[EventRow], settings: Settings, built_in: bool) -> list[EventRow]:
    patterns = settings.privacy.mask_patterns
    bodies = masking.masked_bodies([row.body for row in rows]) if built_in else {}
    documents = [Document(bodies.get(place, row.body)) for place, row in enumerate(rows)] if patterns else []
    texts = [{text for _, text in document.survey()[0]} for document in documents]
    around = {text for row in rows for text in (row.source, row.error or "")}
    for stored in {row.context for row in rows} | {row.reading or "" for row in rows if not row.body}:
        around.update(_texts_in(msgspec.json.decode(stored or "{}")))
    found = replaced(list(around.union(*texts)), patterns)
    in_names = replaced([text for text in found if may_be_a_name("name", text)], patterns, tagged=True)
    listed = list(around) if built_in else []
    for text in (text for text, caught in zip(listed, masking.suspects(listed), strict=True) if caught):
        found[text], in_names[text] = masked(found.get(text, text)), masked(in_names.get(text, text), tagged=True)
    for place, own in enumerate(texts):
        if not found.keys().isdisjoint(own):
            bodies[place] = documents[place].rewritten(_sparing(rows[place], found, in_names))
    if not (found or bodies):
        return list(rows)
    return [_row(row, bodies.get(place, row.body), found, in_names, settings) for place, row in enumerate(rows)]


def _sparing(row: EventRow, found: dict[str, str], in_names: dict[str, str]) -> masking.Change:
    ids = set(_texts_in([_figures(row.reading), _figures(row.context)]))

    def change(name: str, text: str) -> str:
        if text not in found or name == KEY or text in ids:
            return text
        is_figure = _STRUCTURE.fullmatch(name) or field_name(name) in NUMBER_FIELDS or field_name(name) in TIME_FIELDS
        if is_figure and len(text) <= 40 and not row.error:
            return text
        return in_names[text] if may_be_a_name(name, text) else found[text]

    return change


def _row(row: EventRow, body: str, found: dict[str, str], in_names: dict[str, str], settings: Settings) -> EventRow:
    def known(text: str) -> str:
        return found.get(text, text)

    def in_field(name: str, text: str) -> str:
        return in_names.get(text, text) if may_be_a_name(name, text) else known(text)

    source = row.source if row.source.startswith("/v1/") else known(row.source)
    row = row._replace(source=source, context=_with_words(row.context, in_field))
    if row.error:  # it may quote a part of a value, too short for the pattern
        return row._replace(body=body, error=known(row.error) if body == row.body else unquoted(known(row.error)))
    if not row.body:
        return row._replace(reading=row.reading and _with_words(row.reading, in_field))
    if body == row.body:
        return row
    again = parse_again(row._replace(body=body), msgspec.json.decode(row.context, type=Context))
    if not again.error and _figures(again.reading) == _figures(row.reading):
        return again
    patterns = settings.privacy.mask_patterns
    # Masked, the record would say something else. Its figures stay, and its text goes.
    reading = row.reading and _with_words(row.reading, lambda name, text: replaced_in(name, masked(text), patterns))
    return row._replace(body="", reading=reading)


def _figures(stored: str | None) -> object:
    def bare(value: Any) -> object:
        if isinstance(value, list):
            return [bare(item) for item in value]
        if not isinstance(value, dict):
            return value
        joining = {key: value.get("fields", {}).get(key) for key in _JOINING_FIELDS if value.get("is") == "Marker"}
        return {key: bare(item) for key, item in value.items() if key not in _WORDS} | joining

    return bare(msgspec.json.decode(stored or "{}"))


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts_in(item)


def _with_words(stored: str, change: masking.Change) -> str:
    """A reading or a context, with its free text changed."""

    def changed(value: object, name: str, is_text: bool) -> object:
        if isinstance(value, dict):
            kept = (*_JOINING_FIELDS, "verdict", "test", "kind")
            return {
                key: changed(item, key, key in _WORDS or (is_text and key not in kept)) for key, item in value.items()
            }
        if isinstance(value, list):
            return [changed(item, name, is_text) for item in value]
        return change(name, value) if is_text and isinstance(value, str) else value

    data = msgspec.json.decode(stored or "{}")
    return stored if (new := changed(data, "", False)) == data else as_json(new)
