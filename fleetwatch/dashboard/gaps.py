"""Gaps in the data and their advice, as the Fleet and Data pages both list them."""

from fleetwatch import display
from fleetwatch.dashboard.address import NOWHERE, RUNS, Address
from fleetwatch.dashboard.markup import Html, joined, link, tag, with_code
from fleetwatch.metrics.gaps import Gap
from fleetwatch.operations.doctor import Problem

_NAMED = 5


def gap(found: Gap, at: Address) -> Html:
    names = joined(*found.names[:_NAMED], "…" if found.names[_NAMED:] else None, between=", ")
    return joined(
        link(at.to(RUNS, **found.query), display.counted(found.runs, "run")),
        f" {found.what}. ",
        with_code(found.fix),
        tag("span.dim", " (", names, ")") if names else None,
    )


def problem(found: Problem) -> Html:
    agent = ("Agent ", tag("b", found.agent)) if found.agent else None
    runs = link(NOWHERE.to(RUNS, **found.query), "See the runs") if found.query else None
    return joined(agent, found.what, with_code(found.fix), runs, between=" ")
