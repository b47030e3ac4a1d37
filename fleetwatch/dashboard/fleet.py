"""The Fleet page: is it healthy?"""

from collections.abc import Iterator

import streamlit as st

from fleetwatch import display
from fleetwatch.dashboard import charts
from fleetwatch.dashboard.address import FLEET, RUNS, Address
from fleetwatch.dashboard.markup import Content, Html, joined, link, show, table, tag, with_code
from fleetwatch.dashboard.parts import BREACHES, bounds, certainty, defined, figure, heading, notice, stop_counts
from fleetwatch.metrics import METRICS
from fleetwatch.model.figures import Figures
from fleetwatch.operations import pages
from fleetwatch.operations.pages import Overview
from fleetwatch.operations.service import Service

_RATES = ("success_rate", "max_turns_share", "error_rate", "budget_breach_rate", "cache_hit_rate", "denial_rate")


def render(service: Service, at: Address) -> None:
    found = pages.overview(service, at.view())
    if found is None:
        return show(notice("No run matches these filters. ", link(FLEET, "Show all data")))
    at, figures, timeline = at.filters(), found.figures, found.timeline
    gaps = list(_gaps(found, at))
    show(_tiles(figures, at))

    each = f"per {display.span(timeline.period.total_seconds()).replace('.0 ', ' ')}"
    stops, cache = st.columns([3, 2])
    with stops:
        window = f"{display.time(timeline.start).removesuffix(' UTC')} to {display.time(timeline.end)}"
        show(heading("Stop reasons", each, window, "dashed lines are deploys" if timeline.deploys else None))
        charts.stop_reasons(timeline, at)
        show(stop_counts(figures, at))
    with cache:
        show(heading(defined("Cache hit rate", "cache_hit_rate"), each, "with its 95% interval"))
        if figures.measures["cache_hit_rate"].value is None:
            show(notice("No settled run here reports cache tokens."))
        else:
            charts.cache_hit_rate(timeline, at)

    turns, cost, breaches = st.columns(3)
    for column, kind, title, bins in ((turns, "turns", "Turns", found.turns), (cost, "cost", "Cost", found.costs)):
        with column:
            keys = (f"{kind}_p50", f"{kind}_p90")
            marks = (joined(k[-3:], " ", figure(figures, k, at), _bracketed(bounds(figures, k))) for k in keys)
            show(heading(defined(f"{title} per run", *keys), f"n={figures.measures[keys[0]].n:,}", *marks))
            if bins and figures.measures[keys[0]].value is not None:
                charts.distribution(bins, figures, kind, at)
            else:
                show(notice(f"No settled run here tells its {kind}."))
    with breaches:
        show(heading(defined("Breaches by kind", "budget_breach_rate")), _breaches(figures, at))

    if gaps:
        show(heading("What these figures cannot see"), tag("ul.gaps", (tag("li", gap) for gap in gaps)))
    show(heading("Every figure", "intervals are 95%"), _every_figure(figures, at))
    return None


def _bracketed(text: str) -> str:
    return f" ({text})" if text else ""


def _tile(title: Html, value: Html, *lines: Content, kind: str = "") -> Html:
    return tag(f"div.tile.{kind}", title, tag("div.value", value), (tag("div.dim", line) for line in lines if line))


def _tiles(figures: Figures, at: Address) -> Html:
    def of(key: str) -> Html:
        return figure(figures, key, at)

    unpriced, cost = figures.measures["unpriced_runs"].value, "cost_per_shipped_ticket"
    running = figures.stop_reasons.get("running")
    return tag(
        "div.tiles",
        _tile(
            defined("Runs", "runs"),
            of("runs"),
            link(at.to(RUNS, stop_reason="running"), f"{running:,} running") if running else None,
        ),
        (
            _tile(defined(METRICS[key].title, key), of(key), f"n={figures.measures[key].n:,}", bounds(figures, key))
            for key in _RATES
        ),
        _tile(
            defined("Cost per shipped ticket", cost, "pending_cost_usd", "unattributed_cost_usd"),
            joined(of(cost), " ", tag("small.dim", certainty(figures, cost))),
            joined(
                ("spend ", of("cost_usd")),
                (of("shipped_tickets"), " shipped"),
                tag("span.warn", of("unpriced_runs"), " not fully priced") if unpriced else None,
                between=" · ",
            ),
            ("of it ", of("pending_cost_usd"), " pending · ", of("unattributed_cost_usd"), " unattributed"),
            kind="wide",
        ),
    )


