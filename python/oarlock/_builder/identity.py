"""What tells one toolchain and machine from another, without starting a program."""

import os
import re
import shutil
from collections.abc import Iterable

from oarlock._builder.inputs import read_text

# They stand on the path under a compiler's name, and run the next program of that name.
_LAUNCHERS = "ccache", "sccache", "distcc", "icecc"
_LONGEST_SCRIPT = 4096

# These change what a compiler reads, or does.
VARIABLES = (
    *("CPATH", "C_INCLUDE_PATH", "CPLUS_INCLUDE_PATH", "LIBRARY_PATH", "INCLUDE", "LIB", "SDKROOT"),
    *("COMPILER_PATH", "GCC_EXEC_PREFIX", "LD_RUN_PATH", "SOURCE_DATE_EPOCH", "CL", "_CL_"),
    *("CCC_OVERRIDE_OPTIONS", "MACOSX_DEPLOYMENT_TARGET", "DEVELOPER_DIR"),
    *("NVCC_APPEND_FLAGS", "NVCC_PREPEND_FLAGS", "NVCC_CCBIN"),
    *("HIPCC_COMPILE_FLAGS_APPEND", "HIP_CLANG_PATH", "HIP_PLATFORM", "HIP_DEVICE_LIB_PATH"),
)


def identify_programs(words: Iterable[str]) -> list[tuple[str, int, int]]:
    """Those of the words that are programs, and those that they hand their work to."""
    found = {}
    waiting = list(words)
    for word in waiting:
        path = shutil.which(word)
        if path is None or (real := os.path.realpath(path)) in found:
            continue
        status = os.stat(real)
        found[real] = real, status.st_size, status.st_mtime_ns
        if os.path.basename(real) in _LAUNCHERS:
            waiting += [os.path.join(x, os.path.basename(word)) for x in os.get_exec_path()]
        elif status.st_size <= _LONGEST_SCRIPT:
            waiting += _words_of_script(read_text(real))
    return list(found.values())


def identify_processor() -> str:
    """For -march=native. Where the system does not describe it, the machine's name stands in."""
    import platform  # Nothing else needs it.

    first = read_text("/proc/cpuinfo").partition("\n\n")[0]
    lines = re.findall(r"(?m)^(?:model name|flags|Features|CPU part|isa)\s*:.*", first)
    return "\n".join(lines) or platform.node()


def _words_of_script(text: str) -> list[str]:
    if not text.startswith("#!"):
        return []
    expanded = os.path.expandvars(re.sub(r"(?m)^\s*#.*", "", text))
    return list(dict.fromkeys(re.findall(r"[\w/][\w/.+-]*", expanded)))
