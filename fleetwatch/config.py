"""Settings, read from a TOML file. docs/settings.md describes each key."""

import difflib
import os
import re
import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta, Struct

from fleetwatch.model.errors import UsageError
from fleetwatch.model.runs import Limits
from fleetwatch.model.times import duration

DEFAULT_FILE = Path("fleetwatch.toml")
DEFAULT_DB = "fleetwatch.duckdb"

Duration = str | float
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=1, le=10**15)]


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


class AgentLimits(Section, frozen=True, kw_only=True):
    max_turns: Count | None = None
    max_budget_usd: Amount | None = None
    max_tokens: Count | None = None
    deadline: Duration | None = None

    def __post_init__(self) -> None:
        _check_durations(self, "deadline")

    @property
    def limits(self) -> Limits:
        deadline_s = None if self.deadline is None else duration(self.deadline).total_seconds()
        return Limits(self.max_turns, self.max_budget_usd, self.max_tokens, deadline_s)


class Price(Section, frozen=True, kw_only=True):
    """US dollars per million tokens. A cache rate that is left out is that of `input`."""

    input: Amount
    output: Amount
    cache_read: Amount | None = None
    cache_write: Amount | None = None
    cache_write_1h: Amount | None = None


class Rule(Section, frozen=True, kw_only=True):
    name: str
    metric: str | None = None
    above: Amount | None = None
    below: Amount | None = None
    window: Duration = "30m"
    min_runs: Count = 1
    by: tuple[str, ...] = ("agent",)
    action: Literal["pause", "notify"] = "notify"
    notify: tuple[str, ...] = ()
    enabled: bool = True

    def __post_init__(self) -> None:
        _check_durations(self, "window")
        if self.enabled and (self.metric is None or (self.above is None) == (self.below is None)):
            raise ValueError(f"rule {self.name!r} needs a `metric` and exactly one of `above` and `below`")


class Settings(Section, frozen=True, kw_only=True):
    public_url: str | None = None
    lost_after: Duration = "30m"
    abandon_after: Duration = "7d"
    prefer_priced_cost: bool = False
    memory_limit_mb: Annotated[int, Meta(ge=200)] = 512
    limits: dict[str, AgentLimits] = {}
    prices: dict[str, Price] = {}
    default_rules: bool = True
    rules: tuple[Rule, ...] = ()
    notifiers: dict[str, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        _check_durations(self, "lost_after", "abandon_after")
        names = [rule.name for rule in self.rules]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two rules are named {name!r}")

    @property
    def silence(self) -> timedelta:
        return duration(self.lost_after)


def _check_durations(section: Section, *keys: str) -> None:
    for key in keys:
        try:
            if (value := getattr(section, key)) is not None:
                duration(value)
        except ValueError as error:
            raise ValueError(f"`{key}`: {error}") from None


def settings_file(named: Path | None) -> Path | None:
    return named or (DEFAULT_FILE if DEFAULT_FILE.exists() else None)


def load_settings(path: Path | None) -> Settings:
    if path is None:
        return Settings()
    try:
        content = path.read_bytes()
        encoding = "utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        written = tomllib.loads(content.decode(encoding))
        # A notifier's secret is not needed, and often not set, in the shell that asks the gate.
        expanded = {key: value if key == "notifiers" else _expand(value) for key, value in written.items()}
        return msgspec.convert(expanded, Settings, strict=False)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except (ValueError, msgspec.ValidationError) as error:
        raise UsageError(f"{path}: {_in_plain_words(str(error))}") from None


def _expand(value: object) -> object:
    match value:
        case str():
            return re.sub(r"\$\{(\w+)\}", lambda found: _variable(found[1]), value)
        case list():
            return [_expand(item) for item in value]
        case dict():
            return {key: _expand(item) for key, item in value.items()}
    return value


def _variable(name: str) -> str:
    if name not in os.environ:
        raise ValueError(f"the environment variable {name} is not set")
    return os.environ[name]


def _in_plain_words(message: str) -> str:
    message = message.replace(" - at `$.", " in `").replace("Object missing required field", "missing key")
    if unknown := re.match(r"Object contains unknown field `(.*?)`(.*)", message):
        keys = [key for section in Section.__subclasses__() for key in section.__struct_fields__]
        if unknown[1] in keys:
            return f"`{unknown[1]}` does not belong{unknown[2] or ' at the top level'}"
        return f"unknown key `{unknown[1]}`{unknown[2]}{suggestion(unknown[1], keys)}"
    return message


def suggestion(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean `{close[0]}`?" if close else ""
