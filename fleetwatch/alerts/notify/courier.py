"""Sends what is due. Each channel has one try under way at most, on a thread that never touches the database."""

import logging
import random
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial
from typing import NamedTuple

from fleetwatch.alerts.notify import Route
from fleetwatch.alerts.notify.health import trouble
from fleetwatch.alerts.notify.heartbeat import Heartbeat
from fleetwatch.alerts.notify.notifier import Misconfigured, Notifier, Undelivered, attempt, too_slow
from fleetwatch.model.notifications import Waiting
from fleetwatch.store.outbox import Outbox, State

log = logging.getLogger(__name__)

GIVE_UP_AFTER = timedelta(days=3)
BEAT_EVERY_S = 30
_LONGEST_BACK_OFF_S = 60
_REST_S = 0.2  # after any failure, so that a long queue does not hammer a dead receiver
_REPEAT_RESOLVED = timedelta(minutes=5)  # for a replica that restarts with an older state
_KEPT = timedelta(minutes=10)


class _Try(NamedTuple):
    notifier: Notifier
    outcome: Future[Undelivered | None]
    deadline: float
    waiting: Waiting | None  # none for a repeat or a beat, which the next one makes up for


@dataclass
class _Lane:
    route: Route
    notifier: Notifier | None  # none while it is misconfigured
    rest_until: datetime
    repeat_at: datetime
    logged: str | None = None


class Courier:
    def __init__(self, outbox: Outbox, clock: Callable[[], datetime]) -> None:
        self._outbox = outbox
        self._clock = clock
        self._lanes: dict[str, _Lane] = {}
        self._tries: dict[str, _Try] = {}
        self._prune_at = clock()
        self.woken = threading.Event()  # set when a try ends

    def follow(self, routes: dict[str, Route]) -> None:
        """Takes up the settings. A channel that has changed gets another try at what it refused."""
        now = self._clock()
        self._lanes = {name: lane for name, lane in self._lanes.items() if routes.get(name) == lane.route}
        for name, route in routes.items():
            if name not in self._lanes:
                self._outbox.revive(name, now)
                self._lanes[name] = _Lane(route, None, now, now)
            if (lane := self._lanes[name]).notifier is None:
                try:
                    lane.notifier = route.ready()
                except Misconfigured as error:
                    self._log(name, str(error))

    def step(self, *, beating: bool) -> None:
        self._collect()
        now = self._clock()
        free = {
            name: lane.notifier
            for name, lane in self._lanes.items()
            if lane.notifier and name not in self._tries and lane.rest_until <= now
        }
        due = {waiting.channel: waiting for waiting in self._outbox.due([*free], now)} if free else {}
        for name, notifier in free.items():
            if work := self._routine(name, notifier, now, beating):
                self._start(name, notifier, work, None)
            elif waiting := due.get(name):
                self._start(name, notifier, partial(notifier.send, waiting.message), waiting)
        if now >= self._prune_at:
            self._outbox.prune([*self._lanes], now - _KEPT, now - GIVE_UP_AFTER)
            self._prune_at = now + timedelta(minutes=1)

    def settle(self, seconds: float) -> bool:
        """Waits that long for the tries under way, and says whether there were any."""
        outcomes = [each.outcome for each in self._tries.values()]
        wait(outcomes, seconds)
        self._collect()
        return bool(outcomes)

    def abort(self) -> None:
        """Their messages stay in the outbox."""
        for each in self._tries.values():
            each.notifier.abort()

    def _routine(self, name: str, notifier: Notifier, now: datetime, beating: bool) -> Callable[[], None] | None:
        lane = self._lanes[name]
        if now < lane.repeat_at:
            return None
        if isinstance(notifier, Heartbeat) and beating:
            lane.repeat_at = now + timedelta(seconds=BEAT_EVERY_S)
            return notifier.beat
        if notifier.repeat_s:
            lane.repeat_at = now + timedelta(seconds=notifier.repeat_s)
            if standing := self._outbox.standing(name, now - _REPEAT_RESOLVED):
                return partial(notifier.repeat, standing)
        return None

    def _start(self, name: str, notifier: Notifier, work: Callable[[], None], waiting: Waiting | None) -> None:
        outcome = attempt(work)
        outcome.add_done_callback(lambda _: self.woken.set())
        self._tries[name] = _Try(notifier, outcome, time.monotonic() + notifier.deadline_s, waiting)

    def _collect(self) -> None:
        for name, each in list(self._tries.items()):
            if (done := each.outcome.done()) or time.monotonic() > each.deadline:
                # If the database cannot be written, the try is kept and the message is not sent again.
                self._record(name, each.waiting, each.outcome.result() if done else too_slow(each.notifier))
                del self._tries[name]
                if name in self._lanes and self._lanes[name].notifier != each.notifier:  # mended meanwhile
                    self._outbox.revive(name, self._clock())

    def _record(self, name: str, waiting: Waiting | None, failure: Undelivered | None) -> None:
        now, error = self._clock(), str(failure) if failure else None
        state: State = "sent"
        next_at = now
        if failure and waiting and (failure.for_good or now - waiting.queued_at > GIVE_UP_AFTER):
            state, error = "dropped", f"{error}, so a message was dropped"
        elif failure:
            back_off_s = min(2 ** min(waiting.attempts if waiting else 0, 10), _LONGEST_BACK_OFF_S)
            state = "waiting"
            next_at += timedelta(seconds=max(back_off_s * random.uniform(0.8, 1), failure.wait_s or 0))
            if lane := self._lanes.get(name):
                lane.rest_until = now + timedelta(seconds=_REST_S) if failure.wait_s is None else next_at
        with self._outbox.changing():
            self._outbox.note(name, error, now)
            if waiting:
                self._outbox.tried(waiting, state, error, next_at)
        self._log(name, error)

    def _log(self, name: str, error: str | None) -> None:
        if (lane := self._lanes.get(name)) and lane.logged != error:
            lane.logged = error
            if error:
                log.error(trouble(name, error))
