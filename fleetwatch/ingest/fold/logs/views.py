"""Gathers the episodes of every log. Where one run is in two formats, the fuller one counts."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from fleetwatch.ingest.fold.episode import Episode
from fleetwatch.ingest.fold.logs import codex_exec, documents, gemini, langfuse, rollouts
from fleetwatch.ingest.fold.logs.episode import LogEpisode
from fleetwatch.model.events import Event

_FOLDS: dict[str, Callable[[list[Event]], Iterable[LogEpisode]]] = {
    "codex-rollout": rollouts.episodes,
    "codex-exec": codex_exec.episodes,
    "gemini-cli": gemini.episodes,
    "langfuse": langfuse.episodes,
    **dict.fromkeys(("mini-swe-agent", "swe-agent", "openhands", "atif"), documents.episodes),
}


def episodes(events: list[Event], others: Sequence[Episode]) -> list[Episode]:
    """`others` are the unit's episodes from Claude Code and OpenTelemetry."""
    formats: dict[str, list[Event]] = defaultdict(list)
    for event in events:
        formats[event.format].append(event)
    found = {format: list(fold(formats[format])) for format, fold in _FOLDS.items()}
    printed, converted = found.pop("codex-exec"), [found.pop("atif"), found.pop("langfuse")]
    kept: list[Episode] = [episode for own in found.values() for episode in own]
    for own in converted:  # these may be made from an agent's own log, and then keep its session id
        fuller = [*others, *kept]
        kept += [episode for episode in own if not _lends(episode, [e for e in fuller if _overlap(episode, e)])]
    for session in dict.fromkeys(episode.session for episode in printed):
        fuller = [episode for episode in kept if session and episode.session == session]
        kept += _unmatched([episode for episode in printed if episode.session == session], fuller)
    return kept


def _overlap(one: Episode, other: Episode) -> bool:
    if not one.session or one.session not in other.sessions or not other.calls:
        return False
    return not (one.span and other.span) or (one.span[0] <= other.span[1] and other.span[0] <= one.span[1])


def _lends(view: Episode, fuller: list[Episode]) -> bool:
    """Gives the fuller views its labels, if there are any such views."""
    for episode in fuller:
        episode.own_events = [*episode.own_events, *view.own_events]
    return bool(fuller)


def _unmatched(printed: list[LogEpisode], fuller: list[Episode]) -> list[LogEpisode]:
    """`codex exec` knows how a run ended, which an older rollout does not."""
    left = []
    for place, view in enumerate(printed):
        same = [episode for episode in fuller if _output(episode) == (view.log.usage and view.log.usage.output)]
        if not same and len(printed) >= len(fuller):
            same = fuller[place : place + 1]
        if _lends(view, same[:1]) and view.log.stop and same[0].ending and same[0].ending.reason in (None, "unknown"):
            same[0].ending = view.ending
        if not same and place >= len(fuller):
            left.append(view)
    return left


def _output(episode: Episode) -> int:
    return sum(call.usage.output or 0 for call in episode.turns if call.usage)
