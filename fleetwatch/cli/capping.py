"""`caps`."""

from fleetwatch import display
from fleetwatch.cli.layout import Cell, Dollars
from fleetwatch.cli.near_misses import nothing_matches
from fleetwatch.cli.options import EVERYTHING, HERE, Json, Where, Which
from fleetwatch.cli.output import paragraph, print_json, print_table, say
from fleetwatch.metrics.caps import BUDGETS, Cap
from fleetwatch.operations import capping


def caps(*, margin: float = capping.MARGIN, json: Json = False, which: Which = EVERYTHING, where: Where = HERE) -> None:
    """Propose each agent's turn, cost and time caps from its successful runs.

    Parameters
    ----------
    margin
        How far above the p90 of successful runs; 0.25 by default.
    """
    found = where.call(capping.caps, capping.CapsRequest(which.filters, margin))
    if json:
        return print_json(found)
    if not found:
        return nothing_matches(which, where, "No settled run matches.")
    for advice in found:
        paragraph(f"Agent {advice.agent or '(none)'}")
        header = ("Cap", "Today", "Hit it", "p90", "Successes", "Proposed", "Would cut", "Would save")
        print_table(header, map(_row, advice.caps), numbers_from=1)
        for line in advice.notes:
            paragraph(line)
        if capped := list(dict.fromkeys(run for cap in advice.caps for run in cap.read_first)):
            paragraph(f"Read first, with `fleetwatch show`: {', '.join(capped)}")
        if (unused := advice.tools.never_used) is not None:
            used = f"{len(advice.tools.given or ()) - len(unused)} of {len(advice.tools.given or ())}"
            paragraph(f"Tools used: {used}.{' Never used: ' if unused else ''}{', '.join(unused)}")
        say(f"\n{advice.settings}\n" if advice.settings else "")
    return paragraph(
        f"A proposal is the p90 of successful runs plus {display.share(margin)}. What it would cut are successes; "
        "what it would save is an estimate. Set caps in your harness too: fleetwatch does not enforce them."
    )


def _row(cap: Cap) -> tuple[Cell, ...]:
    budget, point = BUDGETS[cap.setting], cap.at_proposed
    return (
        budget.title,
        display.figure(cap.today, budget.unit),
        f"{cap.capped_runs:,}",
        display.figure(cap.p90.value, budget.unit),
        f"{cap.p90.n:,}",
        display.figure(cap.proposed, budget.unit),
        f"{point.successes_cut:,} ({display.share(point.successes_cut_share)})" if point else display.UNKNOWN,
        Dollars(point.saved_usd if point else None),
    )
