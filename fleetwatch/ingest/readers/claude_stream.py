"""What Claude Code prints: stream-json, `--output-format json`, and the Python SDK's messages as JSON."""

import re
from collections.abc import Iterator
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct, field

from fleetwatch.ingest.readers import claude_messages as claude
from fleetwatch.ingest.readers.claude_messages import Amount, ApiUsage, Decision, Marks, Message, ModelUsage, Tokens
from fleetwatch.ingest.readers.format import DETAIL_CHARS, Format, Json, Text
from fleetwatch.model.events import AnyFact, ModelCall, Prompt, Reading, Result, TaskDone, ToolCall, Totals, Usage
from fleetwatch.model.facts import Terms
from fleetwatch.model.runs import Limits, StopReason

_WITH_FACTS = ("system", "assistant", "user", "result", "stream_event")
_SILENT = ("control_response", "control_request", "conversation_reset", "rate_limit_event", "tool_progress")
_TERMINAL_REASONS: dict[str | None, StopReason] = {
    "max_turns": "max_turns",
    "budget_exhausted": "max_budget",
    "blocking_limit": "max_tokens",
    "prompt_too_long": "max_tokens",
    "rapid_refill_breaker": "max_tokens",
    "aborted_streaming": "interrupted",
    "aborted_tools": "interrupted",
    "tool_deferred": "interrupted",
    "hook_stopped": "blocked",
    "stop_hook_prevented": "blocked",
}
# 2.1.81 has no terminal_reason, and gives these two with is_error false.
_SUBTYPES: dict[str | None, StopReason] = {
    "error_max_turns": "max_turns",
    "error_max_budget_usd": "max_budget",
}


class Denial(Struct):
    tool_use_id: str | None = None


class ResultMeta(Struct):
    id: str | None = None
    permission_decision: Decision | None = None
    non_execution_kind: str | None = None
    call_ended: str | None = None

    def marks(self) -> Marks:
        made = self.permission_decision or Decision()
        return Marks(made.decision, made.source, self.non_execution_kind, self.call_ended, listed=True)


class Compaction(Struct):
    trigger: str | None = None
    pre_tokens: Tokens | None = None


class Subagents(Struct):
    spawned: Tokens | None = None


class Delta(Struct):
    stop_reason: str | None = None


class StreamEvent(Struct):
    type: str | None = None
    delta: Delta | None = None
    usage: ApiUsage | None = None


class Line(Struct):
    type: str
    subtype: str | None = None
    session_id: str | None = None
    uuid: str | None = None
    timestamp: str | None = None
    written_at: str | None = None
    parent_tool_use_id: str | None = None
    agent_id: str | None = None
    request_id: str | None = None
    cwd: str | None = None
    model: str | None = None
    tools: Any = None
    message: Message | str | None = None
    error: Any = None
    error_status: int | None = None
    status: Any = None
    tool_use_id: str | None = None
    tool_use_result: Any = None
    tool_result_meta: list[ResultMeta] | None = None
    compact_metadata: Compaction | None = None
    event: StreamEvent | None = None
    api_message_id: str | None = None


class ResultLine(Struct):
    subtype: str | None = None
    is_error: bool | None = None
    terminal_reason: str | None = None
    stop_reason: str | None = None
    num_turns: int | None = None
    duration_ms: Amount | None = None
    duration_api_ms: Amount | None = None
    result: Any = None
    structured_output: Any = None
    errors: list[Any] | None = None
    total_cost_usd: Amount | None = None
    usage: ApiUsage | None = None
    models: dict[str, ModelUsage] | None = field(default=None, name="modelUsage")
    model_usage_since_last_result: dict[str, ModelUsage] | None = None
    permission_denials: list[Denial] | None = None
    result_index: int | None = None
    origin: Any = None
    subagent_stats: Subagents | None = None


def _as_printed(record: Json) -> Json:
    """The line that a Python SDK message was made from. `asdict` drops `type`, so the keys must tell."""
    if "type" in record:
        return record
    if "subtype" in record and isinstance(record.get("data"), dict):
        return {"type": "system", "subtype": record["subtype"], **record["data"]}
    if "subtype" in record and "num_turns" in record and "duration_api_ms" in record:
        return {**record, "type": "result", "modelUsage": record.get("model_usage")}
    if "content" in record and "parent_tool_use_id" in record:
        message = {**record, "id": record.get("message_id")}
        return {**record, "type": "assistant" if "model" in record else "user", "message": message}
    if isinstance(record.get("event"), dict) and "parent_tool_use_id" in record:
        return {**record, "type": "stream_event"}
    return record


def matches(record: Json) -> bool:
    line = _as_printed(record)
    match line.get("type"):
        case "assistant" | "user":
            return isinstance(line.get("message"), dict)
        case "system":
            return "subtype" in line
        case "result":
            return "total_cost_usd" in line or ("subtype" in line and "session_id" in line)
        case kind:
            return kind == "stream_event" or kind in _SILENT


def read(record: Json) -> Reading:
    printed = _as_printed(record)
    if printed.get("type") not in _WITH_FACTS:
        return Reading()
    line = msgspec.convert(printed, Line)
    at = claude.time_of(line.timestamp or line.written_at)
    if line.type == "result":
        is_copy = "type" not in record or "model_usage" in record
        facts: list[AnyFact] = [_result(msgspec.convert(printed, ResultLine), line.uuid, at, is_copy=is_copy)]
    else:
        facts = list(_facts(line, at))
    return Reading(facts=facts, session=line.session_id or None, product=claude.PRODUCT)


