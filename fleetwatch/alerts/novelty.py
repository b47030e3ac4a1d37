"""An error that the agent has not had before."""

from dataclasses import dataclass

from fleetwatch.alerts.verdicts import Present, Reading, Track
from fleetwatch.metrics.watched import DAY, HOUR

_LEAST_RUNS = 50  # before that, every error is new
_SURE_RUNS, _MOST_STRAYS, _REPEATS = 100, 2, 3  # where new errors are no surprise, one must repeat
_MOST_WATCHED = 50
_MOST_AT_ONCE = 3  # errors whose text never repeats must not flood the pager
_QUIET_RUNS = 20
_MOST_KNOWN = 5000


@dataclass
class _New:
    since: int
    runs_before: int
    wanted: int  # hits
    told: bool = False
    hits: int = 0
    last_at: int = 0
    runs_at_last: int = 0


class Novelty(Track):
    """A run's value is its error's fingerprint, if it has one."""

    def __init__(self) -> None:
        self.runs = self.runs_before = 0
        self.at = -1
        self.known: dict[str, int] = {}  # how often each came, the longest unseen first
        self.strays = 0  # errors that have come only once
        self.new: dict[str, _New] = {}

    def see(self, at: int, began: int, ticket: int | None, value: str | None) -> bool | None:
        if began < self.forgiven:
            return None
        if at != self.at:
            self.at, self.runs_before = at, self.runs
        self.runs += 1
        if not (value or self.new):
            return None
        over = [
            text
            for text, new in self.new.items()
            if at - new.since > DAY or (at - new.last_at > HOUR and self.runs - new.runs_at_last > _QUIET_RUNS)
        ]
        for text in over:
            del self.new[text]
        if value:
            self._count(at, value)
        return bool(over) or value in self.new

    def _count(self, at: int, text: str) -> None:
        self.known[text] = times = self.known.pop(text, 0) + 1
        if times == 1 and self.runs > _LEAST_RUNS:
            surprising = self.runs > _SURE_RUNS and self.strays <= _MOST_STRAYS
            if len(self.new) >= _MOST_WATCHED:
                del self.new[next(old for old, new in self.new.items() if not new.told)]
            self.new[text] = _New(at - 1, self.runs_before, 1 if surprising else _REPEATS)
        self.strays += (times == 1) - (times == 2)
        if len(self.known) > _MOST_KNOWN:
            self.strays -= self.known.pop(next(iter(self.known))) == 1
        if new := self.new.get(text):
            new.hits, new.last_at, new.runs_at_last = new.hits + 1, at, self.runs
            if new.hits >= new.wanted and sum(other.told for other in self.new.values()) < _MOST_AT_ONCE:
                new.told = True

    def forgive(self, at: int, *, by_person: bool) -> None:
        super().forgive(at, by_person=by_person)
        self.new.clear()

    def judge(self, now: int, present: Present) -> list[Reading]:
        if self.runs <= _LEAST_RUNS:
            return [Reading("too_little_data", f"learning which errors are usual: {self.runs} of {_LEAST_RUNS} runs")]
        readings = [Reading("healthy", f"{len(self.known):,} known")]
        for text, new in (pair for pair in self.new.items() if pair[1].told):
            n = self.runs - new.runs_before
            message = f"{new.hits:,} of {n:,} run{'s' * (n > 1)} ended in an error not seen before: {text[:200]}"
            readings.append(Reading("breached", message, new.since, new.last_at, new.hits / n, 0, n, new.hits, 0, text))
        return readings