def _breaches(figures: Figures, at: Address) -> Html:
    keys = [f"{kind}_breach_rate" for kind in BREACHES]
    longest = max(figures.measures[key].value or 0 for key in keys) or 1
    rows = (
        tag(
            "tr",
            tag("td", METRICS[key].title),
            tag("td.bar", tag("i", style=f"--part:{figures.measures[key].value or 0};--whole:{longest}")),
            tag("td.number", figure(figures, key, at)),
            tag("td.dim", certainty(figures, key)),
        )
        for key in keys
    )
    return tag("table.breaches", tag("tbody", rows))


def _gaps(found: Overview, at: Address) -> Iterator[Html]:
    """How much is missing, and what to send to get it."""
    figures, lacking = found.figures, found.gaps
    models = ", ".join(found.unpriced_models[:5])
    priced = f"Set `[prices]` for {models}, then rebuild." if models else "Send `cost_usd`, or token counts."
    for count, href, what in (
        (
            int(figures.measures["unpriced_runs"].value or 0),
            at.to(RUNS, behind="unpriced_runs"),
            f"not fully priced, so spend is too low. {priced}",
        ),
        (
            figures.stop_reasons.get("unknown", 0),
            at.to(RUNS, stop_reason="unknown"),
            "with no stop reason, left out of the success and stop rates. Send the result record, or `stop_reason`.",
        ),
        (
            lacking["ticket"],
            at.to(RUNS, ticket=""),
            "with no ticket. Send `ticket_id`, or load with `--ticket-pattern`.",
        ),
        (lacking["deploy"], at.to(RUNS, deploy=""), "with no deploy. Send deploy records, or load with `--deploy`."),
        (lacking["turns_p50"], at.to(RUNS, lacks="turns_p50"), "with no count of turns. Send `turns`, or model calls."),
        (
            lacking["cache_hit_rate"],
            at.to(RUNS, lacks="cache_hit_rate"),
            "left out of the cache hit rate. Send `input_tokens` and `cache_read_tokens`.",
        ),
        (
            lacking["denial_rate"],
            at.to(RUNS, lacks="denial_rate"),
            "left out of the denial rate. Send `denials`, or tool calls with their `status`.",
        ),
    ):
        if count:
            yield joined(link(href, display.counted(count, "run")), " ", with_code(what))
    if found.rejected:
        unread = display.counted(found.rejected, "record")
        yield with_code(f"{unread} in this database could not be read. `fleetwatch ingest` names each, with its cause.")
    if not figures.measures["shipped_tickets"].value:
        yield with_code("No ticket here has shipped. Only an `outcome` record ships one, never the agent's own word.")


def _every_figure(figures: Figures, at: Address) -> Html:
    head = (tag("th", "Figure"), tag("th.number", "Value"), tag("th.number", "n"), tag("th", "Interval"))
    lines = [
        (metric.title, figure(figures, key, at), figures.measures[key], metric.unit, metric.meaning)
        for key, metric in METRICS.items()
    ]
    lines += [
        (f"Cache “{name}”", joined(display.share(measure.value)), measure, "share", "Hits over look-ups.")
        for name, measure in list(figures.named_caches.items())[:20]
    ]
    rows = (
        tag(
            "tr",
            tag("td.name", title),
            tag("td.number", value),
            tag("td.number", f"{measure.n:,}"),
            tag("td", display.interval(measure.low, measure.high, unit)),
            tag("td.dim.prose", meaning),
        )
        for title, value, measure, unit, meaning in lines
    )
    return table("figures", (*head, tag("th", "Definition")), rows)
