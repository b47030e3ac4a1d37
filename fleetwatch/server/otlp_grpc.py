"""OTLP/gRPC, for the extra `fleetwatch[grpc]`."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import Any
from urllib.parse import unquote

import grpc

from fleetwatch.ingest.otlp.items import BODY_LIMIT, Signal
from fleetwatch.ingest.otlp.parser import Export
from fleetwatch.model.access import Caller
from fleetwatch.model.errors import Failure
from fleetwatch.operations import roles
from fleetwatch.operations.receiving import Receiver
from fleetwatch.server.door import Door
from fleetwatch.server.otlp_http import reply_to
from fleetwatch.server.peers import Connection

_SERVICES: dict[Signal, str] = {
    "traces": "trace.v1.TraceService",
    "logs": "logs.v1.LogsService",
    "metrics": "metrics.v1.MetricsService",
}
# UNAVAILABLE is the one that clients retry; RESOURCE_EXHAUSTED with no retry information is final.
_CODES = {
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    429: grpc.StatusCode.UNAVAILABLE,
    503: grpc.StatusCode.UNAVAILABLE,
}
_OPTIONS = (("grpc.max_receive_message_length", BODY_LIMIT), ("grpc.so_reuseport", 0))
# A call's body is read only once it has a thread, so these bound the memory too.
_THREADS = 8


@contextmanager
def serving(receiver: Receiver, door: Door, host: str, port: int) -> Iterator[str]:
    """Yields the address that it listens on."""
    host = f"[{host}]" if ":" in host else host
    with ThreadPoolExecutor(_THREADS, "grpc") as threads:
        server = grpc.server(threads, [exports := _Exports(receiver, door)], options=_OPTIONS)
        try:
            port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise Failure(f"cannot listen on {host}:{port}. Choose another with --grpc-port") from None
        exports.address = (host.strip("[]"), port)
        server.start()
        try:
            yield f"{host}:{port}"
        finally:
            server.stop(10).wait()


class _Exports(grpc.GenericRpcHandler):
    def __init__(self, receiver: Receiver, door: Door) -> None:
        self._receiver, self._door = receiver, door
        self.address = ("", 0)
        self._signals = {f"/opentelemetry.proto.collector.{name}/Export": key for key, name in _SERVICES.items()}

    def service(self, handler_call_details: grpc.HandlerCallDetails) -> "grpc.RpcMethodHandler[Any, Any] | None":
        if (signal := self._signals.get(handler_call_details.method)) is None:
            return None
        try:
            caller = self._door.caller(str(dict(handler_call_details.invocation_metadata).get("authorization", "")))
            roles.require(caller, roles.ROUTES[f"/v1/{signal}"], "OTLP")
        except Failure as failure:  # as a stream, so that no thread waits for a stranger's body
            return grpc.stream_unary_rpc_method_handler(_refusing(failure))
        return grpc.unary_unary_rpc_method_handler(partial(self._export, caller, signal))

    def _export(self, caller: Caller, signal: Signal, body: bytes, context: grpc.ServicerContext) -> bytes:
        try:
            self._door.count(caller, context.peer().rpartition(":")[0])
            if caller.role == "anonymous":
                self._door.refuse_if_token_dropped(_connection(context.peer(), *self.address))
            with self._receiver.admitted() as hold:
                hold(len(body))
                receipt = self._receiver.submit(Export(signal, body), caller).result()
            return reply_to(signal, receipt).SerializeToString()
        except Failure as failure:
            return _refusing(failure)(body, context)


def _connection(peer: str, host: str, port: int) -> Connection:
    """gRPC writes a peer as `ipv4:127.0.0.1:5000` or `ipv6:%5B::1%5D:5000`."""
    client, _, client_port = unquote(peer).partition(":")[2].rpartition(":")
    client = client.strip("[]")
    return Connection((client, int(client_port)), (client if host == "localhost" else host, port))


def _refusing(failure: Failure) -> Callable[[object, grpc.ServicerContext], bytes]:
    code = _CODES.get(failure.http_status, grpc.StatusCode.INVALID_ARGUMENT)
    return lambda _, context: context.abort(code, str(failure))
