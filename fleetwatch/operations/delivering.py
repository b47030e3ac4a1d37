"""Sends notifications: each change of an alert goes into the outbox, and from there to its channels."""

import hashlib
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import Iterator
from concurrent.futures import wait
from contextlib import contextmanager
from datetime import datetime, timedelta
from functools import partial
from typing import Literal

from msgspec import Struct
from msgspec.structs import replace

from fleetwatch import display
from fleetwatch.alerts import notify
from fleetwatch.alerts.notify import HEARTBEAT, Route
from fleetwatch.alerts.notify.courier import BEAT_EVERY_S, Courier
from fleetwatch.alerts.notify.notifier import Misconfigured, Notifier, Undelivered, attempt, too_slow
from fleetwatch.model.alerts import Alert, AlertChange
from fleetwatch.model.briefs import Brief, Link
from fleetwatch.model.errors import UsageError
from fleetwatch.model.notifications import Message
from fleetwatch.operations import explaining
from fleetwatch.operations.service import Service, operation

log = logging.getLogger(__name__)

_EVERY_S = 0.25
_LAST_WAIT_S = 2  # at shutdown, so that a receiver that is merely slow is not sent its message twice
_NEEDED_BY_RULES = ("spool", "fold", "rules")
_TEST_LASTS = timedelta(minutes=2)  # long enough for a phone to ring


class Dispatcher:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._changes: deque[AlertChange] = deque()
        self._known: set[str] = set()
        self._new: set[str] = set()  # met for the first time since the changes at hand were made
        self.courier = Courier(service.store.outbox, service.clock)

    def step(self) -> bool:
        """Queues one change at most, so that a storm's first page does not wait for its last. True if more wait."""
        service, outbox = self._service, self._service.store.outbox
        if not self._changes:
            self._changes += service.store.alerts.changes(outbox.cursor)
            self._new.clear()
        routes = notify.routes(service.settings)  # read second, so never older than the rule that made a change
        self._new |= {name for name in routes.keys() - self._known if outbox.meet(name)}
        self._known = set(routes)
        self.courier.follow(routes)
        if self._changes:
            self._queue(self._changes[0], routes)
            self._changes.popleft()
        self.courier.step(beating=rules_are_running(service))
        return bool(self._changes)

    def _queue(self, change: AlertChange, routes: dict[str, Route]) -> None:
        store, alert = self._service.store, change.alert
        if change.kind == "resolved":
            channels = store.outbox.told_of(alert.id)
        else:
            everyone = [name for name in routes if name != HEARTBEAT]
            channels = [name for name in everyone if routes[name].notifier in alert.notify] or everyone
            if self._new and (store.alerts.named(alert.id) or alert).resolved_at:
                channels = [name for name in channels if name not in self._new]
        message = _message(change.kind, alert, self._brief(alert), change.seq) if channels else None
        with store.outbox.changing():
            if message:
                store.outbox.add(message, channels, self._service.clock())
            store.outbox.advance(change.seq)

    def _brief(self, alert: Alert) -> Brief:
        try:
            return explaining.brief(self._service, alert)
        except Exception:
            log.exception("Alert %s cannot be explained, and is sent with its own message alone.", alert.id)
            return Brief(title=f"{alert.rule} for {display.scope(alert.group)}", lines=[alert.message])


def _message(kind: Literal["fired", "resolved"], alert: Alert, brief: Brief, seq: int = 0) -> Message:
    key = hashlib.sha256(f"{alert.id} {alert.fired_at} {kind} {seq}".encode()).hexdigest()[:32]
    return Message(id=f"msg_{key}", kind=kind, alert=alert, brief=brief)


def rules_are_running(service: Service) -> bool:
    """Lately, and on data that is still being counted."""
    last = service.lookout.evaluated_at
    recent = last is not None and (service.clock() - last).total_seconds() < BEAT_EVERY_S
    return recent and not any(job in service.problems for job in _NEEDED_BY_RULES)


@contextmanager
def delivering(service: Service) -> Iterator[None]:
    """Delivers in the background for as long as a server runs."""
    dispatcher, stopping = Dispatcher(service), threading.Event()
    thread = threading.Thread(target=_deliver, args=(service, dispatcher, stopping), name="delivery")
    service.store.served = True
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        dispatcher.courier.woken.set()
        thread.join()
        service.store.served = False


