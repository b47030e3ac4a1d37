"""One database, with its three kinds of data."""

from pathlib import Path

from fleetwatch.model.errors import Failure
from fleetwatch.store import files
from fleetwatch.store.alerts import Alerts
from fleetwatch.store.audit import Audit
from fleetwatch.store.backlog import Backlog
from fleetwatch.store.changes import Changes
from fleetwatch.store.claims import ClaimTable
from fleetwatch.store.control import Control
from fleetwatch.store.database import Database
from fleetwatch.store.derived import Derived
from fleetwatch.store.erasure_intents import Intents
from fleetwatch.store.events import EventLog
from fleetwatch.store.links import Links
from fleetwatch.store.outbox import Outbox
from fleetwatch.store.place import Place
from fleetwatch.store.price_downloads import PriceDownloads
from fleetwatch.store.reviews import Reviews
from fleetwatch.store.seals import Seals
from fleetwatch.store.spool import Spool
from fleetwatch.store.statements import Statements
from fleetwatch.store.tallies import Tallies
from fleetwatch.store.tenant_ids import TenantIds
from fleetwatch.store.tokens import Tokens


class Store:
    def __init__(self, place: Place | Path | str, memory_limit_mb: int) -> None:
        self.place = place if isinstance(place, Place) else Place(Path(place))
        self.served = False  # this process is a server: it delivers, reads the spool, and outlives a request
        self.db = _opened(self.place, memory_limit_mb)
        try:
            self._join_parts()
        except BaseException:
            self.db.close()
            raise

    def _join_parts(self) -> None:
        self.backups = self.db.backups
        self.links = Links(self.db)
        self.tenant_ids = TenantIds(self.db)
        self.tallies = Tallies(self.db)
        self.backlog = Backlog()
        self.events = EventLog(self.db, self.links, self.tallies, self.backlog)
        self.seals = Seals(self.db)
        self.erasures = Intents(self.db)
        self.derived = Derived(self.db, self.seals)
        self.changes = Changes(self.db)
        self.control = Control(self.db)
        self.claims = ClaimTable(self.db)
        self.alerts = Alerts(self.db)
        self.audit = Audit(self.db)
        self.outbox = Outbox(self.db)
        self.reviews = Reviews(self.db)
        self.tokens = Tokens(self.db)
        self.statements = Statements(self.db)
        self.price_downloads = PriceDownloads(self.db)
        self.spool = Spool(self.db.path and files.beside(self.db.path, "spool"))
        self.spool.unpack(self.db)

    def close(self) -> None:
        self.spool.close()
        self.db.close()


def _opened(place: Place, memory_limit_mb: int) -> Database:
    if not place.clickhouse:
        return Database(place.path, memory_limit_mb)
    try:
        from fleetwatch.store.clickhouse.database import ClickHouseDatabase
    except ModuleNotFoundError:
        extra = "chdb" if place.clickhouse.folder else "clickhouse"
        raise Failure(f"{extra}:// needs an extra: pip install 'fleetwatch[{extra}]'") from None
    return ClickHouseDatabase(place, memory_limit_mb)
