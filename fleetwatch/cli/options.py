"""The options that commands share."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, TypeVar

from cyclopts import App, Group, Parameter

from fleetwatch.config import DEFAULT_DB, Settings, settings_file
from fleetwatch.ingest.spelling import DateOrder, Decimal
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import Filters, label_pairs
from fleetwatch.operations.access import Local, Remote, local_or_served
from fleetwatch.operations.loading import IngestRequest
from fleetwatch.operations.ownership import database_path
from fleetwatch.operations.service import Service, checked_settings

Q = TypeVar("Q")
R = TypeVar("R")


def _version() -> str:
    from importlib.metadata import version

    return version("fleetwatch")


app = App(
    name="fleetwatch",
    help="The circuit breaker and flight recorder for fleets of agents.",
    version=_version,
    default_parameter=Parameter(negative=(), show_default=False, json_list=False, json_dict=False),
)
START, LOOK, GATE, POSTMORTEM, PLAN = map(
    Group.create_ordered, ("Start and load", "Look", "Rules and the gate", "Postmortems", "Planning")
)

Json = Annotated[bool, Parameter(help="Print one JSON document.")]
Csv = Annotated[bool, Parameter(help="Print CSV.")]


def refuse_options_among(paths: Iterable[str], command: str) -> None:
    """Paths may begin with a hyphen for the sake of `-`, so a mistyped option arrives as one."""
    if option := next((path for path in paths if path.startswith("-") and path != "-"), None):
        raise UsageError(f"unknown option {option}: see `fleetwatch {command} --help`")


def request_fields(flags: object) -> dict[str, Any]:
    """A group of flags as a request takes them: each `--label` goes into `labels`."""
    named = dict(vars(flags))
    labels = label_pairs(named.pop("label"))
    return named | {"labels": labels}


@Parameter(name="*", group="Where")
@dataclass(frozen=True, kw_only=True)
class Where:
    db: str | None = None
    "The database file (FLEETWATCH_DB, else fleetwatch.duckdb)."
    url: str | None = None
    "A server to ask, in place of a database (FLEETWATCH_URL)."
    config: Path | None = None
    "The settings file (fleetwatch.toml, if there is one)."

    @property
    def settings(self) -> Settings:
        return checked_settings(settings_file(self.config))

    @property
    def path(self) -> Path:
        if self.db == "":  # an unset shell variable must not pick another database
            raise UsageError("--db is empty: give it a path, or leave it out")
        return database_path(self.db or os.environ.get("FLEETWATCH_DB") or DEFAULT_DB)

    @contextmanager
    def opened(self, *, create: bool = False) -> Iterator[Local | Remote]:
        if self.db and self.url:
            raise UsageError("give --db or --url, not both")
        settings = self.settings
        # A flag says more than the environment does.
        url = self.url if self.url is not None or self.db is not None else os.environ.get("FLEETWATCH_URL") or None
        if url is not None:
            yield Remote(url, Path(os.environ.get("FLEETWATCH_DB") or DEFAULT_DB))
            return
        if not (create or self.path.exists()):
            print(
                f"There is no database at {self.path} yet. `fleetwatch ingest PATH` makes one.",
                file=sys.stderr,
            )
        with local_or_served(self.path, settings, create=create) as access:
            yield access

    def call(self, function: Callable[[Service, Q], R], request: Q, *, create: bool = False) -> R:
        with self.opened(create=create) as access:
            return access.call(function, request)


HERE = Where()


@Parameter(name="*", group="Filters")
@dataclass(frozen=True, kw_only=True)
class Which:
    since: str | None = None
    "Runs that started at or after this: an ISO time, or an age such as 24h."
    until: str | None = None
    "Runs that started before this."
    agent: str | None = None
    "Runs of this agent."
    deploy: str | None = None
    "Runs of this deploy."
    tenant: str | None = None
    "Runs of this tenant."
    model: str | None = None
    "Runs whose main model is this."
    ticket: str | None = None
    "Runs on this ticket."
    label: list[str] = field(default_factory=list)
    "KEY=VALUE; may be repeated."
    alert: str | None = None
    "The runs behind this alert."
    stop_reason: str | None = None
    "Runs that stopped for this reason."
    finding: str | None = None
    "Runs with a finding of this failure class, such as loop."
    fingerprint: str | None = None
    "Runs with this error fingerprint."
    behind: str | None = None
    "The runs that this metric counts, such as denial_rate."

    @property
    def filters(self) -> Filters:
        return Filters(**request_fields(self))


EVERYTHING = Which()


@Parameter(name="*", group="What the files do not say")
@dataclass(frozen=True, kw_only=True)
class Given:
    agent: str | None = None
    "The agent of runs that name none."
    deploy: str | None = None
    "The deploy of runs and outcomes that name none."
    tenant: str | None = None
    "The tenant of runs that name none."
    label: list[str] = field(default_factory=list)
    "KEY=VALUE, to filter and group by; may be repeated."
    ticket: str | None = None
    "The ticket of runs that name none."
    ticket_pattern: str | None = None
    "A regular expression that finds the ticket in each file's path: its first group, else the whole match."
    date_order: DateOrder | None = None
    "Whether the day or the month comes first in a date such as 01/02/2026."
    decimal: Decimal | None = None
    "Which mark is the decimal one in a number such as 1,234."

    @property
    def request(self) -> IngestRequest:
        return IngestRequest(**request_fields(self))


NOTHING_GIVEN = Given()
