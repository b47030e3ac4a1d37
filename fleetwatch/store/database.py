"""A DuckDB file: queries, bulk inserts, transactions and migrations."""

import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from datetime import UTC, datetime
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from fleetwatch.model.errors import Failure
from fleetwatch.store import files
from fleetwatch.store.backups import Backups, remove_unfinished
from fleetwatch.store.files import Unwritable
from fleetwatch.store.formats import format_of, migrations
from fleetwatch.store.sharing import Sharing

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

T = TypeVar("T")
Params = Mapping[str, object]
Columns = Mapping[str, Sequence[object]]

# A conversion to or from Python holds the interpreter to its end, and the gate waits behind it.
_ROWS_AT_ONCE = 1000
_LOG_LIMIT, _BULK_LOG_LIMIT = "64MB", "512MB"
# Each checkpoint ends a row group. DuckDB merges those under three quarters full, and so compresses them again.
_UNMERGED_ROWS = 93_000
_DISK_TROUBLE = ("Could not write", "Could not fsync", "Cannot open file", "No space left", "IO Error")
_copies = count()
_PLAIN = re.compile(r"[\s(]*(select|from|with|insert|update|delete)\b")
_SQL_CHARS_KEPT = 400_000  # about 8 MB once parsed
_statements: dict[str, Any] = {}

REBUILD_FROM = "rebuild_from"  # a counter: the next batch whose records are to be read again; 0 for none
WRITER = "writer"  # a counter: this file's id, if it is the control file of a history in ClickHouse
JOINED = "joined"  # a counter: ClickHouse has taken that id
OWN_COUNTERS = ("format", "tried_writing", WRITER, JOINED)  # they tell of the file, not of what it holds


