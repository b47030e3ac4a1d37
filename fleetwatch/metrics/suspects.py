"""Which deploy, model, label or error explains an excess of bad runs. Statistics on counts; no SQL."""

from collections.abc import Iterable, Mapping, Sequence
from math import exp, lgamma
from typing import Literal, NamedTuple

from msgspec import Struct

FINGERPRINT, TICKET = "fingerprint", "ticket"
FEWEST_RUNS = 3  # of one value, before anything is said of it

# The chance of naming a factor when none matters. Each family has its own part, so that 50 labels do not hide a deploy.
_FALSE_FINDINGS = {"column": 0.025, "label": 0.02, FINGERPRINT: 0.005}
_LEAST_EXPLAINED = 0.25
_MOST_OF_THE_WINDOW = 2 / 3
_WAS_HEALTHY = 0.005  # strict, since the window begins where the runs turned bad
_TOLD_APART = 0.05
_FEW_BAD_BEFORE = 10


class Tally(Struct, frozen=True):
    bad: int = 0
    runs: int = 0

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(self.bad + other.bad, self.runs + other.runs)

    def __sub__(self, other: "Tally") -> "Tally":
        return Tally(self.bad - other.bad, self.runs - other.runs)

    @property
    def share(self) -> float | None:
        return self.bad / self.runs if self.runs else None


class Level(Struct, frozen=True):
    """The runs with one value of a factor."""

    value: str | None
    during: Tally
    before: Tally = Tally()
    early: Tally = Tally()  # those of `before` that began ahead of the first bad run: good runs end sooner


class Factor(Struct, kw_only=True):
    key: str  # as `Selection.column` takes it
    levels: list[Level]  # the one that explains most comes first
    values: int  # how many it has in the window; `levels` may hold fewer
    explains: float | None = None  # that level's part of the excess; None where there is nothing to compare it with
    verdict: Literal["stands_out", "twin", "follows"] | None = None
    of: str | None = None  # the factor that it cannot be told apart from, or merely goes with
    against_before: bool = False  # the level has most of the window, so its contrast is with the runs before


class Counts(NamedTuple):
    during: Tally
    before: Tally
    repeats: float = 1  # bad runs per ticket: retries of one ticket are one piece of evidence
    volume: float | None = None  # where the excess is of runs, not of bad ones: the window's length over the usual's

    @property
    def excess(self) -> float:
        if self.volume is not None:
            return self.during.runs - self.before.runs * self.volume
        return self.during.bad - self.during.runs * (self.before.share or 0)


def chance(worse: Tally, other: Tally, repeats: float = 1) -> float:
    """That `worse` would hold so many of the bad runs if the two were alike: Fisher's exact test, one-sided."""
    counts = (worse.bad, worse.runs - worse.bad, other.bad, other.runs - other.bad)
    # Counts from two moments can leave a rest below zero.
    bad, good, other_bad, other_good = (round(max(count, 0) / repeats) for count in counts)
    if bad * other_good <= good * other_bad:
        return 1
    term = exp(_log_ways(bad, good) + _log_ways(other_bad, other_good) - _log_ways(bad + other_bad, good + other_good))
    total = term
    for moved in range(min(good, other_bad)):
        term *= (good - moved) * (other_bad - moved) / ((bad + moved + 1) * (other_good + moved + 1))
        total += term
        if term <= total * 1e-9:
            break
    return total


def _log_ways(a: int, b: int) -> float:
    return lgamma(a + b + 1) - lgamma(a + 1) - lgamma(b + 1)


class _Evidence(NamedTuple):
    chance: float = 1
    explains: float | None = None
    against_before: bool = False


def ranked(factors: Sequence[Factor], counts: Counts) -> list[Factor]:
    """Fills in each factor. Those that stand out come first, then the others by how much they explain."""
    families = [_family(factor.key) for factor in factors if _can_differ(factor, counts)]
    order = {}
    for factor in factors:
        weighed = {level: _weigh(factor.key, level, counts) for level in factor.levels}
        family = _family(factor.key)
        limit = _FALSE_FINDINGS[family] / max(families.count(family), 1) / factor.values
        clear = {
            level
            for level, found in weighed.items()
            if found.chance < limit and level.during.bad >= FEWEST_RUNS and (found.explains or 0) >= _LEAST_EXPLAINED
        }
        factor.levels.sort(key=lambda level: (level not in clear, -(weighed[level].explains or 0), -level.during.runs))
        best = weighed[factor.levels[0]]
        factor.explains = None if best.explains is None else min(max(best.explains, 0), 1)
        factor.against_before = best.against_before
        factor.verdict = "stands_out" if clear else None
        # Of two that fit equally, a deploy is the one that can be rolled back.
        order[factor.key] = (not clear, -round(factor.explains or 0, 2), family != "column", factor.key != "deploy")
    return sorted(factors, key=lambda factor: order[factor.key])


