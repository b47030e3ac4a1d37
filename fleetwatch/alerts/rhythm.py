"""Runs that stop coming, judged against the same hours of earlier weeks, or of earlier days until there is a week."""

from itertools import pairwise

from fleetwatch import display
from fleetwatch.alerts.verdicts import Present, Reading, Track
from fleetwatch.metrics.watched import DAY, HOUR, MINUTE, SECOND, when

_SLOT = 15 * MINUTE
_HOUR, _DAY, _WEEK = HOUR // _SLOT, DAY // _SLOT, 7 * DAY // _SLOT
_LEAST_MISSED = 20  # runs
_LEAST_OF_A_DAY = 0.35  # of its runs, for a fleet that rests


class Rhythm(Track):
    def __init__(self) -> None:
        self.runs: dict[int, int] = {}  # by slot, the oldest first
        self.at = self.slot = -1

    def see(self, at: int, began: int, ticket: int | None, value: object) -> bool | None:
        self.at, slot = at, at // _SLOT
        if slot == self.slot:
            self.runs[slot] += 1
            return None
        self.runs[slot], self.slot = 1, slot
        while (first := next(iter(self.runs))) < slot - 2 * _WEEK - _DAY:
            del self.runs[first]
        return None

    def _daily(self, slot: int) -> int:
        """The runs in the day before this slot or the day after, whichever had more."""
        return max(sum(self.runs.get(at, 0) for at in range(first, first + _DAY)) for first in (slot - _DAY, slot))

    def judge(self, now: int, present: Present) -> list[Reading]:
        heard = max([self.at, *(run[1] for run in present.running)])
        if now - heard < HOUR:
            return [Reading("healthy", "runs are coming")]
        silent_from = max(heard, present.excused_until) // _SLOT + 1
        # A long silence counts the same day again and again, which must not make a rhythm of a handful of runs.
        known = silent_from - next(iter(self.runs)) if sum(self.runs.values()) >= _LEAST_MISSED else 0
        period = _WEEK if known >= _WEEK else _DAY
        missed = {back: [0, 0] for back in (period, 2 * period) if back <= known}  # runs, and slots with any
        # A fleet that rests does not start and stop on the minute, and may rest at weekends too.
        rests = any(later - slot > 3 * _HOUR for slot, later in pairwise(self.runs))
        least_slots = (3 if rests else 1) * _HOUR
        least = {back: max(_LEAST_MISSED, rests * _LEAST_OF_A_DAY * self._daily(silent_from - back)) for back in missed}
        for slot in range(silent_from, min(now // _SLOT, silent_from + _WEEK)) if missed else ():
            if rests and period == _DAY and when(slot * _SLOT).weekday() >= 5:
                continue
            for back, counts in missed.items():
                if runs := self.runs.get(silent_from + (slot - silent_from) % period - back):
                    counts[:] = counts[0] + runs, counts[1] + 1
            if all(runs >= least[back] and slots >= least_slots for back, (runs, slots) in missed.items()):
                usual, at = min(runs for runs, _ in missed.values()), (slot + 1) * _SLOT
                message = (
                    f"No data since {display.time(when(heard))}: "
                    f"the next {display.span((at - heard) / SECOND)} usually bring {usual:,} runs or more"
                )
                return [Reading("breached", message, heard, at, usual=usual)]
        return [Reading("too_little_data", "silent, as it may be while it rests or is paused")]
