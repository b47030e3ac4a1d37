"""Where fleetwatch is, and one HTTP exchange with it."""

import codecs
import ipaddress
import json
import os
import urllib.error
import urllib.request
from collections.abc import Iterable
from typing import NamedTuple
from urllib.parse import urlencode, urlsplit

DEFAULT_URL = "http://127.0.0.1:4318"
_REPLY_BYTES = 8 * 2**20

# Else a thread's first request imports it, and a child forked at that moment is left with half a module.
codecs.lookup("idna")


class Unreachable(Exception):
    """No answer came, or none that fleetwatch would give."""


class Reply(NamedTuple):
    status: int
    body: bytes
    retry_after: str = ""
    media_type: str = ""

    @property
    def is_fleetwatchs(self) -> bool:
        """Of an error. A proxy with no server behind it may answer with any status."""
        return self.media_type == "application/x-protobuf" or self.problem != f"HTTP {self.status}"

    @property
    def problem(self) -> str:
        try:
            return f"HTTP {self.status}: {json.loads(self.body)['error']}"
        except (ValueError, LookupError, TypeError):
            return f"HTTP {self.status}"


class _NoRedirects(urllib.request.HTTPRedirectHandler):
    """Following one would hand the token to another host, and take a sign-in page's 200 for an acknowledgement."""

    def redirect_request(self, *args: object, **kwargs: object) -> None:
        return None


class Server:
    def __init__(self, url: str | None = None, token: str | None = None) -> None:
        self.url = (url or os.environ.get("FLEETWATCH_URL") or DEFAULT_URL).strip().rstrip("/")
        self.token = (os.environ.get("FLEETWATCH_TOKEN", "") if token is None else token).strip()
        parts = urlsplit(self.url)
        if parts.username or parts.password:
            raise ValueError("fleetwatch's URL must not hold a user or password: use FLEETWATCH_TOKEN")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.query:
            raise ValueError(f"fleetwatch's URL must look like {DEFAULT_URL}, not {self.url!r}")
        if not (self.token.isascii() and self.token.isprintable()):
            raise ValueError("fleetwatch's token holds a character that an HTTP header cannot")
        proxies = urllib.request.ProxyHandler({} if _is_loopback(parts.hostname) else None)
        self._opener = urllib.request.build_opener(proxies, _NoRedirects)

    def request(
        self,
        path: str,
        *,
        timeout: float,
        query: Iterable[tuple[str, str]] = (),
        body: bytes | Iterable[bytes] | None = None,
        media_type: str = "application/json",
    ) -> Reply:
        """A GET, or a POST if there is a body."""
        headers = {"User-Agent": "fleetwatch-client", "Content-Type": media_type}
        if self.token:
            headers["Authorization"] = f"Bearer {self.token}"
        parameters = urlencode(list(query), errors="replace")
        request = urllib.request.Request(self.url + path + (parameters and f"?{parameters}"), body, headers)
        try:
            try:
                response = self._opener.open(request, timeout=timeout)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                about = (response.headers.get(name, "") for name in ("Retry-After", "Content-Type"))
                return Reply(response.status, response.read(_REPLY_BYTES), *about)
        except Exception as error:  # urllib raises many kinds, and `claim` must raise none
            raise Unreachable(f"cannot reach {self.url}: {getattr(error, 'reason', error)}") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
