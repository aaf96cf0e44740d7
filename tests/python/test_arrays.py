import sys
import tracemalloc
import types

import numpy as np
import pytest

import oarlock as ol
from dense import assert_same_bits, random_inputs, sparse

PATTERN = ol.Pattern.window(70, 30) | ol.Pattern.window(70, 9, 9, dilation=11)


def read_only(x):
    x = x.copy()
    x.flags.writeable = False
    return x


def misaligned(x):
    return np.frombuffer(b"\0" + x.tobytes(), x.dtype, offset=1).reshape(x.shape)


def in_records(x):
    records = np.zeros(x.shape, [("flag", "u1"), ("value", x.dtype)])
    records["value"] = x
    return records["value"]


LAYOUTS = {
    "read-only": read_only,
    "Fortran order": np.asfortranarray,
    "heads inside tokens": lambda x: x.swapaxes(1, 2).copy().swapaxes(1, 2),
    "transposed": lambda x: x.swapaxes(-1, -2).copy().swapaxes(-1, -2),
    "reversed": lambda x: np.flip(np.flip(x).copy()),
    "every other column": lambda x: x.repeat(2, axis=-1)[..., ::2],
    "byte-swapped": lambda x: x.astype(x.dtype.newbyteorder()),
    "misaligned": misaligned,
    "a field of records": in_records,
    "a memoryview": memoryview,
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_any_layout_gives_the_same_bits(name):
    inputs = random_inputs(PATTERN, batch=2, size=21, value_size=19)
    expected = sparse(*inputs, PATTERN)
    q, k, v, grad, out, lse = (LAYOUTS[name](x) for x in (*inputs, *expected[:2]))
    forward = ol.sparse_attention(q, k, v, PATTERN, return_lse=True)
    backward = ol.sparse_attention_backward(grad, q, k, v, out, lse, PATTERN)
    assert_same_bits([*forward, *backward], expected)
    assert_same_bits([np.asarray(x, np.float32) for x in (q, k, v, grad)], inputs)


def test_broadcast_arrays_give_the_same_bits():
    q, k, v, grad = random_inputs(PATTERN, batch=2)
    views = [q, np.broadcast_to(k[:1], k.shape), np.broadcast_to(v[..., :1], v.shape)]
    views.append(np.broadcast_to(np.float32(1), grad.shape))
    assert_same_bits(sparse(*views, PATTERN), sparse(*(x.copy() for x in views), PATTERN))


def test_python_copies_neither_inputs_nor_outputs():
    x = read_only(np.ones((70, 64, 64), np.float32)).swapaxes(0, 1)
    tracemalloc.start()
    out = ol.sparse_attention(x, x, x, PATTERN)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 20
    assert out.flags.writeable
    assert out.flags.c_contiguous


def test_a_result_keeps_its_memory():
    x = np.ones((128, 70, 64), np.float32)
    row = ol.sparse_attention(x, x, x, PATTERN)[-1, -1]
    ol.sparse_attention(x, x, 2 * x, PATTERN)
    np.testing.assert_allclose(row, 1, rtol=1e-6)


class Foreign:
    """An array of another library, which speaks DLPack alone."""

    __module__ = "foreign.tensors"
    device = "gpu:0"

    def __init__(self, array, device_type=1):
        self.array = array
        self.device_type = device_type

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self.device_type, 0


def test_the_result_has_the_callers_array_type(monkeypatch):
    library = types.SimpleNamespace(from_dlpack=lambda x: Foreign(np.from_dlpack(x).copy()))
    monkeypatch.setitem(sys.modules, "foreign", library)
    inputs = random_inputs(PATTERN)
    results = sparse(*map(Foreign, inputs), PATTERN)
    assert_same_bits([result.array for result in results], sparse(*inputs, PATTERN))


@pytest.mark.parametrize(
    ("value", "kind", "text"),
    [
        (Foreign(np.ones(3), device_type=2), ol.DeviceError, "k is on gpu:0, but must be on the"),
        (Foreign(np.ones(3, "O")), TypeError, r"k \(\w+\) cannot be read as an array"),
        ([[1.0], [1.0, 2.0]], TypeError, r"k \(\w+\) cannot be read as an array"),
        ("keys", TypeError, "k is a str of"),
        (np.ones((70, 4), "O"), TypeError, "k is object, but must be an array of numbers"),
        (np.ma.masked_equal(np.eye(70), 0), TypeError, "k has masked entries"),
        (list(np.ma.masked_equal(np.eye(70), 0)), TypeError, "k has masked entries"),
        (np.ones((1,) * 17), ValueError, "k has 17 dimensions, above 16"),
    ],
)
def test_what_is_no_array_on_the_cpu_is_refused(value, kind, text):
    x = np.ones((70, 4))
    with pytest.raises(kind, match=f"sparse_attention: {text}"):
        ol.sparse_attention(x, value, x, PATTERN)
