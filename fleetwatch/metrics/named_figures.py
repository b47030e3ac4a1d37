"""The figures whose names come from the traces: tools, caches, fallbacks, escape hatches and scores."""

from collections.abc import Mapping
from itertools import groupby, islice

from fleetwatch.metrics import service
from fleetwatch.metrics.measuring import measure
from fleetwatch.metrics.metric import Metric
from fleetwatch.metrics.selection import Selection
from fleetwatch.model.figures import Figures
from fleetwatch.store.database import Database

MOST_NAMES = 30  # of each kind; any other can still be asked for by its key


def present(db: Database, selection: Selection) -> list[Metric]:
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


def add_named(db: Database, selection: Selection, groups: list[Figures], by: Mapping[str, str]) -> None:
    """Gives each group the named figures that its runs can tell, under the keys that rules use."""
    by = {str(place): sql for place, sql in enumerate(by.values())}  # a label may itself be called `tool`
    own = {tuple(figures.group.values()): figures.measures for figures in groups}
    for figures in measure(db, selection, present(db, selection), by):
        own[tuple(figures.group.values())] |= {key: m for key, m in figures.measures.items() if m.n}
    for figures in of_each_tool(db, selection, by):
        *group, tool = figures.group.values()
        own[tuple(group)] |= {f"{key}.{tool}": m for key, m in figures.measures.items() if m.n}
