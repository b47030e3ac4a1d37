"""Masks secrets in records. RE2 sieves a whole batch, and only what it catches is taken apart."""

import json
from base64 import b64decode, b64encode
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import cache
from itertools import accumulate, compress
from typing import Any

from fleetwatch.config.privacy import compiled
from fleetwatch.ingest.masking_rules import (
    KEY_LINE,
    MASK,
    SIEVE,
    is_id,
    is_one_piece,
    is_secret,
    masked,
    masked_field,
    may_be_a_name,
    pieces,
    strength,
)

Change = Callable[[str, str], str]  # gets a field's name and its text

# The names under which a change gets an object's keys, and JSON within JSON after its parts.
KEY, NESTED = "\0key", "\0nested"

_HOLDS_A_VALUE = ("value", "Value", "stringValue")
_OPENINGS = {'{"', "{\n", "{ ", "[{", '["', "[\n", "[ "}


@cache
def _sieve() -> Any:
    return compiled(SIEVE, of_bytes=True)


def suspects(texts: Sequence[str]) -> list[bool]:
    return sieved([text.encode(errors="replace") for text in texts])


def sieved(encoded: list[bytes]) -> list[bool]:
    """They are searched as one, since each search costs a call and lets go of the interpreter."""
    whole, starts = _joined(encoded)
    caught, at = [False] * len(encoded), 0
    while at < len(whole) and (found := _sieve().search(whole, at)):
        place = bisect_right(starts, found.start()) - 1
        at = starts[place + 1]
        caught[place] = found.end() < at or may_hold_a_secret(encoded[place])  # the match ran on into the next
    return caught


def _joined(texts: list[bytes]) -> tuple[bytes, list[int]]:
    """With where each starts."""
    return b"\n".join(texts), list(accumulate([len(text) + 1 for text in texts], initial=0))


def may_hold_a_secret(content: bytes) -> bool:
    """Of a text, or of a request in protobuf."""
    return bool(_sieve().search(content))


def masked_bodies(bodies: Sequence[str]) -> dict[int, str]:
    """Those that held a secret, by their place. What was JSON stays JSON."""
    documents = {place: Document(bodies[place]) for place, caught in enumerate(suspects(bodies)) if caught}
    if not documents:
        return {}
    surveys = {place: document.survey() for place, document in documents.items()}
    doubtful = _doubtful_pieces({text for fields, _ in surveys.values() for _, text in fields})
    lines = {line: new for line in _caught(set().union(*doubtful.values())) if (new := masked(line)) != line}

    def change(name: str, text: str) -> str:
        if is_secret(name, text):
            return MASK
        if name == NESTED or text not in doubtful:
            return text
        if is_id(name, text):
            return masked_field(name, text)
        if lines.keys().isdisjoint(doubtful[text]):
            return text
        if may_be_a_name(name, text):
            return masked_field(name, text)
        return "".join(lines.get(line, line) for line in pieces(text))

    changed = {
        place: documents[place].rewritten(change) if any(change(*field) != field[1] for field in fields) else body
        for place, (fields, body) in surveys.items()
    }
    return {place: body for place, body in changed.items() if body != bodies[place]}


def _doubtful_pieces(texts: set[str]) -> dict[str, list[str]]:
    """Of each text in which a match begins, the pieces round those places. Most of a long text is never cut up."""
    listed = list(texts)
    found: dict[str, list[str]] = defaultdict(list)
    whole, starts = _joined([text.encode(errors="surrogatepass") for text in listed])
    at = 0
    while at < len(whole) and (hit := _sieve().search(whole, at)):
        begins = hit.start()
        text = listed[place := bisect_right(starts, begins) - 1]
        if text not in found and is_one_piece(text):
            found[text], at = [text], starts[place + 1]
        else:
            at = whole.find(b"\n", begins) + 1 or len(whole) + 1
            line = whole[whole.rfind(b"\n", 0, begins) + 1 : min(at, starts[place + 1] - 1)]
            found[text] += line.decode(errors="surrogatepass").splitlines(keepends=True)
    return found


def _caught(texts: set[str]) -> set[str]:
    listed = list(texts)
    return set(compress(listed, suspects(listed)))


def masked_base64(written: str) -> str:
    try:
        changed = masked_bodies([b64decode(written).decode(errors="replace")])
    except (ValueError, TypeError):
        return written
    return b64encode(changed[0].encode()).decode() if changed else written


class Document:
    """A record's text, taken apart if it is JSON, so that no change can break its structure."""

    def __init__(self, body: str) -> None:
        self._body, self._repeats_a_key = body, False
        self._data: object
        try:
            self._data = json.JSONDecoder(strict=False, object_pairs_hook=self._object).decode(body)
        except (ValueError, RecursionError):
            self._data = None

    @property
    def is_json(self) -> bool:
        return isinstance(self._data, dict | list)

    def _object(self, pairs: list[tuple[str, object]]) -> dict[str, object]:
        found = dict(pairs)
        self._repeats_a_key |= len(found) < len(pairs)  # the value that no reader sees is still in the text
        return found

    def survey(self) -> tuple[set[tuple[str, str]], str]:
        """Each text with its field's name, and the body as it is if none of them changes."""
        found = set()

        def note(name: str, text: str) -> str:
            found.add((name, text))
            return text

        return found, self.rewritten(note)

    def rewritten(self, change: Change) -> str:
        try:
            if self.is_json:
                if (data := _rewritten(self._data, change, "")) == self._data and not self._repeats_a_key:
                    return self._body
                indent = 2 if "\n" in self._body.strip() else None
                text = json.dumps(data, ensure_ascii=False, indent=indent, separators=None if indent else (",", ":"))
                return text.encode(errors="replace").decode()
        except RecursionError:
            pass
        return change("", self._body)


def _rewritten(value: Any, change: Change, name: str) -> object:
    if isinstance(value, str):
        if value[:2] in _OPENINGS and (inner := Document(value)).is_json:
            return change(NESTED, inner.rewritten(change))
        return change(name, value)
    if isinstance(value, dict):
        named = value.get("name") or value.get("key") or value.get("Name") or value.get("Key")
        of_value = named if isinstance(named, str) and strength(named[-60:]) else name
        return {
            change(KEY, key): _rewritten(item, change, of_value if key in _HOLDS_A_VALUE else key)
            for key, item in value.items()
        }
    if isinstance(value, list):
        return _items(value, change, name)
    is_pin = type(value) is int and value > 100 and strength(name[-60:]) == "strong"
    return MASK if is_pin else value


def _items(items: list[Any], change: Change, name: str) -> list[object]:
    if any(isinstance(item, str) and "PRIVATE KEY-----" in item for item in items):  # a file or a patch, by lines
        items = [KEY_LINE.sub(MASK, item) if isinstance(item, str) else item for item in items]
    flags = [item if isinstance(item, str) and item.startswith("--") and "=" not in item else name for item in items]
    return [_rewritten(item, change, flag) for item, flag in zip(items, [name, *flags], strict=False)]
