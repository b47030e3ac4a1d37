"""Numbers records, so that a resend is harmless and identical ones stay apart, and queues each as a log event."""

import itertools
import os
import time
from collections.abc import Mapping

from opentelemetry.proto.logs.v1.logs_pb2 import ScopeLogs
from opentelemetry.trace import SpanContext

from fleetwatch_client._delivery import LOGS
from fleetwatch_client._outbox import Outbox
from fleetwatch_client._text import json_text
from fleetwatch_client._warnings import described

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


BARE = template({})


class Stream:
    def __init__(self, outbox: Outbox) -> None:
        self._outbox = outbox
        self._id = os.urandom(16).hex()
        self._pid = os.getpid()
        self._sequence = itertools.count()
        self.dropped = 0

    def send(self, message: object, shared: bytes = BARE, *, vital: bool = False) -> None:
        try:
            seen = time.time_ns()
            if not (text := json_text(message)):
                return
            if self._pid != os.getpid():  # after a fork, the parent goes on to use the same numbers
                self._id, self._pid = os.urandom(16).hex(), os.getpid()
            logs = ScopeLogs.FromString(shared)
            record = logs.log_records[0]
            record.time_unix_nano = record.observed_time_unix_nano = seen
            record.body.string_value = text.decode()
            record.attributes.add(key="fleetwatch.stream").value.string_value = self._id
            record.attributes.add(key="fleetwatch.sequence").value.int_value = next(self._sequence)
            content = logs.SerializeToString()
        except Exception as error:
            self.drop(f"a message cannot be sent as JSON: {described(error)}")
            return
        if not self._outbox.put(LOGS, content, vital=vital):
            self.dropped += 1

    def drop(self, cause: str) -> None:
        self.dropped += 1
        self._outbox.drop(cause)


def stated(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}
