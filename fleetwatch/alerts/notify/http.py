"""One request, and what its answer means for the next try."""

import logging
import ssl
import time
from collections.abc import Mapping
from email.utils import parsedate_to_datetime
from functools import cache
from http.client import responses

from fleetwatch.alerts.notify.notifier import Undelivered

_LONGEST_WAIT_S = 3600
_NO_PROXY = ("all://127.0.0.1", "all://localhost", "all://[::1]")


def request(url: str, body: bytes | None, timeout_s: float, headers: Mapping[str, str] | None = None) -> None:
    """A POST of JSON, or with no body a GET. No redirect is followed, and the reply's body is not read."""
    import httpx

    for name in ("httpx", "httpcore"):  # they log addresses and headers
        logging.getLogger(name).setLevel(logging.CRITICAL)
    sent = {"User-Agent": "fleetwatch", **({"Content-Type": "application/json"} if body else {}), **(headers or {})}
    try:
        with (
            httpx.Client(timeout=timeout_s, verify=_trusted(), mounts=dict.fromkeys(_NO_PROXY)) as client,
            client.stream("POST" if body else "GET", url, content=body, headers=sent) as reply,
        ):
            if not reply.is_success:
                raise refusal(reply.status_code, reply.headers.get("Retry-After"))
    except httpx.TimeoutException:
        raise Undelivered(f"no answer in {timeout_s:g} s") from None
    except httpx.ConnectError as error:
        untrusted = "CERTIFICATE_VERIFY_FAILED" in str(error)
        raise Undelivered("its certificate is not trusted" if untrusted else "cannot connect") from None
    except httpx.TransportError as error:
        raise Undelivered(f"the connection failed ({type(error).__name__})") from None


@cache
def _trusted() -> ssl.SSLContext:
    import httpx

    return httpx.create_ssl_context()


def refusal(status: int, retry_after: str | None = None) -> Undelivered:
    cause = f"it answered {status} {responses.get(status, '')}".strip()
    if 300 <= status < 400:
        cause += ", and redirects are not followed"
    for_good = 400 <= status < 500 and status not in (408, 425, 429)
    slow_down = not for_good and (retry_after or status == 429)
    return Undelivered(cause, for_good=for_good, wait_s=_seconds(retry_after or "0") if slow_down else None)


def _seconds(retry_after: str) -> float:
    try:
        seconds = float(retry_after)
    except ValueError:
        try:
            seconds = parsedate_to_datetime(retry_after).timestamp() - time.time()
        except (ValueError, OverflowError):
            return 0
    return min(seconds, _LONGEST_WAIT_S) if seconds > 0 else 0
