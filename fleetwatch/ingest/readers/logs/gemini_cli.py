"""Gemini CLI's sessions: one JSON document, or JSON Lines in which a message is written again as it changes."""

import re

from msgspec.structs import replace

from fleetwatch.ingest.json_text import json_object
from fleetwatch.ingest.readers.format import DETAIL_CHARS, Json
from fleetwatch.ingest.readers.logs import fields
from fleetwatch.ingest.readers.logs.fields import content_id, count, name, part, parts, words
from fleetwatch.ingest.readers.logs.script import Script, log_format
from fleetwatch.model.events import ModelCall, Prompt, Stop, ToolCall, Trail, Usage
from fleetwatch.model.runs import ToolStatus

_MESSAGES = ("user", "gemini", "info", "error", "warning")
_DENIED = re.compile(r"did not allow|user denied|denied by policy", re.IGNORECASE)
_FAILED_COMMAND = re.compile(r"\\nExit Code: [1-9]")


def matches(record: Json) -> bool:
    if "sessionId" in record:
        return "type" not in record and ("projectHash" in record or ("messages" in record and "startTime" in record))
    return record.get("type") in _MESSAGES and {"id", "timestamp", "content"} <= record.keys()


def follow(record: Json, trail: Trail) -> Trail:
    if session := name(record, "sessionId"):
        own = content_id(session, record.get("startTime")) if record.get("kind") == "subagent" else None
        return Trail(session=session, subagent=own)
    return trail if trail.session else replace(trail, session=f"gemini-{content_id(record.get('id'))}")


def walk(record: Json, script: Script) -> None:
    trail = script.context.trail or Trail()
    script.session, script.product = trail.session, "gemini-cli"
    # `$rewindTo` and `$patch` take messages out of the conversation, but they have been paid for.
    messages = [record] if "type" in record else parts(part(record, "$set") or record, "messages")
    for message in messages:
        at, content, kind = fields.time(message, "timestamp"), message.get("content"), message.get("type")
        own = name(message, "id") or content_id(at, content)
        if kind == "gemini":
            usage, model = _usage(part(message, "tokens")), name(message, "model")
            thoughts = [thought.get("description") for thought in parts(message, "thoughts")]
            script.add(ModelCall(id=own, at=at, model=model, usage=usage), None, content or thoughts)
            for number, call in enumerate(parts(message, "toolCalls")):
                _tool(call, f"{own}/{number}", script)
        elif kind == "user" and not (
            isinstance(content, list) and any("functionResponse" in json_object(c) for c in content)
        ):
            script.add(Prompt(id=own, at=at, command=words(content).startswith("/")), content)
        elif kind == "error":
            script.add(Stop(id=own, at=at, reason="error", detail=words(content)[:DETAIL_CHARS]))
        elif kind == "info" and words(content).startswith("Request cancelled"):
            script.add(Stop(id=own, at=at, reason="interrupted", detail="Request cancelled"))


def _usage(tokens: Json) -> Usage | None:
    """`thoughts` and `tool` are counted beside `output` and `input`, not in them."""
    prompt = (count(tokens, "input") or 0) + (count(tokens, "tool") or 0)
    output = (count(tokens, "output") or 0) + (count(tokens, "thoughts") or 0)
    return fields.usage(prompt, count(tokens, "cached"), None, output)


def _tool(call: Json, step_id: str, script: Script) -> None:
    tool, arguments, result = name(call, "name") or "tool", json_object(call.get("args")), call.get("result")
    blocks = result if isinstance(result, list) else [result]
    output = [json_object(json_object(block).get("functionResponse")).get("response") or block for block in blocks]
    status: ToolStatus | None = None
    if call.get("status") == "success":
        status = "error" if tool == "run_shell_command" and _FAILED_COMMAND.search(str(output)) else "ok"
    elif call.get("status") in ("error", "cancelled"):
        status = "denied" if _DENIED.search(str(output)[:1000]) else "error"
    edits = name(arguments, "file_path") if tool in ("replace", "write_file") else None
    delegates = tool in ("codebase_investigator", "delegate_to_agent", "invoke_agent") or "agentId" in call
    fact = ToolCall(id=step_id, at=fields.time(call, "timestamp"), name=tool, status=status, edits=edits)
    shown = [json_object(block).get("output") or block for block in output]
    script.add(replace(fact, delegates=delegates, call_id=name(call, "agentId")), arguments, shown)


FORMAT = log_format("gemini-cli", matches, walk, follow=follow)
