"""Claude Code's metrics. They show no calls, but they say how much a session spent at least."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import datetime, timedelta

from msgspec.structs import replace

from fleetwatch.ingest.fold.basis import Basis
from fleetwatch.ingest.fold.declared import Draft
from fleetwatch.ingest.fold.episode import TELEMETRY, Episode
from fleetwatch.ingest.fold.spend import Bill, Charge, spread, unlisted
from fleetwatch.ingest.fold.telemetry_tools import end_of
from fleetwatch.ingest.fold.timeline import Seen, by_order
from fleetwatch.ingest.fold.usage import minus, total
from fleetwatch.ingest.prices import base_name
from fleetwatch.model.events import Meter, Result, Spend, Totals, Usage
from fleetwatch.model.times import EARLIEST, LATEST

# A call is logged a moment after it is metered, and an export may fall between the two.
_MOMENT = timedelta(milliseconds=50)
_SLACK = timedelta(seconds=2)  # for the times of other views
_EXPORTS_CHECKED = 30
_ROUNDING_USD = 1e-4


def metered(seen: list[Seen]) -> Totals:
    meters = [item.fact for item in seen if isinstance(item.fact, Meter)]
    used: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for meter in {meter.id: meter for meter in sorted(meters, key=lambda meter: meter.amount)}.values():
        used[meter.model][meter.kind] += meter.amount
    models = {
        model: Spend(
            usage=Usage(
                input=int(amounts["input"]),
                cache_read=int(amounts["cacheRead"]),
                cache_write=int(amounts["cacheCreation"]),
                output=int(amounts["output"]),
            ),
            cost_usd=amounts["cost"] or None,
            guessed="claude" not in model.lower(),
        )
        for model, amounts in sorted(used.items())
    }
    return Totals(models=models, cost_usd=sum(spend.cost_usd or 0 for spend in models.values()) or None)


def run_of(seen: list[Seen], totals: Totals) -> Episode:
    """A run with no turns and no stop reason, for spend that only metrics show."""
    last = seen[-1]
    result = Result(id="metrics", at=last.at, reason="unknown", detail="only metrics came", own=totals, running=totals)
    return Episode(item._replace(fact=result, at=last.at, order=last.order) for item in seen)


def with_meters(episodes: list[Episode], session: str | None, points: list[Seen]) -> list[Episode]:
    """Sets a session's points beside its episodes. If it has none, they make one."""
    own = [episode for episode in episodes if episode.session == session]
    if not own:
        return sorted([*episodes, run_of(points, metered(points))], key=by_order)
    # A cumulative sum is sent again and again, though nothing happens.
    news = {(item.fact.id, getattr(item.fact, "amount", 0)): item for item in reversed(points)}
    beside: dict[Episode, list[Seen]] = defaultdict(list)
    for item in reversed(news.values()):
        beside[own[max(bisect_right(own, item.order, key=by_order) - 1, 0)]].append(item)
    for episode, items in beside.items():
        episode.add_meters(items)
    return episodes


def is_only_meters(episode: Episode) -> bool:
    return episode.views == {TELEMETRY} and isinstance(episode.seen[0].event.reading.facts[0], Meter)


def raise_to_meters(
    found: list[Draft], reported: list[Draft], bills: dict[Episode, Bill], exact: Collection[Episode], basis: Basis
) -> list[Draft]:
    """Adds to the bills what the meters show beyond them. Returns `found`, with runs for what none can have spent.

    The `exact` episodes have the agent's own totals. The meters that an agent has `reported` add to its run alone.
    """
    for draft in reported:
        for own in _by_session([draft]).values():
            points = [item for episode in own for item in episode.meters if item.event.context.by_agent]
            draft.episodes[:0] = _raise_session(points, own, bills, exact, basis)
    found = list(found)
    for session, own in _by_session(found + reported).items():
        points = [item for episode in own for item in episode.meters if not item.event.context.by_agent]
        for episode in [episode for episode in own if is_only_meters(episode)] if len(own) > 1 else ():
            if (draft := own[episode]) in found and not draft.records:  # an agent has reported its calls
                points += [item._replace(fact=item.event.reading.facts[0]) for item in episode.seen]
                found.remove(own.pop(episode))
        for episode in _raise_session(points, own, bills, exact, basis):
            if host := next((draft for draft in own.values() if episode.run and draft.name == episode.run), None):
                host.episodes.insert(0, episode)
            else:
                found.append(Draft(session=session, episodes=[episode]))
    return found


def _by_session(drafts: list[Draft]) -> dict[str | None, dict[Episode, Draft]]:
    sessions: dict[str | None, dict[Episode, Draft]] = defaultdict(dict)
    for draft in drafts:
        for episode in draft.episodes:
            sessions[episode.session][episode] = draft
    return sessions


