"""The output of `codex exec --json`: a run for each way from a start to an end, through lines with no time."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from fleetwatch.ingest.fold.logs.episode import LogEpisode, facts_of, first_loaded, log_of
from fleetwatch.ingest.fold.logs.threads import Piece
from fleetwatch.ingest.fold.usage import minus
from fleetwatch.model.events import Event, Prompt, Trail, Usage


def episodes(events: list[Event]) -> Iterator[LogEpisode]:
    sessions: dict[str | None, list[Event]] = defaultdict(list)
    for event in first_loaded(events):
        sessions[event.reading.session].append(event)
    for own in sessions.values():
        yield from _of_thread(own)


def _trail(event: Event) -> Trail:
    return event.context.trail or Trail()


def _of_thread(events: list[Event]) -> Iterator[LogEpisode]:
    lines = {_trail(event).line: event for event in reversed(events)}
    followed = {_trail(event).after for event in events}
    ends = [event for line, event in lines.items() if log_of(event).stop or line not in followed]
    ends.sort(key=lambda end: (end.seen_at, (log_of(end).usage or Usage()).context, end.position, end.id))
    earlier = None
    for end in ends:
        path = [end]
        while (before := lines.get(_trail(path[-1]).after or "")) and not log_of(before).stop:
            path.append(before)
        items = facts_of(reversed(path))
        items = [item for n, item in enumerate(items) if not (n and isinstance(item.fact, Prompt))]
        log = replace(log_of(end), ends=True, shows_denials=True)
        if (total := log.usage) is not None:
            log, earlier = (
                replace(log, usage=minus(total, earlier) if earlier and _holds(total, earlier) else total),
                total,
            )
        name = items[min(1, len(items) - 1)].fact.id or _trail(end).line or ""
        copies = [event for event in events if _trail(event).line == _trail(end).line]
        yield LogEpisode(items, log, name, copies, counts_turns=False, whole=Piece(items).whole, edits=True)


def _holds(total: Usage, earlier: Usage) -> bool:
    """Codex reports the thread's running total, which some versions begin again when a thread is resumed."""
    pairs = (total.input, earlier.input), (total.cache_read, earlier.cache_read), (total.output, earlier.output)
    return total != earlier and all((now or 0) >= (then or 0) for now, then in pairs)
