"""Numbers records, so that a resend is harmless and identical ones stay apart, and queues each as a log event."""

import itertools
import json
import os
import re
import time
from contextlib import suppress

from fleetwatch_client._delivery import LOGS, Signal
from fleetwatch_client._log_records import log_record, template
from fleetwatch_client._outbox import Outbox
from fleetwatch_client._text import json_text
from fleetwatch_client._warnings import described

BARE = template({})
_MAY_BE_LISTED = re.compile(rb'"(role|source)"')


class Stream:
    def __init__(self, outbox: Outbox, run_id: str | None = None) -> None:
        self._outbox, self._run_id = outbox, run_id
        self._id = os.urandom(16).hex()
        self._pid = os.getpid()
        self._sequence = itertools.count()
        self._lists: dict[bytes, list[bytes]] = {}
        self.dropped = 0

    def forward(self, message: object, shared: bytes) -> None:
        """Sends an agent's message, unless it is an item of a list that can be read only as a whole."""
        for item in message if isinstance(message, list | tuple) else [message]:
            with suppress(Exception):  # `send` meets the same fault, and reports it
                item = json_text(item)
                if _MAY_BE_LISTED.search(item) and _is_listed(json.loads(item)):
                    self._lists.setdefault(shared, []).append(item)
                    continue
            self.send(item, shared)

    def send_lists(self) -> None:
        for shared, items in list(self._lists.items()):
            self.send(b"[%b]" % b",".join(items), shared)

    def send(self, message: object, shared: bytes = BARE, *, vital: bool = False) -> None:
        try:
            seen = time.time_ns()
            if not (text := json_text(message)):
                return
            if self._pid != os.getpid():  # after a fork, the parent goes on to use the same numbers
                self._id, self._pid = os.urandom(16).hex(), os.getpid()
            content = log_record(shared, text.decode(), seen, self._id, next(self._sequence))
        except Exception as error:
            self.drop(f"a message cannot be sent as JSON: {described(error)}")
            return
        self.put(LOGS, content, vital=vital)

    def put(self, signal: Signal, content: bytes, *, vital: bool = False) -> None:
        if not self._outbox.put(signal, content, self._run_id, vital=vital):
            self.dropped += 1

    def drop(self, cause: str) -> None:
        self.dropped += 1
        self._outbox.drop(cause)


def _is_listed(message: object) -> bool:
    """As the messages of mini-swe-agent and the events of OpenHands are."""
    keys = message.keys() if isinstance(message, dict) and "type" not in message else set()
    return {"role", "content"} <= keys or {"id", "source"} <= keys


def stated(**fields: object) -> dict[str, object]:
    return {key: value for key, value in fields.items() if value is not None}
