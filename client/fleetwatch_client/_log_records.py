"""Encodes a record as an OTLP log event."""

from collections.abc import Mapping

from opentelemetry.proto.logs.v1.logs_pb2 import ScopeLogs
from opentelemetry.trace import SpanContext

_EVENT = "fleetwatch.record"


def template(attributes: Mapping[str, str], span: SpanContext | None = None) -> bytes:
    """What many records share, encoded once."""
    logs = ScopeLogs()
    record = logs.log_records.add(event_name=_EVENT)
    # Also as an attribute, since an older Collector on the way does not know the field.
    for key, value in {"event.name": _EVENT, **attributes}.items():
        record.attributes.add(key=key).value.string_value = value
    if span:
        record.trace_id, record.span_id = span.trace_id.to_bytes(16), span.span_id.to_bytes(8)
    return logs.SerializeToString()


def log_record(shared: bytes, text: str, at_ns: int, stream: str, sequence: int) -> bytes:
    logs = ScopeLogs.FromString(shared)
    record = logs.log_records[0]
    record.time_unix_nano = record.observed_time_unix_nano = at_ns
    record.body.string_value = text
    record.attributes.add(key="fleetwatch.stream").value.string_value = stream
    record.attributes.add(key="fleetwatch.sequence").value.int_value = sequence
    return logs.SerializeToString()
