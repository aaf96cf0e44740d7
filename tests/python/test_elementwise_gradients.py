import itertools

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import oarlock as ol
from operands import (
    OPERATIONS,
    STORAGES,
    Operand,
    arrays_of,
    assert_matches,
    expected,
    fits,
    make,
    unpack,
)


def expected_gradients(operation, grad, a, b):
    wide = np.result_type(float, grad.dense, a.dense, b.dense)
    g, x, y = (np.asarray(each.dense, wide) for each in (grad, a, b))
    stored = expected(operation, a, b).stored
    with np.errstate(all="ignore"):
        slopes = {
            "add": (1, 1),
            "subtract": (1, -1),
            "multiply": (y, x),
            "divide": (1 / y, -x / y / y),
        }[operation]
        for operand, slope in zip((a, b), slopes, strict=True):
            terms = np.where(stored, g * np.conj(slope), 0)
            shape, dtype = operand.dense.shape, operand.dense.dtype
            padded = (1,) * (terms.ndim - len(shape)) + shape
            axes = tuple(np.flatnonzero(np.equal(padded, 1)))
            sums, sizes = (each.sum(axes).reshape(shape) for each in (terms, abs(terms)))
            sums = np.where(operand.stored, sums if dtype.kind == "c" else sums.real, 0)
            yield Operand(None, operand.storage, sums.astype(dtype), operand.stored), sizes


def check_gradients(operation, grad, a, b):
    gradients = getattr(ol, f"{operation}_backward")(grad.given, a.given, b.given)
    # Quotients are rounded, and may then cancel in a sum. All else is exact.
    repeats = grad.dense.size / max(min(a.dense.size, b.dense.size), 1)
    roundings = 8 * repeats if operation == "divide" else 0
    exact = expected_gradients(operation, grad, a, b)
    for got, (wanted, terms) in zip(gradients, exact, strict=True):
        assert_matches(got, wanted, roundings, terms)
        # Which part of a complex quotient by zero is NaN is not defined.
        if not any(np.iscomplexobj(each.dense) for each in (grad, a, b)):
            spoiled = ~np.isfinite(wanted.dense)
            np.testing.assert_array_equal(unpack(got).dense[spoiled], wanted.dense[spoiled])
    others = [x for each in (grad, a, b) for x in arrays_of(each.given)]
    for gradient in gradients:
        assert not any(np.may_share_memory(x, y) for x in arrays_of(gradient) for y in others)
        others += arrays_of(gradient)


@settings(max_examples=1000, derandomize=True, deadline=None, database=None)
@given(st.data(), mutually_broadcastable_shapes(num_shapes=2, max_dims=3, min_side=0, max_side=5))
def test_gradients_of_messy_operands_agree_with_numpy(data, shapes):
    rng = np.random.default_rng(data.draw(st.integers(0, 99)))
    grad, a, b = (
        make(
            rng,
            data.draw(st.sampled_from([each for each in STORAGES if fits(each, shape)])),
            shape,
            data.draw(st.sampled_from([np.float64, np.complex128])),
            density=data.draw(st.sampled_from([0.6, 0, 1])),
            messy=data.draw(st.booleans()),
        )
        for shape in (shapes.result_shape, *shapes.input_shapes)
    )
    operation = data.draw(st.sampled_from(OPERATIONS))
    assume(grad.dense.ndim <= 2 or expected(operation, a, b).storage in ("dense", "rows"))
    check_gradients(operation, grad, a, b)


@pytest.mark.parametrize("storage", STORAGES)
@pytest.mark.parametrize("operation", OPERATIONS)
def test_gradients_of_many_blocks_agree_with_numpy(operation, storage):
    rng = np.random.default_rng(0)
    ol.set_num_threads(3)
    grads = itertools.cycle([*STORAGES, "dense"])
    for shape, other in itertools.product([(3000, 30), (2, 5000)], ["dense", "csr"]):
        a = make(rng, storage, shape, np.float32, 0.8)
        for small in (shape[1:], (shape[0], 1), (1,)):
            grad = make(rng, next(grads), shape, np.float32)
            check_gradients(operation, grad, a, make(rng, other, small, np.float32, 0.9))


@pytest.mark.parametrize("operation", OPERATIONS)
def test_gradients_agree_with_finite_differences(operation):
    rng = np.random.default_rng(1)
    a = sp.random_array((4, 5), density=0.5, format="csr", rng=rng)
    b, grad = rng.random((4, 1)) + 1, rng.random((4, 5))
    da, db = getattr(ol, f"{operation}_backward")(grad, a, b)
    for values, gradient in ((a.data, da.data), (b[:, 0], db[:, 0])):
        for place, value in enumerate(values):
            losses = []
            for step in (1e-6, -1e-6, 0):
                values[place] = value + step
                losses.append((getattr(ol, operation)(a, b) * grad).sum())
            assert (losses[0] - losses[1]) / 2e-6 == pytest.approx(gradient[place], abs=1e-7)


def test_gradients_of_huge_arrays_cost_only_their_entries():
    n = 2**40
    a = ol.Csr([0, 1, 3], [7, 7, n - 1], [2.0, 3.0, 4.0], (2, n))
    row = ol.Csr([0, 2], [5, 7], [9.0, 10.0], (n,))
    da, db = ol.multiply_backward(a, a, row)
    assert (da.values.tolist(), db.values.tolist()) == ([20, 30, 0], [0, 13])
    assert ol.multiply_backward(np.broadcast_to(1, a.shape), a, 2.0)[1] == 9
    rows = ol.RowSparse([n - 1], [[1.0, 2.0]], (n, 2))
    assert ol.multiply_backward(rows, rows, [1.0, 1.0])[1].tolist() == [1, 4]


def test_absent_entries_pass_no_gradient_even_from_nan():
    da, db = ol.multiply_backward([[np.nan, 1]], sp.csr_array([[0, 2.0]]), [[np.inf, 3]])
    assert (da.data.tolist(), db.tolist()) == ([3], [[0, 2]])


def test_long_sums_are_taken_in_double():
    grad = np.full(2**22, 0.1, np.float32)
    assert ol.add_backward(grad, grad, 1.0)[1] == np.float32(0.1) * 2**22


def test_a_repeated_integer_grad_gives_gradients_that_can_be_written():
    da, db = ol.add_backward(np.broadcast_to(3, (2, 2)), np.ones((2, 2)), np.ones((2, 2)))
    da[0, 0] = 0
    assert (da.tolist(), db.tolist()) == ([[0, 3], [3, 3]], [[3, 3], [3, 3]])


def test_integer_operands_get_float_gradients():
    da, db = ol.multiply_backward(np.float32([[1, 1]]), sp.csr_matrix(np.uint8([[0, 3]])), 0.5)
    assert (type(da), da.dtype, da.data.tolist(), db) == (sp.csr_matrix, np.float64, [0.5], 3)


def test_a_gradient_of_another_shape_is_refused():
    with pytest.raises(ValueError, match=r"add_backward: grad is \[2\], but must be \[3, 2\]"):
        ol.add_backward(np.ones(2), np.ones((3, 2)), 1)
