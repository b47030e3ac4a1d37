"""`codex exec` prints its thread's running total, which a resume or a fork takes over. Finds each run's part."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec.structs import replace

from fleetwatch.ingest.fold.episode import Episode
from fleetwatch.ingest.fold.logs.episode import LogEpisode
from fleetwatch.ingest.fold.usage import holds, minus
from fleetwatch.model.events import Usage


def take_own_parts(episodes: Iterable[Episode]) -> None:
    threads: dict[str | None, list[LogEpisode]] = defaultdict(list)
    for episode in episodes:
        if isinstance(episode, LogEpisode) and episode.running:
            threads[episode.session].append(episode)
    for thread in threads.values():
        thread.sort(key=lambda episode: (episode.seen[-1].event.seen_at, _size(episode.running)))
        for place, episode in enumerate(thread):
            log = episode.log
            if not (log.usage and log.usage == episode.running):  # another view has counted its calls
                continue
            # Older versions may begin again from zero, so there only the run just before can be in the total.
            others = thread if log.runs_on else thread[max(place - 1, 0) : place]
            others = [*others, *threads.get(log.continues or "", ())]
            earlier = (other.running for other in others if _is_agents(episode) or not _is_agents(other))
            held = [total for total in earlier if total and total != log.usage and holds(log.usage, total)]
            if before := episode.before or max(held, key=_size, default=None):
                episode.log = replace(log, usage=minus(log.usage, before))
            elif log.inherits and log.runs_on:
                episode.log = replace(log, usage=None)


def _size(total: Usage | None) -> int:
    return total.context if total else 0


def _is_agents(episode: Episode) -> bool:
    """What an agent says of itself must not lower the figures of a run that its harness reported."""
    return any(item.event.context.by_agent for item in episode.seen)
