"""Extensions for the tests to build."""

import os
import shlex
from pathlib import Path

import oarlock as ol

ROOT = Path(__file__).parents[2]
EXTENSIONS = ROOT / "tests/extensions"
LEAKY_RELU = [ROOT / "examples/custom_op" / name for name in ("leaky_relu.cc", "leaky_relu.cu")]
AWKWARD = 'it\'s a "$(touch ran)" `touch ran` é,#; $HOME'

# C and C++ alike, and quick to compile. `constant()` returns the macro VALUE.
CONSTANT = """
#include <oarlock/abi.h>
static OarlockError* run(const OarlockCall* call) {
  *(int64_t*)call->outputs[0].parts->data = (VALUE);
  return 0;
}
uint32_t oarlock_abi_version(void) { return OARLOCK_ABI_VERSION; }
OarlockError* oarlock_define(const OarlockHost* host, OarlockLibrary* library) {
  const OarlockOperand y = {sizeof(y), "y", "", {0, 0, 0}, 0, 0};
  const OarlockKernel kernel = {sizeof(kernel), OARLOCK_CPU, {OARLOCK_INT, 64, 1}, 0, run, 0};
  host->add_operator(library, "constant", "");
  host->add_output(library, "constant", &y);
  host->add_kernel(library, "constant", &kernel);
  return 0;
}
"""


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text, encoding="utf-8")
    return path


def constant(path, preamble):
    return write(path, f"{preamble}\n{CONSTANT}")


class Compiler:
    """The real one, behind a script that counts its runs. `after` is shell for after each."""

    def __init__(self, folder):
        self.path, self.log = folder / "compiler", folder / "runs"
        self.real = os.environ.get("CXX", "c++")
        self.script()

    def script(self, before=":", after=":"):
        log = shlex.quote(str(self.log))
        lines = f"echo >> {log}", before, f'{self.real} "$@" || exit', after
        write(self.path, "#!/bin/sh\n" + "\n".join(lines)).chmod(0o755)

    def runs(self):
        """Since it was last asked."""
        count = len(self.log.read_text()) if self.log.exists() else 0
        self.log.unlink(missing_ok=True)
        return count


def value_of(*sources, **options):
    return ol.extension.load("k", sources, **options).constant()


def rewrite_keeping_size_and_time(path, text):
    before = path.stat()
    path.write_text(text)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
