"""The table of formats. A record goes to the first that matches it."""

from fleetwatch.ingest import changes
from fleetwatch.ingest.otlp import claude_code, spans
from fleetwatch.ingest.readers import claude_stream, claude_transcript, records
from fleetwatch.ingest.readers.format import Format, Json
from fleetwatch.ingest.readers.logs import (
    atif,
    codex_exec,
    codex_rollout,
    gemini_cli,
    harbor,
    langfuse,
    mini_swe_agent,
    openhands,
    openhands_index,
    reports,
    swe_agent,
)

_LOGS = (
    *(codex_rollout, codex_exec, gemini_cli, atif, harbor, swe_agent, mini_swe_agent),
    *(openhands, openhands_index, reports, langfuse),
)
LOG_FORMATS: dict[str, Format] = {reader.FORMAT.name: reader.FORMAT for reader in _LOGS}

FORMATS: dict[str, Format] = {
    format.name: format
    for format in (
        claude_transcript.FORMAT,
        claude_stream.FORMAT,
        claude_code.FORMAT,
        spans.FORMAT,
        *changes.FORMATS,
        *LOG_FORMATS.values(),
        records.FORMAT,
    )
}
_NOT_LOGS = [format for format in FORMATS.values() if format.name not in LOG_FORMATS]
_OURS = ("run", "model_call", "tool_call", "marker", "outcome", "deploy", "bill")


def detect(record: Json) -> Format | None:
    # Our own records may have any key as a label, and are the most by far.
    is_ours = record.get("type") in _OURS
    for format in _NOT_LOGS if is_ours else FORMATS.values():
        if format.matches(record):
            return format
    return None
