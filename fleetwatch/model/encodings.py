"""Turns bytes into text.

Unicode is left to Python. Only the bytes that it cannot read go to chardet, which would double the time that a log
takes to load, and would misread a whole UTF-8 file for one stray byte.
"""

import json
import re

ESCAPED = "surrogateescape"  # the error handler that keeps such bytes for `decoded`

# Offered more Latin code pages, chardet misreads about one short Windows-1252 table in fifteen.
_CODE_PAGES = ("cp1252", "cp1251", "cp932", "gb18030", "cp949")
# No character of those code pages has a byte that ends a word here.
_ESCAPED_WORD = re.compile("(?<![^\0-/:-?])[^\0-/:-?\udc80-\udcff]*+[\udc80-\udcff][^\0-/:-?]*+")


def unicode_form(start: bytes) -> str:
    """UTF-8, 16 or 32, from a file's first bytes. A log that was cut short under its writer begins with NULs."""
    return "utf-8" if start.startswith(bytes(4)) else json.detect_encoding(start)


def text_of(content: bytes, form: str = "utf-8") -> str:
    return decoded([content.decode(form, ESCAPED)])[0]


def decoded(texts: list[str]) -> list[str]:
    """With their escaped bytes read in the one code page that fits them best."""
    if not (sample := b"".join(map(_unless_unicode, texts))):
        return texts
    import chardet

    found = chardet.detect(sample, max_bytes=len(sample), include_encodings=_CODE_PAGES, no_match_encoding=None)
    encoding = found["encoding"] or "latin-1"  # binary data, which this keeps distinct
    return [_ESCAPED_WORD.sub(lambda word: word[0].encode(errors=ESCAPED).decode(encoding), text) for text in texts]


def _unless_unicode(text: str) -> bytes:
    try:
        text.isascii() or text.encode()
    except UnicodeEncodeError:
        return text.encode(errors=ESCAPED) + b"\n" * 3  # so that no character seems only to be cut short
    return b""