class Database:
    """Safe to share between threads: each gets a connection of its own."""

    def __init__(self, path: Path | str, memory_limit_mb: int) -> None:
        import duckdb  # a command that a server answers does not pay for it

        self._duckdb = duckdb
        self.path = None if str(path) == ":memory:" else Path(path).absolute()
        self.backups = Backups(self)
        self.trouble: str | None = None  # why a write failed, until `try_writing` succeeds
        self._memory_mb = memory_limit_mb
        self._sharing = Sharing()
        self._local = threading.local()
        self._schemas: dict[str, Any] = {}
        self._invalid = self._closed = False
        try:
            self._open()
        except (duckdb.Error, OSError) as error:
            raise Failure(f"cannot open the database {path}: {error}") from None

    def _open(self) -> None:
        path, scripts = self.path, migrations()
        if path:
            files.finish_restore(path)
            if path.exists() and files.logs(path):  # opening it to write would work the log into the file
                # The exception: this process has it open already.
                with suppress(self._duckdb.ConnectionException), self._connect(read_only=True) as reader:
                    format_of(reader, path, len(scripts))
        self._root = self._connect()
        try:
            version = format_of(self._root, path or "", len(scripts))
            if path:
                files.remove(files.beside(path, "rewriting"))
                remove_unfinished(path)
            if version < len(scripts):
                self._migrate(version, scripts)
            self._check_engine()
        except BaseException:
            self._root.close()
            raise

    def _check_engine(self) -> None:
        if self.counter(WRITER):
            raise Failure(f"{self.path} holds only control state: give --db the clickhouse:// or chdb:// of its runs")

    def _connect(self, *, read_only: bool = False) -> "DuckDBPyConnection":
        options: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "memory_limit": f"{self._memory_mb}MB",
            "checkpoint_threshold": _LOG_LIMIT,
        }
        return self._duckdb.connect(str(self.path or ":memory:"), read_only, options)

    def _migrate(self, version: int, scripts: list[str]) -> None:
        if self.path:
            if version:
                kept = files.beside(self.path, f"format-{version}.backup")
                self.backups.make(kept, overwrite=True, reason="migration")
            self.path.chmod(files.PRIVATE)
        for number, script in enumerate(scripts[version:], version + 1):
            with self.transaction():
                self.execute(script)
                self.set_counter("format", number)
                if version:
                    self.set_counter(REBUILD_FROM, 1)

    def close(self) -> None:
        self._closed = True
        self._root.close()

    def limit_memory(self, megabytes: int) -> None:
        self._memory_mb = int(megabytes)
        self.execute(f"set memory_limit = '{self._memory_mb}MB'")

    @property
    def _connection(self) -> "DuckDBPyConnection":
        local = self._local
        if getattr(local, "root", None) is not self._root:
            local.connection = self._root.cursor()
            local.connection.execute("set enable_progress_bar = false")
            local.root = self._root
        connection: DuckDBPyConnection = local.connection
        return connection

    @contextmanager
    def in_use(self) -> Iterator[None]:
        """The file is not swapped or reopened meanwhile. Needed round `execute` only to fetch from its result."""
        if self._invalid and not self._sharing.is_inside:
            self._reopen()
        duckdb = self._duckdb
        with self._sharing.shared():
            try:
                yield
            except duckdb.OutOfMemoryException:
                raise Failure("the database ran out of memory: raise `memory_limit_mb` in the settings") from None
            except duckdb.FatalException as error:
                self._invalid = True
                raise self._unwritable(error) from None
            except (duckdb.IOException, duckdb.TransactionException) as error:
                if any(words in str(error) for words in _DISK_TROUBLE):
                    raise self._unwritable(error) from None
                raise
            except duckdb.ConnectionException as error:
                if self._invalid:  # another thread could not reopen it
                    raise self._unwritable(error) from None
                raise

    def _unwritable(self, error: Exception) -> Unwritable:
        cause = str(error).partition("\n")[0].rstrip('."')
        self.trouble = f"the database cannot be written: {cause[max(cause.rfind('Could not'), 0) :]}"
        return Unwritable(self.trouble)

    def _reopen(self) -> None:
        """After a failed checkpoint DuckDB refuses everything, even reads, until it is opened again."""
        with self._sharing.alone():
            if self._invalid and self.path and not self._closed:
                self._root.close()
                try:
                    self._root = self._connect()
                except self._duckdb.Error as error:
                    raise self._unwritable(error) from None
                self._invalid = False

    def try_writing(self) -> None:
        self.set_counter("tried_writing", self.counter("tried_writing") + 1)
        self.trouble = None

    def checkpoint(self, merges: int) -> None:
        """Works the log into the file, unless a write is under way. Later merges are put off."""
        with self.in_use(), suppress(self._duckdb.TransactionException):
            try:
                self._connection.execute(f"set max_vacuum_tasks = {int(merges)}; checkpoint")
            finally:
                self.put_off_merges()

    @contextmanager
    def in_bulk(self) -> Iterator[Callable[[int], None]]:
        """For the only writer. Yields what takes the count of rows that it has just committed to one table."""
        logged = 0

        def committed(rows: int) -> None:
            nonlocal logged
            if (logged := logged + rows) >= _UNMERGED_ROWS:
                self.execute("checkpoint")
                logged = 0

        self.execute(f"set checkpoint_threshold = '{_BULK_LOG_LIMIT}'")
        try:
            yield committed
        finally:
            with suppress(Unwritable):
                self.execute(f"set checkpoint_threshold = '{_LOG_LIMIT}'")

    def put_off_merges(self) -> None:
        """Merging row groups drops their deleted rows, but compresses the rest again and leaves holes in the file."""
        self.execute("set max_vacuum_tasks = 0")

    @property
    def log_bytes(self) -> int:
        with suppress(OSError):
            return files.beside(self.path, "wal").stat().st_size if self.path else 0
        return 0

    @property
    def is_rewriting(self) -> bool:
        return self._sharing.is_taken and not self._invalid

    def rewrite(self) -> None:
        """Moves everything to a new file, which leaves deleted text behind. Other threads wait meanwhile.

        Call it outside any transaction. Killed, or with no room (`Unwritable`), it leaves the old file whole.
        """
        if not self.path:
            return
        folder = files.beside(self.path, "rewriting")
        with self._sharing.alone():
            self._reopen()
            try:
                self.execute("checkpoint")  # the log is then empty, and can go before the swap
                files.remove(folder)
                folder.mkdir(0o700)
                with self.copying(new := folder / "copy.duckdb") as copy:
                    self.copy_into(copy)
                self._invalid = True
                self._root.close()
                files.remove(files.beside(self.path, "tmp"))  # what a killed query had spilled
                files.put_in_place(new, self.path)
            except OSError as error:
                raise self._unwritable(error) from None
            finally:
                files.remove(folder)
            self._reopen()

    @contextmanager
    def copying(self, path: Path) -> Iterator[str]:
        """Yields the catalog of a new file, which at the end is whole, private and synced."""
        catalog, quoted = f"fleetwatch_copy_{next(_copies)}", str(path).replace("'", "''")
        with self.in_use():
            self.execute(f"attach '{quoted}' as {catalog}")
            try:
                yield catalog
                self.execute(f"checkpoint {catalog}")
            finally:
                with suppress(self._duckdb.Error, Unwritable):
                    self.execute(f"detach {catalog}")
        path.chmod(files.PRIVATE)
        files.sync(path)

    def back_up_into(self, catalog: str) -> None:
        self.copy_into(catalog)

    def copy_into(self, catalog: str) -> None:
        """Everything as of one moment, with sequences, defaults and compression."""
        with self.transaction():
            own = self.value("select current_database()").replace('"', '""')
            self.execute(f'copy from database "{own}" to {catalog}')

    def execute(self, sql: str, params: Params | None = None) -> "DuckDBPyConnection":
        """Runs `sql` with those of `params` that it names as `$name`."""
        with self.in_use():
            try:
                return self._connection.execute(self._parsed(sql), used(sql, params))
            except self._duckdb.FatalException as error:
                # The commit is in the log and only the checkpoint after it failed, so the caller must go on.
                if "is durable" not in str(error) or "invalidated" in str(error):
                    raise
                self._invalid = True
                self._unwritable(error)
                return self._connection

    def _parsed(self, sql: str) -> Any:
        """In DuckDB 2.0, parsing is up to a third of a query on few rows."""
        if statement := _statements.get(sql):
            return statement
        # The parser expands some other kinds by what the database holds.
        if not _PLAIN.match(sql) or len(found := self._connection.extract_statements(sql)) != 1:
            return sql
        if sum(map(len, _statements)) > _SQL_CHARS_KEPT:
            _statements.clear()
        return _statements.setdefault(sql, found[0])

    def rows(self, sql: str, params: Params | None = None) -> list[tuple[Any, ...]]:
        with self.in_use():
            cursor = self.execute(sql, params)
            times = [i for i, column in enumerate(cursor.description) if str(column[1]) == "TIMESTAMP"]
            rows = []
            while some := cursor.fetchmany(_ROWS_AT_ONCE):
                rows += some
        return [_aware(row, times) for row in rows] if times else rows

    @contextmanager
    def batches(self, sql: str, params: Params, size: int) -> Iterator[Any]:
        """Yields an Arrow reader."""
        with self.in_use(), self._connection.sql(sql, params=used(sql, params)).to_arrow_reader(size) as reader:
            yield reader

    def column(self, sql: str, params: Params | None = None) -> list[Any]:
        return [row[0] for row in self.rows(sql, params)]

    def value(self, sql: str, params: Params | None = None) -> Any:
        return next(iter(self.column(sql, params)), None)

    def structs(self, kind: type[T], sql: str, params: Params | None = None) -> list[T]:
        """Rows as structs, matched by column name."""
        with self.in_use():
            rows = self.rows(sql, params)
            names = [column[0] for column in self._connection.description]
        return [msgspec.convert(dict(zip(names, row, strict=True)), kind) for row in rows]

    @contextmanager
    def staged(self, name: str, columns: Columns, like: str | None = None) -> Iterator[None]:
        """Lets SQL read `columns` as the table `name`, with the column types of the table `like`."""
        import pyarrow as pa  # half a second, which commands that only read do not pay

        with self.in_use():
            if like and like not in self._schemas:
                self._schemas[like] = self._connection.sql(f"from {like} limit 0").to_arrow_table().schema
            types = self._schemas[like] if like else None
            arrays = {key: _array(pa, values, types and types.field(key).type) for key, values in columns.items()}
            self._connection.register(name, pa.table(arrays))
            try:
                yield
            finally:
                with suppress(self._duckdb.FatalException, self._duckdb.TransactionException):
                    self._connection.unregister(name)

    def insert(self, table: str, columns: Columns) -> None:
        if any(map(len, columns.values())):
            with self.staged("incoming", columns, like=table):
                self.execute(f"insert into {table} by name from incoming")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of the outer one."""
        if getattr(self._local, "in_transaction", False):
            yield
            return
        with self.in_use():
            self._connection.begin()
            self._local.in_transaction = True
            try:
                yield
            except BaseException:
                with suppress(self._duckdb.FatalException):
                    self._connection.rollback()
                raise
            finally:
                self._local.in_transaction = False
            self.execute("commit")
            if self.path:
                with suppress(OSError):  # DuckDB makes a new log after each checkpoint, by the umask
                    files.beside(self.path, "wal").chmod(files.PRIVATE)

    def counter(self, name: str) -> int:
        return int(self.value("select value from counters where name = $name", {"name": name}) or 0)

    def counters(self, prefix: str) -> dict[str, int]:
        """Those that are not 0."""
        sql = "select name, value from counters where starts_with(name, $prefix) and value <> 0"
        return dict(self.rows(sql, {"prefix": prefix}))

    def set_counter(self, name: str, value: int) -> None:
        row = {"name": name, "value": value}
        if not self.value("update counters set value = $value where name = $name", row):  # a fifth of an upsert's cost
            racing = not getattr(self._local, "in_transaction", False)  # another thread may have added it since
            self.execute(f"insert {'or replace' * racing} into counters values ($name, $value)", row)


def columns_of(structs: Sequence[msgspec.Struct]) -> dict[str, Sequence[object]]:
    if not structs:
        return {}
    values = zip(*map(msgspec.structs.astuple, structs), strict=True)
    return dict(zip(structs[0].__struct_fields__, values, strict=True))


def _array(pa: Any, values: Sequence[object], kind: Any) -> Any:
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if kind is None or len(values) <= _ROWS_AT_ONCE:
        return pa.array(values, kind)
    starts = range(0, len(values), _ROWS_AT_ONCE)
    return pa.concat_arrays([pa.array(values[start : start + _ROWS_AT_ONCE], kind) for start in starts])


def used(sql: str, params: Params | None) -> dict[str, object]:
    return {name: _naive(value) for name, value in (params or {}).items() if _names(sql, name)}


def _names(sql: str, name: str) -> bool:
    return any(not (rest[:1].isalnum() or rest[:1] == "_") for rest in sql.split(f"${name}")[1:])


def _naive(value: object) -> object:
    # Columns hold UTC with no zone, so that no figure depends on the machine's own.
    return value.astimezone(UTC).replace(tzinfo=None) if isinstance(value, datetime) else value


def _aware(row: tuple[Any, ...], times: list[int]) -> tuple[Any, ...]:
    values = list(row)
    for i in times:
        values[i] = (at := values[i]) and datetime.combine(at, at.time(), UTC)  # a third of the cost of `replace`
    return tuple(values)
