"""The stored format's number, and the way from an older one to today's."""

from importlib import resources
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING

from fleetwatch.model.errors import Failure

if TYPE_CHECKING:
    from duckdb import DuckDBPyConnection


def migrations() -> list[str]:
    folder = resources.files("fleetwatch.store") / "migrations"
    return [file.read_text() for file in sorted(folder.iterdir(), key=attrgetter("name"))]


def format_of(connection: "DuckDBPyConnection", path: Path | str, newest: int) -> int:
    """0 for an empty database. Refuses one that this release must not touch."""
    sql = (
        "select table_name, column_name from duckdb_columns() where database_name = current_database() and not internal"
    )
    if not (columns := set(connection.execute(sql).fetchall())):
        return 0
    ours = {("counters", "name"), ("counters", "value")} <= columns
    if not (row := ours and connection.execute("select value from counters where name = 'format'").fetchone()):
        raise Failure(f"{path} is not a fleetwatch database")
    if row[0] > newest:
        raise Failure(f"{path} has format {row[0]} and this release reads up to {newest}: upgrade fleetwatch")
    return int(row[0])
