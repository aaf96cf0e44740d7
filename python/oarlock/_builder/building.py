"""From a user's arguments to a library, doing only what the cache lacks."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from oarlock import _core
from oarlock._builder.cache import Cache, key_of
from oarlock._builder.compilers import Toolchain, find_toolchain
from oarlock._builder.folders import building_in, private_folder
from oarlock._builder.identity import VARIABLES, identify_processor, identify_programs
from oarlock._builder.request import (
    PathLike,
    Request,
    Texts,
    language_of,
    read_name,
    read_paths,
    read_sources,
    read_texts,
)


def build(
    name: str,
    sources: PathLike | Iterable[PathLike],
    *,
    extra_cxx_cflags: Texts = None,
    extra_cuda_cflags: Texts = None,
    extra_ldflags: Texts = None,
    extra_include_paths: Texts = None,
    extra_library_paths: Texts = None,
    build_directory: PathLike | None = None,
    verbose: bool = False,
) -> str:
    """As `load`, but return the library's path without loading it. CXX may be a cross compiler.

    >>> ol.extension.build("mine", ["examples/custom_op/leaky_relu.cc"]).endswith((".so", ".dll"))
    True
    """
    who = "extension.load"
    request = Request(
        name=read_name(who, name),
        sources=read_sources(who, sources),
        cxx_flags=read_texts(who, "extra_cxx_cflags", extra_cxx_cflags),
        gpu_flags=read_texts(who, "extra_cuda_cflags", extra_cuda_cflags),
        link_flags=read_texts(who, "extra_ldflags", extra_ldflags),
        include_paths=read_paths(who, "extra_include_paths", extra_include_paths),
        library_paths=read_paths(who, "extra_library_paths", extra_library_paths),
    )
    folder = private_folder(who, name, build_directory)
    with building_in(name, folder):
        return str(_build_library(request, folder, verbose))


def _build_library(request: Request, folder: Path, verbose: bool) -> Path:
    toolchain = find_toolchain(request)
    cache = Cache(folder)
    keys = _Keys(toolchain, cache)
    objects = [cache.find(keys.of_object(source)) for source in request.sources]
    found = [path for path in objects if path is not None]
    if found == objects and (library := cache.find(keys.of_library(found))):
        if verbose:
            print(f"{request.name}: {library} is up to date", file=sys.stderr)
        return library

    from oarlock._builder.running import Runner  # Its imports take longer than a cached load.

    runner = Runner(toolchain, cache, verbose)
    with runner.locked():
        cache.digest_of.cache_clear()
        found = runner.compile({source: keys.of_object(source) for source in request.sources})
        key = keys.of_library(found)
        return cache.find(key) or runner.link(found, key)


class _Keys:
    """What is known of a command before it runs. The cache's record has the rest."""

    def __init__(self, toolchain: Toolchain, cache: Cache) -> None:
        self._toolchain = toolchain
        self._cache = cache
        words = [word for flags in toolchain.flags.values() for word in flags.words]
        self._shared = (
            _core.ABI_VERSION,
            identify_programs(toolchain.host_programs()),
            [os.environ.get(name) for name in VARIABLES],
            any(word.endswith(("=native", "-xHost")) for word in words) and identify_processor(),
        )

    def of_object(self, source: str) -> str:
        toolchain, content = self._toolchain, self._cache.digest_of(source)
        if language_of(source) != "gpu":
            return key_of(self._shared, toolchain.compile(source, "", ""), content)
        assert toolchain.gpu is not None
        return key_of(
            self._shared,
            identify_programs(toolchain.gpu.programs(toolchain.flags["gpu"])),
            toolchain.gpu.flags(toolchain.for_windows),
            (toolchain.chips.named, toolchain.chips.present),
            (toolchain.include_paths, toolchain.request.gpu_flags, source, content),
        )

    def of_library(self, objects: list[Path]) -> str:
        return key_of(self._shared, self._toolchain.link([path.name for path in objects], ""))
