"""XLA cannot pose as a GPU, so the steps of such a call are tried one by one."""

import ctypes
import gc

import numpy as np
import pytest

import needs
import oarlock as ol
from oarlock import _core
from oarlock._calls.definitions import find

needs.packages("jax")
import jax
import jax.numpy as jnp

from oarlock._frameworks import jax_bridge, jax_ffi, jax_programs

Allocate = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


class Place(ctypes.Structure):
    _fields_ = (
        ("device", ctypes.c_int32 * 2),
        ("stream", ctypes.c_void_p),
        ("allocate", Allocate),
        ("context", ctypes.c_void_p),
    )


def test_a_call_lowers_for_cuda():
    traced = jax.jit(jax.grad(lambda a: ol.inverse(a).sum())).trace(jnp.eye(2))
    assert traced.lower(lowering_platforms=("cuda",)).as_text().count("custom_call @oarlock") == 2


@pytest.fixture
def compiles(monkeypatch):
    """Eager calls take the GPU's way. The list gets an item for each program."""
    lowered, lower = [], jax_ffi.lower
    monkeypatch.setattr(jax_bridge, "_is_on_gpu", lambda _: True)
    monkeypatch.setattr(jax_ffi, "lower", lambda *x: lowered.append(1) or lower(*x))
    return lowered


def test_an_eager_call_is_compiled_once_and_goes_with_its_pattern(compiles):
    x, pattern = np.arange(6, dtype=np.float32).reshape(3, 2), ol.Pattern.causal(3)
    for scale in (0.5, 0.5, 0.25):
        got = ol.sparse_attention(jnp.asarray(x), x, x, pattern, scale=scale)
        assert (got == ol.sparse_attention(x, x, x, pattern, scale=scale)).all()
    assert (len(compiles), len(jax_programs._OF_TICKET)) == (2, 1)
    del pattern
    gc.collect()
    assert not jax_programs._OF_TICKET


@pytest.mark.usefixtures("compiles")
def test_jaxs_debugging_modes_work():
    with jax.disable_jit():
        assert ol.inverse(jnp.array([[4.0]])).tolist() == [[0.25]]
    zero = jnp.zeros(1)
    with jax.debug_nans():
        assert np.isnan(np.asarray(ol.divide(zero, zero)))


def test_a_program_lends_its_stream_and_memory(emulator):
    a, y = np.diag([2.0, 4.0]), np.empty((2, 2))
    lent = []

    def allocate(_, count):
        lent.append(np.empty(count, np.uint8))
        return lent[-1].ctypes.data

    prepared = _core.PreparedCall(
        find("inverse").operator, (("float64", (2, 2)),), (), ["float64"], 7
    )
    pointers = ctypes.POINTER(ctypes.c_void_p)
    prototype = ctypes.CFUNCTYPE(
        ctypes.c_char_p, ctypes.c_uint64, pointers, pointers, ctypes.POINTER(Place)
    )
    before = emulator.allocations
    place = Place((2, 0), 0x5700, Allocate(allocate), None)
    inputs, outputs = (ctypes.c_void_p(x.ctypes.data) for x in (a, y))
    assert prototype(_core.RUN_PREPARED_ADDRESS)(7, inputs, outputs, place) is None
    assert y.tolist() == [[0.5, 0], [0, 0.25]]
    assert (emulator.stream, emulator.allocations, len(lent) > 0) == (0x5700, before, True)
    del prepared
