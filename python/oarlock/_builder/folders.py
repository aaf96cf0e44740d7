"""Where the headers are, and where builds are kept."""

import os
import stat
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from oarlock import _core
from oarlock._builder.request import PathLike, read_paths

_PACKAGE = Path(_core.__file__).parent


def get_include() -> str:
    """The folder that holds oarlock/extension.h and oarlock/abi.h.

    >>> import os
    >>> os.path.isfile(os.path.join(ol.extension.get_include(), "oarlock", "abi.h"))
    True
    """
    return str(_PACKAGE / "include")


def get_cmake_dir() -> str:
    """What CMake needs as `oarlock_DIR`, for `find_package(oarlock)` and `oarlock_add_extension`.

    >>> import os
    >>> "oarlock-config.cmake" in os.listdir(ol.extension.get_cmake_dir())
    True
    """
    return str(_PACKAGE / "cmake")


def get_build_directory() -> str:
    """Where `load` keeps its builds: OARLOCK_EXTENSIONS_DIR, or else the user's cache.

    It may be deleted whenever nothing is building.

    >>> import os
    >>> os.path.isdir(ol.extension.get_build_directory())
    True
    """
    if chosen := os.environ.get("OARLOCK_EXTENSIONS_DIR"):
        return str(_make(Path(chosen)))
    import platformdirs  # Nothing else needs it.

    return str(_make(platformdirs.user_cache_path("oarlock", appauthor=False) / "extensions"))


def private_folder(who: str, name: str, root: PathLike | None) -> Path:
    """An extension's own part of `root`. What it holds gets run, so nobody else may write there."""
    (path,) = read_paths(who, "build_directory", [get_build_directory() if root is None else root])
    folder = _make(_make(Path(path)) / f"oarlock_{name}")
    if sys.platform != "win32":
        for status in (folder.lstat(), folder.stat()):
            is_shared = stat.S_ISDIR(status.st_mode) and status.st_mode & 0o022
            if status.st_uid != os.geteuid() or is_shared:
                raise _core.BuildError(
                    f"{name}: {folder} belongs to another user, or others may write to it, but it "
                    "must be yours alone; remove it, or choose another build_directory"
                )
    return folder


@contextmanager
def building_in(name: str, folder: Path) -> Iterator[None]:
    """For a folder that is read-only or full, or a tool that does not start."""
    try:
        yield
    except OSError as error:
        raise _core.BuildError(
            f"{name}: cannot build in {folder} ({error}); if that is read-only or full, choose "
            "another with build_directory or OARLOCK_EXTENSIONS_DIR"
        ) from error


def _make(folder: Path) -> Path:
    folder = folder.expanduser().absolute()
    with building_in("oarlock.extension", folder):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    return folder
