"""Finds the JSON in a command's output."""

import json
import os
import re
from collections.abc import Sequence

from fleetwatch_client._run import Run

_DECODER = json.JSONDecoder()
_HELD_BYTES = 64 * 2**20
_OPENS_A_DOCUMENT = re.compile(rb'\[?\s*\{?|\[?\s*\{\s*".*[,{\[]')
_THREAD_ID = re.compile(r"[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}")


class Output:
    """Takes it in pieces of any size. Each object goes as soon as it is whole, on one line or on many."""

    def __init__(self, run: Run, command: Sequence[str]) -> None:
        self._run = run
        self._line = bytearray()
        self._too_long = False
        self._document = bytearray()
        if continued := _continued_thread(command):
            run._observe_output(continued)

    def feed(self, chunk: bytes) -> None:
        *whole, rest = chunk.split(b"\n")
        for part in whole:
            self._hold(part)
            self._end_line()
        self._hold(rest)

    def close(self) -> None:
        self._end_line()
        self._end_document()

    def _hold(self, part: bytes) -> None:
        if not self._too_long:
            self._line += part
            self._too_long = len(self._line) > _HELD_BYTES

    def _end_line(self) -> None:
        line, too_long = bytes(self._line).strip().removeprefix(b"\xef\xbb\xbf"), self._too_long
        closes = self._line.startswith((b"}", b"]"))
        self._line, self._too_long = bytearray(), False
        if not line:
            return
        if too_long:
            if line.startswith((b"{", b"[")):
                self._run._stream.drop(f"a line of output is longer than {_HELD_BYTES // 2**20} MiB")
            return
        if line.startswith((b"{", b"[")) and not self._document.endswith((b",\n", b"[\n", b":\n")):
            self._end_document()  # no value can begin here, so this line is not a part of it
        if self._document or (not self._send(line) and _OPENS_A_DOCUMENT.fullmatch(line)):
            self._document += line + b"\n"
        if closes and self._send(bytes(self._document)):
            self._document.clear()
        elif len(self._document) > _HELD_BYTES:
            self._end_document()

    def _end_document(self) -> None:
        document, self._document = bytes(self._document), bytearray()
        if document and not self._send(document):
            for line in document.splitlines():
                self._send(line)

    def _send(self, text: bytes) -> bool:
        if not text.startswith((b"{", b"[")):
            return False
        try:
            # Gemini CLI ends its document with no newline, so what it prints next is on the same line.
            written = text.decode(errors="replace")
            value = _DECODER.raw_decode(written)[0] if "\n" in written else json.loads(written)
        except (ValueError, RecursionError):
            return False
        # `--output-format json --verbose` prints all the messages as one array.
        for message in value if isinstance(value, list) else [value]:
            if isinstance(message, dict) and message:
                self._run._observe_output(text if message is value and b"\n" not in text else message)
        return True


def _continued_thread(command: Sequence[str]) -> dict[str, object] | None:
    """`codex exec resume` and `fork` print totals that hold their thread's earlier runs, and no sign that they do."""
    is_codex = any(os.path.basename(word).partition("@")[0] in ("codex", "codex.js") for word in command)
    if not is_codex or {"resume", "fork"}.isdisjoint(command):
        return None
    return {"type": "thread.continued", "thread_id": next(filter(_THREAD_ID.fullmatch, command), None)}
