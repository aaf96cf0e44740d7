"""Every way to install Oarlock, from a copy outside the checkout, ending in a run of attention."""

import re
import shutil
import sys
from pathlib import Path

import pytest

import needs
import oarlock as ol

ROOT = Path(__file__).parents[2]
# Always the same place within the sources, so that a compiler cache can serve all the builds.
PIP_OPTIONS = ["--quiet", "--config-settings", "build-dir=build/python"]
ATTEND = """
import os, sys
sys.setdlopenflags(os.RTLD_NOW)  # Any undefined symbol in the extension fails the import.
import numpy as np, oarlock as ol
zeros, v = np.zeros((2, 1)), np.array([[2.0], [4.0]])
print(ol.sparse_attention(zeros, zeros, v, ol.Pattern.causal(2)).tolist(), ol._core.__file__)
"""


def exported(run, library):
    return symbols(run, "--defined-only", library)


def symbols(run, which, binary):
    needs.programs("nm")
    return set(
        run("nm", "--dynamic", "--demangle", "--format=just-symbols", which, binary).splitlines()
    )


@pytest.mark.parametrize("form", ["wheel", "sdist", "git"])
def test_pip_installs(work, run, source, form):
    needs.package_index()
    pip = sys.executable, "-m", "pip"
    made = work / f"{form}-made"
    if form == "wheel":
        run(*pip, "wheel", *PIP_OPTIONS, "--no-deps", "--wheel-dir", made, source)
    elif form == "sdist":
        run(sys.executable, "-m", "build", "--sdist", "--outdir", made, source)
    package = f"git+{source.as_uri()}" if form == "git" else next(made.iterdir())

    environment = work / form
    run(sys.executable, "-m", "venv", "--without-pip", environment)
    run(*pip, "--python", environment / "bin/python", "install", *PIP_OPTIONS, package)
    answer, extension = run(environment / "bin/python", "-c", ATTEND).strip().split("]] ")
    assert answer == "[[2.0], [3.0"
    assert Path(extension).is_relative_to(environment)
    assert exported(run, extension) == {"PyInit__core"}
    assert (Path(extension).parent / "include/oarlock/extension.h").is_file()
    assert "instruction set" in run(environment / "bin/oarlock", "info")


def build(run, source, folder, *options):
    run("cmake", "-S", source, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *options)
    run("cmake", "--build", folder)


def install_and_consume(work, run, source, kind):
    prefix, consumer = work / f"{kind}-prefix", work / f"{kind}-consumer"
    # Unoptimised, no missing symbol can hide in code that was inlined or dropped.
    shared = ["-DBUILD_SHARED_LIBS=ON", "-DCMAKE_BUILD_TYPE=None", "-DCMAKE_UNITY_BUILD=ON"]
    build(run, source, source / "build" / kind, *(shared if kind == "shared" else []))
    run("cmake", "--install", source / "build" / kind, "--prefix", prefix)
    shutil.rmtree(source / "build" / kind)
    build(run, source / "examples/cpp", consumer, f"-DCMAKE_PREFIX_PATH={prefix}")
    assert "works, with" in run(consumer / "tour")
    assert run(consumer / "extension", consumer / "leaky_relu.so") == "-0.5 4\n"
    return prefix, consumer


def test_find_package_with_a_static_library(work, run, source):
    prefix, consumer = install_and_consume(work, run, source, "static")
    # One binary serves C++ and Python, whichever built it.
    built = ol.extension.build(
        "ops", source / "examples/custom_op/leaky_relu.cc", build_directory=work
    )
    assert run(consumer / "extension", built) == "-0.5 4\n"
    assert ol.extension.load_library(consumer / "leaky_relu.so").leaky_relu(-100.0) == -1
    assert [path.name for path in prefix.rglob("liboarlock*")] == ["liboarlock.a"]


def test_a_shared_library_exports_just_what_the_headers_declare(work, run, source):
    prefix, _ = install_and_consume(work, run, source, "shared")
    offered = exported(run, next(prefix.rglob("liboarlock.so")))
    # Catching an error, or deriving an executor, takes type information and tables.
    tables = r"(typeinfo|vtable).* oarlock::(\w*Error|Executor)$"
    functions = [name for name in offered if not re.match(tables, name)]
    assert [name for name in functions if not name.startswith("oarlock::")] == []
    names = {re.match(r"[\w:]*::(\w+)", name)[1] for name in functions}
    headers = "".join(path.read_text() for path in prefix.glob("include/oarlock/*.h"))
    headers = re.sub(r"#.*", "", headers)
    assert {name for name in names if not re.search(rf"\b{name}[^\w ]", headers)} == set()
    declared = set(re.findall(r"OARLOCK_API [^(){};]*?(\w+)\(", headers))
    assert len(declared) > 40
    assert declared - names == set()


def test_the_kernels_are_optimised_in_a_project_with_no_build_type(run, source, tmp_path):
    options = f"-DOARLOCK_SOURCE={source}", "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON"
    run("cmake", "-S", source / "examples/cpp", "-B", tmp_path, "-G", "Ninja", *options)
    commands = re.findall(r'"command": .*', (tmp_path / "compile_commands.json").read_text())
    kernels = [command for command in commands if "micro_kernels" in command]
    assert kernels
    assert all(" -O2 " in command for command in kernels)


def test_add_subdirectory(work, run, source):
    build(run, source / "examples/cpp", source / "build/embedded", f"-DOARLOCK_SOURCE={source}")
    assert "works, with" in run(source / "build/embedded/tour")
