"""Says which name in a filter is mistyped, when the filters match no run."""

from fleetwatch.cli.options import Where, Which
from fleetwatch.cli.output import note
from fleetwatch.config import suggestion
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import reading


def nothing_matches(which: Which, where: Where, words: str = "Nothing matches.") -> None:
    note(words)
    name_near_misses(which, where)


def name_near_misses(which: Which, where: Where) -> None:
    for key in ("agent", "deploy", "tenant", "model"):
        if typed := getattr(which, key):
            try:
                groups = where.call(reading.metrics, reading.MetricsRequest(by=(key,), keys=("runs",)))
            except UsageError:  # too many to list, and a hint is not worth failing for
                continue
            known = [name for figures in groups if (name := figures.group[key])]
            if typed not in known and (hint := suggestion(typed, known)):
                note(f"No run has the {key} `{typed}`{hint}")
