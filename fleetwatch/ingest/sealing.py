"""Seals units, and keeps what was sealed from being stored again, whichever labels, path or view it comes by."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

import msgspec

from fleetwatch.ingest.filing import bound_scope, key
from fleetwatch.ingest.fold.usage import total
from fleetwatch.model.changes import Change
from fleetwatch.model.declarations import Declared, Deploy, Invoice, Outcome
from fleetwatch.model.events import Context, Exit, Meter, ModelCall, Prompt, Reading, Result, Span, ToolCall
from fleetwatch.model.times import CLOCKS_SET_BY, EARLIEST, LATEST
from fleetwatch.store.events import EventRow
from fleetwatch.store.links import BOUND
from fleetwatch.store.seals import NO_UNIT, SUBAGENTS_FOLDER, Seals, Tombstone, seal_of
from fleetwatch.store.store import Store

_SLACK = timedelta(seconds=2)  # how far apart two views may put the same moment
_NOTHING = Reading()
_SUBAGENTS = re.compile(SUBAGENTS_FOLDER)
_decode = msgspec.json.Decoder(Reading).decode
_context = msgspec.json.Decoder(Context).decode


def seal(store: Store, units: Iterable[Collection[int]], now: datetime, *, erased: bool = False) -> None:
    """Call it in a transaction, with the fold and appends held."""
    seal_of_scope = {scope: own for unit in units for own in [seal_of(unit)] for scope in unit}
    if not seal_of_scope:
        return
    until: dict[int, datetime] = defaultdict(lambda: EARLIEST)
    tenants: dict[int, set[str | None]] = defaultdict(set)
    marks: set[tuple[int, int]] = set()  # these three hold keys, each with its seal
    scopes: set[tuple[int, int]] = set()
    changes: set[tuple[int, int]] = set()
    with store.seals.staged(seal_of_scope):
        for own, tenant, run_id, session, last_at, ended, *cached in store.seals.runs():
            until[own] = max(until[own], now if erased and not ended else min(last_at, now))
            tenants[own].add(tenant)
            scopes |= {(key(kind, name), own) for kind, name in (("run", run_id), ("session", session)) if name}
            marks |= {(mark, own) for mark in _cache_marks(session, *cached)}
        for own, scope, event_id, text, body in store.seals.events():
            reading = _decode(text) if text else _NOTHING
            marks.update((mark, own) for mark in _marks(scope, event_id, text or body, reading))
            if _is(reading, Change):
                changes.add((scope, own))
            elif not _is(reading, Outcome):  # a ticket's new outcomes are welcome
                scopes.add((scope, own))
                scopes.update((bound_scope(scope, tenant), own) for tenant in tenants[own] if scope >= BOUND)
                if (at := _time(reading)) and at <= now:
                    until[own] = max(until[own], at)
        whose = {own: key("tenant", *named) for own, named in tenants.items() if len(named) == 1}
        stones = [Tombstone(mark, own, False, until[own], erased, whose.get(own)) for mark, own in marks]
        stones += [Tombstone(scope, own, True, until[own], erased, whose.get(own)) for scope, own in scopes]
        # Each later copy of a pull request has its whole text.
        stones += [Tombstone(scope, own, True, LATEST if erased else now, erased) for scope, own in changes]
        store.seals.add(stones)
        store.seals.close_over(keep_steps=erased)


def drop_unfiled(store: Store, events: Sequence[tuple[str, str]], now: datetime, *, erased: bool = False) -> None:
    """Rejected lines and others of no scope, each as its id and body."""
    marks = {mark for event_id, body in events for mark in _marks(0, event_id, body, _NOTHING)}
    store.seals.add([Tombstone(mark, NO_UNIT, False, now, erased) for mark in marks])
    store.seals.drop_unfiled([event_id for event_id, _ in events])


def _marks(scope: int, event_id: str, content: str, reading: Reading) -> Iterator[int]:
    """Keys that the same record has under other labels, in another view, or copied into a fork."""
    yield key("record", scope, content or event_id.replace("-", ""))
    for fact in reading.facts if reading.product else ():  # ids in our own records are local to their run
        call = fact.call if isinstance(fact, Span) else fact
        if isinstance(call, ModelCall) and call.id and call.usage and call.usage.context:
            yield key("call", call.id, call.usage.context)
        elif fact.id and fact.at and not isinstance(fact, Span | Meter):
            yield key("line", fact.id, fact.at)
        if isinstance(fact, ToolCall) and fact.id and fact.answered:
            yield key("answer", fact.id, fact.answered.key, reading.session or scope)


def _cache_marks(session: str | None, read: int | None, written: int | None) -> list[int]:
    """A bare result has no time and no call's id, so only its token counts say which run it tells of."""
    return [key("cached", session, read, written)] if session and (read or written) else []


def _is(reading: Reading, *kinds: type) -> bool:
    return bool(reading.facts) and isinstance(reading.facts[0], kinds)


def _time(reading: Reading) -> datetime | None:
    times: list[datetime | None] = []
    for fact in reading.facts:
        if isinstance(fact, Span) and fact.at:
            times.append(fact.at + timedelta(seconds=min(fact.duration_s, 1e9)))
        elif isinstance(fact, Declared):
            # With no id of its own, it tells of whichever run began then.
            times += [fact.at, fact.started_at, fact.ended_at] if reading.run else [fact.started_at or fact.at]
        else:
            times.append(fact.at)
    return max(filter(None, times), default=None)


class _Offer(NamedTuple):
    row: EventRow
    reading: Reading
    at: datetime | None
    marks: set[int]
    scopes: set[int]


