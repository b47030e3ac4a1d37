"""`agents`."""

from fleetwatch import display
from fleetwatch.cli.near_misses import nothing_matches
from fleetwatch.cli.options import EVERYTHING, HERE, Json, Where, Which
from fleetwatch.cli.output import paragraph, print_json, print_measures, print_table, say
from fleetwatch.metrics import metric_named
from fleetwatch.metrics.service import OF_EACH_TOOL
from fleetwatch.model.figures import Figures
from fleetwatch.operations import agents as service_figures


def agents(*, by_tenant: bool = False, json: Json = False, which: Which = EVERYTHING, where: Where = HERE) -> None:
    """Print each agent's service figures: latency, load, tools, fallbacks, caches and scores.

    Parameters
    ----------
    by_tenant
        Give them for each tenant of each agent.
    """
    found = where.call(service_figures.agents, service_figures.AgentsRequest(which.filters, by_tenant))
    if json:
        return print_json(
            {"agents": [f.measured() for f in found.agents], "tools": [f.measured() for f in found.tools]}
        )
    if not found.agents:
        nothing_matches(which, where)
    for figures in found.agents:
        paragraph(display.scope(figures.group))
        named = [(metric_named(key), measure) for key, measure in figures.measures.items()]
        print_measures("Figure", [(metric.title, metric.unit, measure) for metric, measure in named])
        if tools := [tool for tool in found.tools if figures.group.items() <= tool.group.items()]:
            say()
            print_table(("Tool", "Calls", "Errors", "p50", "p90"), map(_tool_row, tools), numbers_from=1)
        say()
    return None


def _tool_row(tool: Figures) -> list[str]:
    values = (display.figure(tool.measures[metric.key].value, metric.unit) for metric in OF_EACH_TOOL)
    return [tool.group["tool"] or "", *values]
