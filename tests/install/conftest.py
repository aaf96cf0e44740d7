import os
import shutil
import subprocess
from pathlib import Path

import pytest

import needs

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="session")
def work(tmp_path_factory):
    return tmp_path_factory.mktemp("installs")


@pytest.fixture(scope="session")
def run(work):
    variables = os.environ | {"TMPDIR": str(work), "CCACHE_BASEDIR": str(work)}

    def run(*command, **more):
        done = subprocess.run(
            command, cwd=work, env=variables | more, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    return run


@pytest.fixture(scope="session")
def source(work, run):
    """The working tree, as a repository of its own."""
    needs.programs("git", "cmake", "ninja")
    if not (ROOT / ".git").exists():
        needs.missing("these sources are no checkout of git")
    copy = work / "source"
    for name in run("git", "-C", ROOT, "ls-files", "-co", "--exclude-standard").splitlines():
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, copy / name)
    git = "git", "-C", copy, "-c", "user.name=test", "-c", "user.email=test@example.invalid"
    for step in (["init"], ["add", "."], ["commit", "-m", "A copy"]):
        run(*git, *step)
    return copy
