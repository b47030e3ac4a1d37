"""Notifications that wait to be delivered."""

from fleetwatch.store.database import Database


class Outbox:
    def __init__(self, db: Database) -> None:
        self._db = db
