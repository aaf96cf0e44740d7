"""The back end as a whole: the table of cases, its driver, and the emulator that it runs on."""

import ctypes
import doctest
import gc
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import oarlock as ol
import tour
from oarlock import _core

CHECK = """
import sys, numpy as np, oarlock as ol
ol.extension.load_library(sys.argv[1])
x, pattern = np.random.default_rng(0).random((200, 8), np.float32), ol.Pattern.causal(200)
there = ol.to_device(x, "cuda")
out = ol.to_device(ol.sparse_attention(there, there, there, pattern), "cpu")
print(np.allclose(out, ol.sparse_attention(x, x, x, pattern), atol=1e-5))
"""


def test_every_operator_and_type_passes_its_table_of_cases(device):
    rows = _core.check_device(device)
    assert [row for row in rows if row[-2] or row[-1]] == []
    wanted = {(op.name(), dtype) for op in _core.builtins() for dtype in op.dtypes()}
    if "emulated_sm90" in os.environ.get("OARLOCK_TEST_GPU", ""):
        built = ("sparse_attention", "selected_attention", "top_keys")
        wanted = {(op, dtype) for op, dtype in wanted if op.startswith(built)}
    assert {row[:2] for row in rows} == wanted


def test_the_manuals_example_holds(device):
    page = (Path(__file__).parents[3] / "docs/gpu.md").read_text(encoding="utf-8")
    text = "".join(re.findall(r"(?s)```pycon\n(.*?)```", page)).replace("cuda", device)
    example = doctest.DocTestParser().get_doctest(text, {}, "gpu.md", None, 0)
    results = doctest.DocTestRunner().run(example)
    assert (results.failed, results.attempted > 0) == (0, True)


def test_the_sanitizers_tour_runs(device):
    assert tour.count_finite_results(device) == 154


@pytest.mark.usefixtures("emulator")
def test_the_emulator_catches_a_removed_barrier():
    folder = Path(os.environ["OARLOCK_TEST_GPU"]).parent

    def is_right(name):
        command = sys.executable, "-c", CHECK, folder / name
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    assert is_right("emulated_sm80.so") == "True"
    assert is_right("without_barrier.so") == "False"


@pytest.mark.parametrize("dtype", [np.bool_, np.float16, np.int32, np.complex64, np.complex128])
def test_arrays_go_there_and_back(device, dtype):
    x = np.arange(24).reshape(2, 3, 4).astype(dtype).T[::-1]
    np.testing.assert_array_equal(ol.to_device(ol.to_device(x, device), "cpu"), x)


def test_a_failed_allocation_has_the_runtimes_message(device):
    column = ol.to_device(np.ones((1 << 20, 1)), device)
    row = ol.to_device(np.ones(1 << 20), device)
    with pytest.raises(MemoryError, match=r"add: .*8796093022208 bytes.*(?i:out ?of ?memory)"):
        ol.add(column, row)
    assert ol.to_device(ol.add(row, 1), "cpu")[0] == 2


def test_a_failed_launch_has_the_runtimes_message(device, emulator, monkeypatch):
    x = ol.to_device(np.eye(2), device)
    monkeypatch.setattr(emulator, "fails_launches", True)
    with pytest.raises(ol.DeviceError, match="inverse: cannot launch a kernel: the test asked"):
        ol.inverse(x)


def test_another_librarys_error_is_not_reported(device, emulator, monkeypatch):
    x = ol.to_device(np.ones(2), device)
    monkeypatch.setattr(emulator, "has_old_error", True)
    assert ol.to_device(ol.add(x, x), "cpu").tolist() == [2, 2]


def test_nothing_is_left_allocated(device, emulator):
    gc.collect()
    before = emulator.live_allocations
    tour.count_finite_results(device)
    gc.collect()
    assert emulator.live_allocations == before


def test_memory_is_freed_without_pools(device, emulator, monkeypatch):
    gc.collect()
    before = emulator.live_allocations
    monkeypatch.setattr(emulator, "lacks_pools", True)
    x = ol.to_device(np.ones((2, 1)), device)
    out = ol.sparse_attention(x, x, x, ol.Pattern.causal(2))
    assert ol.to_device(out, "cpu").tolist() == [[1], [1]]
    del x, out
    gc.collect()
    assert emulator.live_allocations == before


WITH_A_PLAN = {
    "pattern": lambda x: ol.sparse_attention(x, x, x, ol.Pattern.causal(2)),
    "packed weight": lambda x: ol.linear(x, ol.pack_weight(np.ones((1, 3)), "int8")),
}


def count_allocations(device, emulator):
    """After a call, as that frees what had to wait."""
    gc.collect()
    ol.to_device(np.ones(1), device)
    return emulator.live_allocations


@pytest.mark.parametrize("name", WITH_A_PLAN)
def test_a_dropped_plan_lasts_until_its_work_is_done(device, emulator, monkeypatch, name):
    x = ol.to_device(np.ones((2, 1)), device)
    before, waits = count_allocations(device, emulator), emulator.synchronizations
    monkeypatch.setattr(emulator, "is_busy", True)
    WITH_A_PLAN[name](x)
    assert emulator.synchronizations == waits
    assert count_allocations(device, emulator) > before
    emulator.is_busy = False
    assert count_allocations(device, emulator) == before


@pytest.mark.parametrize("name", WITH_A_PLAN)
def test_a_dropped_plan_lasts_as_long_as_a_graph(device, emulator, monkeypatch, name):
    x = ol.to_device(np.ones((2, 1)), device)
    before = count_allocations(device, emulator)
    monkeypatch.setattr(emulator, "is_capturing", True)
    WITH_A_PLAN[name](x)
    emulator.is_capturing = False
    assert count_allocations(device, emulator) > before
    ctypes.CDLL(os.environ["OARLOCK_TEST_GPU"]).emulator_destroy_graphs()
    assert (count_allocations(device, emulator) == before) == (device == "cuda")


def test_a_free_during_a_capture_is_put_off(device, emulator, monkeypatch):
    before = count_allocations(device, emulator)
    x = ol.to_device(np.ones(2), device)
    monkeypatch.setattr(emulator, "is_capturing", True)
    del x
    assert emulator.live_allocations == before + 1
    emulator.is_capturing = False
    assert count_allocations(device, emulator) == before


TWO_RUNTIMES = """
import ctypes, sys, numpy as np, oarlock as ol
ol.extension.load_library(sys.argv[1])
for runtime in sys.argv[2:]:
    ctypes.CDLL(runtime)
    ol.to_device(np.ones(1), "hip")
    print("works")
"""


@pytest.mark.usefixtures("emulator")
def test_a_second_hip_runtime_is_refused_by_name(device, tmp_path):
    if device != "hip":
        pytest.skip("copies of CUDA's runtime share their streams")
    paths = [tmp_path / f"libamdhip64.so.{version}" for version in (5, 6)]
    for path in paths:
        subprocess.run(["cc", "-shared", "-xc", os.devnull, "-o", path], check=True)
    command = sys.executable, "-c", TWO_RUNTIMES, os.environ["OARLOCK_TEST_GPU"], *paths
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.stdout == "works\n"
    assert f"two HIP runtimes are loaded, {paths[0]} and {paths[1]}" in result.stderr


@pytest.mark.usefixtures("emulator")
def test_a_call_takes_one_device(device):
    first, second = (ol.to_device(np.eye(2), f"{device}:{index}") for index in (0, 1))
    assert ol.inverse(second).device == f"{device}:1"
    with pytest.raises(ol.DeviceError, match=f"{device}:1"):
        ol.add(first, second)
