"""The Runs page: the runs behind a number."""

from fleetwatch.dashboard.address import RUNS, Address
from fleetwatch.dashboard.markup import link, show, tag
from fleetwatch.dashboard.parts import heading, notice, pager, runs_table
from fleetwatch.metrics import METRICS
from fleetwatch.metrics.listings import Order
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import pages
from fleetwatch.operations.service import Service

_ORDERS: dict[Order, str] = {"newest": "Newest", "oldest": "Oldest", "dearest": "Dearest", "longest": "Most turns"}


def render(service: Service, at: Address) -> None:
    view, asked = at.view(), at.get("order") or "newest"
    order = next((order for order in _ORDERS if order == asked), None)
    if order is None:
        raise UsageError(f"order: {asked!r} is not one of {', '.join(_ORDERS)}")
    runs, page = pages.runs(service, view, order, at.number("page") or 1)
    if not runs:
        return show(notice("No run matches these filters. ", link(RUNS, "Show all runs")))
    orders = (
        tag("a", name, href=at.to(RUNS, order=key, page=None), aria_current="true" if key == order else None)
        for key, name in _ORDERS.items()
    )
    pages_ = pager(page, "run", at, RUNS)
    return show(
        heading("Runs", pages_, tag("span.orders", "Order:", orders)),
        (tag("p.dim", tag("b", METRICS[key].title, ": "), METRICS[key].meaning) for key in view.behind),
        runs_table(runs, at.scope()),
        tag("p", pages_) if page.next or page.previous else None,
    )
