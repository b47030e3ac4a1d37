"""Pieces that several pages share: figures, stop reasons, tables of runs and page links."""

from collections.abc import Iterable
from typing import TypeVar

from fleetwatch import display
from fleetwatch.dashboard.address import RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, joined, link, table, tag
from fleetwatch.dashboard.theme import STOPS
from fleetwatch.metrics import METRICS
from fleetwatch.model.errors import UsageError
from fleetwatch.model.figures import Figures
from fleetwatch.model.runs import Run
from fleetwatch.operations.pages import Page

T = TypeVar("T")

BREACHES = {"turns": "turn", "tokens": "token", "cost": "cost", "time": "time"}
_SUMS_OF_SPEND = ("cost_usd", "cost_per_shipped_ticket", "settled_cost_per_shipped_ticket")


def figure(figures: Figures, key: str, at: Address) -> Html:
    """A value that opens onto its runs. Spend with an unpriced part is only a lower bound, and says so."""
    metric, value = METRICS[key], figures.measures[key].value
    if value is None:
        return tag("span.dim", display.UNKNOWN, data_metric=key, title="No run here can tell.")
    floor = "≥" if key in _SUMS_OF_SPEND and figures.measures["unpriced_runs"].value else ""
    href = at.to(RUNS) if key == "runs" else at.to(RUNS, behind=key)
    return tag("a", floor, display.figure(value, metric.unit), href=href, data_metric=key, title=metric.meaning)


def bounds(figures: Figures, key: str) -> str:
    measure = figures.measures[key]
    return display.interval(measure.low, measure.high, METRICS[key].unit)


def certainty(figures: Figures, key: str) -> Html:
    return joined(f"n={figures.measures[key].n:,}", bounds(figures, key), between=" · ")


def defined(title: str, *keys: str) -> Html:
    """A title whose metrics' definitions show on hover and on focus."""
    meanings = (tag("span", tag("b", METRICS[key].title, ": "), METRICS[key].meaning) for key in keys)
    return tag("span.defined", title, tag("span.definition", meanings, role="tooltip"), tabindex="0")


def swatch(colour: str) -> Html:
    return tag("i.swatch", style=f"background:{colour}")


def stop(reason: str) -> Html:
    return tag("span.stop", swatch(STOPS[reason].colour), STOPS[reason].name)


def stop_counts(figures: Figures, at: Address) -> Html:
    counts = figures.stop_reasons.items()
    return tag("div.legend", (link(at.to(RUNS, stop_reason=r), stop(r), " ", tag("b", f"{n:,}")) for r, n in counts))


def breached(run: Run) -> str | None:
    return f"{', '.join(BREACHES[kind] for kind in run.breaches)} limit" if run.breaches else None


def words(key: str) -> str:
    return key.replace("_", " ")


def heading(title: Content, *remarks: Content) -> Html:
    return tag("div.heading", tag("h2", title), tag("span.dim", joined(*remarks, between=" · ")))


def notice(*content: Content, kind: str = "") -> Html:
    return tag(f"div.notice.{kind}", *content)


def tile(title: Content, value: Content, *lines: Content, kind: str = "") -> Html:
    return tag(f"div.tile.{kind}", title, tag("div.value", value), (tag("div.dim", line) for line in lines if line))


def runs_table(runs: Iterable[Run], at: Address, *, chosen: str | None = None) -> Html:
    """On the Session page, `chosen` is the run that is open, and the others open in its place."""
    runs = list(runs)
    explained = any(run.findings or run.error_fingerprint for run in runs)
    words_first = ["Started (UTC)", "Run", "Ticket", "Agent", "Deploy", "Stop", "Breaches"]
    words_first += ["Findings and error"] if explained else []
    head = (*(tag("th", name) for name in words_first), *(tag("th.number", n) for n in ("Turns", "Took", "Cost")))
    return table("runs", head, (_run_row(run, at, chosen, explained) for run in runs))


def causes(findings: Iterable[str], fingerprint: str | None, at: Address) -> Html:
    """A run's classes and error, each opening onto the others like it."""
    classes = joined(*(link(at.scope().to(RUNS, finding=name), words(name)) for name in findings), between=", ")
    error = fingerprint and link(at.scope().to(RUNS, fingerprint=fingerprint), fingerprint, title=fingerprint)
    return joined(classes, tag("div.fingerprint", error) if error else None)


def switch(*options: tuple[str, Content, bool]) -> Html:
    """Links of which one is current: each is an address, a name, and whether it is the one."""
    links = (tag("a", name, href=href, aria_current="true" if current else None) for href, name, current in options)
    return tag("span.orders", links)


def one_of(at: Address, key: str, choices: Iterable[T], default: T) -> T:
    """The value of a URL's parameter that has few."""
    named = {str(choice): choice for choice in choices}
    if (asked := at.get(key)) and asked not in named:
        raise UsageError(f"{key}: {asked!r} is not one of {', '.join(named)}")
    return named[asked] if asked else default


def _run_row(run: Run, at: Address, chosen: str | None, explained: bool) -> Html:
    href = at.to(SESSION, run=run.run_id) if chosen else at.to(SESSION, id=run.run_id)
    ticket = run.ticket_id and link(at.to(SESSION, id=run.ticket_id), run.ticket_id, title=run.ticket_id)
    return tag(
        "tr",
        tag("td", f"{run.started_at:%Y-%m-%d %H:%M:%S}" if run.started_at else display.UNKNOWN),
        tag("td.name", link(href, run.run_id, title=run.run_id)),
        tag("td.name", ticket, " ", tag("span.dim", run.ticket_status)),
        tag("td.name", run.agent, title=run.agent),
        tag("td.name", run.deploy, title=run.deploy),
        tag("td", stop(run.stop_reason), tag("span.dim", " · tests failed") if run.tests == "failed" else None),
        tag("td", breached(run)),
        tag("td.causes", causes(run.findings, run.error_fingerprint, at)) if explained else None,
        tag("td.number", display.number(run.turns)),
        tag("td.number", display.span(run.duration_s)),
        tag("td.number", display.run_cost(run.cost_usd, run.cost_source)),
        aria_current="true" if run.run_id == chosen else None,
    )


def pager(page: Page, noun: str, at: Address, path: str, key: str = "page") -> Html:
    whole = display.counted(page.total, noun)
    if page.previous is None and page.next is None:
        return tag("span.pager", whole)
    turns = (("← Previous", page.previous), ("Next →", page.next))
    links = (link(at.to(path, **{key: number}), name) for name, number in turns if number)
    return tag("span.pager", tag("span", f"{page.first:,} to {page.last:,} of {whole}"), links)
