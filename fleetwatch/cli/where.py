"""Where a command's data is: a database, or a server."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fleetwatch.config import DEFAULT_DB, Settings, settings_file
from fleetwatch.model.errors import Failure, UsageError
from fleetwatch.operations.access import Local, Remote, local_or_served
from fleetwatch.operations.configuring import checked_settings
from fleetwatch.operations.service import Service
from fleetwatch.store.place import Place, place_of

Q = TypeVar("Q")
R = TypeVar("R")


@dataclass(frozen=True, kw_only=True)
class Where:
    db: str | None = None
    "A file, clickhouse://… or chdb://PATH (FLEETWATCH_DB, else fleetwatch.duckdb)."
    url: str | None = None
    "A server to ask, in place of a database (FLEETWATCH_URL)."
    config: Path | None = None
    "The settings file (fleetwatch.toml, if there is one)."

    @property
    def settings(self) -> Settings:
        return checked_settings(settings_file(self.config))

    @property
    def place(self) -> Place:
        if self.db == "":  # an unset shell variable must not pick another database
            raise UsageError("--db is empty: give it a path, or leave it out")
        return place_of(self.db or os.environ.get("FLEETWATCH_DB") or DEFAULT_DB)

    @property
    def _server(self) -> str | None:
        """A flag says more than the environment does."""
        return self.url if self.url is not None or self.db is not None else os.environ.get("FLEETWATCH_URL") or None

    @property
    def is_missing(self) -> bool:
        return self._server is None and not self.place.exists()

    def require_database(self) -> None:
        """For a command that would else take a mistyped path for an empty fleet, and say OPEN."""
        if self.is_missing:
            _ = self.settings  # a mistake in them is reported first
            raise Failure(f"there is no database at {self.place}: check --db, or name a server with --url")

    @contextmanager
    def opened(self, *, create: bool = False) -> Iterator[Local | Remote]:
        if self.db and self.url:
            raise UsageError("give --db or --url, not both")
        settings = self.settings
        if (url := self._server) is not None:
            yield Remote(url, _usual_file())
            return
        if not (create or self.place.exists()):
            print(
                f"There is no database at {self.place} yet. `fleetwatch ingest PATH` makes one.",
                file=sys.stderr,
            )
        with local_or_served(self.place, settings, create=create) as access:
            yield access

    def call(self, function: Callable[[Service, Q], R], request: Q, *, create: bool = False) -> R:
        with self.opened(create=create) as access:
            return access.call(function, request)


def _usual_file() -> Path:
    """Where a local server would have left its token."""
    written = os.environ.get("FLEETWATCH_DB") or DEFAULT_DB
    return place_of(written).path if "://" in written else Path(written)


HERE = Where()
