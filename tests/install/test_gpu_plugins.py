"""The GPU plug-in by the real compilers, as pip builds it. None of this needs a GPU."""

import json
import re
import sys

import pytest

import needs

REGISTERED = """
import ctypes, json, os, sys
import oarlock as ol
from oarlock import _core
path = os.path.join(os.path.dirname(_core.__file__), f"oarlock_{sys.argv[1]}.so")
ctypes.CDLL(path, os.RTLD_NOW)
ol.extension.load_library(path)
kernels = [(op.name(), set(op.kernels()), op.dtypes()) for op in _core.builtins()]
print(json.dumps({f"{op} {t}": (sys.argv[1], t) in has for op, has, all in kernels for t in all}))
"""


def install(work, run, source, name, **variables):
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-build-isolation", "--no-deps"
    options = "--config-settings", f"build-dir=build/{name}", "--target", work / name
    run(*pip, *options, source, **variables)
    return lambda *arguments: run(sys.executable, *arguments, PYTHONPATH=work / name, COLUMNS="400")


@pytest.mark.parametrize(
    ("vendor", "choice", "chips"),
    [("cuda", "", ["sm_80", "sm_90"]), ("hip", "hip", ["gfx90a", "gfx1030"])],
)
def test_it_builds_and_has_every_operator_and_type(work, run, source, vendor, choice, chips):
    needs.gpu_toolkit(vendor)
    python = install(work, run, source, vendor, OARLOCK_BUILD_GPU="AUTO", OARLOCK_GPU=choice)
    commands = (source / f"build/{vendor}/build.ninja").read_text()
    assert all(word in commands for word in [*chips, "--no-undefined"])

    registered = json.loads(python("-c", REGISTERED, vendor))
    assert registered["sparse_attention_backward bfloat16"]
    assert [kernel for kernel, is_there in registered.items() if not is_there] == []

    info = python("-m", "oarlock", "info")
    assert re.search(rf"{vendor} (is not usable: cannot find a GPU: \w|\({vendor}\))", info)


def test_a_toolkit_that_does_not_work_is_an_error_only_if_it_was_asked_for(work, run, source):
    needs.gpu_toolkit("cuda")
    broken = {"OARLOCK_GPU_ARCHITECTURES": "1"}
    python = install(work, run, source, "auto", OARLOCK_BUILD_GPU="AUTO", **broken)
    assert "cuda is not usable: this Oarlock was built without" in python("-m", "oarlock", "info")
    with pytest.raises(AssertionError, match="compute_1"):
        install(work, run, source, "on", OARLOCK_BUILD_GPU="ON", **broken)


@pytest.mark.parametrize("runtime", ["", "!<arch>\n"], ids=["absent", "unfit"])
def test_a_compiler_without_its_runtime_is_passed_over(work, run, source, tmp_path, runtime):
    compiler, library = tmp_path / "hipcc", tmp_path / "libamdhip64.a"
    compiler.write_text("#!/bin/sh")
    compiler.chmod(0o755)
    library.write_text(runtime)
    found = f"-DOARLOCK_HIPCC={compiler}", f"-DOARLOCK_HIP_RUNTIME={library if runtime else 'OFF'}"
    choices = "-DOARLOCK_BUILD_GPU=AUTO", "-DOARLOCK_GPU=hip", "-DOARLOCK_GPU_LAUNCHER="
    shown = run("cmake", "-S", source, "-B", tmp_path / "build", "-G", "Ninja", *found, *choices)
    assert re.search("No GPU plug-in is built.*runtime library", shown)
