"""The frameworks' own CPU tensors pose as a GPU's, and the emulator reads them where they lie."""

import ctypes

import pytest

CUDA = 2


@pytest.fixture(autouse=True)
def _share_memory(emulator, monkeypatch):
    monkeypatch.setattr(emulator, "shares_memory", True)


@pytest.fixture(scope="session")
def as_cuda():
    """Relabels a DLPack capsule, whose device follows its address."""
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    pointer_of = prototype(("PyCapsule_GetPointer", ctypes.pythonapi))

    name_of = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
        ("PyCapsule_GetName", ctypes.pythonapi)
    )

    def relabel(capsule, kind=CUDA, index=0):
        name = name_of(capsule)
        tensor = pointer_of(capsule, name) + (32 if name.endswith(b"versioned") else 0)
        device = (ctypes.c_int32 * 2).from_address(tensor + 8)
        device[:] = kind, index
        return capsule

    return relabel
