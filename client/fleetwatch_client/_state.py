"""The client's private folder on disk, for one server and one token.

A file is a sequence of frames, each signed with the token. So a damaged frame is detected, and an agent that shares
the worker's OS user cannot plant records or answers for the worker to act on.
"""

import hashlib
import hmac
import json
import os
import re
import stat
import sys
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import BinaryIO
from urllib.parse import quote

from fleetwatch_client._server import Server

OFF = "off"
TEMPORARY = ".tmp"
_LENGTH_BYTES, _SIGNATURE_BYTES = 4, 16
_FRAME_BYTES = 64 * 2**20
_PLACEHOLDER = bytes(range(0xF5, 0x100))  # no UTF-8 text holds these


def _default_root() -> str:
    if not os.path.isabs(base := os.environ.get("XDG_STATE_HOME", "")):
        usual = {"darwin": "~/Library/Application Support", "win32": os.environ.get("LOCALAPPDATA", "~/AppData/Local")}
        base = os.path.expanduser(usual.get(sys.platform, "~/.local/state"))
    return os.path.join(base, "fleetwatch-client")


class StateFolder:
    def __init__(self, server: Server, setting: str | os.PathLike[str] | None = None) -> None:
        if not isinstance(setting, str | os.PathLike | None):
            raise ValueError(f"state_dir is a folder or {OFF!r}, not {setting!r}")
        chosen = os.fspath(setting or os.environ.get("FLEETWATCH_CLIENT_STATE_DIR", "").strip())
        self.is_off = chosen.lower() == OFF
        self.root = os.path.abspath(os.path.expanduser(chosen)) if chosen else _default_root()
        self._key = hashlib.sha256(f"fleetwatch-client\n{server.url}\n{server.token}".encode(errors="replace")).digest()
        self.path = os.path.join(self.root, self.digest("folder"))
        spellings = (server.token, json.dumps(server.token)[1:-1], quote(server.token), quote(server.token, safe=""))
        self._tokens = [(text.encode(), _PLACEHOLDER + bytes([0x80 + n])) for n, text in enumerate(spellings) if text]

    def digest(self, text: str) -> str:
        """A name that gives neither the text nor the token away."""
        return self._signature("", text.encode(errors="replace")).hex()

    def is_usable(self) -> bool:
        """Whether the folder exists, is this user's and is writable. A read-only one may have missed a pause."""
        try:
            self._check()
        except OSError:
            return False
        return os.access(self.path, os.W_OK)

    def names(self, prefix: str) -> list[str]:
        with suppress(OSError):
            if self.is_usable():
                return sorted(n for n in os.listdir(self.path) if n.startswith(prefix) and not n.endswith(TEMPORARY))
        return []

    def write(self, name: str, frames: Iterable[bytes]) -> None:
        """Replaces the file whole, or raises OSError and leaves it as it was."""
        self._create()
        temporary = self.file(f"{name}.{os.urandom(8).hex()}{TEMPORARY}")
        try:
            with open(temporary, "xb", opener=lambda path, flags: os.open(path, flags, 0o600)) as file:
                for frame in frames:
                    # Reading puts the token back, since a record that differs from its first sending would count twice.
                    for token, placeholder in self._tokens:
                        frame = frame.replace(token, placeholder)
                    file.write(len(frame).to_bytes(_LENGTH_BYTES) + self._signature(name, frame) + frame)
            os.replace(temporary, self.file(name))
        finally:
            with suppress(OSError):
                os.unlink(temporary)

    def frames(self, name: str, file: BinaryIO) -> Iterator[bytes]:
        """Up to the first that is cut short, damaged or not signed with this token."""
        while (length := int.from_bytes(file.read(_LENGTH_BYTES))) and length <= _FRAME_BYTES:
            signature, frame = file.read(_SIGNATURE_BYTES), file.read(length)
            if not hmac.compare_digest(signature, self._signature(name, frame)):
                return
            for token, placeholder in self._tokens:
                frame = frame.replace(placeholder, token)
            yield frame

    def read(self, name: str) -> bytes | None:
        """A file's first frame."""
        with suppress(OSError):
            if self.is_usable():
                with open(self.file(name), "rb") as file:
                    return next(self.frames(name, file), None)
        return None

    def remove(self, name: str) -> None:
        with suppress(OSError):
            self._check()
            os.unlink(self.file(name))

    def file(self, name: str) -> str:
        return os.path.join(self.path, name)

    def all_folders(self) -> list[str]:
        """This user's folders for every server and token, since nobody else cleans up after a replaced token."""
        with suppress(OSError):
            self._check_root()
            found = (os.path.join(self.root, n) for n in os.listdir(self.root) if re.fullmatch("[0-9a-f]{32}", n))
            return [path for path in found if _is_own_folder(path)]
        return []

    def _signature(self, name: str, frame: bytes) -> bytes:
        return hmac.digest(self._key, name.encode() + b"\n" + frame, "sha256")[:_SIGNATURE_BYTES]

    def _create(self) -> None:
        with suppress(FileNotFoundError):
            return self._check()
        _make_folders(self.root)
        self._check_root()
        _make_folders(self.path)
        return self._check()

    def _check_root(self) -> None:
        if self.is_off:
            raise OSError("the state folder is turned off")
        if not os.path.isabs(self.root):
            raise OSError("there is no home folder; set FLEETWATCH_CLIENT_STATE_DIR")
        _check_owner(self.root)

    def _check(self) -> None:
        self._check_root()
        mode = os.lstat(self.path).st_mode
        if not _is_own_folder(self.path):
            raise OSError(f"{self.path} is not a folder of this user's")
        if os.name == "posix" and mode & 0o077:
            os.chmod(self.path, 0o700)


def truncate_to_first_frame(path: str) -> int:
    """Returns the new size. The file keeps its age."""
    with open(path, "r+b") as file:
        before = os.fstat(file.fileno())
        size = min(before.st_size, _LENGTH_BYTES + _SIGNATURE_BYTES + int.from_bytes(file.read(_LENGTH_BYTES)))
        file.truncate(size)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    return size


def _make_folders(path: str) -> None:
    """os.makedirs would give its mode to the last folder only."""
    if not os.path.exists(parent := os.path.dirname(path)) and parent != path:
        _make_folders(parent)
    if not os.path.exists(path):
        _check_owner(parent)  # `sudo -E` must not leave root's folders in a user's home
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)


def _check_owner(path: str) -> None:
    if os.name == "posix" and os.stat(path).st_uid not in (os.geteuid(), 0):  # a mounted volume is root's
        raise OSError(f"{path} belongs to another user")


def _is_own_folder(path: str) -> bool:
    try:
        found = os.lstat(path)
    except OSError:
        return False
    return stat.S_ISDIR(found.st_mode) and (os.name != "posix" or found.st_uid == os.geteuid())
