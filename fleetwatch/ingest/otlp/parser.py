"""Turns requests into rows, in a child process: parsing would hold the server's interpreter, and the gate with it.

The child also has a memory limit, since a small body can decode into a great many objects.
"""

import gc
import os
import signal
import struct
import subprocess
import sys
import time
import zlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import IO

import msgspec
from msgspec import Struct

from fleetwatch.ingest.framing import parse_json
from fleetwatch.ingest.masking import may_hold_a_secret
from fleetwatch.ingest.otlp import json_forms, protobuf
from fleetwatch.ingest.otlp.items import BODY_LIMIT, Item, Signal, Undecodable, Unreadable
from fleetwatch.ingest.otlp.rows import rows
from fleetwatch.ingest.record import TOO_DEEP
from fleetwatch.model.events import NO_LABELS
from fleetwatch.store.events import EventRow

ITEM_LIMIT = 50_000  # in one request
_STORED_LIMIT = 2 * BODY_LIMIT  # each row repeats its resource
_SPOOLED_LIMIT = 8 * 2**20  # small enough that no other limit can refuse it once it is acknowledged
_MEMORY_LIMIT = 640 * 2**20
_IDLE_S = 60
_LENGTH = struct.Struct("<Q")


class Export(Struct, frozen=True):
    """A request, as it came."""

    signal: Signal
    body: bytes
    json: bool = False
    zipped: bool = False
    spool_from: int | None = None  # with this many spans or more, all valid, it is only checked


class Parsed(Struct):
    rows: list[EventRow] = []
    refusal: str | None = None  # of the whole request
    too_large: bool = False
    unread_spans: int = 0  # sound spans with no secret, which can be spooled
    unread: bytes = b""  # a request of those, unless it is the one that came


def parse(export: Export) -> Parsed:
    parsed, size = Parsed(), 0
    try:
        body = _unzipped(export.body) if export.zipped else export.body
        if len(body) > BODY_LIMIT:
            return Parsed([], f"once unzipped, the body is larger than the limit of {BODY_LIMIT // 2**20} MB", True)
        if export.spool_from and export.signal == "traces" and not export.json and len(body) <= _SPOOLED_LIMIT:
            spans = protobuf.sound_spans(body, _SPOOLED_LIMIT) or 0
            if export.spool_from <= spans <= ITEM_LIMIT:
                if not may_hold_a_secret(body):
                    return Parsed(unread_spans=spans, unread=body if export.zipped else b"")
                parsed.unread, parsed.unread_spans, body = protobuf.sifted(body)
        for row in rows(_items(body, export), f"/v1/{export.signal}", 0, NO_LABELS):
            parsed.rows.append(row)
            if len(parsed.rows) > ITEM_LIMIT or (size := size + len(row.body)) > _STORED_LIMIT:
                limits = f"{ITEM_LIMIT:,} items, or {_STORED_LIMIT // 2**20} MB once each has its resource"
                return Parsed([], f"the request is past the limit of {limits}: send smaller batches", True)
    except Undecodable as error:
        return Parsed([], str(error))
    except MemoryError:
        return Parsed([], "the request needs too much memory to decode: send smaller batches", True)
    return parsed


def _unzipped(body: bytes) -> bytes:
    """gzip or deflate, up to one byte past the limit."""
    whole = bytearray()
    while body and len(whole) <= BODY_LIMIT:
        unzipping = zlib.decompressobj(zlib.MAX_WBITS | 32)
        try:
            whole += unzipping.decompress(body, BODY_LIMIT + 1 - len(whole))
        except zlib.error as error:
            raise Undecodable(f"the body is not compressed as its Content-Encoding says: {error}") from None
        if not unzipping.eof and len(whole) <= BODY_LIMIT:
            raise Undecodable("the compressed body is cut short")
        body = unzipping.unused_data
    return bytes(whole)


def _items(body: bytes, export: Export) -> Iterable[Item | Unreadable]:
    if not export.json:
        return protobuf.items(body, export.signal)
    try:
        document = parse_json(body.decode("utf-8-sig", errors="replace") or "{}")
    except (ValueError, RecursionError) as error:
        raise Undecodable(TOO_DEEP if isinstance(error, RecursionError) else f"the body is not JSON: {error}") from None
    if not isinstance(document, dict):
        raise Undecodable("the body is not a JSON object")
    return json_forms.items(document, export.signal)


class Parser:
    """The child's handle, for one thread. The child starts when first needed, and ends when its input does."""

    def __init__(self) -> None:
        self._child: subprocess.Popen[bytes] | None = None
        self._used_at = 0.0

    def parse(self, export: Export) -> Parsed:
        self._used_at = time.monotonic()
        if self._child is None or self._child.poll() is not None:
            self.close()
            search = os.pathsep.join([*filter(None, sys.path), str(Path(__file__).parents[3])])
            self._child = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": search},
                start_new_session=True,  # Ctrl-C is for the server, which still has requests to finish
            )
        assert self._child.stdin
        assert self._child.stdout
        try:
            _send(self._child.stdin, export)
            return msgspec.msgpack.decode(_received(self._child.stdout), type=Parsed)
        except (OSError, EOFError):
            self.close()
            raise ChildProcessError("the parser stopped") from None

    def close_if_idle(self) -> None:
        if time.monotonic() - self._used_at > _IDLE_S:
            self.close()

    def close(self) -> None:
        if self._child:
            with suppress(OSError), self._child:
                self._child.kill()
            self._child = None


def _send(pipe: IO[bytes], message: Struct) -> None:
    encoded = msgspec.msgpack.encode(message)
    pipe.write(_LENGTH.pack(len(encoded)))
    pipe.write(encoded)
    pipe.flush()


def _received(pipe: IO[bytes]) -> bytes:
    if len(head := pipe.read(_LENGTH.size)) == _LENGTH.size:
        [length] = _LENGTH.unpack(head)
        if len(message := pipe.read(length)) == length:
            return message
    raise EOFError


def _serve() -> None:
    with suppress(ImportError, ValueError, OSError):  # not every system has one
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (_MEMORY_LIMIT, _MEMORY_LIMIT))
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # a service manager signals every process at once
    gc.freeze()
    gc.set_threshold(100_000)
    with suppress(EOFError, BrokenPipeError):
        while True:
            _send(sys.stdout.buffer, parse(msgspec.msgpack.decode(_received(sys.stdin.buffer), type=Export)))


if __name__ == "__main__":
    _serve()
    os._exit(0)  # the server is gone, so there is nobody to flush to
