"""Results of commands, found again by the content of all that went into them."""

import hashlib
import json
import os
import time
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path
from typing import Any


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


def key_of(*parts: Any) -> str:
    return digest(json.dumps(parts).encode())


class Cache:
    """Each entry is a record of the files that a command read, and of the one that it made.

    Files appear whole and records after them, so reading needs no lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._digests: dict[str, str | None] = {}

    def digest_of(self, path: str) -> str | None:
        """None if it cannot be read. Each file is read once, until `forget`."""
        if path not in self._digests:
            self._digests[path] = _read_digest(path)
        return self._digests[path]

    def forget(self) -> None:
        self._digests.clear()

    def find(self, key: str) -> Path | None:
        try:
            record = json.loads((self.folder / f"{key}.json").read_bytes())
            made = self.folder / record["made"]
            unchanged = all(self.digest_of(path) == was for path, was in record["read"].items())
            unchanged &= _rivals(record["read"], record["search"]) == record["rivals"]
            return made if unchanged and _read_digest(made) == record["digest"] else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def keep(
        self, key: str, made: Path, read: Iterable[str], started: int, search: Sequence[str] = ()
    ) -> Path:
        """Moves `made` in, under a name of its content, so that new code is a new library.

        `started` is when the command did, in nanoseconds. No file that might hide one that was read
        may appear in the folders of `search`.
        """
        content = _read_digest(made)
        kept = self.folder / f"{made.stem}-{content}{made.suffix}"
        if _read_digest(kept) != content:  # Windows would not replace one that is loaded.
            made.replace(kept)
        digests = {path: _read_digest(path) for path in read}
        rivals = _rivals(digests, search)
        # What the command saw of a file that has changed since it started, nobody can tell.
        if None in digests.values() or any(_changed(path, started) for path in [*digests, *rivals]):
            return kept
        inputs = {"read": digests, "search": search, "rivals": rivals}
        record = made.with_suffix(".json")
        record.write_text(json.dumps({**inputs, "made": kept.name, "digest": content}))
        record.replace(self.folder / f"{key}.json")
        return kept


def _rivals(read: Collection[str], search: Iterable[str]) -> list[str]:
    """Files under these folders whose names end a path that was read.

    A depfile does not say how much of a path the #include spelled, so every ending counts.
    """
    paths = [path.replace(os.sep, "/").split("/") for path in read]
    rivals = set()
    for folder in search:
        try:
            entries = {"..", *os.listdir(folder)}
        except OSError:
            continue
        for parts in paths:
            starts = (place for place, part in enumerate(parts) if part in entries)
            rivals |= {os.path.join(folder, *parts[start:]) for start in starts}
    return sorted(filter(os.path.isfile, rivals))


def _read_digest(path: str | Path) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return digest(file.read())
    except OSError:
        return None


def _changed(path: str, since: int) -> bool:
    status = os.stat(path)
    return any(since <= at <= time.time_ns() for at in (status.st_mtime_ns, status.st_ctime_ns))
