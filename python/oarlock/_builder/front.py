"""From a user's arguments to a built library."""

from collections.abc import Iterable
from pathlib import Path

from oarlock._builder.building import build_library
from oarlock._builder.folders import building_in, get_build_directory, private_folder
from oarlock._builder.request import (
    PathLike,
    Request,
    Texts,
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
    folder = folder_for(who, name, build_directory)
    with building_in(name, folder):
        return str(build_library(request, folder, verbose))


def folder_for(who: str, name: str, root: PathLike | None) -> Path:
    (path,) = read_paths(who, "build_directory", [get_build_directory() if root is None else root])
    return private_folder(Path(path), name)
