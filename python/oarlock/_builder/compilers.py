"""Finding the compilers, and their command lines."""

import functools
import glob
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from typing import NamedTuple

from oarlock._builder.chips import Chips
from oarlock._builder.flags import Flags, read_flags, split
from oarlock._builder.folders import get_include
from oarlock._builder.request import Request, absolute, language_of
from oarlock._core import BuildError

_NO_COMPILER = {
    "win32": "Install LLVM, for clang-cl, with Visual Studio's build tools; or MinGW-w64",
    "darwin": "Run `xcode-select --install`",
}.get(sys.platform, "Install GCC 11 or Clang 14 or later, as with `apt install g++`")
# The headers that were read, whatever another flag does to the depfile, and the folders searched.
_REPORT = "-H", "-Xpreprocessor", "-v"
_SHORT_DEPFILE = (
    "-MMD",
    "--write-user-dependencies",
    "--generate-nonsystem-dependencies-with-compile",
)
_GPU_FLAG_VARIABLES = "NVCC_PREPEND_FLAGS", "NVCC_APPEND_FLAGS", "HIPCC_COMPILE_FLAGS_APPEND"


class Gpu(NamedTuple):
    """The toolkit that builds .cu files."""

    is_hip: bool
    compiler: str

    @classmethod
    def find(cls, who: str) -> "Gpu":
        choice = os.environ.get("OARLOCK_GPU") or "cuda"
        if choice not in ("cuda", "hip"):
            raise ValueError(f"{who}: OARLOCK_GPU is {choice!r}, but must be cuda or hip")
        is_hip = choice == "hip"
        name, toolkit = ("hipcc", "ROCm") if is_hip else ("nvcc", "the CUDA toolkit")
        variables = ("ROCM_PATH", "HIP_PATH") if is_hip else ("CUDA_HOME", "CUDA_PATH")
        homes = [os.path.join(os.environ[each], "bin") for each in variables if os.getenv(each)]
        usual = "/opt/rocm/bin" if is_hip else "/usr/local/cuda/bin"
        places = homes[:1] or [os.environ.get("PATH", ""), usual]
        compiler = shutil.which(name, path=os.pathsep.join(places))
        if compiler is None:
            searched = homes[0] if homes else "PATH"
            raise BuildError(
                f"{who}: a .cu source needs {name}, which is not in {searched}. "
                f"Install {toolkit} or set {variables[0]} to it, or leave the .cu sources out. "
                "OARLOCK_GPU chooses between cuda and hip."
            )
        return cls(is_hip, absolute(compiler))

    @property
    def macro(self) -> str:
        return "OARLOCK_WITH_HIP" if self.is_hip else "OARLOCK_WITH_CUDA"

    def folders(self, *names: str) -> list[str]:
        """Those that the toolkit has, unless they are the system's own."""
        root = os.path.dirname(os.path.dirname(os.path.realpath(self.compiler)))
        # conda keeps them only under targets/.
        roots = [root, *glob.glob(os.path.join(glob.escape(root), "targets", "*"))[:1]]
        paths = [os.path.join(each, name) for each in roots for name in names]
        return [] if root == "/usr" else [path for path in paths if os.path.isdir(path)]

    def programs(self, flags: Flags) -> list[str]:
        """With the compilers that it may run."""
        if self.is_hip:
            folders = [os.environ.get("HIP_CLANG_PATH", ""), *self.folders("llvm/bin")]
            return [self.compiler, *(os.path.join(folder, "clang++") for folder in folders)]
        hosts = [os.environ.get("NVCC_CCBIN", ""), *flags.values("-ccbin", "--compiler-bindir")]
        return [self.compiler, *hosts, *(os.path.join(host, "gcc") for host in hosts)]

    def flags(self, for_windows: bool) -> list[str]:
        if for_windows:
            own = [] if self.is_hip else ["-Xcompiler=/MD"]
        else:
            own = ["-fPIC", "-fvisibility=hidden"]
            own += _REPORT
            own = own if self.is_hip else [f"-Xcompiler={flag}" for flag in own]
        return ["-std=c++20", "-O3", *own, f"-D{self.macro}"]


