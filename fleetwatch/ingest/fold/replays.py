"""Takes out what Claude Code's files say twice, and gives a subagent one name in all of them."""

from collections import defaultdict
from collections.abc import Hashable, Iterator

from msgspec.structs import replace

from fleetwatch.ingest.fold.episode import STREAM
from fleetwatch.ingest.fold.timeline import Seen
from fleetwatch.ingest.readers.claude_messages import is_issued
from fleetwatch.model.events import ModelCall, Prompt, ToolCall
from fleetwatch.model.facts import Fact

# The side files of a question asked with /btw, of a compaction, and of a suggested prompt.
_SIDE_FILES = ("aside_question", "acompact", "aprompt_suggestion")


def without_replays(seen: list[Seen]) -> list[Seen]:
    if any(item.fact.subagent for item in seen):
        seen = _with_one_name(list(map(_as_side_call, _without_inherited(seen))))
    return list(_logged_once(seen))


def _line(fact: Fact) -> Hashable:
    return type(fact), fact.call_id if isinstance(fact, ToolCall) else fact.id


def _without_inherited(seen: list[Seen]) -> Iterator[Seen]:
    """A side file may begin with its parent's lines, under the same message ids and new request ids."""
    owners: dict[Hashable, str | None] = {}
    for item in sorted(seen, key=lambda item: bool(item.fact.subagent)):
        if item.fact.id and not (isinstance(item.fact, ToolCall) and not item.fact.call_id):
            owners.setdefault((item.session, item.event.format, _line(item.fact)), item.fact.subagent)
    inherited: dict[Hashable, bool] = {}
    for item in seen:
        fact = item.fact
        is_copy = owners.get((item.session, item.event.format, _line(fact)), fact.subagent) != fact.subagent
        if isinstance(fact, ToolCall) and fact.name:
            inherited[fact.subagent, fact.id] = is_copy
        elif isinstance(fact, ToolCall):
            is_copy = inherited.get((fact.subagent, fact.id), False)
        if not is_copy or item.event.format == STREAM:
            yield item


def _as_side_call(item: Seen) -> Seen:
    if isinstance(item.fact, ModelCall) and (item.fact.subagent or "").startswith(_SIDE_FILES):
        return item._replace(fact=replace(item.fact, subagent=None, side=True))
    return item


def _with_one_name(seen: list[Seen]) -> list[Seen]:
    """The stream of 2.1.81 names a subagent after the tool call that started it."""
    calls = [item for item in seen if isinstance(item.fact, ModelCall) and item.fact.subagent and item.fact.id]
    filed = {item.fact.id: item.fact.subagent for item in calls if item.event.format != STREAM}
    names = {
        item.fact.subagent: name
        for item in calls
        if item.event.format == STREAM and (name := filed.get(item.fact.id)) not in (None, item.fact.subagent)
    }
    return [
        item._replace(fact=replace(item.fact, subagent=names[item.fact.subagent]))
        if item.fact.subagent in names
        else item
        for item in seen
    ]


class _View:
    """What one view of a session has shown so far."""

    def __init__(self) -> None:
        self.shown: set[Hashable] = set()  # since its latest prompt
        self.settled: set[Hashable] = set()  # before that
        self.requests: dict[Hashable, ToolCall] = {}
        self.answered: set[Hashable] = set()

    def is_new(self, fact: Fact) -> bool:
        line: Hashable = None
        if isinstance(fact, Prompt):
            self.settled |= self.shown
            self.shown = set()
        elif isinstance(fact, ModelCall) and fact.finish:
            line = fact.id
        elif isinstance(fact, ToolCall) and fact.id:
            tool = fact.subagent, fact.id
            if not fact.name:
                self.answered.add(tool)
            elif self._is_asked_again(tool, fact):
                return False
            elif fact.call_id != self.requests.get(tool, ToolCall()).call_id:
                self.requests[tool] = fact
                self.answered.discard(tool)
            line = tool, self.requests.get(tool, fact).call_id, fact.status
        if line is None or fact.at is None:
            return True
        self.shown.add(line)
        return line not in self.settled

    def _is_asked_again(self, tool: Hashable, fact: ToolCall) -> bool:
        """Whether it repeats a request under another message. A gateway may give a new call an id that it has used."""
        first = self.requests.get(tool)
        if first is None or first.call_id == fact.call_id or (first.name, first.asked) != (fact.name, fact.asked):
            return False
        return tool not in self.answered or is_issued(fact.id)


def _logged_once(seen: list[Seen]) -> Iterator[Seen]:
    """A line that is written again after the next prompt is no part of that run, and does not prolong its own."""
    views: dict[Hashable, _View] = defaultdict(_View)
    return (item for item in seen if views[item.session, item.event.format].is_new(item.fact))
