"""Running commands side by side with no threads, which Python refuses once it is shutting down."""

import os
import subprocess
import tempfile
import time
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from pathlib import Path
from typing import TypeAlias

# It yields each command, is sent that command's status and output, and returns what it made.
Job: TypeAlias = Generator[list[str], tuple[int, str], Path]

_POLL_SECONDS = 0.002


def run_jobs(jobs: Sequence[Job], most: int) -> list[Path]:
    """After a failure, those that have started still finish, so that the cache has their work."""
    made: dict[Job, Path] = {}
    failures: dict[Job, Exception] = {}
    running: dict[Job, _Process] = {}
    waiting = list(jobs)[::-1]

    def advance(job: Job, result: tuple[int, str] | None) -> None:
        try:
            running[job] = _Process(next(job) if result is None else job.send(result))
        except StopIteration as end:
            made[job] = end.value
        except Exception as error:
            failures[job] = error
            waiting.clear()

    def stop_all() -> None:
        for process in running.values():
            process.stop()

    with ExitStack() as stack:
        for job in jobs:
            stack.enter_context(closing(job))
        stack.callback(stop_all)
        while waiting or running:
            if waiting and len(running) < most:
                advance(waiting.pop(), None)
            elif done := next((job for job in running if running[job].is_done()), None):
                advance(done, running.pop(done).result())
            else:
                time.sleep(_POLL_SECONDS)
    if failures:
        raise failures[min(failures, key=jobs.index)]
    return [made[job] for job in jobs]


class _Process:
    def __init__(self, command: list[str]) -> None:
        # A pipe would fill, with nobody reading it.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        try:
            self._child = subprocess.Popen(
                command,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=subprocess.STDOUT,
                # GCC would translate its list of folders.
                env=os.environ | {"LANGUAGE": "en"},
            )
        except BaseException:
            self._output.close()
            raise

    def is_done(self) -> bool:
        return self._child.poll() is not None

    def result(self) -> tuple[int, str]:
        with self._output as output:
            output.seek(0)
            text = output.read().decode(errors="surrogateescape")
        return self._child.returncode, text.replace("\r\n", "\n")

    def stop(self) -> None:
        self._child.kill()
        self._child.wait()
        self._output.close()
