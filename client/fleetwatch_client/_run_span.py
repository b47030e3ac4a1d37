"""The span that is current inside a run, by which a framework's spans join it."""

import os
from collections.abc import Mapping

from opentelemetry import context, trace
from opentelemetry.trace import NonRecordingSpan, Span, SpanContext, TraceFlags

from fleetwatch_client._warnings import contained

RUN_IDS = context.create_key("fleetwatch.run.ids")  # the attributes that name the run and its claim


def random_id(size: int) -> int:
    """Not from `random`: workers that seed it alike would share ids, and their runs would merge."""
    return int.from_bytes(os.urandom(size)) or 1


class RunSpan:
    def __init__(self, run_ids: Mapping[str, str]) -> None:
        self._run_ids = run_ids
        sampled = TraceFlags(TraceFlags.SAMPLED)
        self._span: Span = NonRecordingSpan(SpanContext(random_id(16), random_id(8), False, sampled))

    @property
    def ids(self) -> SpanContext:
        return self._span.get_span_context()

    def enter(self, attributes: Mapping[str, str]) -> None:
        with contained("starting the run's span"):
            outer = trace.get_current_span().get_span_context()
            span = trace.get_tracer("fleetwatch_client").start_span("fleetwatch.run", attributes=attributes)
            # With no real provider, the API hands back an invalid span or the outer one.
            if span.get_span_context().is_valid and span.get_span_context().span_id != outer.span_id:
                self._span = span
        self._token = context.attach(context.set_value(RUN_IDS, self._run_ids, trace.set_span_in_context(self._span)))

    def leave(self, *, end: bool) -> None:
        context.detach(self._token)
        if end:
            with contained("ending the run's span"):
                self._span.end()
