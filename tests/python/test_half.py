"""float16 and bfloat16: stored in 16 bits, summed in float32, and rounded once."""

import ctypes
import pickle
import re
import sys

import ml_dtypes
import numpy as np
import pytest

import oarlock as ol
from dense import assert_same_bits, dense, random_inputs, sparse
from oarlock import Pattern
from test_attention import mixed, random_pattern
from test_linear import ACTIVATIONS, ERRORS, layer

BFLOAT16 = ml_dtypes.bfloat16
each_half = pytest.mark.parametrize("half", [np.float16, BFLOAT16])


def assert_rounded_once(got, exact, half, slack=2e-6, axes=-1):
    """Within half an ulp of the exact result, and float32's error on the largest along `axes`."""
    assert (got.dtype, got.shape) == (half, exact.shape)
    info = ml_dtypes.finfo(half)
    got = got.astype(np.float64)
    ulp = 2.0 ** np.floor(np.log2(np.maximum(abs(got), float(info.tiny)))) * float(info.eps)
    assert (abs(got - exact) - ulp / 2 <= slack * abs(exact).max(axes, keepdims=True)).all()


def widened(arrays):
    return [array.astype(np.float32) for array in arrays]


ATTENTION = {
    "causal": (Pattern.causal(300), {"size": 64, "value_size": 64}),
    "long and causal": (Pattern.causal((70, 9000)), {"heads": 1, "kv_heads": 1, "size": 128}),
    "more keys than are kept": (
        Pattern.window((200, 20_000), 40) | Pattern.window((200, 20_000), 1, dilation=19_000),
        {"heads": 1, "kv_heads": 1, "size": 128, "value_size": 128},
    ),
    "window": (Pattern.window(700, 100, 3), {"size": 33, "value_size": 7}),
    "dilated": (Pattern.window(333, 20, 20, dilation=3), {"batch": 2}),
    "panels and rows": (mixed(200), {"heads": 4, "size": 40, "value_size": 150}),
    "scattered": (random_pattern((500, 500), 0.03), {"size": 128, "value_size": 21}),
    "one query": (Pattern.causal((1, 5000)), {"heads": 4, "size": 96, "value_size": 32}),
}


@each_half
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_is_rounded_once(name, half):
    pattern, sizes = ATTENTION[name]
    q, k, v, grad = random_inputs(pattern, dtype=half, **sizes)
    out, lse, *gradients = sparse(q, k, v, grad, pattern)
    (exact_out, exact_lse, *_), _ = dense(q, k, v, grad, pattern.to_mask(), np.float64)
    assert_rounded_once(out, exact_out, half)
    assert lse.dtype == np.float32
    np.testing.assert_allclose(lse, exact_lse, rtol=0, atol=4e-6)

    # The gradients follow from the rounded `out` that they are given.
    doubles = [x.astype(np.float64) for x in (grad, q, k, v, out)]
    exact = ol.sparse_attention_backward(*doubles, exact_lse, pattern)
    for got, expected in zip(gradients, exact, strict=True):
        # A row with few keys may cancel. The table of cases judges those by their terms.
        assert_rounded_once(got, expected, half, slack=4e-6, axes=(-2, -1))


@each_half
@pytest.mark.parametrize("name", ATTENTION)
def test_attention_has_the_same_bits_for_any_threads_and_strides(name, half):
    pattern, sizes = ATTENTION[name]
    inputs = random_inputs(pattern, dtype=half, **sizes)
    ol.set_num_threads(1)
    expected = sparse(*inputs, pattern)
    layouts = np.asarray, np.asfortranarray, lambda x: x.swapaxes(2, 3).copy().swapaxes(2, 3)
    for threads, layout in zip((2, 3, 7), layouts, strict=True):
        ol.set_num_threads(threads)
        assert_same_bits(sparse(*map(layout, inputs), pattern), expected)


@each_half
def test_scores_and_sums_may_leave_float16s_range(half):
    q = np.full((40, 64), 60_000, half)
    out, lse = ol.sparse_attention(q, q, q, Pattern.causal(40), return_lse=True)
    assert_same_bits([out], [q])
    np.testing.assert_allclose(lse, 8 * float(q[0, 0]) ** 2, rtol=1e-6)
    x = np.array([60_000, 60_000, -60_000], half)
    assert ol.linear(x, np.ones((3, 1), half)).tolist() == [x[0]]


