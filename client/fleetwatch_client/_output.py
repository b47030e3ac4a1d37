"""Finds the JSON in a command's output."""

import json

from fleetwatch_client._run import Run

_HELD_BYTES = 64 * 2**20


class Output:
    """Takes it in pieces of any size. Objects on lines of their own go at once, an indented document at the end."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._line = bytearray()
        self._too_long = False
        self._first = True
        self._document: bytearray | None = None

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
        line, too_long = bytes(self._line).strip(), self._too_long
        self._line, self._too_long = bytearray(), False
        if not line:
            return
        if self._first and line in (b"{", b"["):
            self._document = bytearray()
        self._first = False
        if too_long:
            if line.startswith((b"{", b"[")):
                self._run._stream.drop(f"a line of output is longer than {_HELD_BYTES // 2**20} MiB")
        elif self._document is None:
            self._send(line)
        else:
            self._document += line + b"\n"
            if len(self._document) > _HELD_BYTES:
                self._end_document()

    def _end_document(self) -> None:
        document, self._document = self._document, None
        if document and not self._send(bytes(document)):
            for line in bytes(document).splitlines():
                self._send(line)

    def _send(self, text: bytes) -> bool:
        if not text.startswith((b"{", b"[")):
            return False
        try:
            value = json.loads(text.decode(errors="replace"))
        except (ValueError, RecursionError):
            return False
        # `--output-format json --verbose` prints all the messages as one array.
        for message in value if isinstance(value, list) else [value]:
            if isinstance(message, dict) and message:
                self._run._observe_output(text if message is value and b"\n" not in text else message)
        return True
