"""Who is looking at a page, and the one way in which a button changes something."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
import streamlit as st

from fleetwatch.dashboard.address import NOWHERE, Address, server_url
from fleetwatch.dashboard.markup import Content, link, tag
from fleetwatch.model.access import CALLER_HEADER, Caller, Forbidden, Unauthorized
from fleetwatch.operations import roles
from fleetwatch.operations.service import Service

Q = TypeVar("Q")
R = TypeVar("R")


def caller() -> Caller:
    """The guard sets the header, and closes the websocket once it no longer holds."""
    said = st.context.headers.get(CALLER_HEADER)
    return msgspec.json.decode(bytes.fromhex(said), type=Caller) if said else Caller("nobody")


def call(service: Service, function: Callable[[Service, Q], R], request: Q) -> R:
    try:
        request = roles.permitted(service, caller(), function, request)
    except (Unauthorized, Forbidden):
        raise Forbidden("Only an operator may do this. Sign in as one first") from None
    return function(service, request)


def invite(function: Callable[..., object], what: str, path: str) -> None:
    """Says how to sign in, to whoever may not call the operation."""
    if not roles.allows(who := caller(), function.__name__):
        command = tag("code", f"fleetwatch token link --url {server_url()}")
        local = (", or open the link that this prints: ", command) if who.role == "anonymous" else "."
        _show("invite", f"{what} needs an operator. ", _to_sign_in("Sign in", path), " with a token", local)


def footer(path: str, at: Address) -> None:
    if (who := caller()).token:
        name = f"{who.user}, with" if who.user else "Signed in with"
        _show("footer", f"{name} the {who.role} token {who.token} · ", link("sign-in", "Sign out"))
    else:
        _show("footer", _to_sign_in("Sign in", at.to(path)))


def _to_sign_in(text: str, then: str) -> Content:
    return link(NOWHERE.to("sign-in", next=f"./{then.removeprefix('./')}"), text)


def _show(kind: str, *content: Content) -> None:
    # Not through `show`, whose links stay inside Streamlit.
    st.html(tag(f"div.who.{kind}", *content))
