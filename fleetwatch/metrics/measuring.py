"""Computes metrics for any selection and grouping."""

from collections.abc import Iterable, Mapping
from typing import Any

from fleetwatch.metrics import intervals
from fleetwatch.metrics.metric import Metric
from fleetwatch.metrics.selection import Selection
from fleetwatch.metrics.tables import table
from fleetwatch.model.figures import Figures, Measure
from fleetwatch.model.runs import STOP_REASONS
from fleetwatch.store.database import Database


def measure(
    db: Database,
    selection: Selection,
    metrics: Iterable[Metric],
    by: Mapping[str, str],
    *,
    breakdowns: bool = False,
    per_tool: bool = False,
) -> list[Figures]:
    """`by` maps each key to its SQL. `breakdowns` adds the stop reasons and the named caches.

    `per_tool` adds the key `tool`, to metrics of steps and of tool uses.
    """
    metrics = list(metrics)
    keys = [f"key{i}" for i in range(len(by))]
    named = "".join(f"{sql} as {key}, " for key, sql in zip(keys, by.values(), strict=True))
    runs = f"(select {named} * from {selection.sql})"
    tables = {kind: table(kind, runs, keys) for kind in dict.fromkeys(metric.rows for metric in metrics)}
    names = [*by, "tool"] if per_tool else list(by)
    keys += ["tool"] * per_tool
    groups: dict[tuple[Any, ...], Figures] = {}

    def grouped(rows: str, columns: list[str], more_keys: int = 0) -> Iterable[tuple[Figures, list[Any]]]:
        group_by = ", ".join([*keys, *columns[:more_keys]]) or "()"
        for row in db.rows(f"select {', '.join(keys + columns)} from {rows} group by {group_by}", selection.params):
            values = row[: len(keys)]
            if values not in groups:
                unseen = dict.fromkeys((metric.key for metric in metrics), Measure(None, 0))
                groups[values] = Figures(dict(zip(names, values, strict=True)), unseen)
            yield groups[values], list(row[len(keys) :])

    with db.transaction():  # one snapshot, so that the figures agree with each other
        for kind, rows in tables.items():
            wanted = [(metric, metric.aggregates()) for metric in metrics if metric.rows == kind]
            columns = list(dict.fromkeys(column for _, aggregates in wanted for column in aggregates))
            for figures, values in grouped(rows, columns):
                value_of = dict(zip(columns, values, strict=True))
                for metric, aggregates in wanted:
                    figures.measures[metric.key] = metric.measure([value_of[column] for column in aggregates])
        if breakdowns:
            for figures, (reason, count) in grouped(runs, ["stop_reason", "count(*)"], 1):
                counts = {**figures.stop_reasons, reason: count}
                figures.stop_reasons = {reason: counts[reason] for reason in STOP_REASONS if reason in counts}
            caches = f"(select *, unnest(map_keys(cache_lookups)) as cache from {runs} where settled)"
            sums = ["cache", "coalesce(sum(cache_hits[cache]), 0)", "sum(cache_lookups[cache])"]
            for figures, (name, hits, n) in sorted(grouped(caches, sums, 1), key=lambda found: found[1]):
                figures.named_caches[name] = Measure(hits / n, n, *intervals.wilson(hits / n, n))
    return [groups[values] for values in sorted(groups, key=lambda row: [(v is None, v) for v in row])]
