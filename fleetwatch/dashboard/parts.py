"""Pieces that several pages share: figures, stop reasons, tables of runs and page links."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

from fleetwatch import display
from fleetwatch.dashboard.address import RUNS, SESSION, Address
from fleetwatch.dashboard.markup import Content, Html, defining, joined, link, listing, numbers, tag
from fleetwatch.dashboard.theme import STOPS
from fleetwatch.metrics import METRICS
from fleetwatch.metrics.metric import Metric
from fleetwatch.model.errors import UsageError
from fleetwatch.model.figures import Figures, Measure
from fleetwatch.model.runs import Run
from fleetwatch.operations.views import Page

T = TypeVar("T")

BREACHES = {"turns": "turn", "tokens": "token", "cost": "cost", "time": "time"}
OF_A_RUN = {
    "Stop": "Why the run ended. The agent's own word for success ships no ticket.",
    "Breaches": "The limits that stopped the run, or that it went past.",
    "Turns": "Model responses of the main agent. A retried request is not a turn.",
    "Took": "From the run's start to its end.",
    "Cost": "The run's own cost, with its subagents. After ≥, a part has no price.",
}
_SUMS_OF_SPEND = ("cost_usd", "cost_per_shipped_ticket", "settled_cost_per_shipped_ticket")


def opening(metric: Metric, measure: Measure, at: Address, places: int | None = None, *, floor: bool = False) -> Html:
    """A value that opens onto its runs."""
    if measure.value is None:
        return tag("span.dim", display.UNKNOWN, data_metric=metric.key, title="No run here can tell.")
    href = at.to(RUNS) if metric.key == "runs" else at.to(RUNS, behind=metric.key)
    text = display.figure(measure.value, metric.unit, places)
    return tag("a", "≥" * floor, text, href=href, data_metric=metric.key, title=metric.meaning)


def figure(figures: Figures, key: str, at: Address, places: int | None = None) -> Html:
    """Spend with an unpriced part is only a lower bound, and says so."""
    floor = key in _SUMS_OF_SPEND and bool(figures.measures["unpriced_runs"].value)
    return opening(METRICS[key], figures.measures[key], at, places, floor=floor)


def bounds(figures: Figures, key: str, places: int | None = None) -> str:
    measure = figures.measures[key]
    return display.interval(measure.low, measure.high, METRICS[key].unit, places)


def certainty(figures: Figures, key: str) -> Html:
    return joined(f"n={figures.measures[key].n:,}", bounds(figures, key), between=" · ")


def stacked(figures: Figures, key: str, at: Address, places: int | None = None) -> Html:
    """A table's cell: a figure, with its interval and n under it."""
    measure = figures.measures[key]
    drawn = METRICS[key].unit == "share" and measure.low is not None
    return joined(
        figure(figures, key, at, places),
        tag("div.range", tag("i", style=f"--low:{measure.low};--high:{measure.high}")) if drawn else None,
        tag("small.dim", bounds(figures, key, places)),
        tag("small.dim", f"n={measure.n:,}") if measure.n and key != "runs" else None,
    )


def defined(title: str, *keys: str) -> Html:
    return defining(title, *((tag("b", METRICS[key].title, ": "), METRICS[key].meaning) for key in keys))


def swatch(colour: str) -> Html:
    return tag("i.swatch", style=f"background:{colour}")


def stop(reason: str) -> Html:
    return tag("span.stop", swatch(STOPS[reason].colour), STOPS[reason].name)


def stop_counts(counts: Mapping[str, int], at: Address) -> Html:
    """In the order of the bars."""
    named = (link(at.to(RUNS, stop_reason=r), stop(r), " ", tag("b", f"{counts[r]:,}")) for r in STOPS if r in counts)
    return tag("div.legend", named)


def stop_mix(counts: Mapping[str, int], at: Address) -> Html:
    bars = (
        tag(
            "a",
            href=at.to(RUNS, stop_reason=reason),
            title=f"{look.name}: {display.counted(count, 'run')}",
            style=f"flex-grow:{count};background:{look.colour}",
        )
        for reason, look in STOPS.items()
        if (count := counts.get(reason))
    )
    return tag("div.mix", bars)


