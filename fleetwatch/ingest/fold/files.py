"""The files that a run changed, and those outside its scope."""

import posixpath
import re
from functools import lru_cache

from fleetwatch.ingest.fold.episode import Episode
from fleetwatch.model.events import ToolCall

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}


def changed(episodes: list[Episode], *, shows_tools: bool) -> list[str] | None:
    """From the final diff, else from the edit tools. An agent that edits through a shell shows neither."""
    if diff := next((episode.files for episode in reversed(episodes) if episode.files), None):
        return diff
    return _edited(episodes) if shows_tools and all(episode.shows_edits for episode in episodes) else None


def _edited(episodes: list[Episode]) -> list[str]:
    """From edit tools that succeeded, relative to the working directory where that is known."""
    paths = set()
    for episode in episodes:
        root = next((_normal(prompt.cwd) + "/" for prompt, _ in episode.prompts if prompt.cwd), "")
        done = [item.fact for tool, seen in episode.tools if tool.status == "ok" for item in seen]
        edits = [tool.edits for tool, _ in episode.tools if tool.status == "ok"]
        edits += [path for fact in done if isinstance(fact, ToolCall) for path in fact.also_edits]
        paths |= {_normal(path).removeprefix(root) for path in edits if path}
    return sorted(paths)


def outside(paths: list[str], scope: list[str]) -> list[str]:
    return [path for path in paths if not any(_pattern(glob).fullmatch(_normal(path)) for glob in scope)]


def _normal(path: str) -> str:
    return posixpath.normpath(path.replace("\\", "/"))


@lru_cache(maxsize=1024)
def _pattern(glob: str) -> re.Pattern[str]:
    """A folder stands for all that is under it."""
    tidy = re.sub(r"(\*\*/)+", "**/", re.sub(r"\*{3,}", "**", _normal(glob)))
    parts = re.split(r"(\*\*/|\*\*|\*|\?)", "**" if tidy == "." else tidy)
    within = "" if tidy.startswith("..") else r"(?!\.\./)"
    return re.compile(within + "".join(_WILDCARDS.get(part) or re.escape(part) for part in parts) + "(?:/.*)?")
