"""Builds Oarlock for this machine's NVIDIA GPU, and tests it there in stages. It uses no network.

Any stage can run alone, as the build is first brought up to date. Each step is a process of its
own, since a fault on a GPU spoils all that its process does afterwards.
"""

import argparse
import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]
BUILD = ROOT / "build/gpu"
PYTHON = sys.executable
OPERATORS = "attention", "selected", "inverse", "elementwise", "linear"
SANITIZERS = "memcheck", "racecheck", "synccheck", "initcheck"


class Outcome(NamedTuple):
    step: str
    # Empty if it passed.
    failure: str
    seconds: float = 0


def each_test_file(folder):
    paths = sorted((ROOT / "tests/gpu" / folder).glob("test_*.py"))
    pytest = PYTHON, "-m", "pytest", "-q", "-p", "no:cacheprovider"
    return {path.stem.removeprefix("test_"): [*pytest, path] for path in paths}


def steps_by_stage():
    tour = PYTHON, "tests/gpu/tour.py", "cuda"
    return {
        "check": {"oarlock": [PYTHON, "tests/gpu/redone_panels.py", "check", "--device", "cuda"]},
        "kernels": each_test_file("kernels"),
        "frameworks": each_test_file("hardware"),
        "sanitizers": {
            f"{tool}-{op}": ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", *tour, op]
            for tool in SANITIZERS
            for op in (*OPERATORS, "graphs")
        },
        "benchmarks": {op: [PYTHON, "bench/gpu_race.py", op] for op in OPERATORS},
    }


def tool_folders():
    """Where pip puts CMake and Ninja, and where CUDA's tools are, which PATH may lack."""
    cuda = os.environ.get("CUDA_HOME", "/usr/local/cuda")
    return [sysconfig.get_path("scripts"), f"{cuda}/bin"]


class Runner:
    def __init__(self, limit):
        self.limit = limit
        self.path = os.pathsep.join([*os.get_exec_path(), *tool_folders()])
        sites = filter(None, [str(BUILD / "site"), os.environ.get("PYTHONPATH")])
        self.variables = os.environ | {
            "PATH": self.path,
            "PYTHONPATH": os.pathsep.join(sites),
            "PYTHONUNBUFFERED": "1",
            "OARLOCK_EXTENSIONS_DIR": str(BUILD / "extensions"),
            # Or a GPU that cannot be used would only have the tests skipped.
            "OARLOCK_TEST_EVERYTHING": "1",
            # Steps share the GPU, and JAX would take most of its memory.
            "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
        }
        self.running = set()
        (BUILD / "logs").mkdir(parents=True, exist_ok=True)

    def log_of(self, step):
        return BUILD / "logs" / f"{step.replace(' ', '-')}.log"

    def run(self, step, command):
        start = time.monotonic()
        with self.log_of(step).open("w") as log:
            failure = self.failure_of(command, log)
        outcome = Outcome(step, failure, time.monotonic() - start)
        output = self.log_of(step).read_text(errors="replace")
        print(f"==== {step}\n{output}==== {describe(outcome)}\n", flush=True)
        return outcome

    def failure_of(self, command, log):
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        try:
            process = subprocess.Popen(
                command, cwd=ROOT, env=self.variables, start_new_session=True, **streams
            )
        except OSError as error:
            return f"cannot run {command[0]}: {error.strerror}"
        self.running.add(process)
        try:
            status = process.wait(self.limit)
        except subprocess.TimeoutExpired:
            return f"stopped after {self.limit:g} s"
        finally:
            stop(process)
            self.running.discard(process)
        return f"exit status {status}" if status else ""

    def run_all(self, steps, jobs):
        with ThreadPoolExecutor(jobs) as pool:
            try:
                return list(pool.map(self.run, steps, steps.values()))
            finally:  # Ctrl-C does not reach the steps' own sessions.
                pool.shutdown(wait=False, cancel_futures=True)
                for process in list(self.running):
                    stop(process)


def stop(process):
    """With all that it has started, such as the program under a sanitizer."""
    if process.poll() is None:
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def build(runner):
    """Its steps depend on each other, so the first to fail is the last."""
    chips = os.environ.get("OARLOCK_GPU_ARCHITECTURES")
    if not chips:
        query = ["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader", "-i", "0"]
        if (outcome := runner.run("build chip", query)).failure:
            return [outcome]
        chips = runner.log_of("build chip").read_text().strip().replace(".", "")
    has_ninja = shutil.which("ninja", path=runner.path) is not None
    settings = {
        "OARLOCK_BUILD_PYTHON": "ON",
        "OARLOCK_BUILD_GPU": "ON",
        "OARLOCK_GPU": "cuda",
        "OARLOCK_GPU_ARCHITECTURES": chips,
        "Python_EXECUTABLE": PYTHON,
    }
    folder = BUILD / ("ninja" if has_ninja else "make")
    generator = "Ninja" if has_ninja else "Unix Makefiles"
    keep_going = "-k0" if has_ninja else "-k"
    definitions = [f"-D{name}={value}" for name, value in settings.items()]
    steps = {
        "configure": ["-B", folder, "-G", generator, "--log-level=WARNING", *definitions],
        "compile": ["--build", folder, "--parallel", str(os.cpu_count()), "--", keep_going],
        "install": ["--install", folder, "--prefix", BUILD / "site"],
    }
    outcomes = []
    for step, arguments in steps.items():
        outcomes.append(runner.run(f"build {step}", ["cmake", *arguments]))
        if outcomes[-1].failure:
            return outcomes
    shutil.copytree(ROOT / "python/oarlock", BUILD / "site/oarlock", dirs_exist_ok=True)
    return outcomes


def describe(outcome):
    verdict = f"FAILED, {outcome.failure}" if outcome.failure else "passed"
    return f"{outcome.step:34} {outcome.seconds:4.0f} s  {verdict}"


def read_options(arguments, stages):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stages", nargs="*", help=f"some of {', '.join(stages)} (default: all)")
    parser.add_argument("--only", default="", metavar="WORD", help="the steps whose names have it")
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="steps at once")
    parser.add_argument("--limit", type=float, default=420, help="seconds for each step")
    options = parser.parse_args(arguments)
    for stage in options.stages:
        if stage not in stages:
            parser.error(f"there is no stage {stage!r}, only {', '.join(stages)}")
    options.steps = {
        stage: {f"{stage} {x}": command for x, command in own.items() if options.only in x}
        for stage, own in stages.items()
        if stage in options.stages or not options.stages
    }
    if not any(options.steps.values()):
        parser.error(f"no step has {options.only!r} in its name")
    return options


def main(arguments=None):
    options = read_options(arguments, steps_by_stage())
    runner = Runner(options.limit)
    outcomes = build(runner)
    is_built = not outcomes[-1].failure
    for stage, steps in options.steps.items():
        if is_built:
            outcomes += runner.run_all(steps, 1 if stage == "benchmarks" else options.jobs)
        else:
            outcomes.append(Outcome(stage, "not run, as the build failed"))
    print(*map(describe, outcomes), f"The logs are in {BUILD / 'logs'}", sep="\n")
    return int(any(outcome.failure for outcome in outcomes))


if __name__ == "__main__":
    # As after Ctrl-C, the steps that are running are stopped.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    sys.exit(main())
