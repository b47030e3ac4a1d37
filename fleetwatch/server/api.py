"""The HTTP API. Each route parses a request, calls an operation and encodes its reply."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import nullcontext
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

from msgspec import Struct
from starlette.concurrency import run_in_threadpool
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route

from fleetwatch.ingest.loader import LoadReport, Source
from fleetwatch.model.control import AuditEntry, GateAnswer
from fleetwatch.model.errors import Failure, NotFound, UsageError
from fleetwatch.model.filters import Filters, each_once, filters_from
from fleetwatch.model.runs import Run
from fleetwatch.operations import bundling, gating, loading, paging, pausing, reading, resuming, roles, uploading
from fleetwatch.operations.gating import ClaimRequest, GateRequest
from fleetwatch.operations.paging import Paging, Part, RunsPaging
from fleetwatch.operations.pausing import Paused, PauseRequest
from fleetwatch.operations.registry import every_operation
from fleetwatch.operations.resuming import Resumed, ResumeRequest
from fleetwatch.operations.service import Service
from fleetwatch.operations.tokens import LinkRequest, SignInLink
from fleetwatch.operations.wrapped_runs import refusal
from fleetwatch.server import openapi, parsing
from fleetwatch.server.commits import committed
from fleetwatch.server.door import Door
from fleetwatch.server.openapi import Described
from fleetwatch.server.replies import error_response, json_response
from fleetwatch.store.scratch import scratch_file

T = TypeVar("T")
P = TypeVar("P", bound=Paging)
Handler = Callable[[Door, Request], Awaitable[object]]

UPLOAD_LIMIT = 16 * 2**30
_ANY_METHOD = "GET POST PUT PATCH DELETE OPTIONS"

log = logging.getLogger(__name__)


class Health(Struct):
    ok: bool
    problems: list[str]


class Grouping(Struct):
    by: list[str] = []


class Upload(Struct):
    name: str = "upload"


def routes(door: Callable[[], Door]) -> list[Route]:
    def route(method: str, path: str, handler: Handler) -> Route:
        async def endpoint(request: Request) -> Response:
            try:
                reply = await handler(door(), request)
                return reply if isinstance(reply, Response) else json_response(reply)
            except Failure as failure:
                return door().refusal(failure)
            except ClientDisconnect:
                return error_response(UsageError("the request was cut off"))
            except Exception as error:
                log.exception("%s %s failed", method, path)
                cause = error if request.user.role in roles.READ else "its log has the cause"
                return error_response(Failure(f"the server failed: {cause}"))

        return Route(path, endpoint, methods=method.split())

    every_operation()  # now, and not on the event loop at the first request
    # Otherwise the dashboard's page would answer a mistyped route, or a scraper, with 200.
    absent = ("/api/{rest:path}", "/v1/{rest:path}", "/metrics", "/healthz")
    return [
        *(route(described.method, described.path, handler) for handler, described in _table()),
        *(route(_ANY_METHOD, path, _no_route) for path in absent),
    ]


def _table() -> list[tuple[Handler, Described]]:
    def row(handler: Handler, line: str, summary: str, reply: Any, *query: type, body: Any = None) -> Any:
        method, path = line.split()
        return handler, Described(method, path, summary, reply, query, body)

    def posted(function: Callable[[Service, T], object], path: str, summary: str, kind: type[T], reply: type) -> Any:
        async def handler(door: Door, request: Request) -> object:
            return await _called(door, request, function, await parsing.from_query_and_body(request, kind))

        return row(handler, f"POST {path}", summary, reply, kind, body=kind)

    both, anything = ("/api/v1", "/api/v1/gate"), dict[str, Any]
    groups, file = list[dict[str, Any]], ("application/octet-stream", bundling.MEDIA_TYPE)
    return [
        row(_health, "GET /healthz", "Whether the server's own work goes on; 503 if not", Health),
        row(_gate, "GET /api/v1/gate", "Ask the gate", GateAnswer, GateRequest),
        posted(gating.claim, "/api/v1/gate/claim", "Ask to take a ticket", ClaimRequest, GateAnswer),
        *(posted(pausing.pause, f"{at}/pause", "Put a hold on intake", PauseRequest, Paused) for at in both),
        *(posted(resuming.resume, f"{at}/resume", "Lift holds", ResumeRequest, Resumed) for at in both),
        row(_audit, "GET /api/v1/audit", "Who changed what", list[AuditEntry], Filters, Paging),
        row(_runs, "GET /api/v1/runs", "List runs", list[Run], Filters, RunsPaging),
        row(_metrics, "GET /api/v1/metrics", "Each group's keys and metrics", groups, Filters, Grouping, Paging),
        row(_ingest, "POST /api/v1/ingest", "Load a file", LoadReport, loading.IngestRequest, Upload, body=file),
        row(_link, "POST /api/v1/sign-in-link", "A link that signs one browser in", SignInLink, LinkRequest),
        *(row(_openapi, f"GET {at}/openapi.json", "This document", anything) for at in ("", "/api/v1")),
        row(_operation, "POST /api/v1/operations/{name}", "What commands use; it may change", Any, body=Any),
    ]


async def _health(door: Door, request: Request) -> object:
    problems = dict(door.service.problems)
    # A cause may quote a trace.
    said = problems.values() if request.user.role in roles.READ else (f"failing: {name}" for name in problems)
    return json_response(Health(not problems, list(said)), 503 if problems else 200)


async def _called(door: Door, request: Request, function: Callable[[Service, Any], object], asked: Any) -> object:
    service, caller = door.service, request.user
    asked = roles.permitted(service, caller, function, asked)
    if function is gating.gate:  # from memory, so that busy threads never delay it
        return gating.gate(service, asked, caller)
    if function is gating.claim:
        if (decision := gating.claim_at_once(service, asked, caller)) is None:
            if await door.is_wrapped(request):  # whatever its token; other claims are too many to look into
                raise refusal("a place in a probe")
            return await asyncio.to_thread(gating.claim, service, asked, caller)
        if decision.commit:
            await committed(decision.commit, gating.COMMIT_WAIT_S)
        return decision.answer
    # Uploads and readers may hold every one of Starlette's threads.
    in_a_thread: Any = run_in_threadpool if "viewer" in roles.OPERATIONS[function.__name__] else asyncio.to_thread
    return await in_a_thread(lambda: json_response(function(service, asked)))


async def _gate(door: Door, request: Request) -> object:
    in_a_browser = "upgrade-insecure-requests" in request.headers  # sent when a person opens an address
    asked = parsing.converted({"peek": in_a_browser, **parsing.from_query(request)}, GateRequest)
    return await _called(door, request, gating.gate, asked)


def _own_address(door: Door, request: Request) -> str:
    """As the caller knows it, which behind a proxy has a scheme and a prefix that the request has lost."""
    public = door.service.settings.public_url or ""
    proxied = request.url.hostname == urlsplit(public).hostname or (public and "x-forwarded-for" in request.headers)
    return (public if proxied else str(request.base_url)).rstrip("/")


async def _paged(
    door: Door, request: Request, kind: type[P], find: Callable[[Service, Filters, P], Part], *own: str
) -> Response:
    names = kind.__struct_fields__
    filters = filters_from(parsing.params(request, *names, *own), request.query_params.getlist("label"))
    asked = parsing.converted(each_once(pair for pair in request.query_params.multi_items() if pair[0] in names), kind)

    def reply() -> Response:
        page = find(door.service, filters, asked)
        response = json_response(page.rows)
        if page.more and asked.limit:
            query = request.url.include_query_params(offset=asked.offset + asked.limit).query
            response.headers["Link"] = f'<{_own_address(door, request)}{request.url.path}?{query}>; rel="next"'
        return response

    return await run_in_threadpool(reply)


async def _audit(door: Door, request: Request) -> object:
    return await _paged(door, request, Paging, paging.audit)


async def _runs(door: Door, request: Request) -> object:
    return await _paged(door, request, RunsPaging, paging.runs)


async def _metrics(door: Door, request: Request) -> object:
    by = tuple(key.strip() for keys in request.query_params.getlist("by") for key in keys.split(",") if key.strip())

    def groups(service: Service, filters: Filters, asked: Paging) -> Part:
        return paging.of([each.flat() for each in reading.metrics(service, reading.MetricsRequest(filters, by))], asked)

    return await _paged(door, request, Paging, groups, "by")


async def _link(door: Door, request: Request) -> object:
    asked = parsing.converted(parsing.params(request), LinkRequest)
    return SignInLink(f"{_own_address(door, request)}/sign-in?code={door.keyring.new_link(request.user, asked.by)}")


@cache
def _document() -> object:
    return openapi.document([described for _, described in _table()])


async def _openapi(door: Door, request: Request) -> object:
    return await run_in_threadpool(_document)


async def _ingest(door: Door, request: Request) -> object:
    service, caller = door.service, request.user
    asked = parsing.converted(parsing.from_query(request, "name"), loading.IngestRequest)
    media_type = request.headers.get("content-type", "")
    if media_type.startswith("multipart/"):
        raise UsageError("send the file as the body, not as a form: curl --data-binary @FILE")
    parsing.require_within(request.headers.get("content-length", 0), UPLOAD_LIMIT)
    with scratch_file(in_memory=16 * 2**20) as body:
        async for chunk in request.stream():
            body.write(chunk)
            parsing.require_within(body.tell(), UPLOAD_LIMIT)
        body.seek(0)
        if media_type == bundling.MEDIA_TYPE:
            return await run_in_threadpool(uploading.upload, service, caller, asked, bundling.unbundled(body))
        file = Source(request.query_params.get("name", "upload"), lambda: nullcontext(body))
        report = await run_in_threadpool(uploading.upload, service, caller, asked, [file])
    if report.skipped:
        raise UsageError("the body is in no format that fleetwatch reads")
    return report


async def _operation(door: Door, request: Request) -> object:
    if (operation := every_operation().get(request.path_params["name"])) is None:
        raise NotFound(f"this server has no operation {request.path_params['name']}: it may be an older release")
    roles.require_operation(request.user, request.path_params["name"])
    asked = parsing.converted(await parsing.json_body(request), operation.request)
    return await _called(door, request, operation.function, asked)


async def _no_route(door: Door, request: Request) -> object:
    raise NotFound(f"there is no route {request.method} {request.url.path}")
