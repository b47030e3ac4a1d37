"""Control state: holds, resumes and cursors. A rebuild leaves it alone."""

import msgspec

from fleetwatch.model.changes import Cursor
from fleetwatch.model.control import Hold, Resume
from fleetwatch.store.database import Database
from fleetwatch.store.events import as_json


class Control:
    def __init__(self, db: Database) -> None:
        self._db = db

    def holds(self) -> list[Hold]:
        rows = self._db.column("select hold from holds where lifted_by is null")
        return sorted((msgspec.json.decode(row, type=Hold) for row in rows), key=lambda h: (h.at, h.id))

    def add_hold(self, hold: Hold) -> None:
        self._db.execute("insert into holds values ($id, $hold, null)", {"id": hold.id, "hold": as_json(hold)})

    def cursor(self, name: str) -> Cursor:
        row = self._db.value("select cursor from cursors where name = $name", {"name": name})
        return msgspec.json.decode(row or "{}", type=Cursor)

    def save_cursor(self, name: str, cursor: Cursor) -> None:
        self._db.execute(
            "insert or replace into cursors values ($name, $cursor)", {"name": name, "cursor": as_json(cursor)}
        )

    def resumes(self) -> list[Resume]:
        return [msgspec.json.decode(row, type=Resume) for row in self._db.column("from resumes")]

    def add_resume(self, resume: Resume, lifted: list[Hold]) -> None:
        row = {"resume": as_json(resume), "ids": [hold.id for hold in lifted]}
        self._db.execute("insert into resumes values ($resume)", row)
        self._db.execute("update holds set lifted_by = $resume where list_contains($ids::varchar[], id)", row)