def legend(colours: Mapping[str, str]) -> Html:
    return tag("div.legend", (tag("span", swatch(colour), name) for name, colour in colours.items()))


def breached(run: Run) -> str | None:
    return f"{', '.join(BREACHES[kind] for kind in run.breaches)} limit" if run.breaches else None


def heading(title: Content, *remarks: Content, aside: Content = None) -> Html:
    """`aside` is for controls, which stand apart on the right."""
    remarked = tag("span.dim", joined(*remarks, between=" · "))
    return tag("div.heading", tag("h2", title), remarked, tag("span.aside", aside) if aside else None)


def no_match(path: str, what: str = "run") -> Html:
    return notice(f"No {what} matches these filters. ", link(path, "Show all data"))


def notice(*content: Content, kind: str = "") -> Html:
    return tag(f"div.notice.{kind}", *content)


def tile(title: Content, value: Content, *lines: Content, kind: str = "") -> Html:
    return tag(f"div.tile.{kind}", title, tag("div.value", value), (tag("div.dim", line) for line in lines if line))


def runs_table(runs: Iterable[Run], at: Address, *, chosen: str | None = None) -> Html:
    """On the Session page, `chosen` is the run that is open, and the others open in its place."""
    runs = list(runs)
    places = display.money_places(run.cost_usd for run in runs)
    columns = {"Started (UTC)": "", **dict.fromkeys(("Run", "Ticket", "Agent", "Deploy"), "name"), "Stop": ""}
    columns |= {"Breaches": "", "Findings and error": "causes", **numbers("Turns", "Took", "Cost")}

    def row(run: Run) -> tuple[Content, ...]:
        href = at.to(SESSION, run=run.run_id) if chosen else at.to(SESSION, id=run.run_id)
        ticket = run.ticket_id and link(at.to(SESSION, id=run.ticket_id), run.ticket_id, title=run.ticket_id)
        return (
            display.stamp(run.started_at, seconds=True),
            link(href, run.run_id, title=run.run_id),
            ticket and (ticket, " ", tag("span.dim", run.ticket_status)),
            run.agent,
            run.deploy,
            (stop(run.stop_reason), tag("span.dim", " · tests failed") if run.tests == "failed" else None),
            breached(run),
            causes(run.findings, run.error_fingerprint, at),
            display.number(run.turns),
            display.span(run.duration_s),
            display.run_cost(run.cost_usd, run.cost_source, places),
        )

    current = next((place for place, run in enumerate(runs) if run.run_id == chosen), None)
    return listing("runs", columns, map(row, runs), meanings=OF_A_RUN, current=current)


def causes(findings: Iterable[str], fingerprint: str | None, at: Address) -> Html:
    """A run's classes and error, each opening onto the others like it."""
    classes = joined(*(link(at.scope().to(RUNS, finding=name), display.words(name)) for name in findings), between=", ")
    error = fingerprint and link(at.scope().to(RUNS, fingerprint=fingerprint), fingerprint, title=fingerprint)
    return joined(classes, tag("div.fingerprint", error) if error else None)


def switch(*options: tuple[str, Content, bool], kind: str = "orders") -> Html:
    """Links of which one is current: each is an address, a name, and whether it is the one."""
    links = (tag("a", name, href=href, aria_current="true" if current else None) for href, name, current in options)
    return tag(f"span.{kind}", links)


def one_of(at: Address, key: str, choices: Iterable[T], default: T) -> T:
    """The value of a URL's parameter that has few."""
    named = {str(choice): choice for choice in choices}
    if (asked := at.get(key)) and asked not in named:
        raise UsageError(f"{key}: {asked!r} is not one of {', '.join(named)}")
    return named[asked] if asked else default


def pager(page: Page, noun: str, at: Address, path: str, key: str = "page") -> Html:
    whole = display.counted(page.total, noun)
    if page.previous is None and page.next is None:
        return tag("span.pager", whole)
    turns = (("← Previous", page.previous), ("Next →", page.next))
    links = (link(at.to(path, **{key: number}), name) for name, number in turns if number)
    return tag("span.pager", tag("span", f"{page.first:,} to {page.last:,} of {whole}"), links)
