"""The output of `codex exec --json`: a run for each way from a start to an end, through lines with no time."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec.structs import replace

from fleetwatch.ingest.fold.logs.episode import LogEpisode, facts_of, first_loaded, log_of
from fleetwatch.ingest.fold.logs.threads import Piece, inert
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
    for end in ends:
        path = [end]
        while (before := lines.get(_trail(path[-1]).after or "")) and not log_of(before).stop:
            path.append(before)
        # A line that a client forwards has the time at which it was printed.
        items = [i._replace(at=i.event.seen_at) if i.event.context.live else i for i in facts_of(reversed(path))]
        if not (prompts := [item for item in items if isinstance(item.fact, Prompt)]) and log_of(end).inherits:
            continue  # the client announced a thread that never started
        items = [inert(item) if any(item is later for later in prompts[1:]) else item for item in items]
        start = log_of(path[-1])
        log = replace(log_of(end), ends=True, shows_denials=True, inherits=start.inherits, continues=start.continues)
        steps = [item.fact.id for item in items if item.fact.id]
        name = steps[min(1, len(steps) - 1)] if steps else _trail(end).line or ""
        copies = [event for event in events if _trail(event).line == _trail(end).line]
        episode = LogEpisode(items, log, name, copies, counts_turns=False, whole=Piece(items).whole, edits=True)
        episode.running, episode.omits_tools = log.usage, not episode.shows_subagents
        yield episode
