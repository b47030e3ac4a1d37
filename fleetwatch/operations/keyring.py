"""Tells whose a token, a cookie or a sign-in link is, from memory."""

import hmac
import os
import secrets
from collections.abc import Mapping
from datetime import timedelta
from typing import TypeVar, get_args

from fleetwatch.model.access import LOCAL, Role, Token, Unauthorized, hashed, new_secret
from fleetwatch.model.claims import Claim
from fleetwatch.model.errors import UsageError
from fleetwatch.operations.service import Service
from fleetwatch.store.tokens import SignIn

T = TypeVar("T")

SIGN_IN_LASTS = timedelta(days=30)
LINK_LASTS = timedelta(minutes=10)
VARIABLES: dict[str, Role] = {f"FLEETWATCH_{role.upper()}_TOKEN": role for role in get_args(Role)}
LOCAL_TOKEN = Token(name=LOCAL, role="operator")


def _found(secret: str, known: Mapping[str, T]) -> T | None:
    offered = hashed(secret)
    return next(iter([value for key, value in known.items() if hmac.compare_digest(key, offered)]), None)


def from_environment() -> dict[str, Token]:
    """By hash. Each is named after its variable."""
    found: dict[str, Token] = {}
    for variable, role in VARIABLES.items():
        if secret := os.environ.get(variable, "").strip():
            if not (secret.isascii() and secret.isprintable()):
                raise UsageError(f"{variable} holds a character that an HTTP header cannot")
            if same := found.get(hashed(secret)):
                raise UsageError(f"{same.name} and {variable} are the same: each role needs a token of its own")
            found[hashed(secret)] = Token(name=variable, role=role)
    return found


class Keyring:
    """A token's key is its hash. The local token is new at each start, so its key is its name: sign-ins outlive it."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self.local_secret = new_secret()
        self._given = from_environment() | {hashed(self.local_secret): LOCAL_TOKEN}
        self._links: dict[str, SignIn] = {}

    @property
    def has_tokens(self) -> bool:
        """Other than the local one."""
        return len(self._tokens()) > 1

    def _tokens(self) -> dict[str, Token]:
        return self._service.store.tokens.made | self._given

    def _key(self, name: str | None) -> str:
        if key := next((key for key, token in self._tokens().items() if token.name == name), None):
            return LOCAL if name == LOCAL else key
        raise Unauthorized("the token has been revoked")

    def _of(self, sign_in: SignIn | None) -> Token | None:
        if sign_in is None or sign_in.expires_at <= self._service.clock():
            return None
        return LOCAL_TOKEN if sign_in.token_key == LOCAL else self._tokens().get(sign_in.token_key)

    def token(self, secret: str) -> Token:
        if token := _found(secret, self._tokens()):
            return token
        raise Unauthorized("the token is not one of this server's: it is mistyped, or has been revoked")

    def claim(self, secret: str) -> Claim | None:
        """The claim whose run token this is. Revoking the token that made a claim ends its run token too."""
        claim = self._service.gate.claims.by_run_token(hashed(secret))
        return claim if claim and claim.token in (None, *(token.name for token in self._tokens().values())) else None

    def signed_in(self, cookie: str) -> Token | None:
        return self._of(_found(cookie, self._service.store.tokens.sign_ins))

    def sign_in(self, token: Token) -> str:
        """Returns the value for a cookie, which is no token."""
        tokens, cookie, now = self._service.store.tokens, secrets.token_hex(32), self._service.clock()
        with tokens.changing():
            tokens.sign_in(hashed(cookie), SignIn(self._key(token.name), now + SIGN_IN_LASTS), now)
        return cookie

    def sign_out(self, cookie: str) -> None:
        if self.signed_in(cookie):
            with (tokens := self._service.store.tokens).changing():
                tokens.sign_out(hashed(cookie))

    def new_link(self, name: str | None) -> str:
        """A code that stands for the named token, once."""
        code, now = secrets.token_hex(16), self._service.clock()
        self._links = {key: link for key, link in self._links.items() if link.expires_at > now}
        self._links[hashed(code)] = SignIn(self._key(name), now + LINK_LASTS)
        return code

    def use_link(self, code: str) -> Token:
        if token := self._of(self._links.pop(hashed(code), None)):
            return token
        raise Unauthorized("the link has been used, or has expired")
