"""The telemetry of an agent that has conventions of its own. Its log events and its spans are two views of a run."""

from collections.abc import Callable

import msgspec

from fleetwatch.ingest.otlp.items import Attributes, Item
from fleetwatch.ingest.readers.format import Format, Json, Text
from fleetwatch.model.events import Reading


class OwnTelemetry:
    def __init__(
        self,
        agent: str,
        is_own: Callable[[str, Attributes], bool],
        read: Callable[[Item], Reading],
        words: Callable[[Attributes], Text],
    ) -> None:
        """`is_own` is given an item's instrumentation scope and its attributes."""
        self.is_own, self.read, self._words = is_own, read, words
        self.logs, self.spans = self._format(f"{agent}-otlp", "log"), self._format(f"{agent}-spans", "span")

    def format_of(self, item: Item) -> Format:
        return self.spans if item.otlp == "span" else self.logs

    def _format(self, name: str, kind: str) -> Format:
        def matches(record: Json) -> bool:
            if record.get("otlp") != kind or not isinstance(attributes := record.get("attributes", {}), dict):
                return False
            return self.is_own(str(record.get("scope", "")), attributes)

        return Format(
            name,
            matches,
            lambda record: self.read(msgspec.convert(record, Item)),
            lambda record: [self._words(msgspec.convert(record, Item).attributes)],
        )
