"""Caps from evidence."""

import re

from msgspec import Struct

from fleetwatch import display
from fleetwatch.metrics import caps as evidence
from fleetwatch.metrics.caps import BUDGETS, Cap
from fleetwatch.metrics.selection import Selection
from fleetwatch.metrics.tool_lists import Tools, tool_lists
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import Filters
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service
from fleetwatch.operations.views import Page, keep_a_page

MARGIN = 0.25
AGENTS_A_PAGE = 6
_MOST_MARGIN = 10


class CapsRequest(Struct, frozen=True):
    filters: Filters = Filters()
    margin: float = MARGIN


class Advice(Struct, kw_only=True):
    agent: str | None
    max_turns: int | None  # this and the next two are the proposals
    max_budget_usd: float | None
    deadline_s: float | None
    margin: float
    notes: list[str]
    settings: str | None  # to paste into the settings file
    caps: list[Cap]
    tools: Tools


@operation
def caps(service: Service, request: CapsRequest) -> list[Advice]:
    if not 0 <= request.margin <= _MOST_MARGIN:
        raise UsageError(f"the margin is a share from 0 to {_MOST_MARGIN}, so 25% is 0.25")
    return _advised(service, service.select(request.filters), request.margin)


def page_of_caps(service: Service, filters: Filters, number: int) -> tuple[list[Advice], Page]:
    selection = service.select(filters)
    page = keep_a_page(service, selection, ["agent"], number, AGENTS_A_PAGE)
    return _advised(service, selection, MARGIN), page


def _advised(service: Service, selection: Selection, margin: float) -> list[Advice]:
    db = service.store.db
    with db.transaction():
        found = evidence.caps(db, selection, service.settings.caps, margin)
        tools = tool_lists(db, selection)
    advice = []
    for agent, own in found.items():
        turns, usd, seconds = (cap.proposed for cap in own)
        advice.append(
            Advice(
                agent=agent,
                max_turns=None if turns is None else int(turns),
                max_budget_usd=usd,
                deadline_s=seconds,
                margin=margin,
                notes=_notes(own),
                settings=_settings(agent, own),
                caps=own,
                tools=tools[agent],
            )
        )
    return advice


def _notes(caps: list[Cap]) -> list[str]:
    notes = []
    lacking: dict[int, list[str]] = {}
    for cap in caps:
        if cap.more_successes_needed:
            lacking.setdefault(cap.p90.n, []).append(BUDGETS[cap.setting].title.lower())
    for known, titles in lacking.items():
        notes.append(
            f"No advice on {' or '.join(titles)}: known for {display.counted(known, 'successful run')}, "
            f"and a p90 needs {evidence.FEWEST_SUCCESSES}."
        )
    for cap in caps:
        budget = BUDGETS[cap.setting]
        today, newest = (display.figure(amount, budget.unit) for amount in (cap.today, cap.newest_run))
        if cap.newest_run not in (None, cap.today):
            notes.append(
                f"{budget.title}: the settings say {today}, but the newest run had a cap of {newest}. "
                "Each run is judged by its own."
            )
        limit = f"cap of {newest}" if cap.newest_run else "cap"
        hit = f"{budget.title}: {display.counted(cap.capped_runs, 'run')} hit the {limit}"
        if cap.hides_tail:
            notes.append(
                f"{hit}, so it hides the tail: what they needed is unknown, and the p90 of successes may be far too "
                "low. Read them before changing the cap."
            )
        elif cap.capped_runs and cap.proposed:
            notes.append(f"{hit}, too few to hide the p90. Whether more would have saved them is unknown.")
    return notes


def _settings(agent: str | None, caps: list[Cap]) -> str | None:
    lines = []
    for cap in caps:
        if cap.proposed is None:
            continue
        if cap.setting == "deadline_s":
            minutes, seconds = divmod(int(cap.proposed), 60)
            line = f'deadline = "{int(cap.proposed)}s"' if seconds else f'deadline = "{minutes}m"'
        else:
            line = f"{cap.setting} = {int(cap.proposed) if cap.setting == 'max_turns' else cap.proposed}"
        lines.append(line + "  # may be too low: today's cap hides the tail" * cap.hides_tail)
    return "\n".join([f"[limits.{_toml_key(agent)}]", *lines]) if agent and lines else None


def _toml_key(name: str) -> str:
    if re.fullmatch(r"[A-Za-z0-9_-]+", name):
        return name
    return '"' + "".join(c if c.isprintable() and c not in '"\\' else f"\\U{ord(c):08x}" for c in name) + '"'
