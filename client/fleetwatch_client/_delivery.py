"""Posts batches of OTLP until the server has stored or refused them.

The stock exporter will not do: it gives a batch up after 10 seconds, ignores a partial success, and takes its
endpoint and headers from variables that are meant for the app's own backend.
"""

import itertools
import random
import time
from collections.abc import Callable
from typing import NamedTuple

from google.protobuf.message import DecodeError
from opentelemetry.proto.collector.logs.v1.logs_service_pb2 import ExportLogsServiceRequest, ExportLogsServiceResponse

from fleetwatch_client._server import Reply, Server, Unreachable
from fleetwatch_client._warnings import warn

BATCH_BYTES = 2**20
_TIMEOUT_S = 30
_LONGEST_PAUSE_S = 1
_LONGEST_RETRY_AFTER_S = 30
_QUIET_TRIES = 6  # about three seconds: a restart is not worth a warning
_PASSING = (408, 429, *range(502, 600))
_OR_A_PROXYS = (404, 405, 500, 501)
_ABOUT_THE_CONTENT = (400, 413, 500)


class Signal(NamedTuple):
    path: str
    request: Callable[[bytes], bytes]  # from its items end to end, which protobuf reads as their union


def _logs_request(scope_logs: bytes) -> bytes:
    request = ExportLogsServiceRequest()
    scope = request.resource_logs.add().scope_logs.add()
    scope.scope.name = "fleetwatch_client"
    scope.MergeFromString(scope_logs)
    return request.SerializeToString()


LOGS = Signal("/v1/logs", _logs_request)  # an item is a ScopeLogs with one record
SPANS = Signal("/v1/traces", bytes)  # an item is a whole request: one span of the worker's, or a child's batch
LOG_REQUESTS = Signal("/v1/logs", bytes)  # an item is a child's whole request
SIGNALS = (LOGS, SPANS, LOG_REQUESTS)  # files on disk name each by its place here


class Delivery:
    def __init__(self, server: Server, drop: Callable[[int, str], None]) -> None:
        self._server = server
        self._drop = drop
        self.trouble: str | None = None  # why the batch in hand is still unsent

    def send(self, signal: Signal, items: list[bytes], *, patient: bool = True) -> bool:
        """False if they were refused for another reason than their content, such as the token."""
        reply = self._post(signal.path, signal.request(b"".join(items)), patient)
        if reply.status in _ABOUT_THE_CONTENT and len(items) > 1:
            # A proxy's size limit, or one bad item: neither should cost the others.
            halves = (items[: len(items) // 2], items[len(items) // 2 :])
            return False not in [self.send(signal, half, patient=False) for half in halves]
        if not 200 <= reply.status < 300:
            self._drop(len(items), f"the server answered {reply.problem}")
            return reply.status in _ABOUT_THE_CONTENT
        try:
            # The replies for logs and for spans have the same fields on the wire.
            partial = ExportLogsServiceResponse.FromString(reply.body).partial_success
        except DecodeError:
            self._drop(len(items), "what answered is not an OTLP receiver")
            return False
        if partial.rejected_log_records > 0:
            self._drop(partial.rejected_log_records, f"the server rejected them: {partial.error_message}")
        return True

    def _post(self, path: str, body: bytes, patient: bool) -> Reply:
        """Tries for as long as the server is away or busy. The queue behind it is what is bounded."""
        failures = 0
        for tries in itertools.count():
            pause = min(0.1 * 2 ** min(tries, 10), _LONGEST_PAUSE_S)
            try:
                reply = self._server.request(path, body=body, media_type="application/x-protobuf", timeout=_TIMEOUT_S)
            except Unreachable as error:
                self.trouble = str(error)
            else:
                failures += reply.status == 500
                is_away = reply.status in _PASSING or (reply.status in _OR_A_PROXYS and not reply.is_fleetwatchs)
                if not is_away and not (reply.status == 500 and patient and failures < _QUIET_TRIES):
                    break
                self.trouble = f"the server answered {reply.problem}"
                if reply.retry_after.isdecimal():
                    pause = max(pause, min(int(reply.retry_after), _LONGEST_RETRY_AFTER_S))
            if tries >= _QUIET_TRIES:
                warn("retrying", f"{self.trouble}; keeping the records and trying again")
            time.sleep(pause * random.SystemRandom().uniform(1, 1.25))  # the app may have seeded `random`
        self.trouble = None
        return reply
