"""A tracer provider that sends to fleetwatch, whatever the OTEL_* variables say of the app's own backend."""

from collections.abc import Mapping

from opentelemetry import context
from opentelemetry.exporter.otlp.proto.common.trace_encoder import encode_spans
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import ReadableSpan, Span, SpanLimits, SpanProcessor, TracerProvider
from opentelemetry.sdk.trace.id_generator import IdGenerator
from opentelemetry.sdk.trace.sampling import ALWAYS_ON

from fleetwatch_client._delivery import SPANS
from fleetwatch_client._outbox import Outbox
from fleetwatch_client._run_span import RUN_IDS, random_id
from fleetwatch_client._text import RECORD_BYTES
from fleetwatch_client._warnings import described

_ATTRIBUTE_CHARS = 2**18  # a conversation is cut before its span, with the token counts, becomes too large to send
_COUNT = 10_000  # past the usual 128, the oldest attributes go: the model's name, in a long conversation


def provider(outbox: Outbox, attributes: Mapping[str, str]) -> TracerProvider:
    limits = SpanLimits(_COUNT, _COUNT, _COUNT, _COUNT, _COUNT, _COUNT, _ATTRIBUTE_CHARS, _ATTRIBUTE_CHARS)
    made = TracerProvider(
        ALWAYS_ON, Resource(attributes), shutdown_on_exit=False, id_generator=_Ids(), span_limits=limits
    )
    made._disabled = False  # it reads OTEL_SDK_DISABLED, and has no argument to overrule that
    made.add_span_processor(_ToOutbox(outbox))
    return made


class _Ids(IdGenerator):
    def generate_span_id(self) -> int:
        return random_id(8)

    def generate_trace_id(self) -> int:
        return random_id(16)


class _ToOutbox(SpanProcessor):
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox

    def on_start(self, span: Span, parent_context: context.Context | None = None) -> None:
        # Its parents end after it, or never if the worker is killed. This way its spend shows in the run at once.
        if isinstance(run_ids := context.get_value(RUN_IDS, parent_context), dict):
            span.set_attributes(run_ids)

    def on_end(self, span: ReadableSpan) -> None:
        try:
            run_id = (span.attributes or {}).get("fleetwatch.run.id")
            self._outbox.put(SPANS, _encoded(span), run_id if isinstance(run_id, str) else None)
        except Exception as error:
            self._outbox.drop(f"a span cannot be sent: {described(error)}")

    def force_flush(self, timeout_millis: int = 30_000) -> bool:
        return self._outbox.flush(timeout_millis / 1000)


def _encoded(span: ReadableSpan) -> bytes:
    request = encode_spans([span])
    if request.ByteSize() > RECORD_BYTES:
        encoded = request.resource_spans[0].scope_spans[0].spans[0]
        for attributes in (encoded.attributes, *(event.attributes for event in encoded.events)):
            for attribute in attributes:
                if len(attribute.value.string_value) > 1024:
                    attribute.value.string_value = attribute.value.string_value[:1024]
    if len(content := request.SerializeToString()) > RECORD_BYTES:
        raise ValueError(f"it is larger than {RECORD_BYTES // 2**20} MiB")
    return content
