"""What a command's result depends on: the files that it read, and those that it would have."""

import functools
import hashlib
import os
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

_LARGE_BYTES = 1 << 18
# No file system's clock is coarser.
_SETTLED_NANOSECONDS = 3 * 10**9
_MOST_WATCHED_FOLDERS = 5000
_LOOKUPS_PER_LISTING = 40


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def read_digest(path: str | Path) -> str | None:
    """None if it cannot be read."""
    state = hashlib.sha256()
    try:
        with open(path, "rb", buffering=0) as file:
            while piece := file.read(1 << 16):
                state.update(piece)
    except OSError:
        return None
    return state.hexdigest()[:32]


def read_text(path: str | Path) -> str:
    """Empty if it cannot be read. The names in it come out as the file system's."""
    try:
        return Path(path).read_bytes().decode(sys.getfilesystemencoding(), "surrogateescape")
    except OSError:  # The tool will say so, or the record will be refused.
        return ""


class Inputs:
    """They are gathered after the command has run. Relative paths follow the working directory."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        # Files of which it matters only that they are there.
        self.present: set[str] = set()
        self._found: set[str] = set()
        self._absent: dict[str, set[str]] = {}
        self._watched: set[str] = set()
        self._is_complete = True
        self._entries = functools.cache(_entries)

    def find(self, folders: Iterable[str], name: str) -> list[str]:
        """The files of this name in the folders. Where there is none, none may appear."""
        paths = [os.path.join(folder, name) for folder in folders if self._has(folder, name)]
        found = list(filter(os.path.isfile, paths))
        self._found.update(found)
        return found

    def watch(self, roots: Iterable[str], but: Path) -> None:
        """No file may come or go under these folders, at any depth."""
        for root in roots:
            self._watched.update([] if os.path.isdir(root) else [root])
            for folder, below, _ in os.walk(root, followlinks=True):
                if folder in self._watched or os.path.samefile(folder, but):
                    below.clear()
                elif len(self._watched) < _MOST_WATCHED_FOLDERS:
                    self._watched.add(folder)
                else:
                    self._is_complete = False
                    return

    def record(self, started: int) -> dict[str, Any] | None:
        """For `are_unchanged`. `started` is when the command did, in nanoseconds.

        It is None if something has changed since then, as nobody can tell what the command saw.
        """
        stamps = {path: stamp for path in self.read if (stamp := _stamp(path))}
        digests = {path: read_digest(path) for path in self.read}
        listings = {folder: _listing(folder) for folder in self._watched}
        seen = *self.read, *self._found, *filter(os.path.isdir, self._watched)
        touched = any(_changed(path, started) for path in seen)
        if touched or None in digests.values() or not self._is_complete:
            return None
        return {
            "read": digests,
            "stamps": stamps,
            "present": list(self.present),
            "absent": {folder: list(names) for folder, names in self._absent.items()},
            "listings": listings,
        }

    def _has(self, folder: str, name: str) -> bool:
        """If not, it notes the first part of the name that is missing."""
        if os.path.isabs(name):
            folder, name = os.path.split(name)
        for part in name.replace(os.sep, "/").split("/"):
            entries = self._entries(folder)
            may_exist = entries is None or part.lower() in entries
            if not may_exist or not os.path.exists(os.path.join(folder, part)):
                self._absent.setdefault(folder, set()).add(part)
                return False
            folder = os.path.join(folder, part)
        return True


def are_unchanged(record: dict[str, Any], digest_of: Callable[[str], str | None]) -> bool:
    stamps = record["stamps"]
    return (
        all(
            (path in stamps and _stamp(path) == stamps[path]) or digest_of(path) == was
            for path, was in record["read"].items()
        )
        and all(map(os.path.isfile, record["present"]))
        and not any(_has_any(folder, names) for folder, names in record["absent"].items())
        and all(_listing(folder) == was for folder, was in record["listings"].items())
    )


def _entries(folder: str) -> set[str] | None:
    """In lower case, which some file systems ignore. None if the folder may not be listed."""
    try:
        return {"", ".", "..", *map(str.lower, os.listdir(folder or "."))}
    except (FileNotFoundError, NotADirectoryError):
        return set()
    except OSError:
        return None


def _has_any(folder: str, names: list[str]) -> bool:
    entries = _entries(folder) if len(names) > _LOOKUPS_PER_LISTING else None
    if entries is not None and entries.isdisjoint(map(str.lower, names)):
        return False
    likely = [name for name in names if entries is None or name.lower() in entries]
    return any(os.path.exists(os.path.join(folder, name)) for name in likely)


def _listing(folder: str) -> str:
    return digest(ascii(sorted(_entries(folder) or ())).encode())


def _stamp(path: str) -> list[int] | None:
    """It saves reading a large file again. No program can set the time of a last change back."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    is_settled = status.st_ctime_ns < time.time_ns() - _SETTLED_NANOSECONDS
    # Windows gives the time of its creation instead.
    if status.st_size < _LARGE_BYTES or not is_settled or os.name == "nt":
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


def _changed(path: str, since: int) -> bool:
    try:
        status = os.stat(path)
    except OSError:
        return True
    return any(since <= at <= time.time_ns() for at in (status.st_mtime_ns, status.st_ctime_ns))
