"""The files that make up a database, and how one is put in another's place."""

import errno
import glob
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from fleetwatch.model.errors import Failure

PRIVATE = 0o600
_ENDINGS = (
    "backups",
    "backups.part",
    "copying",
    "erasing",
    "erasing.part",
    "lock",
    "restored",
    "rewriting",
    "server",
    "spool",
    "tmp",
)


class Unwritable(Failure):
    """The disk is full or failing. What was asked is not stored, and may be asked again."""

    http_status = 503


@contextmanager
def room_needed() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            raise Unwritable(f"there is no room to write: {error.strerror}") from None
        raise


def beside(db: Path, ending: str) -> Path:
    return db.with_name(f"{db.name}.{ending}")


def logs(db: Path) -> list[Path]:
    """DuckDB 2.0 keeps a second log while it makes a checkpoint."""
    return list(db.parent.glob(f"{glob.escape(db.name)}.wal*"))


def is_part_of(db: Path, path: Path) -> bool:
    """Whether it is the database, or a file that belongs with it."""
    own = (db, *(beside(db, ending) for ending in _ENDINGS))
    return any(path.is_relative_to(each) for each in own) or str(path).startswith(f"{db}.wal")


def sync(path: Path) -> None:
    """A folder, or a file that DuckDB does not hold: closing one drops this process's locks on it."""
    if os.name == "posix":
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def remove(folder: Path) -> None:
    with suppress(FileNotFoundError):
        shutil.rmtree(folder)


def hand_over(new: Path, db: Path) -> None:
    with suppress(OSError, AttributeError):  # root may be working on a service's database
        os.chown(new, db.stat().st_uid, db.stat().st_gid)


def put_in_place(new: Path, db: Path) -> None:
    """The old log goes first, since DuckDB would replay it into the new file."""
    hand_over(new, db)
    for log in logs(db):
        log.unlink()
    sync(db.parent)
    new.replace(db)
    sync(db.parent)


def finish_restore(db: Path) -> None:
    """A file of this name is whole and checked, so a restore that was cut off after making it goes on from here."""
    if (restored := beside(db, "restored")).exists():
        remove(beside(db, "spool"))
        remove(beside(db, "tmp"))
        put_in_place(restored, db)
