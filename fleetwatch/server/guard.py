"""Keeps web pages of other sites away from the server."""

import ipaddress
from collections.abc import Callable
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from fleetwatch.server.api import json_response


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


class SameSiteOnly:
    """Refuses a foreign Origin, and on loopback a foreign Host, which is how DNS rebinding arrives."""

    def __init__(self, app: ASGIApp, host: Callable[[], str], public_url: Callable[[], str | None]) -> None:
        self._app, self._host, self._public_url = app, host, public_url

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] != "lifespan" and (cause := self._refusal(Headers(scope=scope))):
            app = json_response({"error": cause}, 403) if scope["type"] == "http" else WebSocketClose(1008)
        await app(scope, receive, send)

    def _refusal(self, headers: Headers) -> str | None:
        try:
            public = urlsplit(self._public_url() or "")
            asked, origin = (
                urlsplit(f"//{headers.get('host', 'localhost')}"),
                urlsplit(headers.get("origin", "")),
            )
        except ValueError:
            return "the Host or Origin header is malformed"
        if is_loopback(self._host()) and not is_loopback(asked.hostname) and asked.hostname != (public.hostname or ""):
            return "this Host is not the server's; behind a proxy, set `public_url` in the settings"
        if "origin" in headers and (not origin.netloc or origin.netloc not in (asked.netloc, public.netloc)):
            return "requests from another site's pages are refused"
        return None
