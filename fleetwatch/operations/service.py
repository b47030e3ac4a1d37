"""An open database with its settings: what every operation works on.

The fold, the rules and the notifiers are imported on first use, since most commands need none of them.
"""

import threading
import time
from collections.abc import Callable
from datetime import datetime
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from fleetwatch import display
from fleetwatch.config import Settings
from fleetwatch.gate.gate import Gate
from fleetwatch.ingest.watermark import FAULTED, WATERMARK, is_behind
from fleetwatch.model import times
from fleetwatch.model.filters import Filters
from fleetwatch.operations.stalls import Stalls
from fleetwatch.store.events import EventRow
from fleetwatch.store.place import Place
from fleetwatch.store.store import Store

if TYPE_CHECKING:
    from fleetwatch.alerts.lookout import Lookout
    from fleetwatch.ingest.deriver import Deriver
    from fleetwatch.ingest.prices import Prices
    from fleetwatch.metrics.selection import Selection

MEMORY_MB = 320
NOTICEABLE_LAG_S = 2


class Lag(Struct, frozen=True):
    """How far the figures are behind what is stored."""

    seconds: float = 0
    records: int = 0


class Service:
    def __init__(self, db: Place | Path | str, settings: Settings, clock: Callable[[], datetime] = times.now) -> None:
        self.settings = settings
        self.clock = clock
        self.store = Store(db, settings.memory_limit_mb or MEMORY_MB)
        self.store.tallies.clock = self.store.backlog.clock = clock
        self.store.events.sift = self._sift
        self.progress: Callable[[int, int], None] = lambda done, total: None
        self.problems: dict[str, str] = {}  # what keeps a server's background work from running, by its name
        self.stalls = Stalls(self.problems)
        self.gate = Gate(self.store, clock, lambda: self.settings)
        self._making = threading.Lock()  # guards the making of the next two
        self.made_deriver: Deriver | None = None  # making it reads the history, which may be out of reach
        self.made_lookout: Lookout | None = None
        self.rules_lock = threading.Lock()  # held for a server's pass of the rules, and by an erasure to keep them out
        if self.store.erasures.any_recorded:
            from fleetwatch.operations.erasing import finish_cut_short

            finish_cut_short(self)

    @property
    def deriver(self) -> "Deriver":
        if self.made_deriver is None:
            from fleetwatch.ingest.deriver import Deriver

            with self._making:
                self.made_deriver = self.made_deriver or Deriver(self.store)
        return self.made_deriver

    @property
    def lookout(self) -> "Lookout":
        if self.made_lookout is None:
            from fleetwatch.alerts.lookout import Lookout

            with self._making:
                self.made_lookout = self.made_lookout or Lookout(self.store, self.gate, self.clock)
        return self.made_lookout

    @property
    def prices(self) -> "Prices":
        from fleetwatch.ingest.prices import Prices

        return Prices(self.settings.prices, self.store.price_downloads.latest)

    def restart_rules(self) -> None:
        """Drops what they have learned, as a restart does. Call it with `rules_lock` held."""
        if self.made_lookout:
            self.made_lookout = type(self.made_lookout)(self.store, self.gate, self.clock)

    def _sift(self, rows: list[EventRow]) -> list[EventRow]:
        from fleetwatch.ingest.sealing import sift

        return sift(self.store.seals, rows)

    def select(self, filters: Filters) -> "Selection":
        from fleetwatch.metrics.selection import select

        return select(self.store, self.settings, self.clock(), filters)

    def fold(self) -> None:
        if self.made_deriver or is_behind(self.store):
            self.deriver.catch_up(self.settings, self.progress)

    def catch_up(self) -> None:
        """For a command that has the database to itself: a server may have been killed in a burst."""
        if self.store.spool.waiting():
            from fleetwatch.ingest.unspooling import unspool

            while unspool(self.store, self.settings):
                pass
        self.fold()

    def lag(self, noticeable_s: float = 0) -> Lag:
        spooled = self.store.spool.waiting()
        folded = self.made_deriver.watermark if self.made_deriver else self.store.db.counter(WATERMARK)
        put_off = self.made_deriver.put_off.scopes if self.made_deriver else {}
        oldest = min([folded, *(batch - 1 for batch in put_off.values())])
        times = [self.store.events.waiting_since(oldest), spooled[0].written_ns / 1e9 if spooled else None]
        if (behind := time.time() - min(filter(None, times), default=inf)) < noticeable_s:
            return Lag()
        unfolded = self.store.events.batch_sizes(folded, self.store.events.last_batch)
        waiting = sum(size for _, size in unfolded) + sum(request.spans for request in spooled)
        waiting += self.store.events.count(put_off, folded) if put_off else 0
        return Lag(round(behind, 3), waiting) if waiting else Lag()

    def note_problem(self, name: str, problem: str) -> bool:
        """True if it is news, so that work which keeps failing is logged once."""
        before, self.problems[name] = self.problems.get(name), problem
        return problem != before

    def warnings(self) -> list[str]:
        """What makes the figures less than current."""
        found = list(self.problems.values())
        if self.store.served:  # another process has neither its secrets nor its work
            from fleetwatch.alerts.notify import health

            channels = health.channels(self.store.outbox, self.settings)
            found += [health.trouble(c.name, c.error, c.waiting) for c in channels if c.error]
        if (lag := self.lag(NOTICEABLE_LAG_S)).records:
            found.append(
                f"The figures and the rules are {display.span(lag.seconds)} behind: "
                f"{display.counted(lag.records, 'record')} stored and not yet counted."
            )
        faulted = self.made_deriver.faulted if self.made_deriver else self.store.db.counter(FAULTED)
        if faulted or self.store.spool.unreadable():
            found.append(
                "Some runs are missing or out of date, by a fault in fleetwatch. Their records are kept: "
                "`fleetwatch doctor` names them, and `fleetwatch rebuild` tries them again."
            )
        if failure := self.store.erasures.failure:
            found.append(f"An erasure is not finished: {failure}. The next `fleetwatch erase` tries again.")
        if self.store.seals.unfinished:
            found.append(
                "Erased text is still in the database's bytes. Make room for a second copy of the database: "
                "the next `fleetwatch erase`, or the next start, finishes the erasure."
            )
        if self.gate.unstored:
            found.append("A pause is in force but could not be stored, so a restart would lose it.")
        if self.settings.prices and not self.deriver.priced_under(self.settings):
            found.append("The settings' prices have changed. `fleetwatch rebuild` applies them to stored runs.")
        return found

    def close(self) -> None:
        if self.made_deriver:
            self.made_deriver.workers.close()
        self.gate.claims.close()
        self.store.close()
