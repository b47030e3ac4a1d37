"""What loading each file came to, so that one that has not changed is reported as before and not read again."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from hashlib import blake2b
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import msgspec
from msgspec import Struct

from fleetwatch.config import Settings
from fleetwatch.ingest.record import Bookmark
from fleetwatch.store.followed import Loaded

if TYPE_CHECKING:
    from fleetwatch.store.store import Store

ERRORS_LISTED = 100
FILES_AT_ONCE = 5000


class Rejection(Struct):
    file: str
    line: int | None
    cause: str


class Tail(Struct):
    """Where a file of JSON Lines is read on from, if the bytes before that are still the same."""

    offset: int = 0
    lines: int = 0
    checksum: int = 0
    mark: Bookmark = msgspec.field(default_factory=Bookmark)


class Receipt(Struct, omit_defaults=True, gc=False):
    stamp: str | None = None
    terms: str = ""  # a hash of all else that bears on how the file is read
    outcome: Literal["read", "unknown", "failed"] = "read"
    good: dict[str, int] = {}  # events, by their format
    kept_out: int = 0  # of those, the erased and the expired
    rejected: int = 0
    errors: list[Rejection] = []
    unfinished: int = 0
    skipped_sheets: list[str] = []
    tail: Tail | None = None

    def holds_for(self, stamp: str | None) -> bool:
        return bool(stamp) and stamp == self.stamp

    @property
    def stored(self) -> dict[str, int]:
        """`good`, less what was kept out. In a file of several formats, that is taken from the first ones."""
        stored, kept_out = {}, self.kept_out
        for format, events in self.good.items():
            stored[format], kept_out = max(events - kept_out, 0), max(kept_out - events, 0)
        return stored

    @property
    def quotes(self) -> bool:
        """Whether it holds a name or a word of the file's."""
        return bool(self.errors or self.skipped_sheets or self.tail)


_encode, _decode = msgspec.json.Encoder(order="sorted").encode, msgspec.json.Decoder(Receipt).decode


class Receipts:
    """One for each path, of its last load. `flags` are those of this one."""

    def __init__(self, store: "Store", settings: Settings, flags: Struct) -> None:
        self._store, self._settings, self._loaded = store, settings, Loaded(store.db)
        readers = Path(__file__).with_name("formats.py").stat()  # another release may read a file differently
        self._terms = _encode([flags, settings.privacy, readers.st_size, readers.st_mtime_ns]).decode()
        self._folder = ""
        self._new: dict[str, Receipt] = {}
        self._repeats: Counter[str] = Counter()

    @property
    def may_quote(self) -> bool:
        """What is erased, expired or masked must not come back in a receipt."""
        return not (self._store.seals.keeps_out or self._settings.privacy.mask_patterns)

    def find(self, names: Sequence[str]) -> list[Receipt | None]:
        keys = [self._key(name) for name in names]
        stored = self._loaded.among(keys)
        found = (_decode(stored[key]) if key in stored else None for key in keys)
        return [r if r and r.terms == self._terms_of(name) else None for name, r in zip(names, found, strict=True)]

    def keep(self, receipts: Iterable[tuple[str, Receipt]], unread: Mapping[str, int]) -> None:
        """Call it once their events are committed. `unread` counts the repeats that were passed over, by format."""
        for format, count in unread.items():
            self._repeats[format] += count
        for name, receipt in receipts:
            if receipt.stamp is not None and receipt.outcome != "failed":
                receipt.terms = self._terms_of(name)
                self._new[self._key(name)] = receipt
        if len(self._new) >= FILES_AT_ONCE:
            self.save()

    def save(self) -> None:
        if not (self._new or self._repeats):
            return
        with self._store.events.appending, self._store.db.transaction():  # no erasure comes in between
            kept = {key: r if self.may_quote or not r.quotes else Receipt() for key, r in self._new.items()}
            self._loaded.save([(key, _encode(r).decode(), r.quotes) for key, r in kept.items()])
            self._store.tallies.add_unread(self._repeats)
        self._new.clear()
        self._repeats.clear()

    def _key(self, name: str) -> str:
        if os.path.isabs(name):
            return _hashed(name)
        self._folder = self._folder or os.path.join(os.getcwd(), "")
        return _hashed(self._folder + name)

    def _terms_of(self, name: str) -> str:
        return _hashed(self._terms + name)  # a ticket pattern sees the name as it was given


def _hashed(text: str) -> str:
    return blake2b(text.encode(errors="replace"), digest_size=10).hexdigest()
