"""Results of commands, found again by the content of all that went into them."""

import hashlib
import json
import os
import time
from collections.abc import Iterable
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
            return made if unchanged and _read_digest(made) == record["digest"] else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def keep(
        self, key: str, made: Path, read: Iterable[str], started: int, search: Iterable[str] = ()
    ) -> Path:
        """Moves `made` in, under a name of its content, so that new code is a new library.

        `started` is when the command did, in nanoseconds. In the folders of `search`, a file that
        would hide one that was read must stay absent.
        """
        content = _read_digest(made)
        kept = self.folder / f"{made.stem}-{content}{made.suffix}"
        if _read_digest(kept) != content:  # Windows would not replace one that is loaded.
            made.replace(kept)
        digests = {path: _read_digest(path) for path in read}
        # What the command saw of a file that has changed since it started, nobody can tell.
        if None not in digests.values() and not any(_changed(path, started) for path in digests):
            digests |= dict.fromkeys(_absent_rivals(digests, search))
            record = made.with_suffix(".json")
            record.write_text(json.dumps({"read": digests, "made": kept.name, "digest": content}))
            record.replace(self.folder / f"{key}.json")
        return kept


def _absent_rivals(read: Iterable[str], search: Iterable[str]) -> list[str]:
    folders = [os.path.join(folder, "") for folder in search]
    names = {
        path.removeprefix(folder) for path in read for folder in folders if path.startswith(folder)
    }
    rivals = [folder + name for folder in folders for name in names]
    return [path for path in rivals if not os.path.exists(path)]


def _read_digest(path: str | Path) -> str | None:
    try:
        with open(path, "rb", buffering=0) as file:
            return digest(file.read())
    except OSError:
        return None


def _changed(path: str, since: int) -> bool:
    status = os.stat(path)
    return any(since <= at <= time.time_ns() for at in (status.st_mtime_ns, status.st_ctime_ns))