@each_half
@pytest.mark.parametrize("small", ["q", "k"])
def test_subnormals_count_in_scores(half, small):
    info = ml_dtypes.finfo(half)
    tiny, huge = float(info.tiny) / 2, 2.0 ** (info.maxexp - 1)
    q = np.full((40, 2), tiny if small == "q" else huge, half)
    k = np.full((40, 2), huge if small == "q" else tiny, half)
    _, lse = ol.sparse_attention(q, k, k, Pattern.causal(40), scale=1, return_lse=True)
    np.testing.assert_allclose(lse, 2 * tiny * huge + np.log(np.arange(1, 41)), rtol=1e-6)


@each_half
@pytest.mark.parametrize("spoiler", [np.nan, np.inf])
def test_a_bad_value_reaches_only_its_rows(half, spoiler):
    pattern = mixed(100)
    q, k, v, _ = random_inputs(pattern, dtype=half)
    clean = ol.sparse_attention(q, k, v, pattern)
    v[..., 50, 3] = spoiler
    out = ol.sparse_attention(q, k, v, pattern)
    reached = pattern.to_mask()[:, 50]
    np.testing.assert_array_equal(out[..., reached, 3].astype(np.float32), spoiler)
    assert_same_bits([out[..., ~reached, :]], [clean[..., ~reached, :]])


@each_half
def test_lse_and_its_gradient_are_float32(half):
    pattern = mixed(60)
    q, k, v, grad = random_inputs(pattern, dtype=half)
    out, lse = ol.sparse_attention(q, k, v, pattern, return_lse=True)
    arrays = grad, q, k, v, out, lse
    gradients = ol.sparse_attention_backward(*arrays, pattern, grad_lse=lse)
    doubles = [x.astype(np.float64) for x in arrays]
    exact = ol.sparse_attention_backward(*doubles, pattern, grad_lse=doubles[-1])
    for got, expected in zip(gradients, exact, strict=True):
        assert_rounded_once(got, expected, half)

    name = np.dtype(half).name
    with pytest.raises(TypeError, match=f": lse is {name}, but must be float32, as q is {name}"):
        ol.sparse_attention_backward(grad, q, k, v, out, lse.astype(half), pattern)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's count of memory")
def test_inputs_are_not_widened_whole(python):
    script = """
import re, numpy as np, oarlock as ol
def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
big = np.ones((2**18, 128), np.float16)
before = peak()
for queries in (1, 64):
    ol.sparse_attention(big[:queries], big, big, ol.Pattern.causal((queries, len(big))))
w = big.reshape(4096, -1)
for rows in (1, 40):
    ol.linear(w[:rows, :4096], w)
    ol.linear(w[:rows], w.T)
ol.linear(w, w[0, :, None])
print((peak() - before) / big.nbytes)
"""
    assert float(python("-c", script, OARLOCK_NUM_THREADS="2").stdout) < 0.5


@each_half
@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("shape", [(1, 1100, 70), (20, 33, 530), (250, 600, 90)])
def test_linear_is_rounded_once(shape, activation, half):
    x, w, bias = layer(*shape, half)
    z = 0.1 * x.astype(np.float64) @ w.astype(np.float64) + bias.astype(np.float64)
    y = ol.linear(x, w, bias, activation=activation, alpha=0.1)
    assert_rounded_once(y, ACTIVATIONS[activation](z), half)


@each_half
@pytest.mark.parametrize("mode", ERRORS)
def test_linear_gives_float32s_result_narrowed_in_any_batch(mode, half):
    x, w, bias = layer(300, 1100, 530, half)
    options = {"compute": mode, "activation": "gelu"}
    expected = ol.linear(*widened([x, w, bias]), **options).astype(half)
    weights = w, np.asfortranarray(w), ol.pack_weight(w, mode)
    for threads, rows in enumerate([1, 2, 3, 16, 25, 100, 300], 1):
        ol.set_num_threads(threads)
        got = [ol.linear(x[:rows], each, bias, **options) for each in weights]
        assert_same_bits(got, [expected[:rows]] * 3)


