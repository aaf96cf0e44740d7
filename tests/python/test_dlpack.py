"""Arrays that come by DLPack from a library with no bridge."""

import ctypes

import numpy as np
import pytest

import oarlock as ol
from oarlock import _core


class Hollow:
    """It exports a shape and no memory, as a tensor that wraps another does."""

    def __init__(self, shape):
        self.array = np.ones(shape, np.float32)

    def __dlpack_device__(self):
        return 1, 0

    def __dlpack__(self, **_):
        capsule = self.array.__dlpack__()
        prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        address = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        ctypes.c_void_p.from_address(address).value = None
        return capsule


CALLS = {
    "inverse: a": ol.inverse,
    "add: b": lambda x: ol.add(1.0, x),
    "subtract: out": lambda x: ol.subtract(np.ones((2, 2), np.float32), 1, out=x),
    "pack_weight: w": ol.pack_weight,
    "from_mask: mask": ol.Pattern.from_mask,
    "inverse_ex: a": lambda x: _core.exchange(_core.builtin("inverse_ex"), (x.__dlpack__(),), None),
    "multiply: a": lambda x: _core.evaluate("multiply", [x.__dlpack__(), 2], [], None),
}


@pytest.mark.parametrize("name", CALLS)
def test_elements_with_no_memory_are_refused(name):
    with pytest.raises(TypeError, match=rf"{name} .*memory of its own"):
        CALLS[name](Hollow((2, 2)))


def test_an_empty_array_needs_no_memory():
    assert ol.inverse(Hollow((0, 2, 2))).shape == (0, 2, 2)
    assert CALLS["multiply: a"](Hollow((2, 0)))[0].shape == (2, 0)
