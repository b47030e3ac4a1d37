"""The table of metrics, which pages, commands, rules, the API and docs/metrics.md all read."""

from fleetwatch.config import suggestion
from fleetwatch.metrics import budgets, cache, cost, stop_reasons, tickets, tools, turns
from fleetwatch.metrics.metric import Metric
from fleetwatch.model.errors import UsageError

METRICS: dict[str, Metric] = {
    metric.key: metric
    for family in (stop_reasons, turns, cost, tickets, budgets, cache, tools)
    for metric in family.METRICS
}


def metric_named(key: str) -> Metric:
    if key not in METRICS:
        raise UsageError(f"unknown metric `{key}`{suggestion(key, list(METRICS))}")
    return METRICS[key]
