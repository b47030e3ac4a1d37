"""A Bernoulli CUSUM against a baseline that it learns from the same runs. benchmarks/false_pauses.py measures it."""

from copy import copy
from math import exp, log, sqrt

from fleetwatch import display
from fleetwatch.alerts.verdicts import FRESH, MOST_UNKNOWN, Baseline, Present, Reading, Track
from fleetwatch.display import rough_share
from fleetwatch.metrics.watched import DAY

UNKNOWN = -1  # as a run's value: its stop is unknown. None: it cannot tell for another reason
CEILING = 0.5
WORDS = {
    "max_turns_share": "hit max_turns",
    "error_rate": "ended in an error",
    "lost_rate": "were lost",
    "unknown_rate": "have an unknown stop",
    "denial_rate": "had a tool call denied",
    "budget_breach_rate": "breached a budget",
    "turns_breach_rate": "breached their turn limit",
    "tokens_breach_rate": "breached their token limit",
    "cost_breach_rate": "breached their cost limit",
    "time_breach_rate": "breached their time limit",
    "success_rate": "did not succeed",
    "tests_run_share": "ran no tests",
}
# Some healthy fleets do these on every run.
NO_CEILING = ("denial_rate", "cache_hit_rate", "tests_run_share", "unknown_rate")

_ODDS = 4.75  # the rise that it looks for, which takes 5% to 20%
_LIMIT = 9.1
_LEAST_RATE = 0.02  # so that a few failures never pause a fleet that had none
_FIRST_RATE, _FIRST_RUNS = 0.3, 80  # assumed of a new agent, and fading: its odds times _ODDS straddle the ceiling
_MEMORY = 4000  # runs
_LEAST_RUNS = 20
_RECENT = 80  # runs, among which unknown stops are counted
_LONGEST_UNKNOWN = 200  # in a row; past that the source cannot tell at all, and there is nothing to learn
_MOST_REPEATS = 0.75  # so that a fleet that fails every run is still paused within 40
_MOST_TICKETS = 10_000
_LONGEST_REST = 4 * DAY


