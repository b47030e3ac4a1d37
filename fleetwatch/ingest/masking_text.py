"""Masks text that is no record. It imports no reader, since a claim must not wait for them."""

import re
from collections.abc import Sequence
from functools import lru_cache

from fleetwatch.config import Settings
from fleetwatch.config.privacy import compiled
from fleetwatch.ingest.masking_rules import ANY_MASK, mask_for, masked, masked_field, may_be_a_name
from fleetwatch.ingest.record import LABEL_CHARS
from fleetwatch.model.control import SCOPE_KEYS, Scope
from fleetwatch.model.names import plain

_MASKS = re.compile(f"({ANY_MASK})")
_NAMES = (*SCOPE_KEYS, "model")  # a user's own patterns leave these alone

_masked_name = lru_cache(maxsize=256)(masked_field)  # most claims name the same few agents and deploys


def masked_text(text: str, settings: Settings) -> str:
    """An error, or a reason that somebody typed."""
    text = masked(text)
    return replaced([text], settings.privacy.mask_patterns).get(text, text)


def masked_file_name(name: str, settings: Settings) -> str:
    name = masked(name, tagged=True)
    return replaced([name], settings.privacy.mask_patterns).get(name, name)


def masked_id(name: str) -> str:
    """The id of a run, a session or a ticket, as it is stored."""
    return plain(masked_field("id", name))


def masked_scope(scope: Scope, settings: Settings) -> Scope:
    """As the same names and labels are masked and cut in a run, so that the two still match."""
    found: Scope = {}
    for key, value in scope.items():
        if key in _NAMES:
            found[key] = value and _masked_name(key, value)
        else:
            value = value and masked_field(key.removeprefix("label."), value)
            found[masked(key, tagged=True)] = value and replaced_in(key, value, settings.privacy.mask_patterns)
    return {plain(key[:LABEL_CHARS]): value and plain(value[:LABEL_CHARS]) for key, value in found.items()}


def replaced_in(name: str, text: str, patterns: Sequence[str]) -> str:
    """Of one field."""
    return replaced([text], patterns, tagged=may_be_a_name(name, text)).get(text, text)


def replaced(texts: Sequence[str], patterns: Sequence[str], *, tagged: bool = False) -> dict[str, str]:
    """Those that a pattern matches, masked."""

    def mask(match: re.Match[bytes]) -> bytes:
        return mask_for(match[0].decode(errors="replace"), tagged).encode()

    found: dict[str, str] = {}
    for pattern in map(compiled, patterns):
        for text in texts:
            if pattern.search(text.encode(errors="replace")):
                parts = _MASKS.split(found.get(text, text))  # a mask is not masked again
                done = (pattern.sub(mask, part.encode(errors="replace")) for part in parts[::2])
                parts[::2] = [part.decode(errors="replace") for part in done]
                found[text] = "".join(parts)
    return found
