"""Extensions in a wheel. Each becomes a library, and a module that loads it when imported."""

import os
import shlex
import shutil
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from setuptools import Extension
from setuptools.command.build_ext import build_ext

from oarlock._builder.building import build
from oarlock._builder.request import PathLike, read_name, read_texts

_SUFFIX = ".dll" if sys.platform == "win32" else ".so"
_LOADER = '''"""Made by oarlock.extension.BuildExtension."""

from pathlib import Path as _Path

from oarlock.extension import load_library as _load_library

_operators = _load_library(_Path(__file__).with_name({library!a}), __name__)
__all__ = _operators.__all__
globals().update({{_name: getattr(_operators, _name) for _name in __all__}})
'''


class CppExtension(Extension):
    """For `setup(ext_modules=[...], cmdclass={"build_ext": BuildExtension})`.

    It takes setuptools' arguments. `extra_compile_args` is a list for the C and C++ sources, or a
    dictionary with the keys "cxx" and "nvcc". `define_macros` reach every source.

    >>> ol.extension.CppExtension("my_package.ops", ["leaky_relu.cc"]).sources
    ['leaky_relu.cc']
    """

    def __init__(
        self,
        name: str,
        sources: Iterable[PathLike],
        *,
        extra_compile_args: Iterable[str] | Mapping[str, Iterable[str]] = (),
        **options: Any,
    ) -> None:
        who = type(self).__name__
        for part in name.split(".") if isinstance(name, str) else [name]:
            read_name(who, part)
        given = extra_compile_args
        flags = dict(given) if isinstance(given, Mapping) else {"cxx": given}
        if flags.keys() - {"cxx", "nvcc"}:
            raise ValueError(
                f"{who}: extra_compile_args has the keys {list(flags)}, but may have cxx and nvcc"
            )
        self.gpu_flags = read_texts(who, "extra_compile_args", flags.get("nvcc"))
        cxx_flags = read_texts(who, "extra_compile_args", flags.get("cxx"))
        paths = read_texts(who, "sources", sources)
        super().__init__(name, paths, extra_compile_args=cxx_flags, **options)


class CUDAExtension(CppExtension):
    """A `CppExtension` by the name that frameworks use. The .cu sources alone make it one for GPUs.

    >>> ol.extension.CUDAExtension("ops", ["a.cu"], extra_compile_args={"nvcc": ["-O2"]}).gpu_flags
    ['-O2']
    """


class BuildExtension(build_ext):
    """Builds each `CppExtension` and `CUDAExtension` as `load` would, and any other as usual.

    >>> ol.extension.BuildExtension.__base__.__name__
    'build_ext'
    """

    def get_ext_filename(self, fullname: str) -> str:
        """With a prefix, so that Python imports the loader, and not the library itself."""
        if not isinstance(self.ext_map.get(fullname), CppExtension):
            return str(super().get_ext_filename(fullname))  # type: ignore[no-untyped-call]
        *packages, name = fullname.split(".")
        return os.path.join(*packages, f"oarlock-{name}{_SUFFIX}")

    def build_extension(self, ext: Extension) -> None:
        if not isinstance(ext, CppExtension):
            return super().build_extension(ext)
        macros = [
            f"-D{name}" if text is None else f"-D{name}={text}" for name, text in ext.define_macros
        ]
        macros += [f"-U{name}" for name in ext.undef_macros]
        is_msvc = self.compiler.compiler_type == "msvc"
        spell_folder, spell_library = ("/LIBPATH:{}", "{}.lib") if is_msvc else ("-L{}", "-l{}")
        library = build(
            ext.name.rpartition(".")[2],
            ext.sources,
            extra_cxx_cflags=_flags_in("CPPFLAGS", "CXXFLAGS") + macros + ext.extra_compile_args,
            extra_cuda_cflags=macros + ext.gpu_flags,
            extra_ldflags=[
                *_flags_in("LDFLAGS"),
                *ext.extra_objects,
                # As extra_library_paths, they would be searched wherever the wheel is installed.
                *map(spell_folder.format, ext.library_dirs),
                *map(spell_library.format, ext.libraries),
                *(f"-Wl,-rpath,{folder}" for folder in ext.runtime_library_dirs),
                *ext.extra_link_args,
            ],
            extra_include_paths=ext.include_dirs,
            build_directory=self.build_temp,
            verbose=bool(self.verbose),
        )
        target = Path(self.get_ext_fullpath(ext.name))
        target.parent.mkdir(parents=True, exist_ok=True)
        target.unlink(missing_ok=True)  # A process may have the old one loaded.
        shutil.copy(library, target)
        loader = _LOADER.format(library=target.name)
        Path(_loader_of(str(target))).write_text(loader, encoding="ascii")
        return None

    def copy_extensions_to_source(self) -> None:
        self.force = True  # Or setuptools would judge by the files' times.
        super().copy_extensions_to_source()
        for built, in_place in self.get_output_mapping().items():
            if built.endswith(".py") and os.path.exists(built):
                self.copy_file(built, in_place)

    def get_output_mapping(self) -> dict[str, str]:
        mapping = super().get_output_mapping()
        ours = [built for built in mapping if Path(built).name.startswith("oarlock-")]
        return mapping | {_loader_of(built): _loader_of(mapping[built]) for built in ours}


def _flags_in(*variables: str) -> list[str]:
    """Distributions and conda set these, and setuptools honours them."""
    return [flag for name in variables for flag in shlex.split(os.environ.get(name, ""))]


def _loader_of(library: str) -> str:
    path = Path(library)
    return str(path.with_name(path.stem.removeprefix("oarlock-") + ".py"))
