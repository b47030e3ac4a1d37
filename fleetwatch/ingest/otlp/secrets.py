"""Whether a request can wait on disk as it came. Most bursts have some span that only looks as if it held a secret."""

import msgspec
from opentelemetry.proto.trace.v1.trace_pb2 import Span, TracesData

from fleetwatch.ingest.masking import masked_bodies, may_hold_a_secret
from fleetwatch.ingest.otlp.protobuf import span_item

_SHOWN = "name attributes events status trace_id span_id parent_span_id start_time_unix_nano end_time_unix_nano"


def holds_a_secret(body: bytes) -> bool:
    """Of traces in protobuf that are known to be sound."""
    if not may_hold_a_secret(body):
        return False
    request, suspects = TracesData.FromString(body), []
    for scope in (scope for resource in request.resource_spans for scope in resource.scope_spans):
        suspects += [written for span in scope.spans if may_hold_a_secret(written := span.SerializeToString())]
        scope.ClearField("spans")
    if may_hold_a_secret(request.SerializeToString()):
        return True
    spans = [Span.FromString(written) for written in suspects]
    read = [msgspec.json.encode(span_item(span)).decode() for span in spans]
    return bool(masked_bodies(read)) or any(map(_may_hide_one, spans))


def _may_hide_one(span: Span) -> bool:
    """In a part that its item does not show as it came."""
    if "bytes_value:" in str(span) or len({pair.key for pair in span.attributes}) < len(span.attributes):
        return True
    for shown in _SHOWN.split():
        span.ClearField(shown)  # type: ignore[arg-type]
    return may_hold_a_secret(span.SerializeToString())
