"""What a run's steps say of the service around it: latencies, tools, fallbacks and scores."""

from fleetwatch.ingest.fold.declared import Draft
from fleetwatch.model.runs import RunRow, Step


def add_service_figures(row: RunRow, steps: list[Step], draft: Draft) -> None:
    pass
