"""A reverse proxy on loopback that serves a server under a prefix, and can go silent without closing anything."""

import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

PREFIX = "/ops/fleet"


class _Relay(socketserver.BaseRequestHandler):
    def handle(self):
        self.is_websocket = self.is_dead = False
        with suppress(ConnectionRefusedError), socket.create_connection(self.server.target) as upstream:
            replies = threading.Thread(target=self._copy, args=(upstream, self.request), daemon=True)
            replies.start()
            self._copy(self.request, upstream)
            replies.join()

    def _copy(self, source, sink):
        with suppress(OSError):
            while data := source.recv(65536):
                self.is_websocket |= data.startswith(f"GET {PREFIX}/_stcore/stream".encode())
                # A connection that has lost bytes never works again.
                self.is_dead |= self.server.drops == "all" or (self.server.drops == "websockets" and self.is_websocket)
                if not self.is_dead:
                    sink.sendall(self._unprefixed(data) if source is self.request else data)
        with suppress(OSError):
            if not (self.is_dead and sink is self.request):
                sink.shutdown(socket.SHUT_RDWR)

    def _unprefixed(self, data):
        assert data.startswith(f"GET {PREFIX}/".encode()) or not data.startswith(b"GET /"), data[:80]
        return data.replace(f"GET {PREFIX}/".encode(), b"GET /", 1)


@contextmanager
def proxying(url):
    """Set `drops` to "all", "websockets" or None."""
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), _Relay) as proxy:
        proxy.daemon_threads, proxy.drops, proxy.target = True, None, ("127.0.0.1", urlsplit(url).port)
        proxy.url = f"http://127.0.0.1:{proxy.server_address[1]}{PREFIX}"
        threading.Thread(target=proxy.serve_forever, args=[0.05]).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
