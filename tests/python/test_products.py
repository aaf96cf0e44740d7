"""matmul, sampled_matmul and sum, against dense NumPy."""

import itertools
import re

import numpy as np
import pytest
import scipy.sparse as sp

import oarlock as ol
from dense import assert_same_bits
from operands import TYPES, arrays_of, make, numbers, unpack

SPARSE = ("csr", "csc", "rows")
NARROW = (np.bool_, np.uint8, np.int16, np.uint32)


def promoted(a, b):
    return ol.multiply(np.ones(1, a.dtype), np.ones(1, b.dtype)).dtype


def assert_has(array, storage, dense, stored):
    got = unpack(array)
    assert got.storage == storage
    np.testing.assert_array_equal(got.stored, stored)
    np.testing.assert_array_equal(got.dense, dense * stored)


@pytest.mark.parametrize("storage", SPARSE)
@pytest.mark.parametrize("messy", [False, True])
def test_a_product_is_numpys_in_either_order(storage, messy):
    rng = np.random.default_rng(0)
    for own, other in itertools.product((*TYPES, *NARROW[1:]), (*TYPES, *NARROW)):
        a = make(rng, storage, (5, 7), own, messy=messy, index=rng.choice([np.int32, np.int64]))
        width = [(), (1,), (3,), (21,)][rng.integers(4)]
        right, left = numbers(rng, (7, *width), other), numbers(rng, (*width, 5), other)
        before = [x.tobytes() for x in arrays_of(a.given)]
        dense = a.dense.astype(promoted(a.dense, right))
        np.testing.assert_array_equal(ol.matmul(a.given, right), dense @ right, strict=True)
        np.testing.assert_array_equal(ol.matmul(left, a.given), left @ dense, strict=True)
        assert before == [x.tobytes() for x in arrays_of(a.given)]


@pytest.mark.parametrize("storage", SPARSE)
@pytest.mark.parametrize("dtype", [np.float32, np.complex128])
def test_a_products_gradients_have_their_operands_patterns(storage, dtype):
    rng = np.random.default_rng(1)
    a = make(rng, storage, (5, 7), dtype, messy=True)
    b, grad = numbers(rng, (7, 3), dtype), numbers(rng, (5, 3), dtype)
    da, db = ol.matmul_backward(grad, a.given, b)
    assert_has(da, storage, grad @ b.conj().T, a.stored)
    np.testing.assert_array_equal(db, a.dense.conj().T @ grad, strict=True)
    dleft, da = ol.matmul_backward(b.T, grad.T, a.given)
    np.testing.assert_array_equal(dleft, b.T @ a.dense.conj().T)
    assert_has(da, storage, grad.conj() @ b.T, a.stored)
    assert ol.matmul_backward(grad, a.given, b, wanted=["db"])[0] is None


@pytest.mark.parametrize("storage", SPARSE)
@pytest.mark.parametrize("dtype", TYPES)
def test_a_sampled_product_keeps_the_pattern_and_ignores_its_values(storage, dtype):
    rng = np.random.default_rng(2)
    s = make(rng, storage, (6, 9), np.complex64, messy=True)
    a, b = numbers(rng, (6, 19), dtype), numbers(rng, (19, 9), dtype)
    result = ol.sampled_matmul(s.given, a, b)
    assert (type(result), result.dtype) == (type(s.given), dtype)
    assert_has(result, storage, a @ b, s.stored)
    for kind in ("dense", *SPARSE):
        grad = make(rng, kind, (6, 9), dtype, messy=True)
        da, db = ol.sampled_matmul_backward(grad.given, s.given, a, b)
        np.testing.assert_array_equal(da, (grad.dense * s.stored) @ b.conj().T)
        np.testing.assert_array_equal(db, a.conj().T @ (grad.dense * s.stored))


@pytest.mark.parametrize(
    ("storage", "shape"), [*((x, (5, 7)) for x in SPARSE), ("csr", (9,)), ("rows", (4, 3, 2))]
)
def test_sums_and_their_gradients_are_numpys(storage, shape):
    rng = np.random.default_rng(3)
    for dtype, axis in itertools.product((*TYPES, np.int8), [None, *range(-1, len(shape))]):
        a = make(rng, storage, shape, dtype, messy=True)
        wide = np.int64 if np.dtype(dtype).kind == "i" else None
        total = ol.sum(a.given, axis)
        np.testing.assert_array_equal(total, a.dense.sum(axis, wide), strict=True)
        grad = numbers(rng, total.shape, np.float64)
        spread = grad if axis is None else np.expand_dims(grad, axis)
        assert_has(ol.sum_backward(grad, a.given, axis), storage, spread, a.stored)


def test_numpys_sum_is_refused_a_type():
    with pytest.raises(TypeError, match=r"sum: dtype is .*float.*, but must be None"):
        np.sum(ol.Csr.from_dense([[1, 2]]), dtype=float)


def test_sums_neither_wrap_nor_drift():
    ones = sp.csr_array(np.ones((1, 3)))
    assert ol.sum((ones * (2**31 - 1)).astype(np.int32)) == 3 * (2**31 - 1)
    assert ol.sum(ones.astype(np.int64) * (2**60 + 1), 1).tolist() == [3 * (2**60 + 1)]
    assert ol.sum(ones.astype(bool)) == 3
    tenths = sp.csr_array(np.full((1, 2**21), 0.1, np.float32))
    assert ol.sum(tenths) == ol.sum(tenths.T, 0)[0] == np.float32(0.1) * 2**21


