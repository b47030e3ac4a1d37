"""How far each watched file has been read."""

from collections.abc import Collection, Mapping

from fleetwatch.store.database import Database


class Followed:
    def __init__(self, db: Database) -> None:
        self._db = db

    def all(self) -> dict[str, str]:
        return dict(self._db.rows("select path, place from followed_files"))

    def save(self, places: Mapping[str, str]) -> None:
        if places:
            with self._db.staged("new", {"path": list(places), "place": list(places.values())}):
                self._db.execute("insert or replace into followed_files from new")

    def forget(self, paths: Collection[str]) -> None:
        if paths:
            with self._db.staged("gone", {"path": list(paths)}):
                self._db.execute("delete from followed_files where path in (from gone)")
