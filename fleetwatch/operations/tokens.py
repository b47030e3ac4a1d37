"""Making, listing and revoking tokens."""

import re
import secrets

from msgspec import Struct
from msgspec.structs import asdict

from fleetwatch.model.access import LOCAL, Role, Token, hashed, new_secret
from fleetwatch.model.control import AuditEntry
from fleetwatch.model.errors import NotFound, UsageError
from fleetwatch.model.names import plain
from fleetwatch.operations.keyring import LOCAL_TOKEN, VARIABLES, from_environment
from fleetwatch.operations.registry import operation
from fleetwatch.operations.service import Service


class NewTokenRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    role: Role
    name: str | None = None
    tenant: str | None = None
    by: str = "api"

    def __post_init__(self) -> None:
        if self.name is not None and not re.fullmatch(r"\w[\w.@-]{0,63}", self.name, re.ASCII):
            raise UsageError("a token's name is up to 64 letters, digits and . _ @ -")
        if self.name in (LOCAL, *VARIABLES):
            raise UsageError(f"the name {self.name} is kept for a token of the server's own")
        if self.tenant is not None and self.role != "ingest":
            raise UsageError("only an ingest token can be bound to a tenant")
        if self.tenant is not None and not (re.fullmatch(r"\S(.{0,98}\S)?", self.tenant) and self.tenant.isprintable()):
            raise UsageError("`tenant` is from 1 to 100 characters, with no space at either end")


class NewToken(Token, frozen=True, kw_only=True):
    token: str  # shown this once


class RevokeRequest(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    by: str = "api"


class LinkRequest(Struct, frozen=True, forbid_unknown_fields=True):
    by: str = ""  # whose name the signed-in browser's changes carry


class SignInLink(Struct):
    url: str


@operation
def create_token(service: Service, request: NewTokenRequest) -> NewToken:
    tokens, secret, name = service.store.tokens, new_secret(), request.name or f"{request.role}-{secrets.token_hex(3)}"
    token = Token(
        name=name, role=request.role, tenant=plain(request.tenant), created_at=service.clock(), created_by=request.by
    )
    with tokens.changing():
        if any(other.name == name for other in tokens.made.values()):
            raise UsageError(f"there is a token named {name} already: revoke it, or choose another name")
        tokens.add(hashed(secret), token)
        _audit(service, "token_created", token, request.by)
    return NewToken(**asdict(token), token=secret)


@operation
def list_tokens(service: Service, request: None) -> list[Token]:
    return [*from_environment().values(), *service.store.tokens.made.values()]


@operation
def revoke_token(service: Service, request: RevokeRequest) -> Token:
    """Also signs out its browsers, which for the local token is all that it does."""
    if request.name in VARIABLES:
        raise UsageError(f"{request.name} comes from the server's environment: change it there, and restart")
    with (tokens := service.store.tokens).changing():
        for key, token in {**tokens.made, LOCAL: LOCAL_TOKEN}.items():
            if token.name == request.name:
                tokens.remove(key)
                _audit(service, "token_revoked", token, request.by)
                return token
        # The name is not repeated, since it may be a token given in its place.
        raise NotFound("no token has that name: see `fleetwatch token list`")


def _audit(service: Service, action: str, token: Token, by: str) -> None:
    entry = AuditEntry(at=service.clock(), by=by, action=action, reason=f"{token.role} token {token.name}")
    entry.scope = {"tenant": token.tenant} if token.tenant else {}
    service.store.audit.add(entry)