def _deliver(service: Service, dispatcher: Dispatcher, stopping: threading.Event) -> None:
    """A receiver's failure is only a warning. One of our own, such as a full disk, shows at /healthz."""
    courier = dispatcher.courier
    while not stopping.is_set():
        courier.woken.clear()
        try:
            more = dispatcher.step()
            service.problems.pop("delivery", None)
        except Exception as error:
            more, problem = False, f"The server's delivery job is failing: {error}"
            if service.problems.get("delivery") != problem:
                log.exception(problem)
            service.problems["delivery"] = problem
        courier.woken.wait(0 if more else _EVERY_S)
    try:
        courier.settle(_LAST_WAIT_S)
    finally:
        courier.abort()


class PageRequest(Struct, frozen=True, forbid_unknown_fields=True):
    notifiers: tuple[str, ...] = ()  # names in the settings of whoever owns the database; none means all
    resolve: bool = False
    by: str = ""


class Paged(Struct, kw_only=True):
    channel: str
    kind: str
    delivered: bool
    error: str | None = None
    resolved_at: datetime | None = None  # when it was resolved, or when the server will
    note: str | None = None


@operation
def send_test_page(service: Service, request: PageRequest) -> list[Paged]:
    """One try for each channel, at once and past the outbox, so that the answer is the receiver's."""
    settings, outbox, now = service.settings, service.store.outbox, service.clock()
    if not settings.notifiers:
        whose = "the server's" if service.store.served else "the"
        raise UsageError(f"there is nobody to page: add a [notifiers.NAME] table to {whose} settings")
    for name in set(request.notifiers) - set(settings.notifiers):
        raise UsageError(f"you asked for {notify.unknown(name, settings)}")
    named = request.notifiers or settings.notifiers
    routes = {name: route for name, route in notify.routes(settings).items() if route.notifier in named}
    resolve_at = now if request.resolve else now + _TEST_LASTS
    fired, resolved = _test_messages(now, resolve_at, request.by, settings.public_url)
    errors = _send_now(fired, routes)
    reached = {name: route for name, route in routes.items() if not errors[name]}
    if request.resolve:
        errors |= _send_now(resolved, reached)
    elif service.store.served:
        outbox.add(resolved, reached, resolve_at)
    replies = []
    for name, route in routes.items():
        outbox.note(name, errors[name], service.clock())
        paged = Paged(channel=name, kind=route.kind, delivered=name in reached, error=errors[name])
        if not paged.error and (request.resolve or service.store.served):
            paged.resolved_at = resolve_at
        elif paged.delivered:
            paged.note = route.written.left_open
        replies.append(paged)
    return replies


def _test_messages(now: datetime, resolve_at: datetime, by: str, url: str | None) -> tuple[Message, Message]:
    said = f"{by or 'Someone'} is checking that pages get through. Nothing is wrong."
    alert = Alert(
        id=f"test-{secrets.token_hex(6)}",
        rule="test-page",
        group={},
        action="pause",  # routed and rung as the most urgent page is
        metric="runs",
        value=0,
        threshold=0,
        n=0,
        message=said,
        since=now,
        fired_at=now,
    )
    brief = Brief(title="Test page from fleetwatch", lines=[said], window=Link("Dashboard", url) if url else None)
    fired = _message("fired", alert, brief)
    resolved = _message("resolved", replace(alert, resolved_at=resolve_at), brief)
    return replace(fired, test=True), replace(resolved, test=True)


def _send_now(message: Message, routes: dict[str, Route]) -> dict[str, str | None]:
    ready: dict[str, Notifier] = {}
    failures: dict[str, Undelivered | None] = {}
    for name, route in routes.items():
        try:
            ready[name] = route.ready()
        except Misconfigured as error:
            failures[name] = error
    began = time.monotonic()
    tries = {name: attempt(partial(notifier.send, message)) for name, notifier in ready.items()}
    try:
        for name, outcome in tries.items():
            done = wait([outcome], began + ready[name].deadline_s - time.monotonic()).done
            failures[name] = outcome.result() if done else too_slow(ready[name])
    finally:
        for notifier in ready.values():
            notifier.abort()
    return {name: str(failure) if failure else None for name, failure in failures.items()}
