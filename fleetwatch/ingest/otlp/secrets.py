"""Which traces of a request can wait on disk unmasked. Most bursts have a span that only seems to hold a secret."""

from collections.abc import Callable, Iterator, Sequence
from itertools import compress
from typing import NamedTuple

import msgspec
from opentelemetry.proto.common.v1.common_pb2 import AnyValue, KeyValue
from opentelemetry.proto.trace.v1.trace_pb2 import ScopeSpans, Span, TracesData

from fleetwatch.ingest.masking import masked_bodies, may_hold_a_secret, sieved
from fleetwatch.ingest.otlp.protobuf import span_item

_SHOWN = "name attributes events status trace_id span_id parent_span_id start_time_unix_nano end_time_unix_nano"


class Parted(NamedTuple):
    """Two requests. Either may be empty."""

    clean: bytes
    with_secrets: bytes


def parted(body: bytes) -> Parted:
    """Of traces in protobuf that are known to be sound. A trace stays whole, so that no run shows in part."""
    if not may_hold_a_secret(body):
        return Parted(body, b"")
    request, written = TracesData.FromString(body), []
    for scope in _scopes(request):
        written += [span.SerializeToString() for span in scope.spans]
        scope.ClearField("spans")
    if may_hold_a_secret(request.SerializeToString()):
        return Parted(b"", body)
    spans = [Span.FromString(suspect) for suspect in compress(written, sieved(written))]
    masked = masked_bodies([msgspec.json.encode(span_item(span)).decode() for span in spans])
    traces = {span.trace_id for place, span in enumerate(spans) if place in masked or _may_hide_one(span)}
    with_secrets = _without(body, lambda trace: trace not in traces) if traces else b""
    # Written anew even if whole: of a field that came twice, only the last was looked at.
    return Parted(_without(body, traces.__contains__), with_secrets)


def _scopes(request: TracesData) -> Iterator[ScopeSpans]:
    return (scope for resource in request.resource_spans for scope in resource.scope_spans)


def _without(body: bytes, unwanted: Callable[[bytes], bool]) -> bytes:
    request = TracesData.FromString(body)
    for scope in _scopes(request):
        for place in reversed([place for place, span in enumerate(scope.spans) if unwanted(span.trace_id)]):
            del scope.spans[place]
    return request.SerializeToString()


def _may_hide_one(span: Span) -> bool:
    """In a part that its item does not show as it came."""
    attributes = [span.attributes, *(event.attributes for event in span.events)]
    if "bytes_value:" in str(span) or any(map(_repeats_a_key, attributes)):
        return True
    rest = Span()
    rest.CopyFrom(span)
    rest.DiscardUnknownFields()  # at any depth
    if rest.ByteSize() < span.ByteSize():
        return True
    for shown in _SHOWN.split():
        rest.ClearField(shown)  # type: ignore[arg-type]
    return may_hold_a_secret(rest.SerializeToString())


def _repeats_a_key(pairs: Sequence[KeyValue]) -> bool:
    return len({pair.key for pair in pairs}) < len(pairs) or any(_repeats_one_inside(pair.value) for pair in pairs)


def _repeats_one_inside(value: AnyValue) -> bool:
    return _repeats_a_key(value.kvlist_value.values) or any(map(_repeats_one_inside, value.array_value.values))
