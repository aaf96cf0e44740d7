"""What optional tests need of the machine. Each function skips the test, saying what is missing.

With OARLOCK_TEST_EVERYTHING=1, the test fails instead. The probes use the tools themselves, and not
Oarlock's builder, so that a fault of ours cannot pass for a missing tool.
"""

import functools
import importlib.util
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import oarlock as ol
from oarlock._builder.compilers import Gpu

NETWORK_SECONDS = 5
MODEL_FILES = "model.safetensors", "config.json", "tokenizer.json"

FIND_OPENCL_DEVICE = """
#define CL_TARGET_OPENCL_VERSION 120
#include <CL/cl.h>
int main() {
  cl_platform_id platforms[64];
  cl_uint count = 0;
  clGetPlatformIDs(64, platforms, &count);
  for (cl_uint platform = 0; platform < count && platform < 64; ++platform) {
    cl_device_id devices[64];
    cl_uint found = 0;
    clGetDeviceIDs(platforms[platform], CL_DEVICE_TYPE_ALL, 64, devices, &found);
    for (cl_uint device = 0; device < found && device < 64; ++device) {
      cl_device_fp_config doubles = 0;
      clGetDeviceInfo(devices[device], CL_DEVICE_DOUBLE_FP_CONFIG, sizeof(doubles), &doubles, 0);
      if (doubles != 0) return 0;
    }
  }
  return 1;
}
"""
GPU_KERNEL = """
#include <span>
#include <string>
#if defined(__HIP__)
#include <hip/hip_runtime.h>
#endif
__global__ void kernel() {}
int main(int count, char**) {
  if (count > 1) kernel<<<1, 1>>>();
}
"""


def missing(reason):
    """For what could be installed. A test of another system or chip is simply skipped."""
    if os.environ.get("OARLOCK_TEST_EVERYTHING") == "1":
        pytest.fail(f"OARLOCK_TEST_EVERYTHING is set, but {reason}", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def programs(*names):
    if absent := [name for name in names if not shutil.which(name)]:
        missing(f"{', '.join(absent)} is not on the path")


def packages(*names):
    if absent := [name for name in names if importlib.util.find_spec(name) is None]:
        missing(f"the Python package {', '.join(absent)} is not installed")


def compiler(name):
    """A C++20 compiler other than CXX, with its standard library and a linker."""
    programs(name)
    step = f"{name} cannot build a program in C++20", name, "-std=c++20"
    _check(_first_failure("a.cc", "#include <span>\nint main() {}", step))


def opencl():
    """The headers, the loader, and a device that has doubles."""
    _check(
        _first_failure(
            "a.cc",
            FIND_OPENCL_DEVICE,
            ("OpenCL's headers are missing (see docs/devices.md)", *_cxx(), "-c"),
            ("OpenCL's loader is missing (see docs/devices.md)", *_cxx(), "a.o", "-lOpenCL"),
            ("no OpenCL device has doubles (see docs/devices.md)", "./a.out"),
        )
    )


def gpu_toolkit(vendor):
    """For "cuda" or "hip": a compiler that builds a kernel, and a runtime to link. No GPU."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OARLOCK_GPU", vendor)
        try:
            toolkit = Gpu.find(vendor)
        except ol.BuildError:
            missing(f"{'hipcc' if vendor == 'hip' else 'nvcc'} is not installed")
    is_hip = toolkit.is_hip
    own = ["-fPIC", "--offload-arch=gfx90a"] if is_hip else ["-Xcompiler=-fPIC"]
    runtime = ["-lamdhip64"] if is_hip else ["-lcudart_static", "-pthread", "-ldl", "-lrt"]
    for folder in toolkit.folders("lib64", "lib"):
        runtime += [f"-L{folder}", f"-Wl,-rpath,{folder}"]
    name = toolkit.compiler
    _check(
        _first_failure(
            "a.cu",
            GPU_KERNEL,
            (f"{name} cannot build a kernel in C++20", name, "-std=c++20", *own, "-c"),
            (f"the runtime library of {vendor} is missing", *_cxx(), "a.o", *runtime),
            (f"the runtime library of {vendor} does not load", "./a.out"),
        )
    )


def package_index():
    """For pip to fetch what a build requires."""
    pip = sys.executable, "-m", "pip", "download", "--no-deps", "--retries=0"
    step = "pip reaches no package index", *pip, f"--timeout={NETWORK_SECONDS}", "--requirement"
    _check(_first_failure("requirements.txt", "platformdirs", step))


def models(*names):
    """Trained models, from the Hugging Face Hub or else from its cache on this machine."""
    packages("huggingface_hub")
    import huggingface_hub as hub

    for name in names:
        if trouble := _trouble_with_hub(name):
            found = [hub.try_to_load_from_cache(name, file) for file in MODEL_FILES]
            if not all(isinstance(path, str) for path in found):
                missing(f"{name} is not in the cache, and cannot be downloaded: {trouble}")
            # Or every file would wait for the network in turn.
            os.environ["HF_HUB_OFFLINE"] = "1"
            hub.constants.HF_HUB_OFFLINE = True


@functools.cache
def _trouble_with_hub(name):
    import huggingface_hub as hub

    try:
        hub.get_hf_file_metadata(hub.hf_hub_url(name, MODEL_FILES[0]), timeout=NETWORK_SECONDS)
    except Exception as error:  # Their types change with the Hub's HTTP library.
        return f"{type(error).__name__}: {error}".splitlines()[0]
    return None


def _cxx():
    chosen = os.environ.get("CXX", "").strip() or "c++"
    return [chosen] if shutil.which(chosen) else shlex.split(chosen)


def _check(failure):
    if failure:
        missing(failure)


@functools.cache
def _first_failure(file, source, *steps):
    """Each step is what its failure means, and a command. The first is given the source's file."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, file).write_text(source)
        for place, (meaning, *command) in enumerate(steps):
            command += [file] if place == 0 else []
            try:
                done = subprocess.run(
                    command, cwd=folder, capture_output=True, text=True, errors="replace"
                )
            except OSError as error:
                return f"{meaning}: {error}"
            if done.returncode != 0:
                return ": ".join([meaning, *done.stderr.strip().splitlines()[:2]])
    return None