def _facts(line: Line, at: datetime | None) -> Iterator[AnyFact]:
    subagent = line.parent_tool_use_id and (line.agent_id or line.parent_tool_use_id)
    match line:
        case Line(type="assistant", message=Message() as message):
            # A streamed line never has the final output count, unless it has a stop reason too.
            partial, failed = message.stop_reason is None, bool(line.error)
            yield from claude.assistant_facts(message, at, subagent, line.request_id, partial=partial, failed=failed)
        case Line(type="user", message=Message() as message):
            marks = {meta.id: meta.marks() for meta in line.tool_result_meta or ()}
            yield from claude.user_facts(message, line.uuid, at, subagent, line.tool_use_result, marks)
        case Line(type="user" | "assistant"):
            raise ValueError(f"a line of type {line.type} needs a `message`")
        case Line(subtype="init"):
            tools = [tool for tool in line.tools if isinstance(tool, str)] if isinstance(line.tools, list) else None
            yield Prompt(id=line.uuid, at=at, cwd=line.cwd, model=line.model, tools=tools)
        case Line(subtype="permission_denied", tool_use_id=str()):
            yield ToolCall(id=line.tool_use_id, at=at, status="denied")
        case Line(subtype="task_notification") if line.status != "stopped":
            yield TaskDone(id=line.uuid, at=at)
        case Line(subtype="compact_boundary"):
            done = line.compact_metadata or Compaction()
            yield claude.marker("compaction", line.uuid, at, subagent, trigger=done.trigger, tokens=done.pre_tokens)
        case Line(subtype="api_retry"):
            yield claude.marker("retry", line.uuid, at, subagent, status=line.error_status and str(line.error_status))
        case Line(event=StreamEvent(type="message_delta", usage=ApiUsage() as usage) as event, api_message_id=str()):
            call_id = line.api_message_id or claude.NO_ID
            finish = event.delta.stop_reason if event.delta else None
            yield ModelCall(id=call_id, subagent=subagent, usage=usage.usage(), finish=finish, **usage.terms())
            yield from claude.inner_calls(usage, call_id, None, None, subagent)


def _result(line: ResultLine, line_id: str | None, at: datetime | None, *, is_copy: bool) -> Result:
    """`is_copy`: it is not the line as printed, and may have lost the fields that tell its version."""
    errors = "; ".join(map(str, line.errors or ()))
    words = errors or (str(line.result or "") if line.is_error else "")
    reason = _reason(line, words)
    own = None
    if line.model_usage_since_last_result is not None:
        models = claude.spend_by_model(line.model_usage_since_last_result)
        own = Totals(models=models, cost_usd=sum(spend.cost_usd or 0 for spend in models.values()))
    running = None
    if line.total_cost_usd is not None or line.models:
        running = Totals(models=claude.spend_by_model(line.models or {}), cost_usd=line.total_cost_usd)
    # The versions that have any of these carry their totals across a resume.
    is_recent = line.result_index is not None or line.terminal_reason is not None
    is_recent = is_recent or any(used.cost_basis for used in (line.models or {}).values())
    wakes = isinstance(line.origin, dict) and line.origin.get("kind") == "task-notification"
    denials = line.permission_denials
    return Result(
        id=line_id,
        at=at,
        reason=reason,
        detail=": ".join(filter(None, (line.terminal_reason or line.subtype, words)))[:DETAIL_CHARS] or None,
        duration_s=line.duration_ms and line.duration_ms / 1000,
        finish=line.stop_reason,
        structured=line.structured_output is not None,
        wake=wakes if wakes or line.result_index is not None else None,
        idle=line.num_turns == 0 and reason == "completed",
        usage=line.usage.usage() if line.usage else None,
        terms=Terms(**line.usage.terms()) if line.usage else None,
        own=own,
        running=running,
        carries=is_recent or (is_copy and _goes_on(line)),
        goes_on=not wakes and _goes_on(line),
        denied=None if denials is None else [d.tool_use_id or f"denial-{n}" for n, d in enumerate(denials)],
        subagents=line.subagent_stats.spawned if line.subagent_stats else None,
        limits=_limits(errors),
    )


def _goes_on(line: ResultLine) -> bool:
    """The time in the API is a running total too, and a resumed run reads much that it did not write."""
    if line.result_index:
        return True
    spawned = (line.subagent_stats and line.subagent_stats.spawned) or 0
    if (line.duration_api_ms or 0) > (line.duration_ms or float("inf")) * (1 + spawned):
        return True
    usage = line.usage.usage() if line.usage else Usage()
    written = (usage.input or 0) + (usage.cache_write or 0)
    return (usage.cache_read or 0) > (line.num_turns or 1) * written


def _reason(line: ResultLine, words: str) -> StopReason:
    if reason := _TERMINAL_REASONS.get(line.terminal_reason) or _SUBTYPES.get(line.subtype):
        return reason
    # An API error is `subtype: success` with is_error true.
    failed = line.is_error or line.subtype not in ("success", None) or line.terminal_reason not in ("completed", None)
    if failed or line.stop_reason == "refusal":
        return claude.error_reason(words, line.stop_reason)
    return "max_tokens" if line.stop_reason == "max_tokens" else "completed"


def _limits(errors: str) -> Limits | None:
    if turns := re.search(r"maximum number of turns \((\d{1,9})\)", errors):
        return Limits(max_turns=int(turns[1]))
    if budget := re.search(r"maximum budget \(\$(\d{1,9}(?:\.\d+)?)\)", errors):
        return Limits(max_budget_usd=float(budget[1]))
    return None


def texts(record: Json) -> Iterator[Text]:
    printed = _as_printed(record)
    if printed.get("type") in ("user", "assistant"):
        line = msgspec.convert(printed, Line)
        if isinstance(line.message, Message):
            yield from claude.message_texts(line.message, line.uuid, line.type == "assistant")


FORMAT = Format("claude-stream", matches, read, texts, inherits_session=True)
