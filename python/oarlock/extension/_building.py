"""From sources to a library, doing only what the cache lacks."""

import os
import re
import sys
from pathlib import Path

from oarlock import _core
from oarlock.extension._cache import Cache, key_of
from oarlock.extension._compilers import Toolchain, find_toolchain, identity
from oarlock.extension._request import Request, language_of, values_of

# These change what a compiler reads, or does.
_VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "INCLUDE", "LIB", "SDKROOT"),
    *("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN", "HIPCC_COMPILE_FLAGS_APPEND"),
)


def build_library(request: Request, folder: Path, verbose: bool) -> Path:
    toolchain = find_toolchain(request)
    cache = Cache(folder)
    objects = [cache.find(_compile_key(toolchain, cache, source)) for source in request.sources]
    found = [path for path in objects if path is not None]
    if found == objects and (library := cache.find(_link_key(toolchain, cache, found))):
        if verbose:
            print(f"{request.name}: {library} is up to date", file=sys.stderr)
        return library

    from oarlock.extension._running import Runner  # Its imports take longer than a cached load.

    runner = Runner(toolchain, cache, verbose)
    with runner.locked():
        cache.forget()
        keys = {source: _compile_key(toolchain, cache, source) for source in request.sources}
        found = runner.compile(keys)
        key = _link_key(toolchain, cache, found)
        return cache.find(key) or runner.link(found, key)


def _compile_key(toolchain: Toolchain, cache: Cache, source: str) -> str:
    gpu = toolchain.gpu
    if gpu is not None and language_of(source) == "gpu":
        own = gpu.flags(toolchain.for_windows)
        command = [gpu.compiler, *own, *toolchain.include_paths, *toolchain.request.gpu_flags]
    else:
        command = toolchain.compile(source, "", "")
    programs = [*toolchain.command, command[0]]
    # GCC lists a system header by its real path, which would hide a link that has moved.
    folders = list(map(os.path.realpath, toolchain.search_path(source)))
    return _key(
        command, programs, source, cache.digest_of(source), folders, _files_named(cache, command)
    )


def _link_key(toolchain: Toolchain, cache: Cache, objects: list[Path]) -> str:
    command = toolchain.link([path.name for path in objects], "")
    contents = [cache.digest_of(path) for path in _linked_files(toolchain.request)]
    return _key(command, toolchain.command, contents, _files_named(cache, command))


def _linked_files(request: Request) -> list[str]:
    """Any that the flags may mean, since not every linker can list the ones that it read."""
    words = []
    for flag in request.link_flags:
        words += flag.split(",")[1:] if flag.startswith("-Wl,") else [flag]
    folders = ["", *request.library_paths, *values_of(words, "-L", "/LIBPATH:"), "/usr/local/lib"]
    for variable in ("LIBRARY_PATH", "LIB"):
        folders += os.environ.get(variable, "").split(os.pathsep)
    names = [re.sub("^(@|-[^=]*=)", "", word) for word in words]
    names += [name[1:] if name[:1] == ":" else f"lib{name}.a" for name in values_of(words, "-l")]
    paths = [os.path.join(folder, name) for folder in folders for name in names]
    return list(filter(os.path.isfile, paths))


def _files_named(cache: Cache, command: list[str]) -> list[str | None]:
    """The content of files that hold more flags."""
    return [cache.digest_of(word[1:]) for word in command if word.startswith("@")]


def _key(command: list[str], programs: list[str], *content: object) -> str:
    variables = [os.environ.get(name) for name in _VARIABLES]
    return key_of(_core.ABI_VERSION, command, identity(programs), variables, content)
