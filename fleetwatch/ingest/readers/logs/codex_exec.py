"""What `codex exec --json` prints. Its "turn" is a whole prompt, and it names no model and no time."""

from msgspec.structs import replace

from fleetwatch.ingest.json_text import json_object
from fleetwatch.ingest.readers.format import DETAIL_CHARS, Json
from fleetwatch.ingest.readers.logs.codex_rollout import usage_of
from fleetwatch.ingest.readers.logs.fields import content_id, name, part, parts
from fleetwatch.ingest.readers.logs.script import Script, log_format
from fleetwatch.model.events import Log, Marker, Prompt, ToolCall, Trail
from fleetwatch.model.runs import ToolStatus

_TELLING = ("thread.started", "turn.started", "item.completed", "turn.completed", "turn.failed")
_TOOLS = ("command_execution", "file_change", "mcp_tool_call", "web_search", "collab_tool_call")


def matches(record: Json) -> bool:
    return record.get("type") in (*_TELLING, "item.started", "item.updated")


def follow(record: Json, trail: Trail) -> Trail:
    """A resumed thread prints the same ids again, so a line is known by all the lines that lead to it."""
    if record.get("type") == "thread.started":
        trail = Trail(session=name(record, "thread_id"))
    if record.get("type") not in _TELLING:
        return trail
    return replace(trail, after=trail.line, line=content_id(trail.line, record))


def walk(record: Json, script: Script) -> None:
    trail = script.context.trail or Trail()
    script.session, script.product = trail.session, "codex"
    match record.get("type"):
        case "thread.started" | "turn.started":
            script.add(Prompt(id=trail.line))
        case "turn.completed":
            script.add(Log(stop="completed", detail="turn.completed", usage=usage_of(part(record, "usage"))))
        case "turn.failed":
            detail = name(json_object(record.get("error")), "message") or "turn.failed"
            script.add(Log(stop="error", detail=detail[:DETAIL_CHARS], usage=usage_of(part(record, "usage"))))
        case "item.completed":
            _item(part(record, "item"), trail.line, script)


def _item(item: Json, step_id: str | None, script: Script) -> None:
    kind = name(item, "type", "item_type") or "item"
    if kind not in _TOOLS:
        script.add(Marker(id=step_id, kind=kind))
        script.say(None, None, item.get("text") or item.get("message") or item.get("items"))
        return
    failed = item.get("status") == "failed" or item.get("exit_code") not in (None, 0)
    status: ToolStatus = "denied" if item.get("status") == "declined" else "error" if failed else "ok"
    paths = [path for change in parts(item, "changes") if (path := name(change, "path"))]
    tool = ToolCall(id=step_id, name=name(item, "tool") or kind, status=status, edits=next(iter(paths), None))
    script.add(replace(tool, also_edits=paths[1:], delegates=tool.name == "spawn_agent"))
    given = item.get("command") or item.get("arguments") or item.get("query") or item.get("prompt") or paths
    script.say(None, given, item.get("aggregated_output") or item.get("result") or item.get("error"))


FORMAT = log_format("codex-exec", matches, walk, follow=follow)
