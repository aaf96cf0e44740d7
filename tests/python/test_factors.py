"""solve, det, slogdet and cholesky."""

import pickle
import re

import numpy as np
import pytest

import factor_checks as checks
import oarlock as ol
from extremes import TYPES, on_the_cpu

# In lanes with a fixed order and with any, in columns, and in blocks.
ORDERS = [2, 3, 6, 14, 30, 150]
EACH_KERNEL = pytest.mark.parametrize(("n", "dtype"), [(n, x) for n in ORDERS for x in TYPES])


@EACH_KERNEL
@pytest.mark.parametrize("columns", [1, 7, 60])
def test_solutions_are_backward_stable(n, dtype, columns):
    checks.check_solutions(on_the_cpu, n, columns, dtype)


@EACH_KERNEL
def test_right_hand_sides_may_have_any_scale(n, dtype):
    checks.check_extreme_sides(on_the_cpu, n, dtype)


def test_choleskys_gradient_ignores_that_for_the_zeros():
    found = ol.cholesky_backward(np.array([[4, np.nan], [0, 0]]), ol.cholesky([[4, 2], [2, 5]]))
    assert found.tolist() == [[1, 0], [0, 0]]


@EACH_KERNEL
def test_determinants_are_right_at_any_scale(n, dtype):
    checks.check_determinants(on_the_cpu, min(n, 90), dtype)


@EACH_KERNEL
def test_choleskys_residual_is_small(n, dtype):
    checks.check_factors(on_the_cpu, n, dtype)


@EACH_KERNEL
def test_every_singular_matrix_is_found(n, dtype):
    checks.check_singular_matrices(on_the_cpu, 20_000 // n**2 + 4, n, dtype)


@EACH_KERNEL
def test_a_matrix_has_the_same_bits_in_any_batch(n, dtype):
    checks.check_bits_in_a_batch(on_the_cpu, n, dtype)


@EACH_KERNEL
def test_a_gradient_of_zero_gives_zero_at_a_bad_matrix(n, dtype):
    checks.check_gradients_of_zero(on_the_cpu, n, dtype)


@pytest.mark.parametrize("dtype", TYPES)
@pytest.mark.parametrize("n", [3, 7])
def test_the_gradient_of_det_is_the_cofactors(n, dtype):
    checks.check_cofactors(on_the_cpu, n, dtype)


def test_threads_change_no_bit():
    a, b = checks.gaussian((2, 400, 400), np.float32)
    results, before = set(), ol.num_threads()
    try:
        for threads in (1, 3):
            ol.set_num_threads(threads)
            found = ol.solve(a, b), ol.slogdet(a)[1], ol.cholesky(np.eye(400) * 99 + a)
            results.add(b"".join(x.tobytes() for x in found))
    finally:
        ol.set_num_threads(before)
    assert len(results) == 1


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ((3, 3), (3,)),
        ((2, 3, 3), (3,)),
        ((2, 1, 3, 3), (4, 3, 2)),
        ((3, 3), (3, 0)),
        ((0, 0), (0, 2)),
    ],
)
def test_shapes_broadcast_as_in_numpy_2(a, b):
    a, b = checks.gaussian(a, float), checks.gaussian(b, float)
    x, info = ol.solve_ex(a, b)
    expected = np.linalg.inv(a) @ b
    assert x.shape == expected.shape
    np.testing.assert_allclose(x, expected, rtol=1e-10)
    assert info.shape == np.broadcast_shapes(a.shape[:-2], b.shape[:-2])


def test_integers_and_lists_become_float64():
    assert ol.solve([[2, 0], [0, 4]], [1, 1]).tolist() == [0.5, 0.25]
    assert ol.det(np.array([[3, 6], [1, 2]], np.int8)).item() == 0
    assert ol.cholesky(np.eye(2, dtype=bool)).dtype == np.float64
    assert ol.det(np.ones((2, 0, 0))).tolist() == [1, 1]


def test_results_pickle_under_public_names():
    for results in (ol.solve_ex([[2]], [1]), ol.slogdet([[2]]), ol.cholesky_ex([[4]])):
        assert type(results).__module__ == "oarlock"
        assert pickle.loads(pickle.dumps(results)) == results


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ol.solve(np.eye(3), np.ones((4, 1))), "solve: b"),
        (lambda: ol.solve(np.eye(3), np.ones(3, np.float32)), "solve: b"),
        (lambda: ol.solve(np.ones((2, 3, 3)), np.ones((4, 3, 1))), "solve: "),
        (lambda: ol.det(np.ones((2, 3))), "det: a"),
        (lambda: ol.cholesky(np.ones(3)), "cholesky: a"),
        (lambda: ol.slogdet(np.eye(2, dtype=np.float16)), "slogdet: a"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        call()
