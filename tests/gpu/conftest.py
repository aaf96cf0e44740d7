"""These tests run on one GPU: that of the library OARLOCK_TEST_GPU, or else the package's own."""

import ctypes
import os

import pytest

import oarlock as ol
from oarlock import _core

LIBRARY = os.environ.get("OARLOCK_TEST_GPU")


class Counts(ctypes.Structure):
    """As in emulator/machine.h."""

    _fields_ = (
        ("launches", ctypes.c_int64),
        ("synchronizations", ctypes.c_int64),
        ("uploads", ctypes.c_int64),
        ("allocations", ctypes.c_int64),
        ("live_allocations", ctypes.c_int64),
        ("matrix_instructions", ctypes.c_int64),
        ("stream", ctypes.c_void_p),
    )


@pytest.fixture(scope="session")
def device():
    """Its name, cuda or hip."""
    if LIBRARY:
        ol.extension.load_library(LIBRARY)
    return "hip" if "hip" in _core.backends_by_device() else "cuda"


@pytest.fixture(scope="session")
def counts(device):
    """What the emulated GPU has done so far. It stays up to date."""
    read = getattr(ctypes.CDLL(LIBRARY), "emulator_counts", None)
    if read is None:
        pytest.skip("only the emulator counts what it does")
    read.restype = ctypes.POINTER(Counts)
    return read().contents
