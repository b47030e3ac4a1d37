"""Gemini CLI's sessions: a run for each prompt, whichever files and versions its messages came in."""

from collections import defaultdict
from collections.abc import Iterator
from datetime import datetime, timedelta

from fleetwatch.ingest.fold.logs.episode import LogEpisode, facts_of, first_loaded
from fleetwatch.ingest.fold.logs.threads import Piece, adopt, first_id, latest
from fleetwatch.ingest.fold.timeline import Seen
from fleetwatch.model.events import Event, Log, ModelCall, Prompt, ToolCall, Trail
from fleetwatch.model.times import EARLIEST

_LOG = Log(shows_denials=True)
_CALLS_A_MODEL = ("google_web_search", "web_fetch")
_NO_REQUEST = timedelta(milliseconds=75)  # too short for a model to answer


def episodes(events: list[Event]) -> Iterator[LogEpisode]:
    events = first_loaded(events)
    # A copy that lost its header, or a session resumed under a new id, repeats messages with their ids.
    owner: dict[object, tuple[str | None, str | None]] = {}
    threads: dict[tuple[str | None, str | None], list[Seen]] = defaultdict(list)
    for item in (item for item in facts_of(events) if not isinstance(item.fact, Log)):
        thread = item.session, (item.event.context.trail or Trail()).subagent
        threads[owner.setdefault((item.fact.id, item.at), thread)].append(item)
    cut = {thread: _pieces(latest(items)) for thread, items in threads.items()}
    for session, subagent in [thread for thread in cut if thread[1]]:
        callers = (thread for thread, items in threads.items() if not thread[1] and _starts(items, session))
        if hosts := cut.get(next(callers, (session, None))):
            adopt(hosts, subagent or "subagent", cut.pop((session, subagent)))
    openings = [item for item in facts_of(events) if isinstance(item.fact, Log) and item.at]
    for (session, subagent), pieces in cut.items():
        opened = min((item.at for item in openings if item.session == session and item.at), default=None)
        routed = _may_be_routed(threads[session, subagent], None if subagent else opened)
        for piece in pieces:
            episode = LogEpisode(piece.items, _LOG, first_id(piece), whole=piece.whole, edits=True)
            episode.complete = not (routed or any(tool.name in _CALLS_A_MODEL for tool, _ in episode.tools))
            yield episode


def _may_be_routed(items: list[Seen], opened: datetime | None) -> bool:
    """A session omits the calls that choose a model. A prompt is written only after such a call has ended."""
    models = {item.fact.model for item in items if isinstance(item.fact, ModelCall)} - {None}
    asked = min((item.at for item in items if isinstance(item.fact, Prompt) and item.at), default=None)
    return len(models) > 1 or bool(opened and asked and asked - opened > _NO_REQUEST)


def _starts(items: list[Seen], session: str | None) -> bool:
    return any(isinstance(item.fact, ToolCall) and item.fact.call_id == session for item in items)


def _pieces(items: list[Seen]) -> list[Piece]:
    # A tool's time is that of its result, so it keeps its place after the message that asked for it.
    times = {item.fact.id: item.at for item in items}
    items.sort(key=lambda item: times.get((item.fact.id or "").rpartition("/")[0], item.at) or EARLIEST)
    pieces: list[Piece] = []
    for item in items:
        if not pieces or (isinstance(item.fact, Prompt) and pieces[-1].answered):
            pieces.append(Piece())
        pieces[-1].items.append(item)
    return list(filter(_is_run, pieces))


def _is_run(piece: Piece) -> bool:
    """A slash command is one only if the model answers it."""
    facts = [item.fact for item in piece.items]
    return any(isinstance(fact, ModelCall) or (isinstance(fact, Prompt) and not fact.command) for fact in facts)
