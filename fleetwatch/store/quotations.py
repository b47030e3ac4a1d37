"""Takes erased words and names out of control state, which is stored as JSON."""

import re
from collections.abc import Collection

import msgspec

from fleetwatch.store.database import Database
from fleetwatch.store.erasure import ERASED
from fleetwatch.store.events import as_json

# A table, its column, and which of its rows still govern the gate: those keep their scope.
_PLACES = (
    ("alert_rows", "alert", "not resolved"),
    ("alert_changes", "alert", "false"),
    ("holds", "hold", "lifted_by is null"),
    ("holds", "lifted_by", "false"),
    ("resumes", "resume", "false"),
    ("probes", "probe", "ended_at is null"),
    ("snoozes", "snooze", "false"),
    ("gate_asks", "asks", "false"),
    ("audit_log", "entry", "false"),
    ("outbox", "message", "false"),
    ("outbox", "subject", "false"),
)
_PROSE = {"message", "reason", "detail", "title", "lines", "text", "url", "why", "last_probe", "fingerprint", ""}
_NAMING = {"tenant", "ticket", "ticket_id", "session", "session_id", "run_id", "old_runs"}
_SHORTEST_QUOTE, _OPENING = 8, 32  # a message may cut a quotation short


def unquote(db: Database, quotes: Collection[str | None], names: Collection[str]) -> None:
    openings = {" ".join(quote.split())[:_OPENING] for quote in quotes if quote and len(quote) >= _SHORTEST_QUOTE}
    if not (openings or names):
        return
    longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
    naming = re.compile(rf"(?<![\w-])(?:{longest_first})(?![\w-])") if names else None

    def cleaned(value: object, key: str, in_force: bool) -> object:
        if isinstance(value, dict):
            return {name: cleaned(item, name, in_force) for name, item in value.items()}
        if isinstance(value, list):
            return [cleaned(item, key, in_force) for item in value]
        if not isinstance(value, str):
            return value
        if key in _NAMING:
            return ERASED if value in names and not in_force else value
        if key not in _PROSE:
            return value
        flat = " ".join(value.split())
        if any(opening in flat for opening in openings):
            return ERASED
        return naming.sub(ERASED, value) if naming else value

    for table, column, in_force in _PLACES:
        for row, text, kept in db.rows(f"select rowid, {column}, {in_force} from {table} where {column} is not null"):
            stored = msgspec.json.decode(text)
            if (new := cleaned(stored, "", kept)) != stored:
                db.execute(f"update {table} set {column} = $new where rowid = $row", {"new": as_json(new), "row": row})
    # A statement holds figures alone, and the filter that it was asked for.
    for key in db.column("select key from statements"):
        if any(as_json(word)[1:-1] in key for word in openings) or any(f":{as_json(name)}" in key for name in names):
            db.execute("delete from statements where key = $key", {"key": key})
