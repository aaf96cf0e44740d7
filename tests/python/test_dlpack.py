"""Arrays that come by DLPack from a library with no bridge."""

import ctypes

import numpy as np
import pytest

import oarlock as ol
from oarlock import _core
from oarlock._calls.definitions import find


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
    "inverse_ex: a": lambda x: find("inverse_ex").operator.call((x.__dlpack__(),)),
    "multiply: a": lambda x: find("multiply").operator.call((x.__dlpack__(), 2)),
}


@pytest.mark.parametrize("name", CALLS)
def test_elements_with_no_memory_are_refused(name):
    with pytest.raises(TypeError, match=rf"{name} .*memory of its own"):
        CALLS[name](Hollow((2, 2)))


def test_an_empty_array_needs_no_memory():
    assert ol.inverse(Hollow((0, 2, 2))).shape == (0, 2, 2)
    assert CALLS["multiply: a"](Hollow((2, 0)))[0].shape == (2, 0)


def name_of(capsule):
    prototype = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)
    return prototype(("PyCapsule_GetName", ctypes.pythonapi))(capsule)


def inverted(form):
    return find("inverse").operator.run((np.diag([2.0, 4.0]),), (), None, None, form)[0]


def test_a_capsule_has_a_version_unless_its_consumer_knows_none():
    array = inverted(_core.AS_ARRAYS)
    assert name_of(inverted(_core.AS_CAPSULES)) == b"dltensor_versioned"
    assert name_of(array.__dlpack__(max_version=(1, 0))) == b"dltensor_versioned"
    assert (
        name_of(array.__dlpack__()) == name_of(array.__dlpack__(max_version=(0, 8))) == b"dltensor"
    )
    assert np.from_dlpack(array).tolist() == [[0.5, 0], [0, 0.25]]
    with pytest.raises(BufferError, match="only by to_device"):
        array.__dlpack__(dl_device=(2, 0))


@pytest.mark.skipif(np.__version__ < "2.1", reason="NumPy knows no versions of DLPack before 2.1")
def test_a_capsule_that_is_read_only_is_read_but_never_written():
    x, add = np.ones(2), find("add").operator
    x.flags.writeable = False
    capsule = x.__dlpack__(max_version=(1, 0))
    assert add.call((capsule, 1))[0].tolist() == [2, 2]
    with pytest.raises(ValueError, match="add: out is read-only"):
        add.run((x, 1), (), capsule, None, _core.AS_NUMPY)
    array = inverted(_core.AS_ARRAYS)
    assert not np.shares_memory(np.from_dlpack(array, copy=True), np.from_dlpack(array))
