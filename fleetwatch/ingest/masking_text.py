"""Masks text that is no record. It imports no reader, since a claim must not wait for them."""

from collections.abc import Sequence
from functools import lru_cache

from fleetwatch.config import Settings
from fleetwatch.config.privacy import compiled
from fleetwatch.ingest.masking_rules import MASK, masked
from fleetwatch.ingest.record import LABEL_CHARS
from fleetwatch.model.control import SCOPE_KEYS, Scope

_masked_name = lru_cache(maxsize=256)(masked)  # most claims name the same few agents and deploys


def masked_text(text: str, settings: Settings) -> str:
    """A file's name, an error, or a reason that somebody typed."""
    text = masked(text)
    return replaced([text], settings.privacy.mask_patterns).get(text, text)


def masked_scope(scope: Scope, settings: Settings) -> Scope:
    """As the same names and labels are masked and cut in a run, so that the two still match."""
    found: Scope = {}
    for key, value in scope.items():
        if key in SCOPE_KEYS:
            found[key] = value and _masked_name(value)
        else:  # a label's name can show that its value is a secret
            is_secret = value and masked(f"{key}={value}") == f"{key}={MASK}"
            found[masked(key)] = MASK if is_secret else value and masked_text(value, settings)
    return {key[:LABEL_CHARS]: value and value[:LABEL_CHARS] for key, value in found.items()}


def replaced(texts: Sequence[str], patterns: Sequence[str]) -> dict[str, str]:
    """Those that a pattern matches, masked."""
    found: dict[str, str] = {}
    for pattern in map(compiled, patterns):
        for text in texts:
            if pattern.search(text.encode(errors="replace")):
                parts = found.get(text, text).split(MASK)  # a mask is not masked again
                done = (pattern.sub(lambda _: MASK.encode(), part.encode(errors="replace")) for part in parts)
                found[text] = MASK.join(part.decode(errors="replace") for part in done)
    return found
