"""OTLP/gRPC, for the extra `fleetwatch[grpc]`."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial

import grpc

from fleetwatch.ingest.otlp.items import BODY_LIMIT, Signal
from fleetwatch.ingest.otlp.parser import Export
from fleetwatch.model.errors import Failure
from fleetwatch.operations.receiving import Receiver
from fleetwatch.server.otlp_http import reply_to

_SERVICES: dict[Signal, str] = {
    "traces": "trace.v1.TraceService",
    "logs": "logs.v1.LogsService",
    "metrics": "metrics.v1.MetricsService",
}
# UNAVAILABLE is the one that clients retry; RESOURCE_EXHAUSTED with no retry information is final.
_CODES = {413: grpc.StatusCode.RESOURCE_EXHAUSTED, 503: grpc.StatusCode.UNAVAILABLE}
_OPTIONS = (("grpc.max_receive_message_length", BODY_LIMIT), ("grpc.so_reuseport", 0))
# A call's body is read only once it has a thread, so these bound the memory too.
_THREADS = 8


@contextmanager
def serving(receiver: Receiver, host: str, port: int) -> Iterator[str]:
    """Yields the address that it listens on."""
    host = f"[{host}]" if ":" in host else host
    with ThreadPoolExecutor(_THREADS, "grpc") as threads:
        server = grpc.server(threads, [_service(receiver, signal) for signal in _SERVICES], options=_OPTIONS)
        try:
            port = server.add_insecure_port(f"{host}:{port}")
        except RuntimeError:
            raise Failure(f"cannot listen on {host}:{port}. Choose another with --grpc-port") from None
        server.start()
        try:
            yield f"{host}:{port}"
        finally:
            server.stop(10).wait()


def _service(receiver: Receiver, signal: Signal) -> grpc.GenericRpcHandler:
    export: grpc.RpcMethodHandler[bytes, bytes] = grpc.unary_unary_rpc_method_handler(
        partial(_export, receiver, signal)
    )
    return grpc.method_handlers_generic_handler(
        f"opentelemetry.proto.collector.{_SERVICES[signal]}", {"Export": export}
    )


def _export(receiver: Receiver, signal: Signal, body: bytes, context: grpc.ServicerContext) -> bytes:
    try:
        with receiver.admitted() as hold:
            hold(len(body))
            return reply_to(signal, receiver.submit(Export(signal, body)).result()).SerializeToString()
    except Failure as failure:
        context.abort(_CODES.get(failure.http_status, grpc.StatusCode.INVALID_ARGUMENT), str(failure))
