"""The variables that send a child process's own telemetry to fleetwatch, as part of a run."""

import os
from collections.abc import Mapping
from urllib.parse import quote, unquote

from opentelemetry.trace import SpanContext

from fleetwatch_client._server import Server

_EXPORT_EVERY_MS = "1000"  # at the default of 5 s, a short run that is killed has sent nothing


def child_environment(server: Server, attributes: Mapping[str, str], span: SpanContext) -> dict[str, str]:
    # A plain space, as Claude Code documents the header; the SDKs take either spelling.
    headers = f"Authorization=Bearer {quote(server.token, safe='/+=:')}" if server.token else ""
    variables = {
        "OTEL_RESOURCE_ATTRIBUTES": _resource(attributes),
        "TRACEPARENT": f"00-{span.trace_id:032x}-{span.span_id:016x}-01",
        "CLAUDE_CODE_ENABLE_TELEMETRY": "1",
        "OTEL_SDK_DISABLED": "false",
        "OTEL_LOGS_EXPORTER": "otlp",
        "OTEL_TRACES_EXPORTER": "otlp",
        "OTEL_METRICS_EXPORTER": "none",  # they only repeat the events
        "OTEL_TRACES_SAMPLER": "always_on",
        "OTEL_LOGS_EXPORT_INTERVAL": _EXPORT_EVERY_MS,
        "OTEL_TRACES_EXPORT_INTERVAL": _EXPORT_EVERY_MS,
        "OTEL_BLRP_SCHEDULE_DELAY": _EXPORT_EVERY_MS,
        "OTEL_BSP_SCHEDULE_DELAY": _EXPORT_EVERY_MS,
    }
    # An inherited variable for one signal would overrule the general one, and carry credentials either way.
    for signal in ("", "logs", "traces", "metrics"):
        prefix = f"OTEL_EXPORTER_OTLP_{signal.upper()}".rstrip("_")
        variables[f"{prefix}_ENDPOINT"] = f"{server.url}/v1/{signal}" if signal else server.url
        variables[f"{prefix}_PROTOCOL"] = "http/protobuf"
        variables[f"{prefix}_HEADERS"] = headers
    # A limit would cut ids short and drop token counts. Empty means unset.
    return variables | {key: "" for key in os.environ if key.startswith("OTEL_") and key.endswith("_LIMIT")}


def _resource(attributes: Mapping[str, str]) -> str:
    inherited = (pair.strip() for pair in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "").split(","))
    # One malformed pair makes an SDK discard the whole variable.
    kept = [pair for pair in inherited if "=" in pair and unquote(pair.partition("=")[0].strip()) not in attributes]
    return ",".join([*kept, *(f"{quote(key, safe='')}={quote(value, safe='')}" for key, value in attributes.items())])
