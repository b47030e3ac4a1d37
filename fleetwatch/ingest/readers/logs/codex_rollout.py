"""Codex's rollout files, one for each thread. A fork or a subagent may begin by repeating its parent's lines."""

import re

from msgspec.structs import replace

from fleetwatch.ingest.json_text import json_object
from fleetwatch.ingest.readers.format import DETAIL_CHARS, Json
from fleetwatch.ingest.readers.logs import fields
from fleetwatch.ingest.readers.logs.fields import content_id, count, name, part, words
from fleetwatch.ingest.readers.logs.script import Script, log_format
from fleetwatch.ingest.readers.terms import is_paid_search, stated_in, word
from fleetwatch.model.events import Log, Marker, ModelCall, Prompt, Stop, ToolCall, Trail, Usage, Words
from fleetwatch.model.facts import Terms
from fleetwatch.model.runs import ToolStatus

TASK_STARTED = "task_started"
_LINES = ("session_meta", "turn_context", "event_msg", "response_item", "compacted")
_REQUESTS = ("function_call", "custom_tool_call", "local_shell_call", "web_search_call", "tool_search_call")
_KINDS = ("input_tokens", "cached_input_tokens", "cache_write_input_tokens", "output_tokens")
_INJECTED = re.compile(r"\s*(<[a-z_ ]+>|# AGENTS\.md|Warning: )")
_PATCHED = re.compile(r"\*\*\* (?:Add File|Update File|Delete File|Move to): ([^\n]+?)(?:\\n|\n|$)")
_EXIT_CODE = re.compile(r"(?m)^(?:Exit code:|Process exited with code) (-?\d+)")
_DENIED = re.compile(r"[\w ]{0,40}rejected by user|patch rejected")
_FAILED = re.compile(r"[\w ]{0,40}(failed|error)\b|aborted", re.IGNORECASE)


def matches(record: Json) -> bool:
    return record.get("type") in _LINES and "payload" in record


def usage_of(counts: Json) -> Usage | None:
    return fields.usage(*(count(counts, kind) for kind in _KINDS))


def follow(record: Json, trail: Trail) -> Trail:
    payload = json_object(record.get("payload"))
    match record.get("type"):
        case "session_meta" if not trail.session:  # a later one is the parent's
            return Trail(session=name(payload, "id"))
        case "turn_context":
            trail = replace(trail, model=name(payload, "model") or trail.model)
        case "event_msg" if totals := part(payload, "info", "total_token_usage") if _is_count(payload) else None:
            return replace(trail, before=trail.total, total=[count(totals, kind) or 0 for kind in _KINDS])
    return trail if trail.session else replace(trail, session=f"codex-{content_id(record)}")


def _is_count(payload: Json) -> bool:
    return payload.get("type") == "token_count"


def walk(record: Json, script: Script) -> None:
    if record.get("type") not in _LINES:
        return
    trail, payload = script.context.trail or Trail(), part(record, "payload")
    script.session, script.product = trail.session, "codex"
    at, kind, line = fields.time(record, "timestamp"), name(payload, "type"), content_id(record)
    if record.get("type") == "session_meta":
        source = json_object(payload.get("source"))
        spawn = json_object(json_object(source.get("subagent")).get("thread_spawn"))
        parent = name(payload, "parent_thread_id") or name(spawn, "parent_thread_id")
        forked = name(payload, "forked_from_id")
        if "subagent" in source or payload.get("thread_source") == "subagent":
            parent = parent or forked
        meta = Log(id=name(payload, "id"), at=at, parent=parent, continues=forked, cwd=name(payload, "cwd"))
        script.add(replace(meta, terms=Terms(provider=word(payload.get("model_provider")))))
    elif kind == "thread_settings_applied" and (applied := json_object(payload.get("thread_settings"))):
        script.add(Log(at=at, terms=Terms(provider=word(applied.get("model_provider_id")), **stated_in(applied))))
    elif record.get("type") == "turn_context":
        script.add(Log(at=at, model=name(payload, "model")))
    elif record.get("type") == "compacted":
        script.add(Marker(id=line, at=at, kind="compaction"))
    elif _is_count(payload):
        if usage := _call_usage(info := part(payload, "info"), trail):
            call = content_id(trail.total, usage) if info.get("total_token_usage") else line
            # Two threads of one run may have calls with equal counts, and `request_id` keeps them apart.
            script.add(ModelCall(id=call, request_id=trail.session, at=at, model=trail.model, usage=usage))
    elif kind == "user_message" or (kind == "message" and payload.get("role") == "user"):
        text = words(payload.get("message") or payload.get("content"))
        if kind == "user_message" or not _INJECTED.match(text):
            # Most versions write a prompt twice. `command` marks the copy that was sent to the model.
            script.add(Prompt(id=f"{content_id(text)}@{line}", at=at, command=kind == "message"), text)
    elif kind in ("agent_message", "agent_reasoning") or (kind == "message" and payload.get("role") == "assistant"):
        script.add(Words(id=line, at=at, copy=kind == "message"))
        script.say(None, None, payload.get("message") or payload.get("text") or payload.get("content"))
    elif record.get("type") == "response_item":
        _tool(record, payload, script)
    elif kind in (TASK_STARTED, "turn_started"):
        script.add(Marker(id=line, at=at, kind=TASK_STARTED))
    elif kind in ("task_complete", "turn_complete", "error"):
        error = payload if kind == "error" else json_object(payload.get("error"))
        detail = (name(error, "message") or kind)[:DETAIL_CHARS]
        script.add(Stop(id=line, at=at, reason="error" if error else "completed", detail=detail))
    elif kind == "turn_aborted":
        script.add(Stop(id=line, at=at, reason="interrupted", detail=(name(payload, "reason") or kind)[:DETAIL_CHARS]))


def _call_usage(info: Json, trail: Trail) -> Usage | None:
    """Nearly every count is written twice, and only one that moves the total is a call."""
    if info.get("total_token_usage") and trail.total == trail.before:
        return None
    if (last := part(info, "last_token_usage")) or not info.get("total_token_usage"):
        return usage_of(last)
    grown = [now - then for now, then in zip(trail.total, trail.before, strict=False)]
    return usage_of(dict(zip(_KINDS, grown if grown and min(grown) >= 0 else trail.total, strict=False)))


def _tool(record: Json, payload: Json, script: Script) -> None:
    kind, at = name(payload, "type") or "", fields.time(record, "timestamp")
    tool_id = name(payload, "call_id", "id") or content_id(payload)
    if kind in _REQUESTS:
        tool = name(payload, "name") or kind.removesuffix("_call")
        given = payload.get("arguments") or payload.get("input") or payload.get("action")
        first, *more = _PATCHED.findall(words(given)) or [None]
        done: ToolStatus | None = "ok" if kind == "web_search_call" else None
        fact = ToolCall(id=tool_id, at=at, name=tool, status=done, edits=first, also_edits=more)
        script.add(replace(fact, delegates=tool == "spawn_agent", paid_search=is_paid_search(payload)), given)
    elif kind.endswith("_output"):
        output = payload.get("output")
        script.add(ToolCall(id=tool_id, at=at, status=_status(output)), None, json_object(output).get("output", output))


def _status(output: object) -> ToolStatus:
    text = words(output)[:500]
    code = json_object(json_object(output).get("metadata")).get("exit_code")
    if code is None and (found := _EXIT_CODE.search(text)):
        code = found[1]
    if code is not None:
        return "ok" if str(code) == "0" else "error"
    return "denied" if _DENIED.match(text) else "error" if _FAILED.match(text) else "ok"


FORMAT = log_format("codex-rollout", matches, walk, follow=follow)
