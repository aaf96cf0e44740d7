"""These tests run on one GPU: that of the library OARLOCK_TEST_GPU, or else the package's own."""

import ctypes
import os

import ml_dtypes
import numpy as np
import pytest

import needs
import oarlock as ol
import redone_panels
from oarlock import _core

LIBRARY = os.environ.get("OARLOCK_TEST_GPU")


class State(ctypes.Structure):
    """As in emulator/machine.h."""

    _fields_ = (
        ("launches", ctypes.c_int64),
        ("synchronizations", ctypes.c_int64),
        ("uploads", ctypes.c_int64),
        ("allocations", ctypes.c_int64),
        ("live_allocations", ctypes.c_int64),
        ("largest_allocation", ctypes.c_int64),
        ("matrix_instructions", ctypes.c_int64),
        ("meetings", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
        ("fails_launches", ctypes.c_bool),
        ("shares_memory", ctypes.c_bool),
        ("lacks_pools", ctypes.c_bool),
        ("is_capturing", ctypes.c_bool),
        ("has_old_error", ctypes.c_bool),
        ("is_busy", ctypes.c_bool),
    )


@pytest.fixture(scope="session")
def device():
    """Its name, cuda or hip."""
    if LIBRARY:
        if not os.path.exists(LIBRARY):
            needs.missing(f"{LIBRARY} is not built; the emulator needs Boost.Context")
        ol.extension.load_library(LIBRARY)
        return "hip" if "hip" in _core.backends_by_device() else "cuda"
    reasons = []
    for name in ("cuda", "hip"):
        try:
            ol.synchronize(name)
        except ol.DeviceError as error:
            reasons.append(str(error))
        else:
            return name
    return needs.missing(f"there is neither a GPU nor OARLOCK_TEST_GPU: {'; '.join(reasons)}")


@pytest.fixture(autouse=True)
def redone(device):
    """The count of attention's redone panels. A test fails if one is redone on finite input."""
    with redone_panels.watching() as watch:
        yield watch


@pytest.fixture(scope="session")
def is_emulated(device):
    return hasattr(ctypes.CDLL(LIBRARY), "emulator_state")


@pytest.fixture(scope="session")
def emulator(is_emulated):
    """What the emulated GPU has done so far, which stays up to date, and its switches."""
    if not is_emulated:
        pytest.skip("it looks inside the emulator")
    read = ctypes.CDLL(LIBRARY).emulator_state
    read.restype = ctypes.POINTER(State)
    return read().contents


@pytest.fixture
def run(device):
    """Calls an operator on the GPU, with NumPy's arrays in and out."""

    def move(value):
        return ol.to_device(value, device) if isinstance(value, np.ndarray) else value

    def call(function, *arguments, **options):
        result = function(*map(move, arguments), **{k: move(v) for k, v in options.items()})
        if isinstance(result, tuple):
            return [ol.to_device(part, "cpu") for part in result]
        return ol.to_device(result, "cpu")

    return call


@pytest.fixture
def plan_type():
    """On Hopper, the 16-bit types have plans of their own."""
    return ml_dtypes.bfloat16 if "sm90" in (LIBRARY or "sm90") else np.float32


@pytest.fixture(scope="session")
def has_matrix_unit(emulator):
    return "gfx1030" not in os.path.basename(LIBRARY)
