"""Extensions that are built ahead of time, by setuptools and by CMake."""

import shutil
import sys
import zipfile

import numpy as np
import pytest

import needs
import oarlock as ol

PIP = sys.executable, "-m", "pip", "--quiet"
SETUP = """
from setuptools import Extension, setup
from oarlock.extension import BuildExtension, CUDAExtension

ops = CUDAExtension("mine.ops", ["leaky_relu.cc", "leaky_relu.cu", "needs.c", "needs.cu"],
                    define_macros=[("BOTH", None)], include_dirs=["include"],
                    extra_compile_args={"cxx": ["-DOWN=1"], "nvcc": ["-DOWN=2"]})
setup(name="mine", version="1", packages=["mine"], cmdclass={"build_ext": BuildExtension},
      ext_modules=[ops, Extension("mine.usual", ["usual.c"])])
"""
NEEDS = """
#include <found.h>
#if !defined(BOTH) || !defined(OARLOCK_WITH_{gpu}) || OWN != {own}
#error a macro is missing
#endif
"""
USE = "from mine.ops import leaky_relu; print(leaky_relu([-2.0, 2.0], slope=0.5))"


def project(work, source, name, gpu="CUDA"):
    folder = work / name
    shutil.copytree(source / "examples/custom_op", folder)
    (folder / "include").mkdir()
    (folder / "include/found.h").touch()
    (folder / "needs.c").write_text(NEEDS.format(gpu=gpu, own=1))
    (folder / "needs.cu").write_text(NEEDS.format(gpu=gpu, own=2))
    return folder


def test_a_wheel_runs_with_no_compiler_and_an_editable_install_does_too(work, run, source):
    needs.gpu_toolkit("cuda")
    folder = project(work, source, "a package's é")
    (folder / "mine").mkdir()
    (folder / "mine/__init__.py").touch()
    (folder / "usual.c").write_text("int usual;")
    (folder / "setup.py").write_text(SETUP)
    command = "wheel", "--no-build-isolation", "--no-deps", "--wheel-dir", folder / "dist", folder
    run(*PIP, *command, LDFLAGS="-Wl,-rpath,/from/the/environment")
    assert b"/from/the/environment" in next(folder.glob("build/lib*/mine/oarlock-*")).read_bytes()
    with zipfile.ZipFile(next((folder / "dist").iterdir())) as wheel:
        wheel.extractall(work / "unpacked")
    assert len(list(work.glob("unpacked/mine/usual.*.so"))) == 1
    bare = {"PATH": "", "CXX": "absent"}
    assert (
        run(sys.executable, "-c", USE, PYTHONPATH=str(work / "unpacked"), **bare) == "[-1.  2.]\n"
    )

    prefix = work / "editable"
    run(
        *PIP,
        "install",
        "--no-build-isolation",
        "--no-deps",
        "--prefix",
        prefix,
        "--editable",
        folder,
    )
    site = f"import site; site.addsitedir({str(next(prefix.rglob('site-packages')))!r})"
    assert run(sys.executable, "-c", f"{site}; {USE}", **bare) == "[-1.  2.]\n"


def test_a_wheel_does_not_search_the_folders_that_it_was_linked_from(work, run, source):
    needs.programs("ar", "readelf")
    folder = project(work, source, "linked")
    (folder / "setup.py").write_text("""
from setuptools import setup
from oarlock.extension import BuildExtension, CppExtension

ops = CppExtension("ops", ["leaky_relu.cc"], libraries=["part"], library_dirs=["include"],
                   runtime_library_dirs=["$ORIGIN"])
setup(name="ops", version="1", py_modules=[], ext_modules=[ops],
      cmdclass={"build_ext": BuildExtension})
""")
    run("ar", "rc", folder / "include/libpart.a")
    run(*PIP, "install", "--no-build-isolation", "--no-deps", "--target", folder / "site", folder)
    assert "path: [$ORIGIN]" in run("readelf", "--dynamic", folder / "site/oarlock-ops.so")


@pytest.mark.parametrize("gpu", ["cuda", "hip"])
def test_cmake_builds_a_mixed_extension_from_the_python_package(work, run, source, gpu):
    needs.gpu_toolkit(gpu)
    folder = project(work, source, f"by cmake {gpu}", gpu.upper())
    with (folder / "CMakeLists.txt").open("w") as file:
        file.write("""cmake_minimum_required(VERSION 3.21)
            project(mine LANGUAGES C CXX)
            find_package(oarlock REQUIRED)
            oarlock_add_extension(mine leaky_relu.cc leaky_relu.cu needs.c needs.cu)
            target_include_directories(mine PRIVATE include)
            target_compile_definitions(mine PRIVATE BOTH)
            target_compile_options(mine PRIVATE -DOWN=1)""")
    options = f"-Doarlock_DIR={ol.extension.get_cmake_dir()}", "-DOARLOCK_GPU_FLAGS=-DOWN=2"
    run("cmake", "-S", folder, "-B", folder / "build", "-G", "Ninja", *options, OARLOCK_GPU=gpu)
    run("cmake", "--build", folder / "build")
    ops = ol.extension.load_library(folder / "build/mine.so")
    assert ops.leaky_relu(np.float32([-2, 2]), 0.5).tolist() == [-1, 2]
    assert f"{gpu}: float32" in ops.leaky_relu.__doc__


def test_cmake_says_that_the_python_package_has_no_library(work, run, source):
    found = f"-Doarlock_DIR={ol.extension.get_cmake_dir()}"
    with pytest.raises(
        AssertionError, match=r"attention\s+links\s+oarlock::oarlock,\s+but\s+find_package"
    ):
        run("cmake", "-S", source / "examples/cpp", "-B", work / "no-library", "-G", "Ninja", found)


def test_cmake_refuses_a_gpu_source_whose_path_a_shell_would_read(work, run, source):
    needs.gpu_toolkit("cuda")
    folder = project(work, source, "by cmake `touch ran`")
    (folder / "CMakeLists.txt").write_text("""cmake_minimum_required(VERSION 3.21)
        project(mine LANGUAGES CXX)
        find_package(oarlock REQUIRED)
        oarlock_add_extension(mine leaky_relu.cc leaky_relu.cu)""")
    found = f"-Doarlock_DIR={ol.extension.get_cmake_dir()}"
    with pytest.raises(AssertionError, match=r"hands\s+those\s+to\s+a\s+shell"):
        run("cmake", "-S", folder, "-B", work / "refused", "-G", "Ninja", found)


def test_the_opencl_plugin_installs_and_is_found_by_its_entry_point(work, run, source):
    needs.opencl()
    shutil.copytree(source / "examples/opencl_device", work / "plugin")
    target = work / "plugin-site"
    run(*PIP, "install", "--no-build-isolation", "--no-deps", "--target", target, work / "plugin")
    shown = run(
        sys.executable, "-m", "oarlock", "check", "--device", "opencl", PYTHONPATH=str(target)
    )
    assert shown.count(" ok") == 18


def test_cmake_builds_the_opencl_plugin(work, run, source):
    needs.opencl()
    folder = work / "plugin-build"
    found = f"-Doarlock_DIR={ol.extension.get_cmake_dir()}"
    run("cmake", "-S", source / "examples/opencl_device", "-B", folder, "-G", "Ninja", found)
    run("cmake", "--build", folder)
    shown = run(sys.executable, "-m", "oarlock", "info", "--plugin", folder / "oarlock_opencl.so")
    assert "opencl (opencl)" in shown
