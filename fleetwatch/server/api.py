"""The HTTP API. Each route parses a request, calls an operation and encodes its reply."""

import logging
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from typing import TypeVar

import msgspec
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fleetwatch.ingest.loader import Source
from fleetwatch.model.errors import Failure, NotFound, TooLarge, UsageError
from fleetwatch.model.filters import each_once, filters_from, label_pairs
from fleetwatch.operations import gating, loading, reading, uploads
from fleetwatch.operations.service import Service, every_operation

T = TypeVar("T")
Handler = Callable[[Service, Request], Awaitable[object]]

JSON_LIMIT = 2**20
UPLOAD_LIMIT = 16 * 2**30
_ANY_METHOD = "GET POST PUT PATCH DELETE"

log = logging.getLogger(__name__)


def json_response(content: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, {"Cache-Control": "no-store"}, "application/json")


def routes(service: Callable[[], Service]) -> list[Route]:
    def route(method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                reply = await handler(service(), request)
                return reply if isinstance(reply, Response) else json_response(reply)
            except Failure as failure:
                return json_response({"error": str(failure)}, failure.http_status)
            except ClientDisconnect:
                return json_response({"error": "the request was cut off"}, 400)
            except Exception as error:
                log.exception("%s %s failed", method, path)
                return json_response({"error": f"the server failed: {error}"}, 500)

        return Route(path, endpoint, methods=method.split())

    every_operation()  # now, and not on the event loop at the first request
    return [
        route("GET", "/healthz", _health),
        route("GET", "/api/v1/gate", _gate),
        route("POST", "/api/v1/gate/claim", _claim),
        *(route("POST", f"/api/v1{under}/pause", _pause) for under in ("", "/gate")),
        *(route("POST", f"/api/v1{under}/resume", _resume) for under in ("", "/gate")),
        route("GET", "/api/v1/audit", _audit),
        route("GET", "/api/v1/runs", _runs),
        route("GET", "/api/v1/metrics", _metrics),
        route("POST", "/api/v1/ingest", _ingest),
        route("POST", "/api/v1/operations/{name}", _operation),
        # Otherwise the dashboard's page would answer a mistyped route, or a scraper, with 200.
        *(route(_ANY_METHOD, path, _no_route) for path in ("/api/{rest:path}", "/v1/{rest:path}", "/metrics")),
    ]


def _params(request: Request, *without: str) -> dict[str, str]:
    if "labels" in request.query_params:
        raise UsageError("unknown parameter `labels`: give each as label=KEY=VALUE")
    return each_once(pair for pair in request.query_params.multi_items() if pair[0] not in ("label", *without))


def _parsed(fields: object, kind: type[T]) -> T:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        raise UsageError(str(error).replace("Object", "the request").replace("`$.", "`")) from None


def _from_query(request: Request, *without: str) -> dict[str, object]:
    return {**_params(request, *without), "labels": label_pairs(request.query_params.getlist("label"))}


def _within(size: int | str, limit: int) -> None:
    if int(size) > limit:
        raise TooLarge(f"the body is larger than the limit of {limit // 2**20:,} MB")


async def _json(request: Request) -> object:
    _within(request.headers.get("content-length", 0), JSON_LIMIT)
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        _within(len(body), JSON_LIMIT)
    try:
        return msgspec.json.decode(body) if body else None
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise UsageError(f"the body is not JSON: {error}") from None


async def _from_query_and_body(request: Request, kind: type[T]) -> T:
    body = await _json(request)
    if body is None:
        return _parsed(_from_query(request), kind)
    if not isinstance(body, dict):
        raise UsageError("the body is not a JSON object")
    if not isinstance(in_body := body.pop("labels", {}), dict):
        raise UsageError("`labels` is an object of names and values")
    in_query = label_pairs(request.query_params.getlist("label"))
    fields = each_once([*_params(request).items(), *body.items()])
    return _parsed({**fields, "labels": each_once([*in_query.items(), *in_body.items()])}, kind)


async def _health(service: Service, request: Request) -> object:
    problems = list(service.problems.values())
    return json_response({"ok": not problems, "problems": problems}, 503 if problems else 200)


async def _gate(service: Service, request: Request) -> object:
    in_a_browser = "upgrade-insecure-requests" in request.headers  # sent when a person opens an address
    return gating.gate(service, _parsed({"peek": in_a_browser, **_from_query(request)}, gating.GateRequest))


async def _claim(service: Service, request: Request) -> object:
    return await _claimed(service, await _from_query_and_body(request, gating.ClaimRequest))


async def _claimed(service: Service, asked: gating.ClaimRequest) -> object:
    return gating.claim_at_once(service, asked) or await run_in_threadpool(gating.claim, service, asked)


async def _pause(service: Service, request: Request) -> object:
    return await run_in_threadpool(gating.pause, service, await _from_query_and_body(request, gating.PauseRequest))


async def _resume(service: Service, request: Request) -> object:
    return await run_in_threadpool(gating.resume, service, await _from_query_and_body(request, gating.ChangeRequest))


async def _audit(service: Service, request: Request) -> object:
    filters = filters_from(_params(request, "limit"), request.query_params.getlist("label"))
    asked = _parsed({"limit": request.query_params.get("limit")}, gating.AuditRequest)
    return await run_in_threadpool(gating.audit, service, msgspec.structs.replace(asked, filters=filters))


async def _runs(service: Service, request: Request) -> object:
    filters = filters_from(_params(request, "order", "limit"), request.query_params.getlist("label"))
    options = {key: value for key, value in request.query_params.items() if key in ("order", "limit")}
    asked = msgspec.structs.replace(_parsed(options, reading.RunsRequest), filters=filters)
    return await run_in_threadpool(lambda: json_response(reading.runs(service, asked)))


async def _metrics(service: Service, request: Request) -> object:
    filters = filters_from(_params(request, "by"), request.query_params.getlist("label"))
    by = tuple(key.strip() for keys in request.query_params.getlist("by") for key in keys.split(",") if key.strip())
    groups = await run_in_threadpool(reading.metrics, service, reading.MetricsRequest(filters, by))
    return [figures.flat() for figures in groups]


async def _ingest(service: Service, request: Request) -> object:
    asked = _parsed(_from_query(request, "name"), loading.IngestRequest)
    media_type = request.headers.get("content-type", "")
    if media_type.startswith("multipart/"):
        raise UsageError("send the file as the body, not as a form: curl --data-binary @FILE")
    _within(request.headers.get("content-length", 0), UPLOAD_LIMIT)
    with tempfile.TemporaryFile() as body:
        async for chunk in request.stream():
            body.write(chunk)
            _within(body.tell(), UPLOAD_LIMIT)
        body.seek(0)
        if media_type == uploads.MEDIA_TYPE:
            return await run_in_threadpool(loading.ingest, service, asked, uploads.unbundled(body))
        file = Source(request.query_params.get("name", "upload"), lambda: nullcontext(body))
        report = await run_in_threadpool(loading.ingest, service, asked, [file])
    if report.skipped:
        raise UsageError("the body is in no format that fleetwatch reads")
    return report


async def _operation(service: Service, request: Request) -> object:
    if (operation := every_operation().get(request.path_params["name"])) is None:
        raise NotFound(f"this server has no operation {request.path_params['name']}: it may be an older release")
    asked = _parsed(await _json(request), operation.request)
    if operation.function is gating.gate:  # from memory, so that busy threads never delay it
        return gating.gate(service, asked)
    if operation.function is gating.claim:
        return await _claimed(service, asked)
    return await run_in_threadpool(lambda: json_response(operation.function(service, asked)))


async def _no_route(service: Service, request: Request) -> object:
    raise NotFound(f"there is no route {request.method} {request.url.path}")
