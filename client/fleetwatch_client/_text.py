"""Turns a message into the JSON text that is sent, without reading what it means."""

import dataclasses
import json
from datetime import UTC, datetime
from typing import Any

RECORD_BYTES = 4 * 2**20
_STRING_CHARS = (2**16, 2**10)  # what each string of a larger record is cut to, at the first try and the second


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat()


def json_text(message: object) -> bytes:
    """Valid UTF-8 of at most RECORD_BYTES. Raises for what cannot be made so."""
    if isinstance(message, bytes | bytearray):
        message = message.decode(errors="replace")
    text = (message.strip() if isinstance(message, str) else _dumped(message)).encode(errors="replace")
    # What makes a message huge is a file or a log in it; its ids and token counts are worth keeping.
    for chars in _STRING_CHARS:
        if len(text) > RECORD_BYTES:
            text = _dumped(_shortened(json.loads(text), chars)).encode(errors="replace")
    if len(text) > RECORD_BYTES:
        raise ValueError(f"it is larger than {RECORD_BYTES // 2**20} MiB")
    return text


def _plain(value: Any) -> object:
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        # What `asdict` gives, without its deep copy.
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, set | frozenset):
        return list(value)
    if callable(dump := getattr(value, "model_dump", None)):
        return dump()
    return dict(value) if hasattr(value, "keys") else str(value)


def _dumped(value: object, *, allow_nan: bool = False) -> str:
    try:
        return json.dumps(
            value, default=_plain, ensure_ascii=False, skipkeys=True, separators=(",", ":"), allow_nan=allow_nan
        )
    except ValueError:
        if allow_nan:
            raise
        return _dumped(json.loads(_dumped(value, allow_nan=True), parse_constant=lambda _: None))  # JSON has no NaN


def _shortened(value: object, chars: int) -> object:
    if isinstance(value, str) and len(value) > chars:
        return f"{value[:chars]}[cut from {len(value)} characters]"
    if isinstance(value, dict):
        return {key: _shortened(item, chars) for key, item in value.items()}
    return [_shortened(item, chars) for item in value] if isinstance(value, list) else value