def _raise_session(
    seen: list[Seen], episodes: Iterable[Episode], bills: dict[Episode, Bill], exact: Collection[Episode], basis: Basis
) -> list[Episode]:
    if not seen:
        return []
    seen = sorted((item._replace(at=item.fact.at) for item in seen), key=lambda item: item.at or EARLIEST)
    starts = {episode: _start(episode) for episode in sorted(episodes, key=by_order)}
    rest = Bill()
    through: list[Seen] = []
    # What was exported before a run began is not that run's. Mostly nothing is missing, and one look is enough.
    known = [charge for episode in starts for charge in _charged_by(bills[episode], _exported(seen))]
    cuts: set[datetime] = set()
    if _missing(metered(seen), known):
        # A later export may be missing too, so each of them is a floor by itself.
        exports = sorted({item.at + timedelta.resolution for item in seen if item.at})
        cuts = {*filter(None, starts.values()), *exports[-_EXPORTS_CHECKED:]}
    for cut in sorted(cuts | {LATEST}):
        if not (points := [item for item in seen if (item.at or EARLIEST) < cut]):
            continue
        whole, exported = metered(points), _exported(points)
        begun = [episode for episode, start in starts.items() if not start or start < cut]
        known = [charge for episode in begun for charge in _charged_by(bills[episode], exported)] + rest.charges
        if (heir := next((episode for episode in reversed(begun) if episode not in exact), None)) is None:
            through = points if _missing(whole, known) and _add(whole, known, rest, exported, basis) else through
            continue
        bill = bills[heir]
        if _add(whole, known, bill, exported, basis) and heir.views == {TELEMETRY} and _lacks_turns(heir, bill):
            heir.hide_counts()
        if _covers(whole, [charge for episode in begun for charge in bills[episode].charges]):
            bill.usage, bill.complete = _used(bill.charges), True
    if not through:
        return []
    models = {charge.model: Spend(usage=charge.usage) for charge in rest.charges if charge.model and charge.usage}
    episode = run_of(through, Totals(models=models))
    # A title or a compaction beside a run is spend, and no further run's cost.
    episode.fragment = not rest.usage.cache_write
    bills[episode] = rest
    return [episode]


def _start(episode: Episode) -> datetime | None:
    """None if the records of its beginning are missing."""
    if not (episode.span and episode.shows_start):
        return None
    start, end = episode.span
    if any(item.at for item in episode.openings):
        return start
    # A stream's `init` line has no time.
    length = sum(result.duration_s or 0 for result, _ in episode.results)
    return min(start, end - timedelta(seconds=min(length, 1e9))) - _SLACK if length else None


def _exported(seen: list[Seen]) -> datetime:
    return max(item.at or EARLIEST for item in seen)


def _charged_by(bill: Bill, exported: datetime) -> Iterable[Charge]:
    """Less the calls that ended after the last export."""
    for charge in bill.charges:
        logged = charge.call and any(item.event.format == TELEMETRY for item in charge.call.seen)
        if not (charge.call and end_of(charge.call.fact) > exported + (_MOMENT if logged else _SLACK)):
            yield charge


def _is_of(charge: Charge, model: str | None) -> bool:
    return base_name(charge.model or "") == base_name(model or "")


def _used(charges: Iterable[Charge]) -> Usage:
    return total(charge.usage for charge in charges if charge.usage)


def _whole(totals: Totals) -> Usage:
    return total(spend.usage for spend in totals.models.values())


def _size(usage: Usage) -> int:
    return usage.context + (usage.output or 0)


def _covers(whole: Totals, charges: list[Charge]) -> bool:
    return _size(_whole(whole)) > 0 and not _size(minus(_used(charges), _whole(whole)))


def _add(whole: Totals, known: list[Charge], bill: Bill, at: datetime, basis: Basis) -> bool:
    """Charges `bill` with what `whole` holds beyond `known`. Returns whether there was any."""
    added = [
        unlisted(model, usage, at, [c.terms for c in known if c.call and _is_of(c, model)], basis.prices)
        for model, usage in _missing(whole, known).items()
    ]
    unpriced = any(charge.cost is None for charge in bill.charges)
    left = (whole.cost_usd or 0) - sum(charge.cost or 0 for charge in known)
    trusted = whole.cost_usd and not any(spend.guessed for spend in whole.models.values())
    if basis.prefer_priced and not unpriced and all(charge.priced is not None for charge in added):
        trusted = False
    if not added and (not trusted or left < _ROUNDING_USD):
        return False
    if trusted and unpriced:
        bill.charges = spread((bill.cost or 0) + max(left, 0), bill.charges + added, stretch=False)
    elif trusted:
        bill.charges += spread(max(left, 0), added, stretch=True)
    else:
        bill.charges += added
    has_placeholders = bill.usage.context and bill.usage.output is None
    bill.usage = replace(_used(bill.charges), output=None) if has_placeholders else _used(bill.charges)
    bill.reported_cost = bill.cost if bill.source == "reported" else None
    bill.splits_subagents = False
    return True


def _missing(whole: Totals, known: list[Charge]) -> dict[str, Usage]:
    """By model. A gateway may name a model one way in its responses and another in the metrics."""
    missing = minus(_whole(whole), _used(known))
    by_model = {
        model: left
        for model, spend in whole.models.items()
        if _size(left := minus(spend.usage, _used(c for c in known if _is_of(c, model))))
    }
    if not (_size(missing) and by_model):
        return {}
    if sum(map(_size, by_model.values())) == _size(missing):
        return by_model
    return {max(by_model, key=lambda model: _size(by_model[model])): missing}


def _lacks_turns(episode: Episode, bill: Bill) -> bool:
    """Side calls, such as an advisor's, go to another model or use no cache."""
    missing = _used(charge for charge in bill.charges if not charge.call and _is_of(charge, episode.model))
    return not episode.shows_start or missing.cached > 0
