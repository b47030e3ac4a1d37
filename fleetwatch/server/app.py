"""Joins the receiver, the API, the background work and the dashboard into one Streamlit app, and serves it."""

import os
import socket
import threading
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, asynccontextmanager, closing, contextmanager, suppress
from importlib import import_module
from pathlib import Path
from typing import Any

import streamlit as st
import uvicorn
from starlette.datastructures import Headers
from starlette.middleware import Middleware
from starlette.types import ASGIApp, Receive, Scope, Send
from streamlit.web.bootstrap import load_config_options

from fleetwatch.config import DEFAULT_DB, settings_file
from fleetwatch.dashboard.theme import STREAMLIT_OPTIONS
from fleetwatch.model.errors import Failure, UsageError
from fleetwatch.operations.access import Remote
from fleetwatch.operations.configuring import checked_settings
from fleetwatch.operations.delivering import delivering
from fleetwatch.operations.keyring import VARIABLES
from fleetwatch.operations.ownership import advertised, turn
from fleetwatch.operations.receiving import Overloaded, Receiver
from fleetwatch.operations.service import Service
from fleetwatch.operations.token_file import TokenFile
from fleetwatch.operations.wrapped_runs import refuse_if_wrapped
from fleetwatch.server import api, background, logs, otlp_http, prometheus, sign_in
from fleetwatch.server.background import Job
from fleetwatch.server.door import Door
from fleetwatch.server.fast_routes import FastRoutes
from fleetwatch.server.guard import Guard
from fleetwatch.server.listening import bound, port_needed
from fleetwatch.server.responsiveness import short_pauses
from fleetwatch.store.files import Unwritable
from fleetwatch.store.place import Place, place_of

_OPTIONS = {
    "browser.gatherUsageStats": False,
    "logger.enableRich": False,  # it would print a page's failure past the log
    "server.headless": True,
    "server.fileWatcherType": "none",
    # Streamlit's own check of a websocket's origin asks an outside service for this machine's address.
    "server.enableCORS": False,
    "server.enableXsrfProtection": False,
    **STREAMLIT_OPTIONS,
}


