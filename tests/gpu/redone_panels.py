"""The attention kernels do a panel again by rows if its sums are not finite, which would also hide
a fault. So they count such panels.

As a script, this is the `oarlock` command, but it fails if a panel was redone on finite input.
"""

import contextlib
import ctypes
import os
import sys
from pathlib import Path
from typing import NamedTuple

from oarlock import _core, cli


class Counts(NamedTuple):
    all: int
    # Their inputs were finite, and none of their queries was recounted.
    unexplained: int


def read_counts():
    """On GPU 0, since the library was loaded. It waits for all that is queued there."""
    folder = Path(_core.__file__).parent
    path = os.environ.get("OARLOCK_TEST_GPU") or next(folder.glob("oarlock_*.so"))
    read = ctypes.CDLL(str(path)).oarlock_count_redone_panels
    read.restype = ctypes.c_bool
    counts = (ctypes.c_uint64 * 2)()
    if not read(0, counts):
        raise RuntimeError("cannot count the redone panels: GPU 0 is missing, or has failed")
    return Counts(*counts)


class Watch:
    def __init__(self):
        self.last = read_counts()

    def take(self):
        """The counts since the last call."""
        before, self.last = self.last, read_counts()
        return Counts(*(now - then for now, then in zip(self.last, before, strict=True)))


@contextlib.contextmanager
def watching():
    """Fails if a panel is redone on finite input, unless the caller has taken that count."""
    watch = Watch()
    yield watch
    if count := watch.take().unexplained:
        raise AssertionError(f"{count} panels of attention were redone by rows on finite input")


def main(arguments=None):
    with watching():
        return cli.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
