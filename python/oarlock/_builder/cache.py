"""Results of commands, found again by the content of all that went into them."""

import functools
import json
from pathlib import Path
from typing import Any

from oarlock._builder.inputs import Inputs, are_unchanged, digest, read_digest


def key_of(*parts: Any) -> str:
    return digest(json.dumps(parts).encode())


class Cache:
    """Each entry is a record of a command's inputs, and of the file that it made.

    Files appear whole and records after them, so reading needs no lock.
    """

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        # Each file is read once, until this is cleared.
        self.digest_of = functools.cache(read_digest)

    def find(self, key: str) -> Path | None:
        try:
            record = json.loads((self.folder / f"{key}.json").read_bytes())
            made = self.folder / record["made"]
            unchanged = are_unchanged(record, self.digest_of)
            return made if unchanged and read_digest(made) == record["digest"] else None
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return None

    def keep(self, key: str, made: Path, inputs: Inputs, started: int) -> Path:
        """Moves `made` in, under a name of its content, so that new code is a new library.

        `started` is when the command did, in nanoseconds.
        """
        content = read_digest(made)
        kept = self.folder / f"{made.stem}-{content}{made.suffix}"
        if read_digest(kept) != content:  # Windows would not replace one that is loaded.
            made.replace(kept)
        if record := inputs.record(started):
            partial = made.with_suffix(".json")
            partial.write_text(json.dumps({**record, "made": kept.name, "digest": content}))
            partial.replace(self.folder / f"{key}.json")
        return kept
