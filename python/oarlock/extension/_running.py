"""Running the compilers, from lists of arguments, and keeping what they make."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import filelock

from oarlock import _core
from oarlock.extension._cache import Cache
from oarlock.extension._compilers import Toolchain
from oarlock.extension._gpu_staging import Stage
from oarlock.extension._request import language_of


class Runner:
    def __init__(self, toolchain: Toolchain, cache: Cache, verbose: bool) -> None:
        self._toolchain = toolchain
        self._name = toolchain.request.name
        self._cache = cache
        self._verbose = verbose
        self._work = cache.folder / "work"

    @contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of this lock when its holder dies, so none is ever stale."""
        with filelock.FileLock(self._cache.folder / "lock"):
            self._work.mkdir(exist_ok=True)
            try:
                yield
            finally:
                shutil.rmtree(self._work, ignore_errors=True)

    def compile(self, keys: dict[str, str]) -> list[Path]:
        """The object for each source, given its key."""
        with ThreadPoolExecutor(_core.num_threads()) as pool:
            return list(pool.map(self._compile, keys, keys.values()))

    def link(self, objects: list[Path], key: str) -> Path:
        target = self._new_folder() / f"{self._name}{self._toolchain.library_suffix}"
        started = time.time_ns()
        self._report(
            "linking", self._run(self._toolchain.link(list(map(str, objects)), str(target)))
        )
        return self._cache.keep(key, target, [], started)

    def _compile(self, source: str, key: str) -> Path:
        if found := self._cache.find(key):
            return found
        target = self._new_folder() / f"object{self._toolchain.object_suffix}"
        started = time.time_ns()
        if language_of(source) == "gpu":
            read = self._compile_for_gpu(source, target)
        else:
            depfile = target.with_suffix(".d")
            command = self._toolchain.compile(source, str(target), str(depfile))
            self._report(f"compiling {source}", self._run(command))
            read = self._dependencies(depfile)
        search = self._toolchain.search_path(source)
        return self._cache.keep(key, target, [source, *read], started, search)

    def _compile_for_gpu(self, source: str, target: Path) -> list[str]:
        toolchain = self._toolchain
        assert toolchain.gpu is not None
        with tempfile.TemporaryDirectory(prefix="oarlock") as name:
            folder = Path(name)
            stage = Stage(self._name, folder, source)
            includes = [f"-I{path}" for path in toolchain.include_paths]
            made, depfile = folder / target.name, folder / "object.d"
            command = [
                toolchain.gpu.compiler,
                *toolchain.gpu.flags(toolchain.for_windows),
                *stage.flags(includes + toolchain.request.gpu_flags),
                *("-MD", "-MT", "object", "-MF", str(depfile), "-c", stage.source, "-o", str(made)),
            ]
            status, output = self._run(command)
            self._report(f"compiling {source}", (status, stage.restore(output)))
            shutil.move(made, target)
            return stage.headers(self._dependencies(depfile))

    def _new_folder(self) -> Path:
        """Of a new name, since the compilers of a builder that was killed may still be writing."""
        return Path(tempfile.mkdtemp(dir=self._work))

    def _run(self, command: list[str]) -> tuple[int, str]:
        if self._verbose:
            print(shlex.join(command), file=sys.stderr)
        try:
            done = subprocess.run(
                command,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
                errors="replace",
            )
        except OSError as error:
            return 1, str(error)
        failure = f"\nThe command, which gave {done.returncode}: {shlex.join(command)}"
        return done.returncode, done.stdout + (failure if done.returncode else "")

    def _report(self, step: str, result: tuple[int, str]) -> None:
        status, output = result
        if status != 0:
            raise _core.BuildError(f"{self._name}: {step} failed:\n{output}")
        if self._verbose:
            print(output, end="", file=sys.stderr)

    def _dependencies(self, depfile: Path) -> list[str]:
        """From the first rule of a depfile, in which Make's escapes stand for spaces, # and $."""
        if not depfile.exists():
            raise _core.BuildError(
                f"{self._name}: the compiler made no list of headers; it must take GCC's flags, "
                "or be clang-cl, and no flag may redirect its output"
            )
        text = re.sub(r"\\\r?\n", " ", os.fsdecode(depfile.read_bytes()))
        rule = text.partition(":")[2].partition("\n")[0]
        words = re.findall(r"(?:\\[ \t]|[^ \t\r])+", rule)
        return [re.sub(r"\\([ \t#])|\$(\$)", r"\1\2", word) for word in words]
