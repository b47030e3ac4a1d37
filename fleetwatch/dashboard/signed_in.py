"""Who is looking at a page, and the one way in which a button changes something."""

from collections.abc import Callable
from typing import TypeVar

import msgspec
import streamlit as st

from fleetwatch.dashboard.address import NOWHERE, Address, server_url
from fleetwatch.dashboard.markup import Content, link, tag
from fleetwatch.model.access import CALLER_HEADER, Caller, Forbidden, Unauthorized
from fleetwatch.model.errors import UsageError
from fleetwatch.operations import roles
from fleetwatch.operations.service import Service
from fleetwatch.operations.signatures import UNNAMED, signed_in_as

Q = TypeVar("Q")
R = TypeVar("R")

_NAME = "your-name"
_WRAPPED = "This browser was started under an agent's run, so it may only read and pause"


def caller() -> Caller:
    """The guard sets the header, and closes the websocket once it no longer holds."""
    said = st.context.headers.get(CALLER_HEADER)
    return msgspec.json.decode(bytes.fromhex(said), type=Caller) if said else Caller("nobody")


def call(service: Service, function: Callable[[Service, Q], R], request: Q) -> R:
    try:
        request = roles.permitted(service, caller(), function, request)
    except (Unauthorized, Forbidden):
        is_wrapped = caller().role == "wrapped"
        raise Forbidden(_WRAPPED if is_wrapped else "Only an operator may do this. Sign in as one first") from None
    return function(service, request)


def _is_nameless() -> bool:
    return not ((who := caller()).token or who.user)


def ask_name(form: str) -> None:
    """A field for whoever is not signed in. It remembers the last name that was given."""
    if _is_nameless():
        last = st.session_state.get(_NAME, "")
        st.text_input("Your name", last, key=f"{form}-name", placeholder="Required, since you are not signed in")


def name(form: str) -> str:
    """The `by` of a change made with that form."""
    if not _is_nameless():
        return UNNAMED
    if not (typed := str(st.session_state.get(f"{form}-name", "")).strip()):
        raise UsageError("give your name, or sign in")
    st.session_state[_NAME] = typed
    return typed


def invite(function: Callable[..., object], what: str, path: str) -> None:
    """Says how to sign in, to whoever may not call the operation."""
    if roles.allows(who := caller(), function.__name__):
        return
    if who.role == "wrapped":
        _show("invite", f"{_WRAPPED}.")
    else:
        command = tag("code", f"fleetwatch token link --url {server_url()}")
        local = (", or open the link that this prints: ", command) if who.role == "anonymous" else "."
        _show("invite", f"{what} needs an operator. ", _to_sign_in("Sign in", path), " with a token", local)


def footer(path: str, at: Address) -> None:
    if (who := caller()).token:
        _show("footer", f"{signed_in_as(who)} · ", link("sign-in", "Sign out"))
    else:
        _show("footer", _to_sign_in("Sign in", at.to(path)))


def _to_sign_in(text: str, then: str) -> Content:
    return link(NOWHERE.to("sign-in", next=f"./{then.removeprefix('./')}"), text)


def _show(kind: str, *content: Content) -> None:
    # Not through `show`, whose links stay inside Streamlit.
    st.html(tag(f"div.who.{kind}", *content))