@each_half
@pytest.mark.parametrize("activation", [None, "silu"])
@pytest.mark.parametrize("rows", [1, 30, 260])
def test_linear_gradients_are_rounded_once(rows, activation, half):
    x, w, bias = layer((rows, 2), 210, 70, half)
    x = x.swapaxes(0, 1)
    grad = np.random.default_rng(1).standard_normal((2, rows, 70)).astype(half)
    options = {"activation": activation, "alpha": 0.1}
    exact = ol.linear_backward(*(a.astype(np.float64) for a in (grad, x, w, bias)), **options)
    for weight in (w, ol.pack_weight(w)):
        gradients = ol.linear_backward(grad, x, weight, bias, **options)
        for got, expected in zip(gradients, exact, strict=True):
            assert_rounded_once(got, expected, half)


@each_half
@pytest.mark.parametrize("mode", ERRORS)
def test_a_packed_weight_keeps_its_type(mode, half):
    x, w, _ = layer(3, 301, 37, half)
    packed = ol.pack_weight(w, mode)
    name = np.dtype(half).name
    assert packed.dtype == name
    for each in (packed, pickle.loads(pickle.dumps(packed))):
        assert repr(each) == repr(packed)
        expected = ol.pack_weight(w.astype(np.float32), mode).unpack()
        assert_same_bits([each.unpack()], [expected])
        assert_same_bits([ol.linear(x, each)], [ol.linear(x, w, compute=mode)])
    with pytest.raises(TypeError, match=f"w was packed from {name}, but x is float32"):
        ol.linear(x.astype(np.float32), packed)


@each_half
def test_the_float_mode_packs_two_bytes_a_weight(half):
    assert ol.pack_weight(np.ones((100, 64), half)).nbytes == 100 * 64 * 2


def test_only_bfloat16_arrays_need_ml_dtypes(python, tmp_path):
    (tmp_path / "stored").write_bytes(pickle.dumps(ol.pack_weight(np.full((1, 1), 1.5, BFLOAT16))))
    script = """
import pickle, sys, oarlock as ol
packed = pickle.loads(pickle.dumps(pickle.load(open(sys.argv[1], "rb"))))
print(packed.dtype, packed.unpack().item(), "ml_dtypes" in sys.modules)
"""
    assert python("-c", script, tmp_path / "stored").stdout.split() == ["bfloat16", "1.5", "False"]


class Exchanged:
    """bfloat16 that only DLPack reaches, as PyTorch's is."""

    dtype = "library.bfloat16"

    def __init__(self, array):
        self.bits = array.view(np.uint16)

    def __dlpack_device__(self):
        return self.bits.__dlpack_device__()

    def __dlpack__(self):
        capsule = self.bits.__dlpack__()
        pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
        tensor = pointer_of(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor")
        # The type's code follows a pointer, a device and a rank. 4 is bfloat.
        ctypes.c_uint8.from_address(tensor + ctypes.sizeof(ctypes.c_void_p) + 12).value = 4
        return capsule


def test_a_weight_packs_from_another_librarys_bfloat16():
    w = layer(1, 20, 30, BFLOAT16)[1].T
    packed = ol.pack_weight(Exchanged(w))
    assert packed.dtype == "bfloat16"
    assert_same_bits([packed.unpack()], widened([w]))


@each_half
def test_misaligned_arrays_go_in(half):
    x, w, _ = layer(3, 20, 30, half)
    moved = np.frombuffer(b"\0" + x.tobytes(), half, offset=1).reshape(x.shape)
    assert_same_bits([ol.linear(moved, w)], [ol.linear(x, w)])


@each_half
def test_other_operators_refuse(half):
    a, name = np.eye(2, dtype=half), np.dtype(half).name
    for function, arguments in ((ol.inverse, [a]), (ol.add, [a, a]), (ol.multiply, [a, 2])):
        with pytest.raises(TypeError, match=f"^{function.__name__}: a is {name}, but must"):
            function(*arguments)


def test_the_two_types_do_not_mix():
    text = "linear: w is bfloat16, but x is float16, and they must be of one type"
    with pytest.raises(TypeError, match=re.escape(text)):
        ol.linear(np.ones(2, np.float16), np.ones((2, 2), BFLOAT16))
