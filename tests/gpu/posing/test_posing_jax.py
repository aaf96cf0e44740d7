"""XLA cannot pose as a GPU, so the steps of such a call are tried one by one."""

import ctypes

import jax
import jax.numpy as jnp
import numpy as np

import oarlock as ol
from oarlock import _core
from oarlock._frameworks import jax_bridge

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


def test_an_eager_call_becomes_one_program(monkeypatch):
    x, pattern = jnp.arange(6.0).reshape(3, 2), ol.Pattern.causal(3)
    expected = ol.sparse_attention(x, x, x, pattern, scale=0.5)
    monkeypatch.setattr(jax_bridge, "_is_on_gpu", lambda _: True)
    jax_bridge._program_for.cache_clear()
    for _ in range(2):
        assert (ol.sparse_attention(x, x, x, pattern, scale=0.5) == expected).all()
    assert jax_bridge._program_for.cache_info()[:2] == (1, 1)


def test_a_program_lends_its_stream_and_memory(emulator):
    a, y = np.diag([2.0, 4.0]), np.empty((2, 2))
    lent = []

    def allocate(_, count):
        lent.append(np.empty(count, np.uint8))
        return lent[-1].ctypes.data

    prepared = _core.PreparedCall(_core.builtin("inverse"), (("float64", (2, 2)),), ["float64"], 7)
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