class _PagesOnDemand:
    """The pages, with Altair and Polars, take a second and 60 MB. They load while the first browser fetches scripts."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._asked = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not self._asked and scope["type"] == "http" and "text/html" in Headers(scope=scope).get("accept", ""):
            self._asked = True
            threading.Thread(target=import_module, args=["fleetwatch.dashboard.app"], name="pages").start()
        await self._app(scope, receive, send)


class Server:
    """`prepare` runs once the database is open, and returns any background jobs of its own."""

    def __init__(
        self,
        db: Place | None = None,
        config: Path | None = None,
        prepare: Callable[[Service], list[Job]] = lambda _: [],
    ) -> None:
        self._db = db or place_of(os.environ.get("FLEETWATCH_DB") or DEFAULT_DB)
        self._config = settings_file(config)
        self._prepare = prepare
        self._door: Door | None = None
        self._service: Service | None = None
        self._receiver: Receiver | None = None
        self._stack = ExitStack()
        self._started = False

    def service(self) -> Service:
        if self._service is None:
            raise Failure("the server is not running")
        return self._service

    def door(self) -> Door:
        if self._door is None:
            raise Overloaded("the server is starting")
        return self._door

    def receiver(self) -> Receiver:
        if self._receiver is None:
            raise Overloaded("the server is starting")
        return self._receiver

    def page(self) -> None:
        from fleetwatch.dashboard import app as dashboard

        dashboard.render(self.service())

    def parts(self) -> dict[str, Any]:
        """The arguments of `st.App` that make a dashboard the whole product."""
        routes = [*otlp_http.routes(self.receiver), *prometheus.routes(self.service), *api.routes(self.door)]
        routes += sign_in.routes(self.door)
        guard = Middleware(Guard, self.door, routes, sees_peers=self._service is not None)  # not under `streamlit run`
        middleware = [guard, Middleware(FastRoutes, routes), Middleware(_PagesOnDemand)]
        return {"routes": routes, "lifespan": self._lifespan, "middleware": middleware}

    def serve(
        self, host: str, port: int, advice: Callable[[str], str] = lambda url: "", grpc_port: int | None = None
    ) -> None:
        """`advice` gets the server's address, and returns lines to print under it."""
        logs.set_up()
        with ExitStack() as stack:
            listener = stack.enter_context(bound(host, port))
            port = listener.getsockname()[1]
            load_config_options({**_OPTIONS, "server.address": host, "server.port": port})
            url = stack.enter_context(self._owning(host, port, listener))
            if grpc_port is not None:
                address = stack.enter_context(_grpc(self.receiver(), self.door(), host, grpc_port))
                logs.announce(f"fleetwatch takes OTLP/gRPC on {address}")
            logs.announce(f"fleetwatch is serving {self._db.clickhouse or self._db.path.name} at {url}\n{advice(url)}")
            self._stack, self._started = stack, True
            app = st.App(self.page, **self.parts())
            config = uvicorn.Config(
                app,
                access_log=False,
                proxy_headers=False,
                log_config=None,
                log_level="warning",
                timeout_graceful_shutdown=10,
            )
            uvicorn.Server(config).run(sockets=[listener])

    @asynccontextmanager
    async def _lifespan(self, app: object) -> AsyncIterator[None]:
        # Closing happens here, since uvicorn ends the process with the signal that stopped it.
        with self._stack if self._service else ExitStack() as stack:
            if self._service is None:  # under `streamlit run`
                logs.set_up()
                for name, value in _OPTIONS.items():
                    st.config.set_option(name, value)
                host, port = st.get_option("server.address") or "0.0.0.0", st.get_option("server.port")
                stack.enter_context(self._owning(host, port))
                self._started = True
            yield

    @contextmanager
    def _owning(self, host: str, port: int, listener: socket.socket | None = None) -> Iterator[str]:
        refuse_if_wrapped("starting a server")
        settings = checked_settings(self._config)
        reachable = "127.0.0.1" if host in ("", "0.0.0.0", "localhost") else "::1" if host == "::" else host
        url = f"http://[{reachable}]:{port}" if ":" in reachable else f"http://{reachable}:{port}"
        with turn(self._db.path) as owner:
            if owner:
                state = "already serves" if owner != url and Remote(owner).answers() else "is starting or stopping on"
                raise Failure(f"another fleetwatch {state} {self._db} at {owner}")
            with (
                self._leaving_nothing_if_refused(),
                closing(Service(self._db, settings)) as service,
                closing(Receiver(service)) as receiver,
            ):
                self._door = door = _checked(Door(service, self._db.path, host), host)
                if listener:  # only now, so that a server that is refused never takes a connection
                    with port_needed(host, port):
                        listener.listen(2048)
                with suppress(Unwritable):  # ClickHouse is down; the gate must answer meanwhile
                    _ = service.lookout, service.deriver  # now, so that no request waits for their imports
                self._service, self._receiver = service, receiver
                jobs = [*self._prepare(service), *background.standard_jobs(service, self._config)]
                with (
                    closing(TokenFile(url, door.keyring.local_secret, self._db.path)) as token_file,
                    short_pauses(),
                    background.running(service, [*jobs, Job("token file", 2, token_file.refresh)]),
                    delivering(service),
                    advertised(self._db.path, url, token_file.path),
                ):
                    yield url

    @contextmanager
    def _leaving_nothing_if_refused(self) -> Iterator[None]:
        """An empty database would pass for a real one, where a missing one is warned of."""
        is_new = not self._db.exists()
        try:
            yield
        finally:
            if is_new and not self._started:
                self._db.path.unlink(missing_ok=True)


def _checked(door: Door, host: str) -> Door:
    if door.needs_tokens and not door.keyring.has_tokens:
        why = "`require_tokens` is set" if door.on_loopback else f"{host or 'every interface'} is beyond loopback"
        raise UsageError(
            f"{why}, and there is no token. Make one with `fleetwatch token create NAME --role ROLE`, "
            f"or set any of {', '.join(VARIABLES)}"
        )
    if not door.needs_tokens and (door.keyring.has_tokens or door.service.settings.public_url):
        logs.announce("On loopback, reading and sending need no token. Behind a proxy, set `require_tokens = true`.")
    return door


def _grpc(receiver: Receiver, door: Door, host: str, port: int) -> AbstractContextManager[str]:
    try:
        from fleetwatch.server import otlp_grpc
    except ModuleNotFoundError:
        raise UsageError("--grpc-port needs the extra `grpc`: pip install 'fleetwatch[grpc]'") from None
    return otlp_grpc.serving(receiver, door, host, port)
