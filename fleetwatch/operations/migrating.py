"""Moves a history to another database. No operation, since it must not run in a server."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from msgspec import Struct
from msgspec.structs import replace

from fleetwatch.config import Settings
from fleetwatch.model.errors import Failure, NotFound, UsageError
from fleetwatch.operations.ownership import turn
from fleetwatch.operations.service import MEMORY_MB, Service
from fleetwatch.operations.wrapped_runs import refuse_if_wrapped
from fleetwatch.store import backups, moving
from fleetwatch.store.place import Place
from fleetwatch.store.store import Store


class Migrated(Struct, frozen=True):
    source: str
    target: str
    control_file: str
    runs: int
    events: int
    rows: dict[str, int]  # of each table; every one was read back and compared


def migrate(
    source: Place, target: Place, settings: Settings, progress: Callable[[int, int], None] = lambda done, total: None
) -> Migrated:
    refuse_if_wrapped("`migrate`")
    if source.path == target.path:
        raise UsageError(f"the source and the target share {source.path}: name another target, or give it ?control=")
    if not source.exists():
        raise NotFound(f"there is no database at {source}")
    with _opened(source, settings) as old, _opened(target, settings) as new:
        old.catch_up()
        if unreadable := old.store.spool.unreadable():
            raise Failure(f"{unreadable[0]} could not be read, and would be left behind: run `rebuild`, or delete it")
        total, done = moving.size(old.store.db), 0

        def advance(rows: int) -> None:
            nonlocal done
            progress(min(done := done + rows, total), total)

        # First, so that `erase` names every copy that keeps the text.
        left = backups.Backup(str(source.clickhouse or source.path), old.clock(), backups.ANY_BATCH, "migration")
        known = [*new.store.backups.listed(), *old.store.backups.listed(), left]
        backups.note(target.path, list(dict.fromkeys(replace(b, last_batch=backups.ANY_BATCH) for b in known)))
        rows = moving.move(old.store.db, new.store.db, advance)
    return Migrated(str(source), str(target), str(target.path), rows["run_rows"], rows["events"], rows)


@contextmanager
def _opened(place: Place, settings: Settings) -> Iterator[Service]:
    with turn(place.path) as server:
        if server:
            raise Failure(f"a server owns {place}: stop it first")
        with closing(Service(place, settings)) as service:
            yield service


def table_definitions(target: Place) -> list[str]:
    """What a first start runs, for those who would rather run it themselves."""
    from fleetwatch.store.clickhouse import tables

    if not target.clickhouse:
        raise UsageError("--print-tables needs a clickhouse:// or chdb:// target")
    with closing(Store(":memory:", MEMORY_MB)) as store:
        return list(tables.definitions(target.clickhouse, tables.columns_of(store.db), {}))