def _family(key: str) -> str:
    return "label" if key.startswith("label.") or key == TICKET else FINGERPRINT if key == FINGERPRINT else "column"


def _can_differ(factor: Factor, counts: Counts) -> bool:
    return factor.values > 1 or factor.levels[0].before != counts.before


def _weigh(key: str, level: Level, counts: Counts) -> _Evidence:
    if counts.excess <= 0:
        return _Evidence()
    if counts.volume is not None:
        return _by_volume(level, counts, counts.volume)
    return _by_error(level, counts) if key == FINGERPRINT else _by_rate(level, counts, key)


def _by_rate(level: Level, counts: Counts, key: str) -> _Evidence:
    """It explains the bad runs that it has beyond the others' share, less those that it always had beyond it."""
    repeats = 1 if key == TICKET else counts.repeats
    others, others_before = counts.during - level.during, counts.before - level.before
    within = _Evidence()
    if others.share is not None:
        beyond = level.during.bad - level.during.runs * others.share
        if others_before.share is not None:
            always = max(level.before.bad - level.before.runs * others_before.share, 0)
            beyond -= always * counts.during.runs / counts.before.runs
        within = _Evidence(chance(level.during, others, repeats), beyond / counts.excess)
    # Labels such as a pod's name are new all the time, so one must have most of the runs, not just of the bad ones.
    has_the_bad = _family(key) == "column" and level.during.bad >= _MOST_OF_THE_WINDOW * counts.during.bad
    took_over = (
        (has_the_bad or level.during.runs >= _MOST_OF_THE_WINDOW * counts.during.runs)
        and level.early.runs <= _MOST_OF_THE_WINDOW * counts.before.runs
        and chance(level.during, level.early) > _WAS_HEALTHY
        # One bad run among the others says little: the window begins with one, whoever's it is.
        and chance(others - Tally(1, 1) if others.bad else others, others_before) > _TOLD_APART
    )
    if not (took_over and others_before.runs):
        return within
    rest = others + others_before
    beyond = level.during.bad - level.during.runs * rest.bad / rest.runs
    across = _Evidence(chance(level.during + level.before, rest, repeats), beyond / counts.excess, True)
    return within if within.chance <= across.chance or (within.chance < 1e-3 and within.explains) else across


def _by_error(level: Level, counts: Counts) -> _Evidence:
    """Only failed runs have an error, so the question is whether it has a larger part of them than before."""
    during, before = Tally(level.during.bad, counts.during.bad), Tally(level.before.bad, counts.before.bad)
    usual = level.before.bad * counts.during.runs / counts.before.runs if counts.before.runs else 0
    new = (
        not before.bad and counts.before.runs > 0 and before.runs < _FEW_BAD_BEFORE and 3 * during.bad > 2 * during.runs
    )
    return _Evidence(0 if new else chance(during, before, counts.repeats), (during.bad - usual) / counts.excess)


def _by_volume(level: Level, counts: Counts, volume: float) -> _Evidence:
    during, before = Tally(level.during.runs, counts.during.runs), Tally(level.before.runs, counts.before.runs)
    if (during.bad, before.bad) == (during.runs, before.runs):
        return _Evidence()
    return _Evidence(chance(during, before), (during.bad - before.bad * volume) / counts.excess)


def tell_apart(lead: Factor, other: Factor, cells: Mapping[tuple[bool, bool], Tally]) -> None:
    """`cells` holds the runs by whether they have each one's leading value. Each must matter with the other fixed."""

    def matters(pairs: Iterable[tuple[tuple[bool, bool], tuple[bool, bool]]]) -> bool:
        return any(chance(cells.get(a, Tally()), cells.get(b, Tally())) < _TOLD_APART / 2 for a, b in pairs)

    leads = matters(((True, fixed), (False, fixed)) for fixed in (True, False))
    adds = matters(((fixed, True), (fixed, False)) for fixed in (True, False))
    if not adds:
        other.verdict, other.of = "follows" if leads else "twin", lead.key
    elif not leads:
        lead.verdict, lead.of = "follows", other.key
