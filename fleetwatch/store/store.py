"""One database, with its three kinds of data."""

from pathlib import Path

from fleetwatch.store.alerts import Alerts
from fleetwatch.store.audit import Audit
from fleetwatch.store.changes import Changes
from fleetwatch.store.control import Control
from fleetwatch.store.database import Database
from fleetwatch.store.derived import Derived
from fleetwatch.store.events import EventLog
from fleetwatch.store.outbox import Outbox
from fleetwatch.store.reviews import Reviews
from fleetwatch.store.seals import Seals
from fleetwatch.store.spool import Spool
from fleetwatch.store.statements import Statements
from fleetwatch.store.tokens import Tokens


class Store:
    def __init__(self, path: Path | str, memory_limit_mb: int) -> None:
        self.db = Database(path, memory_limit_mb)
        self.backups = self.db.backups
        self.events = EventLog(self.db)
        self.seals = Seals(self.db)
        self.derived = Derived(self.db, self.seals)
        self.changes = Changes(self.db)
        self.control = Control(self.db)
        self.alerts = Alerts(self.db)
        self.audit = Audit(self.db)
        self.outbox = Outbox(self.db)
        self.reviews = Reviews(self.db)
        self.tokens = Tokens(self.db)
        self.statements = Statements(self.db)
        self.spool = Spool(None if path == ":memory:" else Path(f"{path}.spool"))
        self.spool.unpack(self.db)

    def close(self) -> None:
        self.spool.close()
        self.db.close()
