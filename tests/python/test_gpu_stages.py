"""The script behind `make test-gpu`, with stand-ins for every program that it starts."""

import importlib.util
import re
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="the stand-ins are shell scripts")

STAGES = ["check", "kernels", "frameworks", "sanitizers", "benchmarks"]
STAND_IN = """#!/bin/sh
call="${0##*/} $*"
echo "$call" >> "$CALLS"
case "$call" in
  *"$FAILS"*) echo "the reason"; exit 3 ;;
  *"$HANGS"*) exec /bin/sleep 60 ;;
  nvidia-smi*) echo 9.0 ;;
esac
"""


@pytest.fixture
def tools(tmp_path):
    folder = tmp_path / "tools"
    folder.mkdir()
    for name in ("cmake", "ninja", "nvidia-smi", "compute-sanitizer", "python"):
        (folder / name).write_text(STAND_IN)
        (folder / name).chmod(0o755)
    return folder


@pytest.fixture
def stages(tools, tmp_path, monkeypatch, capsys):
    """Gives the exit status, each step's verdict, and the commands that ran. PATH has no tool."""
    path = Path(__file__).parents[1] / "gpu/stages.py"
    spec = importlib.util.spec_from_file_location("stages", path)
    script = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(script)
    script.BUILD, script.PYTHON = tmp_path / "build", str(tools / "python")
    script.tool_folders = lambda: [str(tools)]
    calls = tmp_path / "calls"
    calls.touch()
    monkeypatch.delenv("OARLOCK_GPU_ARCHITECTURES", raising=False)

    def run(*arguments, fails="no call", hangs="no call"):
        variables = {"PATH": tmp_path, "CALLS": calls, "FAILS": fails, "HANGS": hangs}
        for name, value in variables.items():
            monkeypatch.setenv(name, str(value))
        status = script.main(arguments)
        verdicts = re.findall(r"(?m)^(\w.*?) +\d+ s  (.*)$", capsys.readouterr().out)
        return status, dict(verdicts), calls.read_text()

    return run


def failures(verdicts):
    return {step: verdict for step, verdict in verdicts.items() if verdict != "passed"}


def stages_in(verdicts):
    return list(dict.fromkeys(step.split()[0] for step in verdicts))


def test_it_builds_for_the_chip_and_runs_every_stage(stages):
    status, verdicts, calls = stages()
    assert (status, failures(verdicts), stages_in(verdicts)) == (0, {}, ["build", *STAGES])
    assert "-G Ninja" in calls
    assert "-DOARLOCK_GPU_ARCHITECTURES=90 " in calls
    root = Path(__file__).parents[2]
    scripts = {root / name for name in re.findall(r"\S+\.py", calls)}
    assert all(script.exists() for script in scripts)
    assert scripts >= {
        *root.glob("tests/gpu/kernels/test_*"),
        *root.glob("tests/gpu/hardware/test_*"),
    }


@pytest.mark.parametrize("stage", STAGES)
def test_a_stage_runs_alone_after_the_build(stages, stage):
    status, verdicts, _ = stages(stage)
    assert (status, stages_in(verdicts)) == (0, ["build", stage])


def test_a_failed_step_hides_no_other(stages, tmp_path):
    status, verdicts, _ = stages("--jobs=1", fails="kernels/test_attention.py")
    assert (status, failures(verdicts)) == (1, {"kernels attention": "FAILED, exit status 3"})
    assert {"kernels linear", "benchmarks linear"} <= verdicts.keys()
    assert (tmp_path / "build/logs/kernels-attention.log").read_text() == "the reason\n"


def test_a_step_that_hangs_is_stopped(stages):
    status, verdicts, _ = stages("benchmarks", "--limit=3", hangs="race.py attention")
    assert (status, failures(verdicts)) == (
        1,
        {"benchmarks attention": "FAILED, stopped after 3 s"},
    )
    assert "benchmarks linear" in verdicts


def test_a_missing_tool_fails_only_its_steps(stages, tools):
    (tools / "compute-sanitizer").unlink()
    status, verdicts, _ = stages("--only=inverse")
    assert (status, stages_in(failures(verdicts))) == (1, ["sanitizers"])
    assert "cannot run compute-sanitizer" in verdicts["sanitizers memcheck-inverse"]
    assert [step for step in verdicts if "benchmarks" in step] == ["benchmarks inverse"]


def test_an_earlier_build_is_not_tested_in_place_of_a_failed_one(stages):
    status, verdicts, calls = stages("check", fails="cmake --build")
    assert (status, list(failures(verdicts))) == (1, ["build compile", "check"])
    assert "redone_panels.py" not in calls


def test_without_ninja_it_builds_with_make(stages, tools):
    (tools / "ninja").unlink()
    assert "-G Unix Makefiles" in stages("check")[2]


@pytest.mark.parametrize("argument", ["kernel", "--only=nothing"])
def test_asking_for_nothing_is_an_error(stages, argument):
    with pytest.raises(SystemExit, match="2"):
        stages(argument)
