"""Which engine a `Fleet` with no file is on. `pytest --engine clickhouse` runs the tests on the second.

That is chdb, or the server in FLEETWATCH_TEST_CLICKHOUSE, on which each test makes a database and drops it.
"""

import atexit
import os
import secrets
import shutil
import tempfile
from functools import cache
from pathlib import Path

import pytest

from fleetwatch.store.place import Place, place_of

chosen = "duckdb"
duckdb_only = pytest.mark.duckdb_only  # it is about DuckDB's file, or gives that file to a command
_made, _by_path = [], {}


@cache
def folder():
    atexit.register(shutil.rmtree, made := tempfile.mkdtemp(prefix="fleetwatch-chdb-"), ignore_errors=True)
    return made


@cache
def _keeper(address):
    """chdb stops when its last connection closes, and takes a while to start again."""
    from fleetwatch.store.clickhouse.connections import Connections

    (connections := Connections(address)).query("select 1")
    atexit.register(connections.close)
    return connections


def clickhouse_url():
    """That of a new database."""
    name = f"fleetwatch_test_{secrets.token_hex(6)}"
    if server := os.environ.get("FLEETWATCH_TEST_CLICKHOUSE"):
        base, _, options = server.partition("?")
        url, keeper = f"{base.rstrip('/')}/{name}?control={folder()}/{name}.duckdb&{options}", server
    else:
        url, keeper = f"chdb://{folder()}?database={name}", f"chdb://{folder()}"
    _made.append((_keeper(place_of(keeper).clickhouse), name))
    return url


def place(db):
    """On ClickHouse a path is the control file, so that a test can open its database again."""
    if chosen == "duckdb" or isinstance(db, Place):
        return db
    if db == ":memory:":
        return place_of(clickhouse_url())
    if db not in _by_path:
        _by_path[db] = Place(db, place_of(clickhouse_url()).clickhouse)
    return _by_path[db]


def files(folder):
    """The data files of the ClickHouse databases whose control files are in this folder."""
    for place in (place for path, place in _by_path.items() if folder in Path(path).parents):
        if not (at := place.clickhouse).folder:
            pytest.skip("it reads the engine's own files")
        listed = f"select arrayJoin(data_paths) from system.tables where database = '{at.database}'"
        for table in _keeper(place_of(f"chdb://{at.folder}").clickhouse).query(listed).column(0).to_pylist():
            yield from Path(table).rglob("*.bin")


def drop_databases():
    while _made:
        connections, name = _made.pop()
        everywhere = f"on cluster `{connections.address.cluster}`" if connections.address.cluster else ""
        connections.command(f"drop database if exists {name} {everywhere} sync")
