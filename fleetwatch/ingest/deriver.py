"""Keeps the derived rows up with the events, from a stored watermark."""

import logging
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import pairwise

import msgspec

from fleetwatch.config import Outcomes, Settings
from fleetwatch.ingest import folding
from fleetwatch.ingest.changes import matching
from fleetwatch.ingest.changes.sightings import holds_changes, sightings
from fleetwatch.ingest.filing import DEPLOYS_SCOPE, key
from fleetwatch.ingest.fold.basis import Basis
from fleetwatch.ingest.fold.tickets import standings
from fleetwatch.ingest.fold.unit import Folded, deploys
from fleetwatch.ingest.isolating import Unit, culprits
from fleetwatch.ingest.putting_off import LARGE_EVENTS, PutOff
from fleetwatch.ingest.rereading import reread
from fleetwatch.ingest.watermark import FAULTED, UNJOINED, WATERMARK
from fleetwatch.ingest.workers import Workers, few_collections
from fleetwatch.model.changes import Sighting
from fleetwatch.model.errors import Failure
from fleetwatch.model.runs import RunRow
from fleetwatch.store import effects, faults
from fleetwatch.store.database import REBUILD_FROM
from fleetwatch.store.events import Extent
from fleetwatch.store.store import Store

# Events held in memory at once, unless one unit alone has more.
_CHUNK_EVENTS = 8000
_STRETCH_EVENTS = 48_000  # folded between two marks
# From so many events on, child processes are worth their start, or, if they run already, the handing over.
_WORTH_STARTING, _WORTH_HANDING_OUT = 15_000, 500
_PRICING = "pricing"
_BATCHES_A_MARK = 50

Progress = Callable[[int, int], None]  # done, of


class Stopping(Failure):
    http_status = 503


class _Undo(Exception):
    pass


