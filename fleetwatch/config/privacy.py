"""The `[privacy]` table."""

import re
import warnings
from contextlib import suppress

from fleetwatch.config.section import Section

# All that Python's engine and RE2 might read differently.
_UNCOMMON = re.compile(r"\\[^dwsbDWS\W]|\\[^ -~]|\(\?(?!:)|[*+?}]\+|\)\{|\d{4}\}|\{\d{4}|\{,|\[:")


class Privacy(Section, frozen=True, kw_only=True):
    store_text: bool = True
    mask_patterns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for number, pattern in enumerate(self.mask_patterns, 1):
            if fault := _fault(pattern):  # the pattern is not shown: it may be the secret itself
                raise ValueError(f"pattern {number} of `mask_patterns` {fault}")


def _fault(pattern: str) -> str | None:
    with suppress(re.error, Warning, OverflowError, RecursionError), warnings.catch_warnings(action="error"):
        if not _UNCOMMON.search(pattern.removeprefix("(?i)")) and not re.search(pattern, ""):
            return None  # which spares every command half a second for pyarrow
    import pyarrow as pa
    import pyarrow.compute as pc

    try:
        for form in (pattern, f"(?:{pattern})"):
            if pc.match_substring_regex(pa.scalar(""), form).as_py():
                return "matches an empty text: use + in place of *"
    except pa.ArrowInvalid as error:
        cause = str(error).removeprefix("Invalid regular expression: ").partition(":")[0]
        return f"is not valid ({cause}): write it in RE2's syntax, which has no look-around or back-references"
    return None
