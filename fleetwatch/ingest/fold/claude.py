"""Claude Code's runs and their bills, from all of its views."""

from collections import defaultdict
from typing import NamedTuple

from fleetwatch.ingest.fold import meters
from fleetwatch.ingest.fold.basis import Basis
from fleetwatch.ingest.fold.episode import TELEMETRY, Episode
from fleetwatch.ingest.fold.identity import episodes
from fleetwatch.ingest.fold.replays import without_replays
from fleetwatch.ingest.fold.response_ids import with_distinct_ids
from fleetwatch.ingest.fold.spend import Bill, bill
from fleetwatch.ingest.fold.telemetry import aligned
from fleetwatch.ingest.fold.timeline import Seen, by_order
from fleetwatch.ingest.fold.totals import accounts
from fleetwatch.model.events import Meter, Totals


class Billed(NamedTuple):
    bills: dict[Episode, Bill]  # in order
    exited: set[Episode]  # the process that ran it left an exit marker


def billed(seen: list[Seen], exits: list[Seen], basis: Basis) -> Billed:
    points: dict[str | None, list[Seen]] = defaultdict(list)
    for item in seen:
        if isinstance(item.fact, Meter):
            points[item.session].append(item)
    found = _episodes([item for item in seen if not isinstance(item.fact, Meter)])
    own, exited = accounts(found, exits)
    last = {episode.session: episode for episode in found}
    bills = {
        episode: _bill(episode, own.get(episode), basis, last=last[episode.session] is episode) for episode in found
    }
    for session, items in points.items():
        if of_session := {episode: bills[episode] for episode in found if episode.session == session}:
            bills |= meters.raised_to_meters(items, of_session, set(own), basis)
        else:
            episode = meters.run_of(items, totals := meters.metered(items))
            bills[episode] = _bill(episode, totals, basis, last=True)
    return Billed({episode: bills[episode] for episode in sorted(bills, key=by_order)}, exited)


def _episodes(seen: list[Seen]) -> list[Episode]:
    files: list[Seen] = []
    telemetry: dict[str | None, list[Seen]] = defaultdict(list)
    for item in seen:
        (telemetry[item.session] if item.event.format == TELEMETRY else files).append(item)
    files = without_replays(with_distinct_ids(files))
    filed = episodes(files)
    added = [
        item
        for session, items in telemetry.items()
        for item in aligned(items, [e for e in filed if session in e.sessions or session == e.session])
    ]
    return episodes(sorted(files + added, key=by_order)) if added else filed


def _bill(episode: Episode, totals: Totals | None, basis: Basis, *, last: bool) -> Bill:
    at = episode.span[0] if episode.span else episode.seen[0].event.seen_at
    if lacks_calls := _lacks_calls(episode):
        episode.hide_counts()
    found = bill(episode, totals, last, basis.prices, basis.prefer_priced, at)
    if totals is None and (lacks_calls or _omits_last_call(episode)):
        found.complete = False
    return found


def _lacks_calls(episode: Episode) -> bool:
    """Whether its telemetry has a tool call that none of its responses asked for, and a response after that."""
    if episode.views != {TELEMETRY} or not episode.turns:
        return False
    last = episode.turns[-1].at
    return any(not (tool.call_id or tool.subagent) and tool.at and last and tool.at < last for tool, _ in episode.tools)


def _omits_last_call(episode: Episode) -> bool:
    """A result's own usage leaves out the call that it was stopped in."""
    return not episode.turns and any(result.reason in ("max_budget", "interrupted") for result, _ in episode.results)
