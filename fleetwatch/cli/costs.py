"""`costs`."""

from fleetwatch import display
from fleetwatch.cli.options import EVERYTHING, HERE, Json, Where, Which
from fleetwatch.cli.output import note, one_line, paragraph, print_json, print_table, say
from fleetwatch.metrics import METRICS
from fleetwatch.metrics.worth import Worth
from fleetwatch.model.figures import Figures
from fleetwatch.operations import accounting, cost_phrases
from fleetwatch.operations.accounting import Period

_SETTLED = "settled_cost_per_shipped_ticket"


def costs(
    *,
    before: str | None = None,
    after: str | None = None,
    by: str = "agent",
    json: Json = False,
    which: Which = EVERYTHING,
    where: Where = HERE,
) -> None:
    """Say what a shipped ticket costs, where the spend went, and why that moved.

    Parameters
    ----------
    before
        A deploy, a month (2026-11) or a period (2026-11-01..2026-11-08). By default, the last mature period but one.
    after
        The same, to set against it.
    by
        Show where the fleet pays by this: agent, tenant, model or a label.
    """
    found = where.call(accounting.costs, accounting.CostsRequest(which.filters, by, before, after))
    if json:
        periods = [
            {"start": p.start, "end": p.end, "immature": p.immature} | p.figures.measured() for p in found.periods
        ]
        rest = {
            key: getattr(found, key) for key in ("dearest", "sides", "change", "whole", "groups", "bills", "prices")
        }
        return print_json({"metrics": found.figures.measured(), "periods": periods, **rest})
    if not found.figures.measures["runs"].value:
        return note("Nothing matches.")
    listed = (key for key in accounting.KEYS if key not in ("runs", "unpriced_runs", *accounting.SPLIT))
    print_table(("Figure", "Value", "n", "95% interval"), (_figure(found.figures, key) for key in listed), 1)
    say()
    parts = (
        (title, display.money(usd), display.share(part)) for _, title, usd, part in cost_phrases.split(found.figures)
    )
    print_table(("Spend", "Dollars", "Share"), parts, 1)
    say()
    print_table(
        ("From (UTC)", "Shipped", "Open", "Spend", "Settled cost", "Turns", ""), map(_period, found.periods[-8:]), 1
    )
    if found.sides and found.change:
        say()
        paragraph(f"From {found.sides[0]} to {found.sides[1]}. {cost_phrases.moved(found.change)}")
        rows = [
            (d.title, display.figure(d.before, d.unit), display.figure(d.after, d.unit), display.money_change(d.usd))
            for d in found.change.drivers
        ]
        if rows:
            print_table(("Because of", "Before", "After", "Change"), rows, 1)
    if found.groups:
        say()
        print_table((by.capitalize(), "Shipped", "Value", "Spend", "Review", "Net"), map(_worth, found.groups), 1)
    say()
    unpriced = cost_phrases.too_low(found.figures.measures["unpriced_runs"].value)
    reviews = cost_phrases.with_reviews(found.whole, found.review_usd_per_hour)
    for line in filter(None, (unpriced, reviews, *map(cost_phrases.explained, found.bills[:3]))):
        paragraph(line)
    return None


def _figure(figures: Figures, key: str) -> tuple[str, ...]:
    metric, m = METRICS[key], figures.measures[key]
    return metric.title, display.figure(m.value, metric.unit), f"{m.n:,}", display.interval(m.low, m.high, metric.unit)


def _period(period: Period) -> tuple[str, ...]:
    keys = ("shipped_tickets", "open_tickets", "cost_usd", _SETTLED, "turns_per_shipped_ticket")
    return f"{period.start:%Y-%m-%d}", *(_figure(period.figures, key)[1] for key in keys), "immature" * period.immature


def _worth(group: Worth) -> tuple[str, ...]:
    amounts = (group.value_usd, group.spend_usd, group.review_usd, group.net_usd)
    return (
        one_line(next(iter(group.group.values())) or "(none)", 24),
        f"{group.shipped:,}",
        *map(display.money, amounts),
    )
