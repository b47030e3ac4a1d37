"""Runaway spend: much money in runs that each cost far more than the agent's usual. More work at usual cost is none."""

from collections import deque

from fleetwatch import display
from fleetwatch.alerts.verdicts import Present, Reading, Track
from fleetwatch.metrics.watched import HOUR

_LEAST_RUNS, _MEMORY = 20, 1200
_LEAST_USD = 10.0
_LEAST_SHARE = 0.25  # of the hour's spend: a large fleet always has some dear runs


class Runaway(Track):
    """A run's value is its cost."""

    def __init__(self) -> None:
        self.costs: list[float] = []  # learned, the newest last
        self.unweighed = _LEAST_RUNS
        self.median = 0.0
        self.line = self.bound = float("inf")  # a run past the line is dear; dear runs past the bound are a breach
        self.hour: deque[tuple[int, float]] = deque()
        self.dear: deque[tuple[int, float]] = deque()
        self.spent = 0.0
        self.breached_at: int | None = None  # by settled runs
        self.resumed = False

    def see(self, at: int, began: int, ticket: int | None, value: float | None) -> bool | None:
        if value is None or began < self.forgiven:
            return None
        hour = self.hour
        hour.append((at, value))
        self.spent += value
        while hour[0][0] <= at - HOUR:
            self.spent -= hour.popleft()[1]
        if value > self.line:
            self.dear.append((at, value))
        elif self.breached_at is None:
            self._learn(value)
        if not self.dear and self.breached_at is None:
            return None
        while self.dear and self.dear[0][0] <= at - HOUR:
            _, cost = self.dear.popleft()
            if self.breached_at is None:
                self._learn(cost)
        was = self.breached_at
        if value > self.line and self._too_much(sum(cost for _, cost in self.dear), self.spent):
            self.breached_at = at
        elif was is not None and at - was > HOUR:
            self.breached_at = None
        return was != self.breached_at

    def _too_much(self, dear: float, spent: float) -> bool:
        return dear > self.bound and dear > _LEAST_SHARE * spent

    def _learn(self, cost: float) -> None:
        self.costs.append(cost)
        self.unweighed -= 1
        if self.unweighed <= 0:
            del self.costs[:-_MEMORY]
            self.unweighed = len(self.costs) // 3
            # The newest may be the start of an incident.
            costs = sorted(self.costs[: len(self.costs) * 5 // 6])
            self.median, p99 = costs[len(costs) // 2], costs[len(costs) * 99 // 100]
            self.line, self.bound = max(2 * p99, 4 * self.median), max(20 * p99, 50 * self.median, _LEAST_USD)

    def resume(self, at: int, *, by_person: bool) -> None:
        """A second resume of a breach within a day accepts twice the cost, so that no resume lifts the guard."""
        if by_person and self.breached_at is not None:
            if self.resumed and at - self.forgiven < 24 * HOUR:
                self.costs = [2 * cost for cost in self.costs]
                self.line, self.bound, self.median = 2 * self.line, 2 * self.bound, 2 * self.median
            self.resumed = True
        super().resume(at, by_person=by_person)
        self.hour.clear()
        self.dear.clear()
        self.spent, self.breached_at = 0, None

    def judge(self, now: int, present: Present) -> list[Reading]:
        if len(self.costs) < _LEAST_RUNS:
            return [Reading("too_little_data", f"learning what is usual: {len(self.costs)} priced runs so far")]
        running = [(heard, cost) for began, heard, cost in present.running if cost and began >= self.forgiven]
        settled = [cost for at, cost in self.hour if at > now - HOUR]
        burning = [run for run in running if run[1] > self.line]
        dear = [run for run in self.dear if run[0] > now - HOUR] + burning
        in_dear, spent = sum(cost for _, cost in dear), sum(settled) + sum(cost for _, cost in running)
        usual = f"usual {display.money(self.median)} a run"
        if self._too_much(in_dear, spent):
            n, still = len(settled) + len(running), f", {len(burning)} still running" if burning else ""
            message = (
                f"{len(dear):,} of {display.counted(n, 'run')} cost over {display.money(self.line)} each{still} "
                f"({display.money(in_dear)} within an hour; {usual})"
            )
            at = max(at for at, _ in dear)
            return [Reading("breached", message, now - HOUR, at, spent, self.bound, n, usual=self.median * n)]
        if not settled or (self.breached_at is not None and now - self.breached_at <= HOUR):
            return [Reading("too_little_data", "too few runs in the last hour")]
        return [Reading("healthy", usual)]
