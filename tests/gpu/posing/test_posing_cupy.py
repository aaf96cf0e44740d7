"""CuPy does not work without a GPU, so this is a stand-in over NumPy's memory."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest

import oarlock as ol

CUDA, MANAGED = 2, 13


class Device:
    current = 0

    def __init__(self, id):
        self.id = id

    def __enter__(self):
        self.outer, Device.current = Device.current, self.id

    def __exit__(self, *_):
        Device.current = self.outer


class OutOfMemoryError(MemoryError):
    pass


class Sparse:
    __module__ = "cupyx.scipy.sparse"
    shape = None

    def __init__(self, arrays, shape):
        (self.data, self.indices, self.indptr), self.shape = arrays, shape
        assert self.data.device.id == Device.current


SPARSE = {
    f"{storage}_{family}": type(f"{storage}_{family}", (Sparse,), {"format": storage})
    for storage in ("csr", "csc")
    for family in ("matrix", "array")
}


@pytest.fixture(scope="module")
def cupy(as_cuda):
    class Array:
        __module__ = "cupy"
        shape = None

        def __init__(self, values, is_managed=False):
            self.values, self.is_managed = np.asarray(values), is_managed
            self.shape, self.data = self.values.shape, SimpleNamespace(ptr=self.values.ctypes.data)
            self.device = Device(Device.current)

        def reshape(self, shape):
            return Array(self.values.reshape(shape))

        def __dlpack__(self, stream):
            place = (MANAGED, 0) if self.is_managed else (CUDA, self.device.id)
            return as_cuda(self.values.__dlpack__(), *place)

    cuda = SimpleNamespace(
        runtime=SimpleNamespace(is_hip=False),
        get_current_stream=lambda: SimpleNamespace(ptr=0x57 + Device.current),
    )
    module = SimpleNamespace(ndarray=Array, cuda=cuda, empty=lambda *x: Array(np.empty(*x)))
    sparse = SimpleNamespace(issparse=lambda x: isinstance(x, Sparse), **SPARSE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "cupy", module)
        patch.setitem(sys.modules, "cupyx.scipy.sparse", sparse)
        yield module


def test_dense_arrays_go_in_and_come_out(cupy, emulator):
    x = cupy.ndarray([[0.0], [2.0]])
    out = ol.sparse_attention(x, x, x, ol.Pattern.causal(2), scale=0)
    assert out.values.tolist() == [[0], [1]]
    assert ol.subtract(1, x).values.tolist() == [[1], [-1]]
    assert emulator.stream == 0x57


@pytest.mark.parametrize("gpu", [0, 1])
@pytest.mark.parametrize("name", SPARSE)
def test_a_sparse_result_is_of_its_operands_class_and_gpu(cupy, name, gpu):
    shape = (1, 2) if "csr" in name else (2, 1)
    with Device(gpu):
        a = SPARSE[name](map(cupy.ndarray, ([5.0, 6.0], [1, 0], [0, 2])), shape)
        product_of = cupy.ndarray(np.reshape([10.0, 100.0], shape)), a
    product = ol.multiply(*product_of)
    assert (type(product), product.data.device.id) == (type(a), gpu)
    assert (product.indices.values.tolist(), product.data.values.tolist()) == ([0, 1], [60, 500])


def test_managed_memory_is_on_its_arrays_gpu(cupy, emulator):
    on_first = cupy.ndarray([[1.0]], is_managed=True)
    with Device(1):
        managed, plain = cupy.ndarray([[4.0]], is_managed=True), cupy.ndarray([[1.0]])
    for call, value in ((lambda: ol.inverse(managed), 0.25), (lambda: ol.add(plain, managed), 5)):
        emulator.stream = None
        result = call()
        assert (result.values.item(), result.device.id, emulator.stream) == (value, 1, 0x58)
    with pytest.raises(ol.DeviceError, match=r"add: b is on GPU 0, but .* is on cuda:1"):
        ol.add(managed, on_first)


@pytest.mark.parametrize("kind", [OutOfMemoryError, KeyboardInterrupt])
def test_the_allocators_own_exception_is_raised(cupy, monkeypatch, kind):
    def empty(*_):
        raise kind

    monkeypatch.setattr(cupy, "empty", empty)
    with pytest.raises(kind):
        ol.inverse(cupy.ndarray([[4.0]]))


def test_nothing_moves_silently(cupy):
    with pytest.raises(ol.DeviceError, match="linear: w is numpy's ndarray on cpu"):
        ol.linear(cupy.ndarray([1.0]), np.ones((1, 1)))
