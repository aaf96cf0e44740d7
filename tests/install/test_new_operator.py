"""The walk-through of docs/contributing.md, followed in a copy of the sources."""

import shutil
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
# Each list, a line that is in it, and the line to add after that.
LINES = {
    "include/oarlock/oarlock.h": ('#include "oarlock/sparse.h"', '#include "oarlock/squares.h"'),
    "python/oarlock/__init__.py": (
        "from oarlock._ops.sparse_arrays import *",
        "from oarlock._ops.squares import *",
    ),
    "src/backends/cpu/kernels.cc": (
        "OARLOCK_ADD(inverse_kernels, backend);",
        "OARLOCK_ADD(squares_kernels, backend);",
    ),
}
USE = """
import numpy as np, oarlock as ol
print(ol.sum_of_squares(np.arange(8.0).reshape(2, 2, 2).transpose(0, 2, 1)).tolist())
try:
    ol.sum_of_squares(np.ones(3))
except ValueError as error:
    print(error)
"""


def test_an_operator_takes_its_own_files_and_a_line_in_each_list(work, run, source):
    grown, site = work / "grown", work / "grown-site"
    shutil.copytree(source, grown, ignore=shutil.ignore_patterns(".git", "build"))
    shutil.copytree(ROOT / "examples/builtin_operator", grown, dirs_exist_ok=True)
    manual = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    for name, (before, line) in LINES.items():
        assert line in manual
        (grown / name).write_text((grown / name).read_text().replace(before, f"{before}\n{line}"))
    install = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-build-isolation"
    folder = "--config-settings", "build-dir=build/python"
    run(*install, *folder, "--target", site, grown, CCACHE_BASEDIR=str(grown))

    assert run(sys.executable, "-c", USE, PYTHONPATH=str(site)).splitlines() == [
        "[14.0, 126.0]",
        "sum_of_squares: x is [3], but must be [..., M, N]",
    ]
    assert "sum_of_squares" in run(sys.executable, "-m", "oarlock", "check", PYTHONPATH=str(site))
