"""Who a request is from, and whether it comes too often. HTTP and gRPC both ask here."""

import ipaddress
import time
from pathlib import Path
from urllib.parse import quote

from starlette.responses import Response

from fleetwatch.model.access import Caller, Token, TooMany, Unauthorized, hashed, is_loopback
from fleetwatch.model.errors import Failure
from fleetwatch.operations.keyring import Keyring
from fleetwatch.operations.ownership import FILE_HEADER, address_file
from fleetwatch.operations.service import Service
from fleetwatch.server.replies import error_response

_BURST_S = 5  # a caller may use this many seconds' requests at once
_CALLERS_KEPT = 10_000


class Door:
    def __init__(self, service: Service, db: Path, host: str) -> None:
        self.service, self.db = service, db
        self.keyring = Keyring(service)
        self.on_loopback = is_loopback(host)
        # A browser sends a host's cookies to all its ports, so two servers must not share a name.
        self.cookie = f"fleetwatch-{hashed(str(db))[:8]}"
        self._paid_until: dict[tuple[str | None, str], float] = {}

    @property
    def needs_tokens(self) -> bool:
        return self.service.settings.require_tokens or not self.on_loopback

    def caller(self, authorization: str, cookie: str | None = None, user: str | None = None) -> Caller:
        """Any scheme but Bearer is a proxy's business."""
        scheme, _, secret = authorization.strip().partition(" ")
        token: Token | None
        if bearer := scheme.lower() == "bearer" and bool(secret.strip()):
            if claim := self.keyring.claim(secret.strip()):
                return Caller("run", f"the run token of {claim.id}", claim.token_tenant, claim=claim)
            token = self.keyring.token(secret.strip())
        else:
            token = self.keyring.signed_in(cookie) if cookie else None
        if token is None:
            return Caller("nobody" if self.needs_tokens else "anonymous", user=user)
        return Caller(token.role, token.name, token.tenant, user, by_cookie=not bearer)

    def refusal(self, failure: Failure) -> Response:
        """Where anyone may read anyway, a command is told which file has the operator token."""
        response = error_response(failure)
        if isinstance(failure, Unauthorized) and not self.needs_tokens:
            response.headers[FILE_HEADER] = quote(bytes(address_file(self.db)))
        return response

    def is_proxy(self, peer: str) -> bool:
        try:
            address = ipaddress.ip_address(peer)
        except ValueError:
            return False
        address = getattr(address, "ipv4_mapped", None) or address
        return any(address in ipaddress.ip_network(proxy) for proxy in self.service.settings.trusted_proxies)

    def count(self, caller: Caller, peer: str) -> None:
        """By address too, so that one worker in a loop does not cost the others that share its token."""
        if caller.role == "operator":
            return
        rate, now, key = self.service.settings.requests_per_second, time.monotonic(), (caller.token, peer)
        paid_until = max(self._paid_until.get(key, now), now) + 1 / rate
        if paid_until > now + _BURST_S:
            raise TooMany(f"more than {rate:,} requests a second, which is the setting `requests_per_second`")
        if len(self._paid_until) > _CALLERS_KEPT:
            self._paid_until = {}
        self._paid_until[key] = paid_until
