"""A DuckDB file: queries, bulk inserts, transactions and migrations."""

import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from importlib import resources
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import msgspec

from fleetwatch.model.errors import Failure

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection

T = TypeVar("T")
Params = Mapping[str, object]
Columns = Mapping[str, Sequence[object]]

# A conversion to or from Python holds the interpreter to its end, and the gate waits behind it.
_ROWS_AT_ONCE = 1000


class Database:
    """Safe to share between threads: each gets a connection of its own."""

    def __init__(self, path: Path | str, memory_limit_mb: int) -> None:
        import duckdb  # a command that a server answers does not pay for it

        self._out_of_memory = duckdb.OutOfMemoryException
        options: dict[str, Any] = {
            "autoinstall_known_extensions": False,
            "memory_limit": f"{memory_limit_mb}MB",
            "checkpoint_threshold": "64MB",
        }
        try:
            self._root = duckdb.connect(str(path), config=options)
        except duckdb.Error as error:
            raise Failure(f"cannot open the database {path}: {error}") from None
        self._local = threading.local()
        self._schemas: dict[str, Any] = {}
        try:
            self._migrate(path)
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        self._root.close()

    def limit_memory(self, megabytes: int) -> None:
        self.execute(f"set memory_limit = '{int(megabytes)}MB'")

    @property
    def _connection(self) -> "DuckDBPyConnection":
        connection: DuckDBPyConnection | None = getattr(self._local, "connection", None)
        if connection is None:
            connection = self._local.connection = self._root.cursor()
            connection.execute("set enable_progress_bar = false")
        return connection

    def execute(self, sql: str, params: Params | None = None) -> "DuckDBPyConnection":
        """Runs `sql` with those of `params` that it names as `$name`."""
        used = {name: _naive(value) for name, value in (params or {}).items() if _names(sql, name)}
        try:
            return self._connection.execute(sql, used)
        except self._out_of_memory:
            raise Failure("the database ran out of memory: raise `memory_limit_mb` in the settings") from None

    def rows(self, sql: str, params: Params | None = None) -> list[tuple[Any, ...]]:
        cursor = self.execute(sql, params)
        times = [i for i, column in enumerate(cursor.description) if str(column[1]) == "TIMESTAMP"]
        rows = []
        while some := cursor.fetchmany(_ROWS_AT_ONCE):
            rows += some
        return [_aware(row, times) for row in rows] if times else rows

    def column(self, sql: str, params: Params | None = None) -> list[Any]:
        return [row[0] for row in self.rows(sql, params)]

    def value(self, sql: str, params: Params | None = None) -> Any:
        return next(iter(self.column(sql, params)), None)

    def structs(self, kind: type[T], sql: str, params: Params | None = None) -> list[T]:
        """Rows as structs, matched by column name."""
        rows = self.rows(sql, params)
        names = [column[0] for column in self._connection.description]
        return [msgspec.convert(dict(zip(names, row, strict=True)), kind) for row in rows]

    @contextmanager
    def staged(self, name: str, columns: Columns, like: str | None = None) -> Iterator[None]:
        """Lets SQL read `columns` as the table `name`, with the column types of the table `like`."""
        import pyarrow as pa  # half a second, which commands that only read do not pay

        if like and like not in self._schemas:
            self._schemas[like] = self._connection.sql(f"from {like} limit 0").to_arrow_table().schema
        types = self._schemas[like] if like else None
        arrays = {key: _array(pa, values, types and types.field(key).type) for key, values in columns.items()}
        self._connection.register(name, pa.table(arrays))
        try:
            yield
        finally:
            self._connection.unregister(name)

    def insert(self, table: str, columns: Columns) -> None:
        if any(columns.values()):
            with self.staged("incoming", columns, like=table):
                self.execute(f"insert into {table} by name from incoming")

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """One inside another is part of the outer one."""
        if getattr(self._local, "in_transaction", False):
            yield
            return
        self._connection.begin()
        self._local.in_transaction = True
        try:
            yield
        except BaseException:
            self._connection.rollback()
            raise
        finally:
            self._local.in_transaction = False
        self._connection.commit()

    def counter(self, name: str) -> int:
        return int(self.value("select value from counters where name = $name", {"name": name}) or 0)

    def set_counter(self, name: str, value: int) -> None:
        self.execute("insert or replace into counters values ($name, $value)", {"name": name, "value": value})

    def _migrate(self, path: Path | str) -> None:
        scripts = migrations()
        tables = self.column("select table_name from duckdb_tables()")
        if tables and "counters" not in tables:
            raise Failure(f"{path} is not a fleetwatch database")
        version = self.counter("format") if tables else 0
        if version > len(scripts):
            raise Failure(f"{path} has format {version} and this release reads up to {len(scripts)}: upgrade")
        for number, script in enumerate(scripts[version:], version + 1):
            with self.transaction():
                self.execute(script)
                self.set_counter("format", number)


def migrations() -> list[str]:
    folder = resources.files("fleetwatch.store") / "migrations"
    return [file.read_text() for file in sorted(folder.iterdir(), key=attrgetter("name"))]


def columns_of(structs: Sequence[msgspec.Struct]) -> dict[str, Sequence[object]]:
    if not structs:
        return {}
    values = zip(*map(msgspec.structs.astuple, structs), strict=True)
    return dict(zip(structs[0].__struct_fields__, values, strict=True))


def _array(pa: Any, values: Sequence[object], kind: Any) -> Any:
    if kind is None or len(values) <= _ROWS_AT_ONCE:
        return pa.array(values, kind)
    starts = range(0, len(values), _ROWS_AT_ONCE)
    return pa.concat_arrays([pa.array(values[start : start + _ROWS_AT_ONCE], kind) for start in starts])


def _names(sql: str, name: str) -> bool:
    return any(not (rest[:1].isalnum() or rest[:1] == "_") for rest in sql.split(f"${name}")[1:])


def _naive(value: object) -> object:
    # Columns hold UTC with no zone, so that no figure depends on the machine's own.
    return value.astimezone(UTC).replace(tzinfo=None) if isinstance(value, datetime) else value


def _aware(row: tuple[Any, ...], times: list[int]) -> tuple[Any, ...]:
    values = list(row)
    for i in times:
        values[i] = values[i] and values[i].replace(tzinfo=UTC)
    return tuple(values)
