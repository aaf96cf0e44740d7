"""Users' own operators and devices: building them from C, C++ and CUDA, and loading them."""

from typing import TYPE_CHECKING, Any

from oarlock._builder.building import build
from oarlock._builder.folders import get_build_directory, get_cmake_dir, get_include
from oarlock._core import BuildError
from oarlock.extension._loading import load, load_inline, load_library

if TYPE_CHECKING:
    from oarlock.extension._setuptools import BuildExtension, CppExtension, CUDAExtension

__all__ = [
    "BuildError",
    "BuildExtension",
    "CUDAExtension",
    "CppExtension",
    "build",
    "get_build_directory",
    "get_cmake_dir",
    "get_include",
    "load",
    "load_inline",
    "load_library",
]


def __getattr__(name: str) -> Any:
    """Only a setup.py needs setuptools."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from oarlock.extension import _setuptools

    return getattr(_setuptools, name)