class Deriver:
    def __init__(self, store: Store) -> None:
        self._store = store
        self.workers = Workers()
        self._folding = threading.RLock()
        self._outcomes = Outcomes()  # the settings of the fold in hand
        self.watermark = store.db.counter(WATERMARK)
        self.put_off = PutOff(store)
        self._unjoined = bool(store.db.counter(UNJOINED))  # changes are folded, and not yet matched
        self._has_deliveries = store.changes.has_deliveries()
        self.faulted = bool(store.db.counter(FAULTED))  # some unit could not be folded, since the last rebuild
        self.on_fault: Callable[[Exception], None] = _log_fault
        self._rebuild_from = store.db.counter(REBUILD_FROM)
        self.moved_at = 0.0  # when it last made progress, by the monotonic clock
        self.stopping = False  # set to cut long work short; it goes on at the next start

    def catch_up(self, settings: Settings, progress: Progress = lambda done, total: None) -> None:
        """Folds every unit that has new events."""
        with self._folding, few_collections():
            if self._rebuild_from:
                self._reread(lambda done, total: progress(done, 2 * total))
                return self.catch_up(settings, lambda done, total: progress(total + done, 2 * total))
            self._advance(settings, progress)
            if scopes := self.put_off.scopes:
                self._refold(list(scopes), self._basis(settings, self.watermark), self.watermark, self.watermark)
                self._note_late_rows()
                self._advance(settings)
            return None

    def keep_up(self, settings: Settings) -> bool:
        """For a server: leaves large units to `fold_put_off`. Returns whether a burst seems to be under way."""
        with self._folding:
            if self._rebuild_from:
                self.catch_up(settings)
            return self._advance(settings, patient=True) >= _WORTH_HANDING_OUT

    def fold_put_off(self, settings: Settings) -> bool:
        """Folds one large unit in a child, and holds up no other meanwhile. Returns whether any was due."""
        events, put_off = self._store.events, self.put_off
        if not put_off.scopes:
            return False
        with self._folding:
            put_off.put_back()  # if the last try failed
            if not (rested := put_off.rested()):
                return False
            began, units = time.monotonic(), self._store.links.units(rested)
            extents = events.extents({scope for unit in units for scope in unit})
            basis = self._basis(settings, self.watermark)
            # After a restart there are small ones among them.
            if small := [min(unit) for unit in units if folding.size(unit & extents.keys(), extents) < LARGE_EVENTS]:
                self._refold(small, basis, self.watermark, self.watermark)
                self._note_late_rows()
                return True
            if not put_off.take(units[0]):
                return True
        chunk = [units[0] & extents.keys()]
        folded = self._hand_out(chunk, extents, basis)()
        with self._folding:
            if put_off.is_in_hand:
                runs = self._keep(chunk, folded, extents, basis)
                self._join_namesakes(runs, basis, self.watermark)
                put_off.finish(time.monotonic() - began)
                self._note_late_rows()
        return True

    def _note_late_rows(self) -> None:
        """Whoever keeps figures learns of a change by the watermark, so it is given a batch to move on by."""
        self._store.events.skip_batch()
        self.put_off.save()

    @property
    def whole_through(self) -> int:
        """The last batch up to which every event is folded."""
        return min([self.watermark, *(batch - 1 for batch in self.put_off.scopes.values())])

    def _advance(
        self, settings: Settings, progress: Progress = lambda done, total: None, *, patient: bool = False
    ) -> int:
        """Moves the watermark to the last batch. Returns the number of events that it passed."""
        start, target = self.watermark, self._store.events.last_batch
        done = 0
        if start != target:
            if start == 0:
                self._store.db.set_counter(_PRICING, _pricing(settings))
            sizes = self._store.events.batch_sizes(start, target)
            basis, total = self._basis(settings, target), sum(size for _, size in sizes)
            for through, size in _stretches(sizes):
                scopes = self._store.events.scopes(self.watermark, through)
                self._refold(scopes, basis, through, target, patient=patient)
                self._mark(through)
                progress(done := done + size, total)
        self._join_changes()
        self._mark(target)
        return done

    @contextmanager
    def held(self, catch_up: Settings | None = None) -> Iterator[None]:
        """One transaction, in which nothing is folded or appended. With settings, all is folded first."""
        with self._folding:
            self._go_on()
            if catch_up:
                self.catch_up(catch_up)  # most of it, while appends go on
            with self._store.events.appending:
                if catch_up:
                    self.catch_up(catch_up)
                with self._store.db.transaction():
                    yield

    def rebuild(self, settings: Settings, progress: Progress = lambda done, total: None) -> None:
        """Reads every stored record again and folds everything. Cut short, it goes on at the next start."""
        with self._folding:
            self._reread_from(1)
            self.catch_up(settings, progress)

    def _reread(self, progress: Progress) -> None:
        db, events = self._store.db, self._store.events
        self.put_off.forget(set(self.put_off.scopes))
        self._mark(0)
        with db.transaction():
            faults.forget(db)
            db.set_counter(FAULTED, 0)
        self.faulted = False
        for batch in range(self._rebuild_from, events.last_batch + 1):
            self._go_on()
            reread(events, batch)
            if batch % _BATCHES_A_MARK == 0:
                self._reread_from(batch + 1)
            progress(batch, events.last_batch)
        if orphans := self._store.derived.orphaned_scopes():
            self._save_changes(set(orphans), [])
            self._save(set(orphans), Folded([], [], [], {}, [], []))
        self._reread_from(0)

    def _reread_from(self, batch: int) -> None:
        self._store.db.set_counter(REBUILD_FROM, batch)
        self._rebuild_from = batch

    def _go_on(self) -> None:
        if self.stopping:
            raise Stopping("the server is stopping")
        self.moved_at = time.monotonic()

    def priced_under(self, settings: Settings) -> bool:
        """Whether the stored runs were priced by these settings."""
        return self.watermark == 0 or self._store.db.counter(_PRICING) == _pricing(settings)

    def _mark(self, batch: int) -> None:
        self.put_off.save()
        if batch != self.watermark:
            self._store.db.set_counter(WATERMARK, batch)
            self.watermark = batch

    def _basis(self, settings: Settings, target: int) -> Basis:
        """Takes in new deploy records first, since they label the runs that started after them."""
        events, derived = self._store.events, self._store.derived
        self._outcomes = settings.outcomes
        known = set(derived.deploys())
        if not events.read([DEPLOYS_SCOPE], self.watermark + 1, target) and self.watermark:
            return Basis(settings, events.limit_history(), known)
        recorded = deploys(events.read([DEPLOYS_SCOPE], 0, target)[DEPLOYS_SCOPE], DEPLOYS_SCOPE)
        basis = Basis(settings, events.limit_history(), recorded)
        if changed := recorded ^ known:
            self.put_off.put_back()
            if self.watermark:
                scopes = derived.scopes_without_deploy(min(row.at for row in changed))
                self._refold(scopes, basis, target, target)
            with self._store.db.transaction():
                derived.set_deploys(list(recorded))
        return basis

    def _refold(self, scopes: list[int], basis: Basis, through: int, target: int, *, patient: bool = False) -> None:
        if not (scopes := [scope for scope in scopes if not (patient and scope in self.put_off.waiting)]):
            return
        units = self._store.links.units(scopes)
        extents = self._store.events.extents({scope for unit in units for scope in unit})
        due: list[set[int]] = []
        settled: set[int] = set()
        for unit in units:
            stored = unit & extents.keys()
            if through < max((extents[scope].last_batch for scope in stored), default=0) <= target:
                continue  # it has events further on and waits for its turn there, so a long session is folded once
            if patient and folding.size(stored, extents) >= LARGE_EVENTS:
                self.put_off.add(unit, self.watermark + 1)
                continue
            settled |= unit
            due += [stored] if stored else []
        runs = self._fold_all(due, extents, basis)
        self._join_namesakes(runs, basis, target)
        self.put_off.forget(settled)

    def _fold_all(self, units: list[set[int]], extents: dict[int, Extent], basis: Basis) -> list[RunRow]:
        events, workers = sum(folding.size(unit, extents) for unit in units), self.workers
        chunks = list(folding.chunks(units, extents, _CHUNK_EVENTS))
        if workers.count < 2 or events < (_WORTH_HANDING_OUT if workers.running else _WORTH_STARTING):
            return [run for chunk in chunks for run in self._fold_or_isolate(chunk, extents, basis)]
        runs: list[RunRow] = []
        result = self._hand_out(chunks[0], extents, basis)
        for chunk, later in pairwise(chunks):
            coming = self._hand_out(later, extents, basis)  # the children fold it while this one is stored
            runs += self._keep(chunk, result(), extents, basis)
            result = coming
        return runs + self._keep(chunks[-1], result(), extents, basis)

    def _hand_out(self, units: list[set[int]], extents: dict[int, Extent], basis: Basis) -> Callable[[], Folded | None]:
        self._go_on()
        return folding.handed_out(
            self.workers, units, extents, self._store.events.stored(*_bounds(units, extents)), basis
        )

    def _keep(
        self, units: list[set[int]], folded: Folded | None, extents: dict[int, Extent], basis: Basis
    ) -> list[RunRow]:
        """Stores what the children made. Any fault is left to the fold here, which finds the record to blame."""
        if folded is not None:
            try:
                self._save({scope for unit in units for scope in unit}, folded)
                return folded.runs
            except (Failure, MemoryError):
                raise
            except Exception:
                pass
        return self._fold_or_isolate(units, extents, basis)

    def _join_namesakes(self, runs: list[RunRow], basis: Basis, target: int) -> None:
        """Only once a run is folded is it known that a record names it by the id drawn for it."""
        drawn = [run for run in runs if run.run_id.startswith("run-")]
        together = self._store.derived.namesakes(drawn) + effects.scopes_sharing_one(self._store.db, runs)
        if apart := [s for s in together if len(self._store.links.units(s)) > 1]:
            self._store.links.add((scope, key("namesakes", min(s))) for s in apart for scope in s)
            self._refold([scopes[0] for scopes in apart], basis, target, target)

    def _fold_or_isolate(self, units: list[set[int]], extents: dict[int, Extent], basis: Basis) -> list[RunRow]:
        """One record must not stop the figures, and the rules, for all others."""
        self._go_on()
        try:
            runs, broken = self._fold(units, self._read(units, extents), basis)
        except (Failure, MemoryError):
            raise
        except Exception as error:
            if half := len(units) // 2:
                halves = units[:half], units[half:]
                return [run for part in halves for run in self._fold_or_isolate(part, extents, basis)]
            return (
                self._fold_or_isolate(units, extents, basis) if self._isolate(units[0], extents, basis, error) else []
            )
        for scope, fault in broken:
            self._fault(fault)
            faults.note(self._store.db, scope, f"a detector broke on its session ({faults.described(fault)})")
        return runs

    def _read(self, units: list[set[int]], extents: dict[int, Extent]) -> Unit:
        return self._store.events.read(*_bounds(units, extents))

    def _fold(
        self, units: list[set[int]], events: Unit, basis: Basis
    ) -> tuple[list[RunRow], list[tuple[int, Exception]]]:
        """Stores their rows. Returns the runs, and the faults of detectors with their scopes."""
        if changes := {scope for scope, found in events.items() if holds_changes(found)}:
            seen = [(scope, s) for scope in changes for s in sightings(events.pop(scope), self._outcomes)]
            self._save_changes(changes, seen)
        parts = {
            min(unit): folding.fold_unit({scope: events.pop(scope, []) for scope in unit}, basis)
            for unit in units
            if not unit <= changes
        }
        folded = folding.joined(parts.values())
        broken = [(scope, fault) for scope, part in parts.items() for fault in part.faults]
        self._save({scope for unit in units for scope in unit}, folded)
        return folded.runs, broken

    def _isolate(self, unit: set[int], extents: dict[int, Extent], basis: Basis, error: Exception) -> bool:
        """Sets aside the records that are to blame. Returns whether the rest can be folded."""
        db = self._store.db

        def failure(events: Unit) -> Exception | None:
            self._go_on()
            try:
                with suppress(_Undo), db.transaction():
                    self._fold([unit], events, basis)
                    raise _Undo
            except (Failure, MemoryError):
                raise
            except Exception as error:
                return error
            return None

        found = None
        with suppress(msgspec.DecodeError):
            found = culprits(self._read([unit], extents), failure)
        if found == []:
            raise Failure(f"the fold failed, and will try again: {faults.described(error)}") from error
        self._fault(error)
        if found is None:
            faults.note(db, min(unit), f"its session or trace broke the fold ({faults.described(error)})")
        for event, cause in found or ():
            faults.set_aside(db, event.id, event.batch, f"it broke the fold ({faults.described(cause)})")
        return found is not None

    def _fault(self, error: Exception) -> None:
        self.on_fault(error)
        self._store.db.set_counter(FAULTED, 1)
        self.faulted = True

    def _save(self, scopes: set[int], folded: Folded) -> None:
        derived = self._store.derived
        with self._store.db.transaction():
            tickets = derived.replace(
                scopes, folded.runs, folded.steps, folded.outcomes, folded.run_of_event, folded.findings
            )
            if tickets and self._has_deliveries:
                matching.settle(self._store, tickets)
            elif tickets:
                derived.set_standings(list(standings(*derived.attempts(tickets))))

    def _save_changes(self, scopes: set[int], seen: Sequence[tuple[int, Sighting]]) -> None:
        with self._store.db.transaction():
            self._store.changes.replace(scopes, seen)
            self._store.db.set_counter(UNJOINED, 1)
        self._unjoined = True

    def _join_changes(self) -> None:
        """Once for a whole load, since a revert or a commit may bear on any stored change."""
        if self._unjoined:
            with self._store.db.transaction():
                matching.take_in_changes(self._store)
                self._store.db.set_counter(UNJOINED, 0)
            self._unjoined, self._has_deliveries = False, self._store.changes.has_deliveries()


def _log_fault(error: Exception) -> None:
    logging.getLogger(__name__).error("a session or trace could not be folded", exc_info=error)


def _pricing(settings: Settings) -> int:
    return key(msgspec.json.encode((settings.prices, settings.prefer_priced_cost), order="sorted"))


def _stretches(sizes: list[tuple[int, int]]) -> Iterator[tuple[int, int]]:
    """Runs of batches, as the last one's number and their count of events."""
    events = 0
    for number, (batch, size) in enumerate(sizes, 1):
        events += size
        if events >= _STRETCH_EVENTS or number == len(sizes):
            yield batch, events
            events = 0


def _bounds(units: list[set[int]], extents: dict[int, Extent]) -> tuple[set[int], int, int]:
    """Their scopes, and the first and last batch that holds any."""
    scopes = {scope for unit in units for scope in unit}
    return scopes, min(extents[s].first_batch for s in scopes), max(extents[s].last_batch for s in scopes)
