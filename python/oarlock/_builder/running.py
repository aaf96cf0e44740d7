"""Running the compilers, from lists of arguments, and keeping what they make."""

import shlex
import shutil
import sys
import tempfile
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeAlias

import filelock

from oarlock import _core
from oarlock._builder.cache import Cache
from oarlock._builder.compile_inputs import CompileInputs, read_depfile, read_report
from oarlock._builder.compilers import Toolchain, without_short_depfile
from oarlock._builder.gpu_staging import Stage
from oarlock._builder.inputs import Inputs, read_text
from oarlock._builder.link_inputs import LinkInputs, read_trace
from oarlock._builder.processes import Job, run_jobs
from oarlock._builder.request import language_of

_Compilation: TypeAlias = Generator[list[str], tuple[int, str], Inputs]
# From the target, the depfile, and whether it is only to preprocess.
_Command: TypeAlias = Callable[[str, str, bool], list[str]]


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
        return run_jobs([self._compile(*each) for each in keys.items()], _core.num_threads())

    def link(self, objects: list[Path], key: str) -> Path:
        return run_jobs([self._link(list(map(str, objects)), key)], 1)[0]

    def _link(self, objects: list[str], key: str) -> Job:
        target = self._new_folder() / f"{self._name}{self._toolchain.library_suffix}"
        started = time.time_ns()
        command = self._toolchain.link(objects, str(target))
        (traced,) = yield from self._run("linking", command, read_trace)
        others = [path for path in traced if path not in objects]
        inputs = LinkInputs(others, self._toolchain.flags["link"])
        return self._cache.keep(key, target, inputs, started)

    def _compile(self, source: str, key: str) -> Job:
        if found := self._cache.find(key):
            return found
        target = self._new_folder() / f"object{self._toolchain.object_suffix}"
        started = time.time_ns()
        if language_of(source) == "gpu":
            inputs = yield from self._compile_for_gpu(source, target)
        else:
            inputs = yield from self._run_compiler(
                source, target, lambda *rest: self._toolchain.compile(source, *rest)
            )
        return self._cache.keep(key, target, inputs, started)

    def _compile_for_gpu(self, source: str, target: Path) -> _Compilation:
        toolchain, gpu = self._toolchain, self._toolchain.gpu
        assert gpu is not None
        with tempfile.TemporaryDirectory(prefix="oarlock") as name:
            stage = Stage(self._name, Path(name), source)
            includes = [f"-I{path}" for path in toolchain.include_paths]
            flags = [
                *gpu.flags(toolchain.for_windows),
                *toolchain.chips.flags(),
                *stage.flags(includes + without_short_depfile(toolchain.request.gpu_flags)),
            ]

            def command(made: str, depfile: str, preprocesses: bool) -> list[str]:
                step = ["-E"] if preprocesses else ["-MD", "-MT", "object", "-MF", depfile, "-c"]
                return [gpu.compiler, *flags, *step, stage.source, "-o", made]

            made = Path(name, target.name)
            inputs = yield from self._run_compiler(source, made, command, stage)
            shutil.move(made, target)
            return inputs

    def _run_compiler(
        self, source: str, target: Path, command: _Command, stage: Stage | None = None
    ) -> _Compilation:
        depfile = target.with_suffix(".d")
        restore = stage.restore if stage else str
        compiling = command(str(target), str(depfile), False)
        headers, folders = yield from self._run(
            f"compiling {source}", compiling, read_report, restore
        )
        read = headers + read_depfile(self._name, depfile)
        inputs = CompileInputs(
            source,
            stage.headers(read) if stage else read,
            [*self._toolchain.include_paths, *map(restore, folders)],
            self._toolchain.flags["gpu" if stage else "host"],
            self._cache.folder,
        )
        if inputs.may_embed_files:
            text = target.with_suffix(".i")
            preprocessing = command(str(text), str(depfile), True)
            yield from self._run(f"preprocessing {source}", preprocessing, read_report, restore)
            inputs.add_embedded_files(read_text(text))
        return inputs

    def _new_folder(self) -> Path:
        """Of a new name, since the compilers of a builder that was killed may still be writing."""
        return Path(tempfile.mkdtemp(dir=self._work))

    def _run(
        self,
        step: str,
        command: list[str],
        read: Callable[[str], Any],
        restore: Callable[[str], str] = str,
    ) -> Generator[list[str], tuple[int, str], Any]:
        """`read` parts the output into lists of paths, which are returned, and the messages."""
        if self._verbose:
            print(shlex.join(command), file=sys.stderr)
        status, output = yield command
        *paths, messages = read(output)
        messages = restore(messages).encode(errors="surrogateescape").decode(errors="replace")
        if status != 0:
            raise _core.BuildError(
                f"{self._name}: {step} failed:\n{messages}\n"
                f"The command, which gave {status}: {shlex.join(command)}"
            )
        if self._verbose:
            print(messages, end="", file=sys.stderr)
        return paths