class Toolchain:
    """GCC and Clang, MinGW's included. One driver compiles C and C++, and links."""

    object_suffix = ".o"

    def __init__(self, command: list[str], request: Request, gpu: Gpu | None) -> None:
        self.command = command
        self.request = request
        self.gpu = gpu
        names = " ".join(map(os.path.basename, command))
        self.for_windows = sys.platform == "win32" or bool(re.search("mingw|clang-cl", names))
        self.library_suffix = ".dll" if self.for_windows else ".so"
        self._is_clang = "clang" in names
        self.include_paths = [*request.include_paths, get_include()]

    @functools.cached_property
    def flags(self) -> dict[str, Flags]:
        """All that the user gave to the "host" compiler, the "gpu" compiler and the "link"."""
        request, own = self.request, self.command[1:]
        added = [flag for name in _GPU_FLAG_VARIABLES for flag in split(os.environ.get(name, ""))]
        folders = [f"-L{folder}" for folder in self._library_paths()]
        return {
            "host": read_flags(own + request.cxx_flags),
            "gpu": read_flags(added + request.gpu_flags if self.gpu else []),
            "link": read_flags(own + folders + request.link_flags),
        }

    @functools.cached_property
    def chips(self) -> Chips:
        assert self.gpu is not None
        return Chips(self.request.name, self.gpu.is_hip, self.gpu.compiler, self.flags["gpu"])

    def host_programs(self) -> list[str]:
        """With those that the compiler may run."""
        linkers = self.flags["link"].values("-fuse-ld=", "--ld-path=")
        tools = ["as", "ld", *(f"ld.{name}" for name in linkers)]
        prefixes = [*self.flags["host"].values("-B"), *self.flags["link"].values("-B")]
        chosen = [os.path.join(x, name) for x in prefixes for name in (*tools, "cc1", "cc1plus")]
        return [*self.command, *tools, *linkers, *chosen]

    def compile(
        self, source: str, target: str, depfile: str, preprocesses: bool = False
    ) -> list[str]:
        language = language_of(source)
        if not self.for_windows:
            own = ["-fPIC", "-fvisibility=hidden"]
        else:
            # GCC spills vectors as if the stack were aligned for them, which on Windows it is not.
            own = [] if self._is_clang else ["-Wa,-muse-unaligned-vector-move"]
        return [
            *self.command,
            *(["-std=c++20"] if language == "c++" else []),
            # It changes no result, and lets GCC vectorise a loop that has a condition.
            *("-O3", "-fno-trapping-math", *own),
            *self._users_flags(language),
            *("-MD", "-MT", "object", "-MF", depfile, *_REPORT),
            *("-E" if preprocesses else "-c", "-x", language, source, "-o", target),
        ]

    def link(self, objects: Sequence[str], target: str) -> list[str]:
        command = [*self.command, "-shared", "-Wl,-t", *objects, "-o", target]
        for folder in self._library_paths():
            command.append(f"-L{folder}")
            if not self.for_windows:
                command += ["-Xlinker", "-rpath", "-Xlinker", folder]
        if self.for_windows:
            command.append("-static")
        elif sys.platform != "darwin":
            command += ["-pthread", "-Wl,--no-undefined"]
        libraries = self._gpu_libraries()
        if "cudart_static" in libraries and not self.for_windows:
            libraries += ["dl", "rt"]
        return [*command, *self.request.link_flags, *(f"-l{name}" for name in libraries)]

    def _users_flags(self, language: str) -> list[str]:
        flags = without_short_depfile(self.request.cxx_flags)
        if language == "c":
            flags = [flag for flag in flags if not re.match(r"[-/]std[=:](c|gnu)\+\+", flag)]
        folders = self.include_paths + (self.gpu.folders("include") if self.gpu else [])
        macros = [f"-D{self.gpu.macro}"] if self.gpu else []
        return [*macros, *(f"-I{folder}" for folder in folders), *flags]

    def _library_paths(self) -> list[str]:
        own = self.gpu.folders("lib64", "lib", "lib/x64") if self.gpu else []
        return self.request.library_paths + own

    def _gpu_libraries(self) -> list[str]:
        if self.gpu is None:
            return []
        # CUDA's runtime is linked statically, so the library loads where there is no driver.
        return ["amdhip64" if self.gpu.is_hip else "cudart_static"]


class ClangCl(Toolchain):
    object_suffix = ".obj"

    def compile(
        self, source: str, target: str, depfile: str, preprocesses: bool = False
    ) -> list[str]:
        language = language_of(source)
        return [
            *self.command,
            *(["/std:c++20", "/EHsc", "/TP"] if language == "c++" else ["/TC"]),
            *("/nologo", "/O2", "/MD"),
            *self._users_flags(language),
            *(f"/clang:{flag}" for flag in ("-MD", "-MTobject", f"-MF{depfile}")),
            *("-Xclang", "-v"),
            *(("/P", f"/Fi{target}") if preprocesses else ("/c", f"/Fo{target}")),
            *("--", source),
        ]

    def link(self, objects: Sequence[str], target: str) -> list[str]:
        return [
            *self.command,
            *("/nologo", "/LD", "-fuse-ld=lld", f"/Fe{target}"),
            # When cross-compiling, a path such as /opt/a.obj would pass for an option.
            *(re.sub("^/", "/./", path) for path in objects),
            "/link",
            *(f"/LIBPATH:{folder}" for folder in self._library_paths()),
            *self.request.link_flags,
            *(f"{name}.lib" for name in self._gpu_libraries()),
        ]


def find_toolchain(request: Request) -> Toolchain:
    """CXX, or else the first compiler on the path."""
    who = request.name
    chosen = os.environ.get("CXX", "").strip()
    usual = ("clang-cl", "g++") if sys.platform == "win32" else ("c++", "g++", "clang++")
    if chosen:
        words = [chosen] if shutil.which(chosen) else shlex.split(chosen)
    else:
        words = list(filter(shutil.which, usual))[:1]
    program = shutil.which(words[0]) if words else None
    if program is None:
        found = f"CXX is {chosen!r}, which is" if chosen else f"{', '.join(usual)} are"
        raise BuildError(
            f"{who}: there is no C++ compiler: {found} not on the path. {_NO_COMPILER}, "
            "or set CXX to one."
        )
    has_gpu_sources = any(language_of(source) == "gpu" for source in request.sources)
    kind = ClangCl if any("clang-cl" in os.path.basename(word) for word in words) else Toolchain
    return kind(
        [absolute(program), *words[1:]], request, Gpu.find(who) if has_gpu_sources else None
    )


def without_short_depfile(flags: list[str]) -> list[str]:
    """-MMD would leave system headers out of the list of what was read."""
    pairs = zip(["", *flags], flags, strict=False)
    return [flag for before, flag in pairs if flag not in _SHORT_DEPFILE or before.startswith("-X")]
