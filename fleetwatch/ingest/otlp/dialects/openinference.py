"""OpenInference, under OpenAI Agents, LangGraph, smolagents and others."""

import re

from fleetwatch.ingest.json_text import json_object
from fleetwatch.ingest.otlp.dialects import common
from fleetwatch.ingest.otlp.items import Item, count, number, text
from fleetwatch.ingest.readers.format import Json
from fleetwatch.model.events import ModelCall, Usage

# Where the response has its id: first in an API's own, under LangChain's metadata, or in smolagents' repr.
_RESPONSE_ID = re.compile(r'(?:^\{|"response_metadata": ?\{[^{}]*?)"id": ?"([^"]{1,200})"|Completion\(id=\'([^\']+)\'')
# What LangChain's prebuilt agents answer at their limit, in place of raising.
_GAVE_UP = re.compile(r'"(Sorry, need more steps to process this request|Agent stopped due to (iteration|max iter))')


def read(item: Item) -> Json | None:
    attributes = item.attributes
    if (kind := text(attributes, "openinference.span.kind")) is None:
        return None
    match kind.upper():
        case "LLM":
            return _model(item, side=False)
        case "EMBEDDING":
            return _model(item, side=True)
        case "TOOL":
            call_id = text(attributes, "tool.id", "tool_call.id", "gen_ai.tool.call.id")
            return common.tool(item, text(attributes, "tool.name"), call_id, attributes.get("input.value"))
        case "AGENT" | "CHAIN" if item.scope.endswith("langchain"):
            return _chain(item)
        case "AGENT":
            return _agent(item)
    # A chain of the app's own making may hold a whole run.
    return {"role": "step"} if item.scope.startswith("openinference.") and item.parent_id else {}


def _usage(item: Item) -> Usage | None:
    kinds = ("prompt", "completion", "prompt_details.cache_read", "prompt_details.cache_write")
    prompt, output, read, written = (count(item.attributes, f"llm.token_count.{kind}") for kind in kinds)
    return common.usage(prompt, output, read, written, omits_zeros=item.scope.endswith("langchain"))


def _model(item: Item, *, side: bool) -> Json:
    attributes = item.attributes
    response = attributes.get("output.value")
    found = _RESPONSE_ID.search(response[:100_000]) if isinstance(response, str) else None
    # The Responses API says `stop` when it asks for a tool.
    asks = any(key.startswith("llm.output_messages.") and ".tool_calls." in key for key in attributes)
    finish = text(attributes, "llm.finish_reason")
    call = ModelCall(
        id=text(attributes, "gen_ai.response.id") or (found and (found[1] or found[2])),
        model=text(attributes, "llm.model_name", "embedding.model_name"),
        usage=_usage(item),
        finish="tool_calls" if asks and finish in (None, "stop") else finish,
        cost_usd=number(attributes, "llm.cost.total"),
        side=side,
    )
    if item.scope.endswith("openai_agents") and not (call.usage or call.finish or response):
        return dict(common.CANCELLED)
    return {"role": "model", "call": call}


def _chain(item: Item) -> Json:
    """Any LangGraph node with `agent` in its name has that kind, once a turn. The run is the graph."""
    metadata = json_object(item.attributes.get("metadata"))
    is_graph = metadata.get("ls_integration") == "langgraph" or item.name in ("LangGraph", "AgentExecutor")
    if "langgraph_node" in metadata or (item.parent_id and not is_graph):
        return {"role": "step"}
    fields: Json = {"role": "agent", "name": None if item.name in ("LangGraph", "AgentExecutor") else item.name[:200]}
    output = str(item.attributes.get("output.value"))
    if _GAVE_UP.search(output[max(output.rfind('"type": "ai", "data"'), len(output) - 20_000, 0) :]):
        fields |= {"stop": "max_turns", "detail": "it answered that it needs more steps"}
    return fields


def _agent(item: Item) -> Json:
    attributes = item.attributes
    name = text(attributes, "agent.name", "gen_ai.agent.name")
    if item.scope.endswith("openai_agents"):
        # The workflow is the run, and its agents hand over to each other. Only they carry an error.
        name = name or text(attributes, "graph.node.id")
        return {"role": "member", "name": name} if name else {"role": "agent", "stop": "completed"}
    fields: Json = {"role": "agent", "name": name or item.name[:200].removesuffix(".run")}
    if item.scope.endswith("smolagents"):
        # The state shows only with return_full_result. Its totals may run on from earlier tasks.
        at_limit = re.search(r"['\"], state='max_steps_error'", str(attributes.get("output.value"))[:100_000])
        limit = count(attributes, "smolagents.max_steps")
        return fields | {"stop": "max_turns" if at_limit else "completed", "max_steps": limit}
    if totals := _usage(item):
        fields["call"] = ModelCall(usage=totals, model=text(attributes, "llm.model_name"))
    return fields
