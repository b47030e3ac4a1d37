"""Erasures that were asked for and are not done, in a file beside the database.

In a table, the name to erase would stay in the database's free blocks after its row was deleted. The file holds
that name and no text: what is left to take out of control state waits in a table, which the rewrite then covers.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import datetime

import msgspec
from msgspec import Struct

from fleetwatch.model.errors import Failure
from fleetwatch.store import files
from fleetwatch.store.database import Database
from fleetwatch.store.erasure import Kind
from fleetwatch.store.events import as_json
from fleetwatch.store.quotations import Words


class Intent(Struct, kw_only=True):
    kind: Kind
    id: str
    names: bool
    by: str
    at: datetime
    salt: str  # of the new names; it also tells one intent from another
    runs: int = 0  # saved before the rows go, since nothing can tell it afterwards
    kills: int = 1  # how often it was cut short, if it is found again


class Intents:
    def __init__(self, db: Database) -> None:
        self._db, self._path = db, db.path
        self._lock = threading.Lock()  # guards the file and `_in_hand`
        self._in_hand: set[str] = set()
        self.one_at_a_time = threading.RLock()
        self.failure: str | None = None  # why an erasure that was cut short could not be finished
        self.under_way = False
        if db.path:
            files.beside(db.path, "erasing.part").unlink(missing_ok=True)

    @property
    def any_recorded(self) -> bool:
        return bool(self._path and files.beside(self._path, "erasing").exists())

    def cut_short(self) -> list[Intent]:
        """Those that no thread is working on or waiting with, the oldest first."""
        with self._lock:
            return [intent for salt, intent in self._read().items() if salt not in self._in_hand]

    @contextmanager
    def recording(self, intent: Intent) -> Iterator[None]:
        """The intent outlasts the block unless it is removed."""
        try:
            with self._lock:
                self._in_hand.add(intent.salt)
            self.save(intent)
            yield
        finally:
            with self._lock:
                self._in_hand.discard(intent.salt)

    def save(self, intent: Intent) -> None:
        """Returns once it would survive a power cut."""
        with self._lock:
            self._write(self._read() | {intent.salt: intent})

    def remove(self, intent: Intent) -> None:
        with self._lock:
            self._write({salt: other for salt, other in self._read().items() if salt != intent.salt})

    def words(self, intent: Intent) -> Words | None:
        """Those of an erasure whose rows have gone, and that control state may still quote."""
        stored = self._db.value("select words from erasure_words where salt = $salt", {"salt": intent.salt})
        return msgspec.json.decode(stored, type=Words) if stored else None

    def keep_words(self, intent: Intent, words: Words) -> None:
        """In the transaction that takes the rows."""
        params = {"salt": intent.salt, "words": as_json(words)}
        self._db.execute("delete from erasure_words where salt = $salt", params)
        self._db.execute("insert into erasure_words values ($salt, $words)", params)

    def drop_words(self, intent: Intent) -> None:
        """With any that have no intent, as in a backup that was made during an erasure."""
        with self._lock:
            others = [salt for salt in self._read() if salt != intent.salt]
        self._db.execute(
            "delete from erasure_words where not list_contains($others::varchar[], salt)", {"others": others}
        )

    def _read(self) -> dict[str, Intent]:
        if not (self._path and self.any_recorded):
            return {}
        path = files.beside(self._path, "erasing")
        try:
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Intent])
        except msgspec.DecodeError as error:
            raise Failure(f"{path} is damaged ({error}): delete it, and erase again") from None

    def _write(self, intents: dict[str, Intent]) -> None:
        if not self._path:
            return
        path, part = files.beside(self._path, "erasing"), files.beside(self._path, "erasing.part")
        if not intents:
            path.unlink(missing_ok=True)
            files.sync(path.parent)
            return
        try:
            with files.room_needed():
                with open(part, "wb", opener=lambda path, flags: os.open(path, flags, files.PRIVATE)) as file:
                    file.write(msgspec.json.encode(intents))
                files.sync(part)
                files.hand_over(part, self._path)
                part.replace(path)
                files.sync(path.parent)
        finally:
            part.unlink(missing_ok=True)
