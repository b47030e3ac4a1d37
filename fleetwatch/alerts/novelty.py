"""An error that the agent has not had before."""

from dataclasses import dataclass

from fleetwatch.alerts.verdicts import Present, Reading, Track
from fleetwatch.metrics.watched import DAY, HOUR

_LEAST_RUNS = 50  # before that, every error is new
_MOST_AT_ONCE = 3  # errors whose text never repeats must not flood the pager
_QUIET_RUNS = 20
_MOST_KNOWN = 5000


@dataclass
class _New:
    since: int
    runs_before: int
    hits: int = 0
    last_at: int = 0
    runs_at_last: int = 0


class Novelty(Track):
    """A run's value is its error's fingerprint, if it has one."""

    def __init__(self) -> None:
        self.runs = self.runs_before = 0
        self.at = -1
        self.known: dict[str, None] = {}  # the longest unseen first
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
            if value not in self.known and self.runs > _LEAST_RUNS and len(self.new) < _MOST_AT_ONCE:
                self.new[value] = _New(at - 1, self.runs_before)
            self.known[value] = self.known.pop(value, None)
            if len(self.known) > _MOST_KNOWN:
                del self.known[next(iter(self.known))]
            if new := self.new.get(value):
                new.hits, new.last_at, new.runs_at_last = new.hits + 1, at, self.runs
        return bool(over) or value in self.new

    def resume(self, at: int, *, by_person: bool) -> None:
        super().resume(at, by_person=by_person)
        self.new.clear()

    def judge(self, now: int, present: Present) -> list[Reading]:
        if self.runs <= _LEAST_RUNS:
            return [Reading("too_little_data", f"learning which errors are usual: {self.runs} of {_LEAST_RUNS} runs")]
        readings = [Reading("healthy", f"{len(self.known):,} known")]
        for text, new in self.new.items():
            n = self.runs - new.runs_before
            message = f"{new.hits:,} of {n:,} run{'s' * (n > 1)} ended in an error not seen before: {text[:200]}"
            readings.append(Reading("breached", message, new.since, new.last_at, new.hits / n, 0, n, new.hits, 0, text))
        return readings
