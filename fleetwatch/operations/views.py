"""Which runs a page or a listing is about, and which part of them it shows."""

import re
from collections.abc import Sequence
from math import ceil

from msgspec import Struct

from fleetwatch.ingest.detectors import DETECTORS
from fleetwatch.metrics import census, charts, gaps, metric_named
from fleetwatch.metrics.failures import SETS
from fleetwatch.metrics.selection import Selection
from fleetwatch.model.errors import UsageError
from fleetwatch.model.filters import Filters
from fleetwatch.operations.service import Service

_BAND = re.compile(r"(\d{1,18}(?:\.\d+)?)\.\.(\d{1,18}(?:\.\d+)?)?")


class View(Struct, frozen=True, kw_only=True):
    """The commands' filters, and the further ones that open a part of a chart onto its runs."""

    filters: Filters = Filters()
    behind: tuple[str, ...] = ()  # metrics that all count the run
    lacks: tuple[str, ...] = ()  # metrics or failure classes that its source cannot tell
    gaps: tuple[str, ...] = ()  # sets of runs that the Data and Failures pages count
    unpriced: str | None = None  # a model that the run used and that has no price
    turns: str | None = None  # LOW..HIGH, without HIGH itself; or LOW..
    cost: str | None = None


class Page(Struct, frozen=True):
    """A part of a listing. `first` and `last` count from 1; `previous` and `next` are pages' numbers."""

    first: int
    last: int
    total: int
    previous: int | None
    next: int | None

    @property
    def part(self) -> slice:
        return slice(self.first - 1, self.last)


def select(service: Service, view: View) -> Selection:
    selection = service.select(view.filters)
    for key in view.behind:
        selection.where(metric_named(key).behind)
    for key in view.lacks:
        selection.where(f"list_contains(cannot_tell, {selection.bind(key)})" if key in DETECTORS else gaps.lacking(key))
    for key in view.gaps:
        selection.where(SETS.get(key) or gaps.named(key))
    if view.unpriced is not None:
        selection.where(f"list_contains(unpriced_models, {selection.bind(view.unpriced)})")
    for name, band in (("turns", view.turns), ("cost", view.cost)):
        if band is not None:
            if not (ends := _BAND.fullmatch(band)):
                raise UsageError(f"{name}: {band!r} is not a range such as 10..20 or 10..")
            high = None if ends[2] is None else float(ends[2])
            charts.within(selection, "turns" if name == "turns" else "cost_usd", float(ends[1]), high)
    return selection


def keep_a_page(service: Service, selection: Selection, keys: Sequence[str], number: int, size: int) -> Page:
    """Narrows a selection to one page of the groups that these columns make, in the order of their names."""
    groups = census.groups(service.store.db, selection, keys)
    if (page := page_of(number, len(groups), size)).total > size:
        selection.where(" or ".join(selection.matching(dict(zip(keys, g, strict=True))) for g in groups[page.part]))
    return page


def page_of(number: int, total: int, size: int) -> Page:
    """A page past the end is the last one, since a listing can shrink under a link."""
    pages = max(ceil(total / size), 1)
    number = min(max(number, 1), pages)
    following = number + 1 if number < pages else None
    return Page((number - 1) * size + 1, min(number * size, total), total, number - 1 or None, following)
