"""JSON as other programs write it, with a limit on its depth."""

import json
from typing import Any

import msgspec

from fleetwatch.ingest.record import NESTING_LIMIT

_WALKED_FROM = 4000
_HOLDERS = {dict, list}
LENIENT = json.JSONDecoder(strict=False)


def parse_json(body: str) -> object:
    return shallow(_parsed(body), body)


def _parsed(body: str) -> object:
    try:
        return msgspec.json.decode(body)
    except msgspec.DecodeError:
        # Python writes NaN, and JavaScript cuts strings in the middle of a surrogate pair.
        return encodable(LENIENT.decode(body))


def shallow(data: object, body: str) -> object:
    """Counting brackets is quicker than a walk only in a short record."""
    size = len(body)
    if size > _WALKED_FROM or (size > 2 * NESTING_LIMIT and body.count("{") + body.count("[") > NESTING_LIMIT):
        level: list[Any] = [data] if isinstance(data, dict | list) else []
        for _ in range(NESTING_LIMIT):
            level = [
                item
                for holder in level
                for item in (holder.values() if type(holder) is dict else holder)
                if type(item) in _HOLDERS
            ]
            if not level:
                return data
        raise RecursionError
    return data


def encodable(data: object) -> object:
    return LENIENT.decode(json.dumps(data, ensure_ascii=False).encode(errors="replace").decode())


def json_object(value: object) -> dict[str, Any]:
    """An object that may have been written as a string. Anything else is empty, as is one that was cut short."""
    if isinstance(value, str) and value.startswith("{"):
        try:
            value = _parsed(value)
        except (ValueError, RecursionError):
            return {}
    return value if isinstance(value, dict) else {}