def sift(seals: Seals, rows: list[EventRow]) -> list[EventRow]:
    """The rows to store: none that was sealed or has expired, and no body that has. They are in their files' order."""
    bodies_from, runs_from = seals.horizon("bodies"), seals.horizon("runs")
    if not seals.newest and bodies_from == runs_from == EARLIEST:
        return rows
    fresh_from = max(seals.newest or EARLIEST, bodies_from, runs_from) + _SLACK
    if all(row.format == "otlp" and row.seen_at > fresh_from for row in rows):  # live spans need no look-up
        return rows
    offers = [_offer(row) for row in rows]
    stones = seals.among({key for offer in offers for key in (*offer.marks, *offer.scopes)}) if seals.newest else []
    marks: dict[int, list[Tombstone]] = defaultdict(list)
    covers: dict[int, list[Tombstone]] = defaultdict(list)
    for stone in stones:
        (covers if stone.is_scope else marks)[stone.key].append(stone)
    threads: dict[tuple[str, int], list[_Offer]] = defaultdict(list)
    for offer in offers:
        threads[offer.row.source, offer.row.scope].append(offer)
    dropped = set()
    for (_, scope), thread in threads.items():
        # One span that names the session speaks for its whole trace.
        found = [s for offer in thread for key in offer.scopes for s in covers.get(key, ()) if _holds(s, offer)]
        cover = max(found, key=lambda stone: stone.until, default=None)
        if cover and any(stone.erased for stone in found if stone.key == cover.key):
            cover = cover._replace(erased=True)
        if scope and cover and cover.erased and all(stone.key != scope for stone in found):
            seals.add([cover._replace(key=scope)])
        verdicts = [
            any(_holds(stone, offer) for mark in offer.marks for stone in marks.get(mark, ()))
            or _is_gone(offer, cover, runs_from)
            for offer in thread
        ]
        for offer, gone in zip(thread, _by_neighbours(thread, verdicts) if scope else verdicts, strict=True):
            if gone is None:
                may_be_new = not cover or (offer.row.reading and not (cover.erased or offer.at))
                gone = not may_be_new or CLOCKS_SET_BY <= offer.row.seen_at < runs_from
            if gone:
                dropped.add(offer.row.event_id)
    return [
        offer.row._replace(body="") if offer.at and CLOCKS_SET_BY <= offer.at < bodies_from else offer.row
        for offer in offers
        if offer.row.event_id not in dropped
    ]


def _offer(row: EventRow) -> _Offer:
    reading = _decode(row.reading) if row.reading else _NOTHING
    marks = {*_marks(row.scope, row.event_id, row.reading or row.body, reading)}
    scopes = {row.scope, *(key for _, key in row.links)}
    if not row.reading:
        marks.update(_marks(row.scope, row.event_id, "", reading))  # its body may have expired before it was sealed
        if folder := _SUBAGENTS.search(row.source):
            scopes.add(key("session", folder[1]))
    for fact in reading.facts:
        if isinstance(fact, Result) and not fact.at:
            whole = total(spend.usage for spend in fact.running.models.values()) if fact.running else None
            for usage in filter(None, (fact.usage, whole)):
                marks.update(_cache_marks(reading.session, usage.cache_read, usage.cache_write))
    return _Offer(row, reading, _time(reading), marks, scopes)


def _holds(stone: Tombstone, offer: _Offer) -> bool:
    """One owner's sealed run keeps out nothing that another sends under the same ids."""
    if stone.tenant_key is None or not (stone.is_bound or offer.row.scope >= BOUND):
        return True
    context = _context(offer.row.context)
    if tenant := offer.reading.labels.tenant or context.given.tenant:
        return stone.tenant_key == key("tenant", tenant) or (not context.bound_tenant and not stone.is_bound)
    # With no tenant it may be another view of that run, unless its ids are ones that anybody may choose.
    return stone.erased or not stone.is_scope or offer.row.format not in ("records", "otlp")


def _is_gone(offer: _Offer, cover: Tombstone | None, runs_from: datetime) -> bool | None:
    """None where the record alone cannot tell."""
    if _is(offer.reading, Outcome, Deploy, Invoice):
        return False
    if _is(offer.reading, Change):
        return bool(cover and cover.erased)
    for fact in offer.reading.facts if cover else ():
        # Running totals would count the sealed spend again.
        if isinstance(fact, Meter) or (isinstance(fact, Exit) and cover and (fact.chain or EARLIEST) <= cover.until):
            return True
    is_new_call = offer.reading.product and any(isinstance(f, ModelCall) and f.id for f in offer.reading.facts)
    if offer.at and cover and offer.at - _SLACK <= cover.until:
        return True if offer.at <= cover.until else False if is_new_call else None
    if offer.at:
        return CLOCKS_SET_BY <= offer.at < runs_from
    return False if is_new_call and cover and not cover.erased else None


def _by_neighbours(thread: list[_Offer], verdicts: list[bool | None]) -> Iterator[bool | None]:
    """A line that cannot tell goes with the one before it. A prompt goes with the one after."""
    after, following = None, []
    for verdict in reversed(verdicts):
        following.append(after := after if verdict is None else verdict)
    before = None
    for offer, verdict, after in zip(thread, verdicts, reversed(following), strict=True):
        if verdict is not None:
            before = verdict
        elif _is(offer.reading, Declared):  # it may be a late verdict
            yield None
            continue
        elif after is not None and (before is None or _is(offer.reading, Prompt)):
            before = after
        yield before
