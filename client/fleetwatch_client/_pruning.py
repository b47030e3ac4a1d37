"""Keeps the state folder within its limits of age and size."""

import os
import time
from contextlib import suppress

from fleetwatch_client._state import TEMPORARY, StateFolder, truncate_to_first_frame
from fleetwatch_client._warnings import warn

RECORDS = "records-"  # begins the name of a file of unsent records
VITAL, STEPS = ".vital", ".steps"  # ends it: run records and outcomes, or everything else

MAX_BYTES = 256 * 2**20
MAX_AGE_S = 7 * 86_400
BLOCK_BYTES = 4096  # what even an empty file costs
_ABANDONED_S = 3600  # a temporary file this old lost its writer


def prune(state: StateFolder, *, disk_is_full: bool = False) -> None:
    """Steps and spans go first, the oldest first. Their file keeps its header, so that their runs can be labelled."""
    files = sorted(_unexpired(state))
    sizes = {path: max(size, BLOCK_BYTES) for _, path, size in files}
    excess, dropped = sum(sizes.values()) - MAX_BYTES, False
    for path, size in sizes.items():
        if path.endswith(STEPS) and size > BLOCK_BYTES and (excess > 0 or disk_is_full):
            with suppress(OSError):
                sizes[path] = max(truncate_to_first_frame(path), BLOCK_BYTES)
                excess, dropped = excess - size + sizes[path], True
    for path, size in sorted(sizes.items(), key=lambda file: file[0].endswith(VITAL)):
        if excess > 0:
            with suppress(OSError):
                os.unlink(path)
            excess, dropped = excess - size, True
    if dropped:
        warn("pruned", f"{state.root} is full: the oldest unsent records were dropped from it")


def _unexpired(state: StateFolder) -> list[tuple[float, str, int]]:
    """Deletes old files of every kind. Returns the time, path and size of each remaining file of records."""
    kept, now = [], time.time()
    for folder in state.all_folders():
        with suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                with suppress(OSError):  # another worker may have deleted it
                    found, is_temporary = entry.stat(follow_symlinks=False), entry.name.endswith(TEMPORARY)
                    has_records = entry.name.startswith(RECORDS) and not is_temporary
                    if now - found.st_mtime > (_ABANDONED_S if is_temporary else MAX_AGE_S):
                        os.unlink(entry.path)
                        if has_records:
                            warn("expired", f"unsent records over a week old were dropped from {state.root}")
                    elif has_records:
                        kept.append((found.st_mtime, entry.path, found.st_size))
        with suppress(OSError):
            if now - os.stat(folder).st_mtime > _ABANDONED_S:
                os.rmdir(folder)  # only if it is empty
    return kept