def test_an_absent_entry_adds_nothing_against_nan():
    a, b = sp.csr_array([[2.0, 0.0]]), np.array([[1.0] * 20, [np.nan] * 20])
    for own in (a, a.tocsc()):
        assert ol.matmul(own, b).tolist() == [[2.0] * 20]
        assert ol.matmul(own, b[:, 0]).tolist() == [2.0]


def test_memory_follows_the_entries():
    n = 10**6
    a = sp.csr_array(([2.0, 3.0], ([5, n - 1], [n - 1, 7])), (n, n))
    x = np.ones((n, 2))
    da, dx = ol.matmul_backward(x, a, x)
    assert (da.data.tolist(), dx.sum()) == ([2, 2], 10)
    assert ol.sampled_matmul_backward(a, a, x, x.T)[0].sum() == 10
    assert ol.sum_backward(1.0, a).data.tolist() == [1, 1]
    assert ol.sum(ol.RowSparse([2**40], [[1, 2]], (2**41, 2)), 0).tolist() == [1, 2]


@pytest.mark.parametrize("width", [1, 5, 70])
@pytest.mark.parametrize("columns", [300, 30_000])
def test_bits_do_not_depend_on_threads_even_with_skewed_rows(width, columns):
    rng = np.random.default_rng(4)
    rows = (2000 * rng.random(100_000) ** 6).astype(int)
    order = np.argsort(rows)
    values, picks = (
        rng.standard_normal(len(rows), np.float32),
        rng.integers(columns, size=len(rows)),
    )
    a = ol.Csr(np.searchsorted(rows[order], range(2001)), picks, values, (2000, columns))
    x, y = (rng.standard_normal((n, width), np.float32) for n in (2000, columns))

    def results(threads):
        ol.set_num_threads(threads)
        return [a @ y, x.T @ a, ol.sampled_matmul(a, x, y.T).values, a.sum(0), a.sum(1), a.sum()]

    alone = results(1)
    assert_same_bits(results(5), alone)
    exact = a.to_scipy().astype(np.float64)
    for got, wanted in zip(alone, (exact @ y, x.T @ exact), strict=False):
        np.testing.assert_allclose(got, wanted, atol=2e-5 * np.abs(wanted).max())


def test_csr_has_numpys_operators():
    dense = np.array([[0, 2, 0], [3, 0, 4]], np.uint8)
    a = ol.Csr.from_dense(dense)
    assert (a @ [1, 10, 100]).tolist() == [20, 403]
    assert (np.array([1, 10]) @ a).tolist() == ([1, 10] @ a).tolist() == [30, 2, 40]
    assert type(a.T) is ol.Csr
    assert a.T.to_dense().tolist() == dense.T.tolist()
    assert (-a).to_dense().tolist() == [[0, -2, 0], [-3, 0, -4]]
    assert (a.sum(), np.sum(a), a.sum(axis=0).tolist()) == (9, 9, [3, 2, 4])
    vector = ol.Csr.from_dense([0, 5])
    assert (vector.T @ dense).tolist() == [15, 0, 20]
    assert vector @ [1, 2] == 10


def test_scipys_classes_and_formats_are_taken():
    dense = np.array([[0.0, 2.0], [3.0, 0.0]])
    for kind in (sp.csr_matrix, sp.csc_matrix, sp.coo_array, sp.lil_array):
        product = ol.matmul(kind(dense), dense)
        np.testing.assert_array_equal(product, dense @ dense, strict=True)
        assert type(product) is type(ol.sum(kind(dense), 0)) is np.ndarray
    assert type(ol.sampled_matmul(sp.csc_matrix(dense), dense, dense)) is sp.csc_matrix


A, X = sp.csr_array(np.ones((2, 3))), np.ones((3, 40))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ol.matmul(X, X), TypeError, "matmul: a is dense and b is dense, but one must be"),
        (lambda: ol.matmul(A, A.T), TypeError, "a is CSR and b is CSC, but one must be sparse"),
        (lambda: ol.matmul(A, 2), ValueError, "b is [], but must be a matrix or a vector"),
        (lambda: ol.matmul(A, X[None]), ValueError, "b is [1, 3, 40], but must be a matrix"),
        (lambda: ol.matmul(X, A), ValueError, "b's first size is 2, but must be a's last"),
        (lambda: ol.matmul(A, X.astype("f2")), TypeError, "b is float16, but must be float32"),
        (lambda: ol.matmul_backward(X, A, X), ValueError, "grad is [3, 40], but must be [2, 40]"),
        (lambda: ol.sampled_matmul(A, X, X.T), ValueError, "a's number of rows (M) is 3, but s's"),
        (lambda: ol.sampled_matmul(X, X[:, :3], X), TypeError, "s is dense, but must be a sparse"),
        (lambda: ol.sum(X), TypeError, "sum: a is dense, but must be a sparse array"),
        (lambda: ol.sum(A, 2), ValueError, "axis is 2, but must be from -2 to 1, as a is [2, 3]"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=re.escape(message)):
        call()


@pytest.mark.parametrize("index", [3, -1, 2**31 - 1])
@pytest.mark.parametrize(
    "call",
    [
        lambda a: ol.matmul(a, X),
        lambda a: ol.matmul(a, X[:, 0]),
        lambda a: ol.matmul(X.T[:, :2], a),
        lambda a: ol.matmul(X[0, :2], a),
        lambda a: ol.matmul_backward(X[:2], a, X, wanted=["db"]),
        lambda a: ol.sampled_matmul(a, X[:2], X.T),
        lambda a: ol.sum(a, 1),
    ],
)
def test_an_index_out_of_range_is_named(call, index):
    a = A.copy()
    a.indices[4] = index
    with pytest.raises(ValueError, match=rf"'s columns\[4\] is {index}, but . has 3 columns"):
        call(a)