class Sequential(Track):
    """A run's value is 1 if it is bad and 0 if not; for the cache, the share of its input that missed.

    A stretch is the runs since the statistic left zero. It is learned from only once it has come back there.
    A run with an unknown stop counts as not bad, so the test is of the failures that are certain.
    Where a healthy agent's failures come in bursts, one that follows another weighs less: a Markov CUSUM.
    """

    def __init__(self, metric: str) -> None:
        self.metric, self.ceiling = metric, metric not in NO_CEILING
        self.learned = self.learned_bad = 0.0
        self.learned_repeats = 0.0  # failures right after a failure
        self.row = self.longest_row = self.learned_row = 0  # failures in a row: now, in the stretch, and when healthy
        self.level = 0.0
        self.doubt = 0.0  # after a breach: the evidence of health that is still wanted
        self.stepped_at = 0
        self.proved_at: int | None = None  # when the statistic was last at its limit
        self.resumed = False  # a person resumed a breach, and no long spell of health has followed
        self.calm = 0.0  # runs learned since then
        self.former: tuple[float, float] | None = None  # what it had learned before a person accepted a rise
        self.recovery = 0.0  # the evidence that the former rate is back
        self.told, self.bad, self.unknown = 0, 0.0, 0  # of all runs seen
        self.at, self.before = -1, (0, 0.0, 0)  # those three, before the runs of the latest instant
        self.since, self.start = 0, (0, 0.0, 0)  # and before the stretch
        self.counted, self.counted_bad, self.counted_repeats = 0, 0.0, 0
        self.tickets: set[int] = set()
        self.unknown_after: list[int] = []
        self.known_at = -_LONGEST_UNKNOWN  # how many runs had been seen at the last known stop
        self.first_at: int | None = None
        self.accepted_at: int | None = None
        self._weigh()

    def _weigh(self) -> None:
        if self.learned > _MEMORY:
            kept = _MEMORY / self.learned
            self.learned, self.learned_bad, self.learned_repeats = (
                _MEMORY,
                self.learned_bad * kept,
                self.learned_repeats * kept,
            )
        n, share = self.learned, self.learned_bad / max(self.learned, 1)
        # Set high while it is unsure: a baseline that is too low pauses, and then never learns better.
        usual = (self.learned_bad + 1.5) / (n + 1.5) + 2 * share * sqrt(max(share * (1 - share), 0) / max(n, 1))
        new = exp(-((n / _FIRST_RUNS) ** 2))
        if self.ceiling:
            usual = min(usual + new * (_FIRST_RATE - usual), 0.4)
        else:
            usual += new * max(_FIRST_RATE - usual, 0)
        usual = max(usual, _LEAST_RATE)
        self.stale_at = n + 1 + n // 50
        if not self.ceiling and (n < _LEAST_RUNS or usual > 0.85):
            self.even = 1.0  # nothing can be told from the usual, so it only learns
            return
        risen = _ODDS * usual / (1 + (_ODDS - 1) * usual)
        risen = min(risen, 1 - usual) if self.ceiling else risen
        self.down = log((1 - risen) / (1 - usual))
        self.span = log(risen / usual) - self.down
        self.even = -self.down / self.span  # the rate above which the statistic climbs
        self.limit = _LIMIT + min(max(25 * (usual - 0.06), 0), 1.2)  # a higher rate has speed to spare
        if self.ceiling:
            self.limit -= 2.5 * new  # the assumed rate is margin enough
        self.down_after, self.span_after = self.down, self.span
        if (again := self._repeat_rate(share)) > usual:
            risen = _ODDS * again / (1 + (_ODDS - 1) * again)
            self.down_after = log((1 - risen) / (1 - again))
            self.span_after = log(risen / again) - self.down_after

    def _repeat_rate(self, share: float) -> float:
        """How often a failure is followed by another, set high. It is 0 unless chance cannot explain that."""
        bad, repeats = self.learned_bad, self.learned_repeats
        if not self.ceiling or repeats < 2 or repeats < bad * share + 3 * sqrt(bad * share):
            return 0
        rate = (repeats + 1) / (bad + 2)
        return min(rate + 2 * sqrt(max(rate * (1 - rate), 0) / bad), _MOST_REPEATS)

    def see(self, at: int, began: int, ticket: int | None, value: float | None) -> bool | None:
        if value is None or began < self.forgiven:
            return None
        if at != self.at:
            self.at, self.before = at, (self.told, self.bad, self.unknown)
            self.first_at = self.first_at or at
        self.told += 1
        if value >= 0:
            self.known_at = self.told
        else:
            value, self.unknown = 0, self.unknown + 1
            self.unknown_after = [*self.unknown_after[-_RECENT:], self.told]
            if self.told - self.known_at > _LONGEST_UNKNOWN and not self.level:
                return None
        self.bad += value
        if self.former:
            self._recover(self.former, value)
        if not (self.level or self.doubt):
            if value and self.learned >= self.stale_at:
                self._weigh()
            if value <= self.even:
                self.learned += 1
                self.learned_bad += value
                return None
        return self._step(at, ticket, value)

    def _recover(self, former: tuple[float, float], value: float) -> None:
        """A CUSUM the other way: an accepted rise must not hide the next incident."""
        low, high = ((bad + 1) / (n + 2) for n, bad in (former, (self.learned, self.learned_bad)))
        self.recovery = max(self.recovery + value * log(low / high) + (1 - value) * log((1 - low) / (1 - high)), 0)
        if self.recovery >= _LIMIT:
            (self.learned, self.learned_bad), self.former, self.recovery = former, None, 0
            self.learned_repeats = 0
            self._weigh()

    def _step(self, at: int, ticket: int | None, value: float) -> bool | None:
        if at - self.stepped_at > _LONGEST_REST or (self.proved_at is not None and at - self.proved_at > FRESH):
            self._end_stretch()  # history must not lend its weight to a new failure
        self.stepped_at = at
        is_after = self.row > 0
        is_burst = 0 < self.row < 2 * self.learned_row  # a far longer row than any before is no burst
        step = self.down_after + value * self.span_after if is_burst else self.down + value * self.span
        if step > 0 and ticket is not None:
            if ticket in self.tickets:
                return None
            if len(self.tickets) < _MOST_TICKETS:
                self.tickets.add(ticket)
        if not self.level:
            self.since, self.start = at - 1, self.before
        self.counted += 1
        self.counted_bad += value
        self.row = self.row + 1 if value == 1 else 0
        self.longest_row = max(self.longest_row, self.row)
        self.counted_repeats += is_after and value == 1
        self.level += step
        if self.level >= self.limit:
            self.level = self.doubt = self.limit
            self.proved_at = at
            return True
        doubted = self.doubt > 0
        if doubted:
            self.doubt = min(max(self.doubt + step, 0), self.limit)
        if self.level <= 0:
            if not doubted:
                self.learned += self.counted
                self.learned_bad += self.counted_bad
                self.learned_repeats += self.counted_repeats
                self.learned_row = max(self.learned_row, self.longest_row)
                self.calm += self.counted
            self._end_stretch()
        return doubted and not self.doubt

    def _end_stretch(self) -> None:
        self.level = self.counted_bad = 0.0
        self.counted, self.counted_repeats, self.row, self.longest_row, self.proved_at = 0, 0, 0, 0, None
        self.tickets.clear()

    def forgive(self, at: int, *, by_person: bool) -> None:
        """The first resume of a breach may follow a fix. A second one accepts the new rate, if under the ceiling."""
        super().forgive(at, by_person=by_person)
        if by_person and self.doubt:
            again = self.resumed and self.calm < 200
            if again and self.counted >= 10 and not (self.ceiling and self.counted_bad >= CEILING * self.counted):
                if self.learned >= _LEAST_RUNS:
                    self.former = self.former or (self.learned, self.learned_bad)
                self.learned, self.learned_bad = self.counted, self.counted_bad
                self.learned_repeats, self.learned_row = self.counted_repeats, self.longest_row
                self.accepted_at = at
                self._weigh()
            self.resumed, self.calm = True, 0
        self.restart()

    def restart(self) -> None:
        """Drops the evidence, and keeps what is usual."""
        self.doubt, self.before = 0, (self.told, self.bad, self.unknown)
        self._end_stretch()

    def offshoot(self) -> "Sequential":
        """After `restart`: a test for a part of the group, which begins with the group's baseline."""
        other = copy(self)
        other.tickets, other.resumed, other.former, other.accepted_at = set(), False, None, None
        return other

    def judge(self, now: int, present: Present) -> list[Reading]:
        usual = self.learned_bad / self.learned if self.learned >= _LEAST_RUNS or self.accepted_at else None
        reading = self._reading(usual)
        if usual is None:
            return [reading]
        baseline = Baseline(usual, round(self.learned), (self.first_at or 1) - 1, self.at, self.accepted_at)
        return [reading._replace(baseline=baseline)]

    def _reading(self, usual: float | None) -> Reading:
        if self.proved_at is not None:
            told, bad, unknown = self.told - self.start[0], self.bad - self.start[1], self.unknown - self.start[2]
            breach = self._breach(self.proved_at, told, bad, usual)
            return breach._replace(message=f"{breach.message}; {unknown:,} have an unknown stop") if unknown else breach
        if sum(place > self.told - _RECENT for place in self.unknown_after) > MOST_UNKNOWN * min(self.told, _RECENT):
            unsure = f"over {MOST_UNKNOWN:.0%} of recent stops are unknown, and the known failures are no breach"
            return Reading("too_little_data", unsure)
        if self.doubt:
            return Reading("too_little_data", "too few runs since its last breach to call it healthy")
        if usual is None:
            return Reading("too_little_data", f"learning what is usual: {display.counted(self.told, 'run')} so far")
        return Reading("healthy", f"usual {rough_share(self._turned(usual))}", usual=self._turned(usual))

    def _turned(self, bad: float) -> float:
        """From the share that is bad to the metric's own value."""
        return 1 - bad if self.metric in ("cache_hit_rate", "success_rate", "tests_run_share") else bad

    def _breach(self, at: int, n: int, bad: float, usual: float | None) -> Reading:
        value, own_usual, hits = self._turned(bad / n), None if usual is None else self._turned(usual), None
        if self.metric == "cache_hit_rate":
            message = f"{n:,} runs read {rough_share(value)} of their input from the cache, on average"
            message += f" (usual {rough_share(own_usual or 0)})"
        else:
            hits = round(value * n)
            against = f"ceiling {CEILING:.0%}" if usual is None else f"usual {rough_share(usual)}"
            message = f"{round(bad):,} of {n:,} runs {WORDS[self.metric]} ({rough_share(bad / n)}; {against})"
        threshold = CEILING if usual is None else self._turned(self.even)
        return Reading("breached", message, self.since, at, value, threshold, n, hits, own_usual)
