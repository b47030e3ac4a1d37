"""The Agents page: each agent as a service."""

from collections.abc import Iterable

from fleetwatch import display
from fleetwatch.dashboard.address import AGENTS, RUNS, Address
from fleetwatch.dashboard.markup import Html, joined, link, show, table, tag, with_code
from fleetwatch.dashboard.parts import defined, heading, notice, pager
from fleetwatch.metrics import METRICS, metric_named
from fleetwatch.metrics.metric import Metric
from fleetwatch.metrics.service import OF_EACH_TOOL
from fleetwatch.model.figures import Figures, Measure
from fleetwatch.operations import agents
from fleetwatch.operations.service import Service


def render(service: Service, at: Address) -> None:
    by_tenant = at.get("by") == "tenant"
    found = agents.agents(service, agents.AgentsRequest(at.view().filters, by_tenant, at.number("page") or 1))
    if not found.agents:
        return show(notice("No run matches these filters. ", link(AGENTS, "Show all data")))
    cuts = (
        tag("a", name, href=at.to(AGENTS, by=by, page=None), aria_current="true" if bool(by) == by_tenant else None)
        for name, by in (("Agent", None), ("Agent and tenant", "tenant"))
    )
    who = tag("th", "Agent and tenant" if by_tenant else "Agent")
    pages = pager(found.page, "row" if by_tenant else "agent", at, AGENTS) if found.page else None
    at = at.scope()
    named = [(figures, metric_named(key)) for figures in found.agents for key in figures.measures if key not in METRICS]
    return show(
        heading("Agents", pages, "under each figure: its 95% interval and n", tag("span.orders", "By:", cuts)),
        table(
            "deploys.agents",
            (who, (tag("th", defined(METRICS[key].title, key)) for key in agents.KEYS)),
            (
                _row(f, (tag("td", _cell(METRICS[k], f.measures[k], _own(f, at))) for k in agents.KEYS))
                for f in found.agents
            ),
        ),
        tag("div.beside", tag("div", _tools(found.tools, who, at)), tag("div", _named(named, who, at))),
    )


def _own(figures: Figures, at: Address) -> Address:
    return at.and_(**{key: value or "" for key, value in figures.group.items() if key != "tool"})


def _row(figures: Figures, cells: Iterable[Html]) -> Html:
    names = (value or f"(no {key})" for key, value in figures.group.items() if key != "tool")
    return tag("tr", tag("th.name", " · ".join(names), scope="row"), cells)


def _value(metric: Metric, measure: Measure, at: Address) -> Html:
    if measure.value is None:
        return tag("span.dim", display.UNKNOWN, data_metric=metric.key, title="No run here can tell.")
    text = display.figure(measure.value, metric.unit)
    return tag("a", text, href=at.to(RUNS, behind=metric.key), data_metric=metric.key, title=metric.meaning)


def _bounds(metric: Metric, measure: Measure) -> str:
    return display.interval(measure.low, measure.high, metric.unit)


def _cell(metric: Metric, measure: Measure, at: Address) -> Html:
    n = None if metric.key == "runs" else tag("small.dim", f"n={measure.n:,}")
    return joined(_value(metric, measure, at), tag("small.dim", _bounds(metric, measure)), n)


def _tools(tools: list[Figures], who: Html, at: Address) -> Html:
    def cells(tool: Figures) -> Iterable[Html]:
        yield tag("td.name", tool.group["tool"], title=tool.group["tool"])
        for general in OF_EACH_TOOL:
            metric, measure = metric_named(f"{general.key}.{tool.group['tool']}"), tool.measures[general.key]
            yield tag(
                "td.number", _value(metric, measure, _own(tool, at)), " ", tag("small.dim", _bounds(metric, measure))
            )

    head = (who, tag("th", "Tool"), (tag("th.number", name) for name in ("Calls", "Errors", "p50", "p90")))
    listed = table("tools", head, (_row(tool, cells(tool)) for tool in tools))
    return joined(
        heading("Tools", "the most called first"), listed if tools else notice("No run here shows its tool calls.")
    )


def _named(named: list[tuple[Figures, Metric]], who: Html, at: Address) -> Html:
    def cells(figures: Figures, metric: Metric) -> Iterable[Html]:
        measure = figures.measures[metric.key]
        yield tag("td.name", metric.title, title=f"In a rule: {metric.key}")
        yield tag("td.number", _value(metric, measure, _own(figures, at)))
        yield tag("td.number", f"{measure.n:,}")
        yield tag("td.dim", _bounds(metric, measure))

    head = (who, tag("th", "Figure"), tag("th.number", "Value"), tag("th.number", "n"), tag("th", "Interval"))
    listed = table("named", head, (_row(figures, cells(figures, metric)) for figures, metric in named))
    none = with_code("None here. A harness sends them as markers: `cache`, `fallback`, `escape_hatch` and `score`.")
    return joined(heading("Caches, fallbacks, escape hatches and scores"), listed if named else notice(none))
