"""The tensor cores' fragments, as our kernels and our emulator have them, against CuTe's."""

import sys
from pathlib import Path

import needs

HERE = Path(__file__).parent / "layouts"


def test_fragments_lie_as_cutes_do(run, source, tmp_path):
    needs.gpu_toolkit("cuda")
    needs.package_index()
    pip = sys.executable, "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile"
    run(*pip, "--target", tmp_path, "nvidia-cutlass==4.2.0.0")
    headers = tmp_path / "cutlass_library/source/include"
    run("nvcc", "-std=c++20", f"-I{headers}", HERE / "cute.cc", "-o", tmp_path / "cute")

    emulator = source / "tests/gpu/emulator"
    options = [f"-I{folder}" for folder in (source / "include", source / "src", emulator)]
    options += ["-std=c++20", "-DOARLOCK_GPU_EMULATED", "-DOARLOCK_WITH_CUDA"]
    sources = HERE / "ours.cc", emulator / "machine.cc", emulator / "device_memory.cc"
    run("c++", *options, *sources, "-lboost_context", "-o", tmp_path / "ours")

    ours, cutes = (set(run(tmp_path / name).splitlines()) for name in ("ours", "cute"))
    assert len(cutes) == 6 * 32 * 8
    assert ours == cutes
