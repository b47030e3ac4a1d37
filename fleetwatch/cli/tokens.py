"""`token`."""

from typing import Literal

from fleetwatch import display
from fleetwatch.cli.options import HERE, Csv, Json, Where
from fleetwatch.cli.output import (
    note,
    print_json,
    print_table,
    printed_as_data,
    say,
)
from fleetwatch.cli.person import user_name
from fleetwatch.model.access import LOCAL, Role, Token
from fleetwatch.model.errors import Failure, UsageError
from fleetwatch.operations import tokens
from fleetwatch.operations.access import Remote


def token(
    action: Literal["create", "list", "revoke", "link"],
    /,
    name: str | None = None,
    *,
    role: Role | None = None,
    tenant: str | None = None,
    by: str | None = None,
    json: Json = False,
    csv: Csv = False,
    where: Where = HERE,
) -> None:
    """Create, list or revoke tokens, or print a link that signs a browser in.

    Parameters
    ----------
    action
        What to do.
    name
        The token's name, which the audit log shows.
    role
        For create: ingest writes traces and asks the gate, viewer reads, operator does everything.
    tenant
        For create: whatever this ingest token sends is this tenant's.
    by
        Who; by default, your user name. A link's browser makes its changes under this name.
    """
    if action != "create" and (role or tenant is not None):
        raise UsageError("--role and --tenant are for `token create`")
    if action in ("list", "link") and name is not None:
        raise UsageError(f"`token {action}` takes no name")
    if csv and action != "list":
        raise UsageError("--csv is for `token list`")
    if by is not None and action == "list":
        raise UsageError("`token list` takes no --by")
    by = by or user_name()
    if action == "create":
        return _create(where, name, role, tenant, by, json)
    if action == "revoke":
        return _revoke(where, name, by, json)
    return _list(where, json, csv) if action == "list" else _link(where, by, json)


def _create(where: Where, name: str | None, role: Role | None, tenant: str | None, by: str, json: bool) -> None:
    if role is None:
        raise UsageError("give --role: ingest, viewer or operator")
    request = tokens.NewTokenRequest(role=role, name=name, tenant=tenant, by=by)
    made = where.call(tokens.create_token, request, create=True)
    note(f"Made the {role} token {made.name}. It is shown this once.")
    return print_json(made) if json else say(made.token)


def _revoke(where: Where, name: str | None, by: str, json: bool) -> None:
    if name is None:
        raise UsageError("name the token to revoke: see `fleetwatch token list`")
    gone = where.call(tokens.revoke_token, tokens.RevokeRequest(name=name, by=by))
    if json:
        return print_json(gone)
    return say("Signed out the local token's browsers." if name == LOCAL else f"Revoked the {gone.role} token {name}.")


def _list(where: Where, json: bool, csv: bool) -> None:
    found = where.call(tokens.list_tokens, None)
    if printed_as_data(found, Token.__struct_fields__, json, csv):
        return None
    if not found:
        return note("There is no token. `fleetwatch token create NAME --role ROLE` makes one.")
    rows = ((t.name, t.role, t.tenant or "", display.time(t.created_at) if t.created_at else "") for t in found)
    return print_table(("Name", "Role", "Tenant", "Made"), rows, numbers_from=4)


def _link(where: Where, by: str, json: bool) -> None:
    with where.opened() as access:
        if not isinstance(access, Remote):
            raise Failure(f"no server is running on {where.place}: start `fleetwatch serve`, or name one with --url")
        link = access.sign_in_link(by)
    note("Open this within 10 minutes. It signs one browser in as an operator, under your name.")
    return print_json(link) if json else say(link.url)
