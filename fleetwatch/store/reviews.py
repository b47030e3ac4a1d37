"""People's marks and notes on runs. A rebuild leaves them alone."""

from fleetwatch.store.database import Database


class Reviews:
    def __init__(self, db: Database) -> None:
        self._db = db
