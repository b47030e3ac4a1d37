"""A comparison in words, the same in the terminal and on the page."""

from collections.abc import Sequence

from fleetwatch import display
from fleetwatch.metrics.verdicts.results import CacheCourse, Change, InFlight, Verdict

METHOD = (
    "Changes are like for like. Their intervals are wide enough that equal deploys are called regressed "
    "at most 5% of the time, over all metrics together."
)


def summary(verdict: Verdict, changes: Sequence[Change], runs_needed: int | None) -> str:
    def named(wanted: Verdict) -> list[Change]:
        return [change for change in changes if change.verdict == wanted and not change.judged_as]

    def listed(some: list[Change]) -> str:
        return "; ".join(change.title.lower().replace(",", "") for change in some)

    worse, better = named("regressed"), named("improved")
    if verdict == "regressed":
        loss = "Dearer" if all(change.unit == "usd" for change in worse) else f"Worse in {listed(worse)}"
        return f"{loss}. Better in {listed(better)}." if better else f"{loss}, with no gain shown."
    if verdict == "improved":
        untold = sum(change.like_for_like is not None for change in named("cannot_tell"))
        rest = f" A loss is not yet ruled out in {display.counted(untold, 'metric')}." if untold else ""
        return f"Better in {listed(better)}, with no loss shown.{rest}"
    if verdict == "unchanged":
        return "A change that matters is ruled out in every metric that is reported."
    if not any(change.like_for_like for change in changes):
        return "The two deploys have no like work to compare."
    wanted = f" About {runs_needed:,} more runs would settle the most doubtful metric." if runs_needed else ""
    return f"No change is shown, and one that matters is not ruled out.{wanted}"


def _signed(amount: float | None, change: Change) -> str:
    if amount is None:
        return ""
    if change.unit == "share":
        return f"{amount * 100:+z.1f}"
    return f"{amount:+z,.0%}"


def moved(change: Change) -> str:
    if change.unit == "share":
        return "" if change.change is None else f"{_signed(change.change, change)} pt"
    return _signed(change.relative_change, change)


def interval(change: Change) -> str:
    low, high = (change.low, change.high) if change.unit == "share" else (change.relative_low, change.relative_high)
    if low is None and high is None:
        return ""
    least, most = _signed(low, change), _signed(high, change)
    return f"{least} to {most}" if least and most else f"{least} or more" if least else f"{most} or less"


def margin(change: Change) -> str:
    return f"{change.margin * 100:g}{' pt' if change.unit == 'share' else '%'}"


def remarks(change: Change) -> list[str]:
    found = [change.note] if change.note else []
    if change.adjusted and (alike := change.like_for_like):
        places = display.money_places([change.before, change.after])
        before, after = (display.figure(value, change.unit, places) for value in (alike.before, alike.after))
        found.append(f"Like for like: {before} to {after}.")
    return found


def cache(course: CacheCourse) -> list[str]:
    def cost(usd: float | None) -> str:
        return "an unknown sum, as a model has no price" if usd is None else f"an estimated {display.money(usd)}"

    if course.kind == "steady":
        return ["The cache hit rate shows no dip and no lasting loss."]
    if course.kind == "cannot_tell":
        early = "There are too few runs, or it is too early, to tell a dip in the cache hit rate from a lasting loss."
        return [early if course.points else "No like runs on both sides report caching."]
    found = []
    if course.recovered_after_minutes is not None:
        took = display.span(course.recovered_after_minutes * 60)
        found.append(
            f"The cache hit rate dipped, and the dip was over within {took}. It cost {cost(course.dip_usd)}. "
            "Cache and cost are judged on the runs after it."
        )
    if course.lasting_loss is not None:
        daily = f", or {display.money(course.lasting_usd_per_day)} a day" if course.lasting_usd_per_day else ""
        found.append(
            f"The cache hit rate has a lasting loss of {course.lasting_loss * 100:.0f} points. "
            f"So far it has cost {cost(course.lasting_usd)}{daily}."
        )
    return found


def in_flight(flight: InFlight) -> str:
    if not flight.runs:
        return "No run was in flight at the roll-out."
    spent = f", after spending {display.money(flight.lost_cost_usd)}" if flight.lost_cost_usd else ""
    return f"Of {display.counted(flight.runs, 'run')} in flight, the roll-out lost {flight.lost or 'none'}{spent}."
