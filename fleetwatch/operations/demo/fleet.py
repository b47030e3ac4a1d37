"""The simulation: tickets arrive, workers that the gate lets through take them, and pull requests are reviewed."""

import heapq
import itertools
from collections.abc import Callable
from functools import partial
from random import Random

from fleetwatch.model.control import GateAnswer
from fleetwatch.model.runs import OutcomeStatus
from fleetwatch.operations.demo import records
from fleetwatch.operations.demo.plans import Plan, plan_run
from fleetwatch.operations.demo.records import Record
from fleetwatch.operations.demo.roster import AGENTS, CI_FIXER, CODER, DIFFICULTY, FAULTS, Agent, Ticket
from fleetwatch.operations.demo.story import DAY, HOUR, MINUTE, Story
from fleetwatch.operations.gating import ClaimRequest, GateRequest

Ask = Callable[[GateRequest], GateAnswer]
Claim = Callable[[ClaimRequest], GateAnswer]

_ATTEMPTS = 3
_TRIAL_TICKETS = 3
_BATCH = 18  # more tickets, so that the outage and the restart find the fleet busy even on a Sunday


class Fleet:
    """One course of events serves for the past month and for what follows it. It reads no clock."""

    def __init__(self, seed: int, now: float) -> None:
        self.story = story = Story(now)
        self.unsent: list[Plan] = []  # past runs whose totals were given without their steps
        self._rng = Random(seed)
        self._now = story.start
        self._due: list[tuple[float, int, Callable[[], object]]] = []
        self._order, self._tickets, self._pulls = itertools.count(), itertools.count(1001), itertools.count(301)
        self._written: list[Record] = []
        self._waiting: dict[Agent, list[Ticket]] = {agent: [] for agent in AGENTS}
        self._idle = {agent: [f"{agent.name}-{n + 1}" for n in range(agent.workers)] for agent in AGENTS}
        self._guarded = False
        self._paused_by_rule = False
        for release in story.releases:
            self._write(release.at, records.deploy(release))
        self._at(story.start, self._arrive)
        self._at(story.sweep, partial(self._arrive, sweep=True))
        self._at(story.loop, partial(self._queue, self._ticket(CI_FIXER)._replace(size=1, loops=True)))
        for _ in range(_BATCH):
            self._at(self._rng.uniform(*story.outage), partial(self._queue, self._ticket()))
            self._at(story.restart - self._rng.uniform(15, 45), partial(self._queue, self._ticket()))

    def past(self) -> list[Record]:
        """The month up to the start of the demo. Nothing guarded its intake."""
        self._pass_time(self.story.now)
        return self._flush()

    def advance(self, until: float, ask: Ask, claim: Claim) -> list[Record]:
        """What has happened since the last call. Workers take tickets only now, when the gate can be asked."""

        def admitted(ticket: Ticket) -> bool:
            deploy, labels = self.story.release(ticket.agent, self._now).name, {"repo": ticket.fault.repo}
            return claim(ClaimRequest(agent=ticket.agent.name, deploy=deploy, labels=labels, ticket=ticket.id)).open

        self._guarded = True
        self._pass_time(until)
        self._follow_the_pause(ask)
        for agent in AGENTS:
            self._take_tickets(agent, admitted)
        return self._flush()

    def _pass_time(self, until: float) -> None:
        while self._due and self._due[0][0] <= until:
            self._now, _, happen = heapq.heappop(self._due)
            happen()
        self._now = max(self._now, until)

    def _flush(self) -> list[Record]:
        written, self._written = self._written, []
        return written

    def _at(self, time: float, happen: Callable[[], object]) -> None:
        heapq.heappush(self._due, (time, next(self._order), happen))

    def _write(self, time: float, record: Record) -> None:
        self._at(time, lambda: self._written.append(record))

    def _follow_the_pause(self, ask: Ask) -> None:
        """On-call rolls the bad deploy back as they lift or probe the rule's hold, and tries it on a few tickets."""
        answer = ask(GateRequest(agent=CODER.name, peek=True))
        paused = any(hold.alert_id for hold in answer.holds) and not answer.probes
        if self._paused_by_rule and not paused and (rollback := self.story.roll_back(self._now)):
            self._written.append(records.deploy(rollback))
            for _ in range(_TRIAL_TICKETS):
                self._queue(self._ticket(CODER))
        self._paused_by_rule = paused

    def _ticket(self, agent: Agent | None = None) -> Ticket:
        rng = self._rng
        agent = agent or rng.choices(AGENTS, [agent.share for agent in AGENTS])[0]
        fault = rng.choice(FAULTS)
        name = None if agent.review_s is None else f"{fault.repo[:3].upper()}-{next(self._tickets)}"
        return Ticket(name, agent, fault, DIFFICULTY[fault.repo] * rng.lognormvariate(0, 0.42))

    def _arrive(self, *, sweep: bool = False) -> None:
        if self._now >= self.story.sweep and not sweep:
            return
        self._queue(self._ticket())
        # People file tickets at random; a backlog is fed in at a steady pace.
        gap = self._rng.uniform(0.4, 1.6) if sweep else self._rng.expovariate(1)
        self._at(self._now + gap * HOUR / self.story.tickets_an_hour(self._now), partial(self._arrive, sweep=sweep))

    def _queue(self, ticket: Ticket) -> None:
        self._waiting[ticket.agent].append(ticket)
        if not self._guarded:
            self._take_tickets(ticket.agent)

    def _take_tickets(self, agent: Agent, admitted: Callable[[Ticket], bool] = lambda _: True) -> None:
        waiting, idle = self._waiting[agent], self._idle[agent]
        for ticket in list(itertools.islice(filter(admitted, waiting), len(idle))):
            waiting.remove(ticket)
            self._start(plan_run(self._rng, self.story, ticket, idle.pop(0), self._now))

    def _start(self, plan: Plan) -> None:
        if plan.end <= self.story.now and plan.stop != "lost":
            self.unsent.append(plan)
        elif plan.calls:
            # With its first call: until then the run would count as one of unknown cost.
            self._write(plan.calls[0].at + plan.calls[0].model_s, records.started(plan))
            for time, step in records.steps(plan):
                self._write(time, step)
        self._at(plan.end, partial(self._finish, plan))

    def _finish(self, plan: Plan) -> None:
        ticket = plan.ticket
        if plan.stop != "lost":
            self._written += [*records.markers(plan), records.ended(plan)]
        if plan.stop != "completed" or plan.tests == "failed":
            self._retry(ticket, after=45 * MINUTE if plan.stop == "lost" else self._rng.uniform(5, 40) * MINUTE)
        elif ticket.agent.review_s is not None:
            self._review(plan, ticket.agent.review_s)
        self._idle[ticket.agent].append(plan.worker)
        if not self._guarded:
            self._take_tickets(ticket.agent)

    def _retry(self, ticket: Ticket, after: float) -> None:
        if ticket.attempt < _ATTEMPTS and self._rng.random() < 0.85:
            self._at(self._now + after, partial(self._queue, ticket._replace(attempt=ticket.attempt + 1, loops=False)))

    def _review(self, plan: Plan, usual_wait: float) -> None:
        rng, number = self._rng, next(self._pulls)
        wait = min(usual_wait * rng.lognormvariate(0, 0.9), 6 * DAY)
        decided = self._now + wait
        if decided > self.story.now:  # for the others, the verdict says all
            self._written.append(records.outcome(plan, "open", self._now, number))
        status: OutcomeStatus = "rejected" if rng.random() < (0.12 if plan.tests == "passed" else 0.45) else "shipped"
        minutes = 1 + round(7 * rng.lognormvariate(0, 0.7)) if usual_wait > HOUR else 0
        self._write(decided, records.outcome(plan, status, decided, number, minutes))
        if status == "rejected" and rng.random() < 0.4:
            self._retry(plan.ticket, after=wait + HOUR)
        elif status == "shipped" and rng.random() < 0.03:
            reverted = decided + rng.uniform(2 * HOUR, 3 * DAY)
            self._write(reverted, records.outcome(plan, "reverted", reverted, number))
