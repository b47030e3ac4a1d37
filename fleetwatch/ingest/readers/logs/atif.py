"""The Agent Trajectory Interchange Format, as Harbor and others write it."""

import re

from msgspec.structs import replace

from fleetwatch.ingest.json_text import json_object
from fleetwatch.ingest.readers.format import Json
from fleetwatch.ingest.readers.logs import fields
from fleetwatch.ingest.readers.logs.fields import amount, content_id, count, name, part, parts
from fleetwatch.ingest.readers.logs.harbor import trial_keys
from fleetwatch.ingest.readers.logs.script import Script, log_format
from fleetwatch.ingest.readers.terms import searches, stated_in
from fleetwatch.model.events import Log, ModelCall, Prompt, ToolCall, Usage
from fleetwatch.model.runs import ToolStatus


def matches(record: Json) -> bool:
    return str(record.get("schema_version")).startswith("ATIF-")


def walk(record: Json, script: Script) -> None:
    if "steps" not in record:
        raise ValueError("an ATIF trajectory needs `steps`")
    own, agent, totals = _id(record), part(record, "agent"), part(record, "final_metrics")
    children = _steps(record, script, None)
    base = re.sub(r"-cont-\d+$", "", own or "")
    first = next(iter(parts(record, "steps")), {})
    usage = _usage(totals, "total_")
    script.add(
        Log(
            id=own,
            stop="unknown",
            drawn=not first.get("timestamp"),
            model=name(agent, "model_name"),
            terms=fields.configured_terms(name(agent, "model_name")),
            usage=usage,
            cost_usd=amount(totals, "total_cost_usd"),
            children=sorted(children - {own or ""}),
            continues=base if own and base != own else None,
            trials=trial_keys(script.context, usage),
        )
    )
    script.origin = content_id("atif", own, first.get("message"), first.get("timestamp"))
    script.session, script.product = name(record, "session_id"), name(agent, "name") or "atif"
    script.name_ticket(None)


def _id(trajectory: Json) -> str | None:
    return name(trajectory, "trajectory_id", "session_id")


def _steps(trajectory: Json, script: Script, subagent: str | None) -> set[str]:
    """Adds its steps, and returns the ids of the subagents that have files of their own."""
    children: set[str] = set()
    for number, step in enumerate(parts(trajectory, "steps")):
        if step.get("is_copied_context"):
            continue
        at, metrics, message = fields.time(step, "timestamp"), part(step, "metrics"), step.get("message")
        step_id = script.unique(content_id(_id(trajectory), number, at, message, step.get("tool_calls")), "step")
        usage, cost = _usage(metrics), amount(metrics, "cost_usd")
        is_turn = step.get("source") == "agent" and step.get("llm_call_count") != 0
        if is_turn or usage or cost:
            model = name(step, "model_name") or name(part(trajectory, "agent"), "model_name")
            call = ModelCall(
                id=step_id,
                at=at,
                subagent=subagent,
                model=model,
                usage=usage,
                cost_usd=cost,
                side=not is_turn,
                **stated_in(metrics.get("extra")),
            )
            script.add(call, None, [step.get("reasoning_content"), message])
        elif step.get("source") == "user" and not subagent:
            script.add(Prompt(id=step_id, at=at), message)
        requests = parts(step, "tool_calls")
        for request in requests:
            tool = name(request, "function_name") or "tool"
            asked = ToolCall(id=name(request, "tool_call_id"), at=at, subagent=subagent, name=tool)
            script.ask(asked, request.get("arguments"))
        for result in parts(part(step, "observation"), "results"):
            children.update(filter(None, map(_id, parts(result, "subagent_trajectory_ref"))))
            if not (requests and script.answer(name(result, "source_call_id"), result.get("content"), _status(result))):
                script.say(step_id, None, result.get("content"))
    for inner in parts(trajectory, "subagent_trajectories"):
        children = (children | _steps(inner, script, _id(inner) or "subagent")) - {_id(inner) or ""}
    return children


def _status(result: Json) -> ToolStatus | None:
    failed = json_object(result.get("extra")).get("is_error")
    return None if failed is None else "error" if failed else "ok"


def _usage(metrics: Json, prefix: str = "") -> Usage | None:
    extra = json_object(metrics.get("extra"))
    written = count(extra, f"{prefix}cache_creation_input_tokens")
    prompt, cached, output = (count(metrics, f"{prefix}{kind}_tokens") for kind in ("prompt", "cached", "completion"))
    usage = fields.usage(prompt, cached, written, output)
    for_an_hour = count(json_object(extra.get("cache_creation")), "ephemeral_1h_input_tokens") or 0
    return usage and replace(usage, cache_write_1h=for_an_hour, web_searches=searches(extra))


FORMAT = log_format("atif", matches, walk)
