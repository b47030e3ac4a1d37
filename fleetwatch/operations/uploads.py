"""Many files in one request, as a tar stream that keeps their names and times."""

import os
import shutil
import tarfile
import tempfile
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from functools import partial
from typing import IO

from fleetwatch.ingest.loader import LoadReport, Source
from fleetwatch.model import times
from fleetwatch.model.errors import UsageError

MEDIA_TYPE = "application/x-tar"
_BUNDLE_BYTES = 64 * 2**20


def bundles(files: Iterable[Source], report: LoadReport) -> Iterator[tuple[IO[bytes], int]]:
    """Yields at least one archive, with the size of the files in each. One that cannot be read goes in `report`."""
    remaining = iter(files)
    file = next(remaining, None)
    while True:
        size = 0
        with tempfile.TemporaryFile() as archive:
            with tarfile.open(fileobj=archive, mode="w") as tar:
                while file and size < _BUNDLE_BYTES:
                    try:
                        _add(tar, file)
                    except OSError as error:
                        report.reject(file.name, None, error.strerror or str(error))
                    size += file.size
                    file = next(remaining, None)
            archive.seek(0)
            yield archive, size
        if file is None:
            return


def _add(tar: tarfile.TarFile, file: Source) -> None:
    # A header needs the size first, and a pipe or a growing log has none.
    with file.open() as stream, tempfile.SpooledTemporaryFile(2**22) as copy:
        shutil.copyfileobj(stream, copy)
        # Readers take a task from a file's folder, and tell a rewritten file by its path.
        member = tarfile.TarInfo(os.path.abspath(file.name) if os.path.isfile(file.name) else file.name)
        member.size, member.mtime = copy.tell(), (file.written_at or times.now()).timestamp()
        copy.seek(0)
        tar.addfile(member, copy)


def _entered(stream: IO[bytes]) -> IO[bytes]:
    return stream


def unbundled(archive: IO[bytes]) -> Iterator[Source]:
    """Members are read in place; nothing is written under their names."""
    try:
        with tarfile.open(fileobj=archive, mode="r:") as tar:
            for member in tar:
                if member.isfile() and (stream := tar.extractfile(member)):
                    written = datetime.fromtimestamp(member.mtime, UTC) if 0 < member.mtime < 1e11 else None
                    name = member.name.encode(errors="replace").decode()
                    yield Source(name, partial(_entered, stream), member.size, written)
    except tarfile.TarError as error:
        raise UsageError(f"the upload is not a whole tar archive: {error}") from None
