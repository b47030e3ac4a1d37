"""Settings, read from a TOML file. docs/settings.md describes each key."""

import difflib
import os
import re
import tomllib
from datetime import timedelta
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar, get_args

import msgspec
from msgspec import Meta, Struct

from fleetwatch.model.errors import UsageError
from fleetwatch.model.runs import Limits, OutcomeStatus
from fleetwatch.model.times import duration

DEFAULT_FILE = Path("fleetwatch.toml")
DEFAULT_DB = "fleetwatch.duckdb"

Duration = str | float
Amount = Annotated[float, Meta(ge=0, le=1e12)]
Count = Annotated[int, Meta(ge=1, le=10**15)]

_KINDS = {
    "int": "a whole number",
    "float": "a number",
    "str": "a text in quotes",
    "bool": "true or false",
    "array": "a list in [brackets]",
    "object": "a table of keys",
}


class Section(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    pass


S = TypeVar("S", bound=Section)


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
        if not self.name.strip():
            raise ValueError("`name` is empty")
        if self.enabled and (self.metric is None or (self.above is None) == (self.below is None)):
            raise ValueError("a rule needs a `metric` and exactly one of `above` and `below`")


TRACKER_COLUMNS = ("ticket", "status", "resolution", "resolved", "updated", "title", "url", "repo", "author")


class Outcomes(Section, frozen=True, kw_only=True):
    ticket_pattern: str | None = None
    authors: tuple[str, ...] = ()
    github_url: str | None = None
    timezone: str | None = None
    columns: dict[str, str] = {}
    statuses: dict[str, str] = {}

    def __post_init__(self) -> None:
        try:
            re.compile(self.ticket_pattern or "")
        except re.error as error:
            raise ValueError(f"the ticket pattern is not a regular expression: {error}") from None
        if unknown := sorted(set(self.columns) - set(TRACKER_COLUMNS)):
            raise ValueError(f"a column can be named for {', '.join(TRACKER_COLUMNS)}; not for {unknown[0]!r}")
        for status, meaning in self.statuses.items():
            if meaning not in get_args(OutcomeStatus):
                raise ValueError(f"the status {status!r} can mean shipped, rejected, reverted or open; not {meaning!r}")


class Settings(Section, frozen=True, kw_only=True):
    public_url: str | None = None
    lost_after: Duration = "30m"
    abandon_after: Duration = "7d"
    prefer_priced_cost: bool = False
    memory_limit_mb: Annotated[int, Meta(ge=200)] | None = None
    limits: dict[str, AgentLimits] = {}
    prices: dict[str, Price] = {}
    outcomes: Outcomes = Outcomes()
    default_rules: bool | None = None
    rules: tuple[Rule, ...] = ()
    notifiers: dict[str, dict[str, Any]] = {}

    def __post_init__(self) -> None:
        _check_durations(self, "lost_after", "abandon_after")
        if self.public_url and not re.match(r"https?://(\w|\[[\da-f:]+\])", self.public_url, re.IGNORECASE):
            raise ValueError(f"`public_url` is {self.public_url!r}, not an address such as https://fleet.example.com")
        names = [rule.name for rule in self.rules]
        for name in names:
            if names.count(name) > 1:
                raise ValueError(f"two rules are named {name!r}")

    @property
    def silence(self) -> timedelta:
        return duration(self.lost_after)

    @property
    def caps(self) -> dict[str, Limits]:
        return {agent: section.limits for agent, section in self.limits.items()}

    @property
    def warnings(self) -> list[str]:
        """On keys that are accepted and do nothing, so that nobody relies on them."""
        idle = {
            "`default_rules` changes nothing: there are no built-in rules.": self.default_rules is not None,
            "`notify` sends nothing: alerts show in `status`, on the Fleet page and in the server's log.": any(
                rule.notify for rule in self.rules
            ),
            "`[notifiers]` are not used.": bool(self.notifiers),
        }
        return [warning for warning, applies in idle.items() if applies]


def _check_durations(section: Section, *keys: str) -> None:
    for key in keys:
        value = getattr(section, key)
        if isinstance(value, str) and value.isdecimal():  # seconds from the environment arrive as text
            msgspec.structs.force_setattr(section, key, value := float(value))
        try:
            if value is not None:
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
        _check_entries(expanded)
        return _convert(expanded, Settings)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeError:
        raise UsageError(f"{path}: the file is not UTF-8 text; save it as UTF-8") from None
    except ValueError as error:
        raise UsageError(f"{path}: {error}") from None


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


def _check_entries(written: dict[str, Any]) -> None:
    """One by one, since msgspec's own path to a mistake leaves out their names."""
    kinds: dict[str, type[Section]] = {"limits": AgentLimits, "prices": Price}
    for table, kind in kinds.items():
        for name, entry in written[table].items() if isinstance(written.get(table), dict) else ():
            for rest, inner in entry.items() if isinstance(entry, dict) else ():
                if isinstance(inner, dict):
                    raise ValueError(f'a name with a dot needs quotes: [{table}."{name}.{rest}"]')
            _convert(entry, kind, f"[{table}.{name}]")
    _convert(written.get("outcomes", {}), Outcomes, "[outcomes]")
    if not isinstance(rules := written.get("rules", []), list):
        raise ValueError("each rule begins with [[rules]], in double brackets")
    for number, rule in enumerate(rules, 1):
        _convert(rule, Rule, f"rule {rule.get('name', number) if isinstance(rule, dict) else number!r}")


def _convert(written: Any, kind: type[S], place: str = "") -> S:
    try:
        return msgspec.convert(written, kind, strict=False)
    except msgspec.ValidationError as error:
        cause, _, path = str(error).partition(" - at `$.")
        cause = _in_plain_words(cause, kind, place)
        if key := re.match(r"\w+", path):
            cause = f"`{key[0]}` is {written[key[0]]!r}; {cause}" if key[0] != "notifiers" else f"`notifiers`: {cause}"
        raise ValueError(f"{place}: {cause}" if place else cause) from None


def _in_plain_words(cause: str, kind: type[Section], place: str) -> str:
    if unknown := re.match(r"Object contains unknown field `(.*)`", cause):
        if unknown[1] in Settings.__struct_fields__:
            return f"`{unknown[1]}` does not belong here: move it above the first [table]"
        if any(unknown[1] in section.__struct_fields__ for section in Section.__subclasses__()):
            return f"`{unknown[1]}` does not belong {'here' if place else 'at the top level'}"
        return f"unknown key `{unknown[1]}`{suggestion(unknown[1], [*kind.__struct_fields__])}"
    if expected := re.match(r"Expected `(.*?)`([^,]*)", cause):
        return (
            f"expected {' or '.join(_KINDS[name] for name in expected[1].split(' | ') if name in _KINDS)}{expected[2]}"
        )
    if cause.startswith("Invalid enum value"):  # `action` is the only choice
        return 'expected "pause" or "notify"'
    return cause.replace("Object missing required field", "missing key")


def suggestion(word: str, choices: list[str]) -> str:
    close = difflib.get_close_matches(word, choices, n=1)
    return f"; did you mean `{close[0]}`?" if close else ""
