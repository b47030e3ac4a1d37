"""The figures whose names come from the traces: tools, caches, fallbacks, escape hatches and scores."""

from collections.abc import Collection, Mapping
from itertools import groupby, islice

from fleetwatch.metrics import METRICS, service
from fleetwatch.metrics.intervals import wilson
from fleetwatch.metrics.measuring import measure
from fleetwatch.metrics.metric import Metric
from fleetwatch.metrics.selection import Selection
from fleetwatch.model.figures import Figures, Measure
from fleetwatch.store.database import Database

MOST_NAMES = 30  # of each kind; any other can still be asked for by its key
_CACHE = "cache_hit_rate."


def _present(db: Database, selection: Selection) -> list[Metric]:
    """A metric for each of the commonest names in these runs, tools aside."""
    queries = (
        f"""(select '{family}' as family, name from (select unnest({names}) as name from {selection.sql} where settled)
            group by name order by count(*) desc, name limit {MOST_NAMES})"""
        for family, (_, names) in service.FAMILIES.items()
        if names
    )
    return [service.named(*found) for found in sorted(db.rows(" union all ".join(queries), selection.params))]


def of_each_tool(db: Database, selection: Selection, by: Mapping[str, str]) -> list[Figures]:
    tools = (f for f in measure(db, selection, service.OF_EACH_TOOL, by, per_tool=True) if f.group["tool"] is not None)
    return [
        figures
        for _, own in groupby(tools, key=lambda figures: [figures.group[key] for key in by])
        for figures in islice(sorted(own, key=lambda f: -(f.measures["tool_calls"].value or 0)), MOST_NAMES)
    ]


def with_named(
    db: Database, selection: Selection, metrics: Collection[Metric], by: Mapping[str, str], *, stops: bool = False
) -> list[Figures]:
    """These metrics, and the named figures that each group's runs can tell, tools aside."""
    named = _present(db, selection)
    groups = measure(db, selection, [*metrics, *named], by, stops=stops)
    for figures in groups:
        for metric in named:
            if not figures.measures[metric.key].n:
                del figures.measures[metric.key]
    return groups


def everything(db: Database, selection: Selection, by: Mapping[str, str]) -> list[Figures]:
    """Named figures are under the keys that rules use."""
    groups = with_named(db, selection, METRICS.values(), by, stops=True)
    own = {tuple(figures.group.values()): figures for figures in groups}
    by = {str(place): sql for place, sql in enumerate(by.values())}  # a label may itself be called `tool`
    for figures in of_each_tool(db, selection, by):
        *group, tool = figures.group.values()
        own[tuple(group)].measures |= {f"{key}.{tool}": m for key, m in figures.measures.items() if m.n}
    if len({key for figures in groups for key in figures.measures if key.startswith(_CACHE)}) == MOST_NAMES:
        for figures in measure(db, selection, [], by, caches=True):  # there may be more
            own[tuple(figures.group.values())].named_caches = figures.named_caches
        return groups
    for figures in groups:
        rates = ((key, m.value or 0, m.n) for key, m in figures.measures.items() if key.startswith(_CACHE))
        figures.named_caches = {key.removeprefix(_CACHE): Measure(p, n, *wilson(p, n)) for key, p, n in rates}
    return groups
